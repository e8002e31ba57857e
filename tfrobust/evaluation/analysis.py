"""What follows the attacks in an evaluation: analyses, each of which gives a part of the report."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.report import (
    ColumnSensitivity,
    CorruptionPoint,
    CurvePoint,
    DetectionPoint,
    Remark,
    WassersteinPoint,
)
from tfrobust.evaluation.suites import Suite

if TYPE_CHECKING:
    from tfrobust.evaluation.scorer import Scorer


@dataclasses.dataclass(frozen=True)
class AttackedExamples:
    """The examples that the adversary controls, after the suite's attacks.

    Attributes:
        runner: Holds the inputs and the results. An analysis may record further successes in it.
        labels: Class indices; -1 for an unlabeled example.
        uses_bpda: Whether gradient attacks need BPDA on this model.
        scorer: Has the clean predictions and the labels of all examples, attacked or not.
    """

    runner: AttackRunner
    labels: np.ndarray
    suite: Suite
    uses_bpda: bool
    scorer: "Scorer"


class Section(TypedDict, total=False):
    """The fields of `Report` that analyses fill. `intervals` and `remarks` are merged by key."""

    intervals: dict[str, list[float]]
    remarks: dict[str, Remark]
    radius_curve: list[CurvePoint]
    wasserstein: list[WassersteinPoint]
    detection_curve: list[DetectionPoint]
    corruptions: list[CorruptionPoint]
    single_edit_accuracy: float
    balanced_single_edit_accuracy: float
    single_edit_examples: int
    single_edit_ranges_from_data: bool
    column_sensitivity: list[ColumnSensitivity]
    immovable_columns: list[str]


Analysis = Callable[[AttackedExamples], Section]


def merge_sections(first: Section, second: Section) -> Section:
    intervals = first.get("intervals", {}) | second.get("intervals", {})
    remarks = first.get("remarks", {}) | second.get("remarks", {})
    return first | second | Section(intervals=intervals, remarks=remarks)
