"""The table of `examples.csv`: one row for each evaluated example."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.data.labels import LabelEncoder
from tfrobust.evaluation import Report
from tfrobust.utils.errors import InputError


def build_examples_table(report: Report, input_names: ArrayLike) -> pd.DataFrame:
    """`robust` and `verified` are 1 or 0, and refer to the prediction where there is no label.

    `robust` is null if no attack was run, and for the examples that the adversary does not control.
    """
    verdicts = report.verdicts
    if verdicts is None:
        raise InputError("`report` has no verdicts: a report loaded from a file omits them.")
    encoder = LabelEncoder([metrics["name"] for metrics in report.classes])
    robust = pd.Series(verdicts.stable & ~verdicts.misclassified, dtype="Int8")
    is_attacked = np.ones(len(robust), bool) if verdicts.attacked is None else verdicts.attacked
    table = pd.DataFrame(
        {
            "input": np.asarray(input_names),
            "label": encoder.decode(verdicts.labels),
            "prediction": encoder.decode(verdicts.predictions),
            "robust": robust.where(is_attacked & bool(report.attacks)),
            "verified": verdicts.verified.astype(np.int8),
        }
    )
    return table if verdicts.groups is None else table.assign(group=verdicts.groups + 1)
