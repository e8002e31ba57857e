"""The table of `adversarial.csv`: one row for each changed cell of each flipped example."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfrobust.evaluation.report import Verdicts
from tfrobust.modalities.tables.encoder import Column, TableEncoder


def _format_cell(column: Column, features: np.ndarray) -> str:
    """A missing value or an unknown category is empty. A number reads back as the same float32."""
    if column.categories is not None:
        return column.categories[features.argmax()] if features.any() else ""
    return "" if features[1:].any() else np.format_float_positional(features[0] + 0, trim="-")


def _iter_changes(verdicts: Verdicts, table: TableEncoder) -> Iterator[tuple[int, str, str, str]]:
    columns = [(c, slice(start, start + len(c.features))) for start, c in table.iter_columns()]
    column_indices = np.repeat(np.arange(len(columns)), [len(c.features) for c in table.columns])
    misclassified = verdicts.misclassified
    for index, example in sorted(verdicts.adversarial_examples.items()):
        if not misclassified[index]:
            x = verdicts.read_inputs(np.array([index]))[0]
            for column_index in np.unique(column_indices[example.x != x]):
                column, features = columns[column_index]
                original, adversarial = (_format_cell(column, v[features]) for v in (x, example.x))
                yield index, column.name, original, adversarial


def build_changes_table(
    verdicts: Verdicts, input_names: ArrayLike, table: TableEncoder
) -> pd.DataFrame:
    names = np.asarray(input_names)
    changes = [(names[index], *cells) for index, *cells in _iter_changes(verdicts, table)]
    return pd.DataFrame(changes, columns=["input", "column", "original", "adversarial"])
