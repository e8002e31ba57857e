"""The figures of a report where every example is attacked, towards any other class."""

import dataclasses
from typing import Any

import numpy as np

from tfrobust.evaluation.analysis import AttackedExamples, Section
from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.checks import check_degenerate_predictions
from tfrobust.evaluation.report import Verdicts


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A criterion, applied to examples. `clean_runner` holds the predictions on all of them."""

    clean_runner: AttackRunner
    labels: np.ndarray
    classes: list[str]

    @property
    def positive_class(self) -> int | None:
        """The class that a detector detects."""
        return None

    @property
    def attacked_indices(self) -> np.ndarray:
        """The examples that the adversary controls."""
        return np.arange(len(self.labels))

    def check_degenerate_scores(self) -> list[str]:
        """Returns a message if the model's robustness would be meaningless."""
        return check_degenerate_predictions(
            self.clean_runner.predictions, self.labels, self.classes
        )

    def compute_section(self, examples: AttackedExamples) -> Section:
        """The criterion's own analysis."""
        return Section()

    def expand_results(
        self, verdicts: Verdicts, fields: dict[str, Any]
    ) -> tuple[Verdicts, dict[str, Any]]:
        """Returns the verdicts and metrics of all examples, given those of the attacked ones."""
        return verdicts, fields
