"""The result of an evaluation. Its nested parts are typed dictionaries with the JSON's keys."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from tfrobust import migrations
from tfrobust.data.labels import has_rare_class
from tfrobust.evaluation.comparison import Comparison
from tfrobust.evaluation.intervals import compute_interval
from tfrobust.utils import files

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Diagnostic:
    """A message about an evaluation. Any failure makes the report untrusted."""

    message: str
    is_failure: bool = False


class AttackRecord(TypedDict):
    name: str
    settings: dict[str, float | str]
    attacked: int
    broken: int
    alone: bool
    robust_accuracy: float  # under this attack if `alone`, else under it and all before it


class ClassMetrics(TypedDict):
    name: str
    examples: int
    predicted: int
    clean_accuracy: float | None
    robust_accuracy: float | None
    verified_accuracy: NotRequired[float | None]
    precision: NotRequired[float | None]


class PoolEstimate(TypedDict):
    """Robust accuracy as stability, with the unlabeled examples, times accuracy where stable."""

    robust_accuracy: float
    interval: list[float]
    unlabeled_examples: int


class Decomposition(TypedDict):
    """PASS's Theorem 1: robust_error ≤ bound = instability + clean_error."""

    robust_error: float
    instability: float
    clean_error: float
    bound: float


class CurvePoint(TypedDict):
    radius: float
    accuracy: float


class DetectionPoint(TypedDict):
    """Recall at the lowest threshold that gives at most this rate on the evaluated examples."""

    false_positive_rate: float
    recall: float
    robust_recall: float | None


class ReliabilityBin(TypedDict):
    """The examples whose probability is in one tenth of [0, 1], and the outcome's frequency."""

    probability: float
    frequency: float
    examples: int


class ThresholdPoint(TypedDict):
    """The clean rates if the positive class is predicted from this probability on."""

    probability: float
    recall: float
    precision: float
    false_positive_rate: float


class CorruptionPoint(TypedDict):
    name: str
    severity: int  # from 1, which is mild, to 3
    accuracy: float


class PlainBaseline(TypedDict):
    """A model without a defence, trained on the same labels."""

    name: str
    clean_accuracy: float
    robust_accuracy: float | None
    balanced_clean_accuracy: float
    balanced_robust_accuracy: float | None
    auc: float | None
    examples: int
    attacked_examples: int
    recall: NotRequired[float]
    robust_recall: NotRequired[float | None]
    false_positive_rate: NotRequired[float]


class ColumnSensitivity(TypedDict):
    column: str
    flip_rate: float  # of the correct predictions, by one edit of this column


class Remark(TypedDict):
    """A section that a modality's analysis adds to the report."""

    sentences: list[str]
    values: dict[str, float]


class WassersteinPoint(TypedDict):
    gamma: float
    accuracy: float
    transport_cost: float
    mean_phi: float
    loss_estimate: float
    examples: int


class ThreatRecord(TypedDict):
    norm: str
    epsilon: float
    bounds: list[float | list[float | None] | None]  # None is unbounded
    scale: float | list[float]
    description: NotRequired[str]


class CertificateRecord(TypedDict):
    sigma: float
    samples: int
    alpha: float
    abstained: float
    curve: list[CurvePoint]


class SplitMetrics(TypedDict):
    clean_accuracy: float | None
    robust_accuracy: float | None
    examples: int
    suite: str
    attacks: list[AttackRecord]
    verified_accuracy: NotRequired[float | None]
    recall: NotRequired[float | None]
    robust_recall: NotRequired[float | None]
    false_positive_rate: NotRequired[float | None]


class StageRecord(TypedDict):
    name: str
    steps: int
    seconds: float
    notes: list[str]
    history: list[dict[str, float]]


class TrainingSummary(TypedDict):
    method: str
    labels: int
    validation_labels: int
    unlabeled: int
    repeated_test_examples: int
    stages: list[StageRecord]
    learned_nothing: bool
    train: SplitMetrics
    outlier_rate: NotRequired[float]  # of the scored test examples
    baseline: NotRequired[SplitMetrics]
    transductive: NotRequired[SplitMetrics]


class AdversarialExample(NamedTuple):
    x: np.ndarray
    prediction: int


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """The result for each example, in input order.

    Attributes:
        predictions: The predicted class index; -1 where the model returns NaN.
        labels: The class index; -1 for an unlabeled example.
        stable: Whether no search changed the prediction; without attacks, whether it is proved.
        read_inputs: Maps example indices to float32 inputs.
        adversarial_examples: An input that changes the prediction, by example index.
        proved: Whether bounds prove the prediction stable; None if no bound applies.
        attacked: Whether the adversary controls the example; None if it controls all.
        margins: The largest other logit minus the predicted class's, on the clean input.
        groups: A non-negative integer that the examples of one group share; None without groups.
    """

    predictions: np.ndarray
    labels: np.ndarray
    stable: np.ndarray
    read_inputs: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)
    adversarial_examples: dict[int, AdversarialExample] = dataclasses.field(repr=False)
    proved: np.ndarray | None = None
    attacked: np.ndarray | None = None
    margins: np.ndarray | None = None
    groups: np.ndarray | None = None

    @property
    def clean(self) -> np.ndarray:
        return (self.predictions == self.labels) & (self.labels >= 0)

    @property
    def misclassified(self) -> np.ndarray:
        return ~self.clean & (self.labels >= 0)

    @property
    def robust(self) -> np.ndarray:
        return self.clean & self.stable

    @property
    def verified(self) -> np.ndarray:
        """Whether the example is proved robust; for an unlabeled one, proved stable."""
        return ~self.misclassified & (False if self.proved is None else self.proved)

    @property
    def x_adv(self) -> np.ndarray:
        """The adversarial inputs. Robust and misclassified examples are unchanged."""
        x, misclassified = self.read_inputs(np.arange(len(self.labels))), self.misclassified
        for index, example in self.adversarial_examples.items():
            if not misclassified[index]:
                x[index] = example.x
        return x


@dataclasses.dataclass(frozen=True)
class Report:
    """The content of `report.json`, and after a fresh evaluation `verdicts` and `defects`.

    Accuracies are fractions. They are None where there were no labels or no attack.
    """

    clean_accuracy: float | None
    robust_accuracy: float | None
    balanced_robust_accuracy: float | None
    majority_class_rate: float | None
    stability: float | None
    defence_success_rate: float | None
    examples: int
    diagnostics: tuple[Diagnostic, ...]
    intervals: dict[str, list[float]]
    decomposition: Decomposition | None
    suite: str
    suite_title: str
    attacks: list[AttackRecord] = dataclasses.field(repr=False)
    classes: list[ClassMetrics] = dataclasses.field(repr=False)
    radius_curve: list[CurvePoint] = dataclasses.field(repr=False)
    wasserstein: list[WassersteinPoint] = dataclasses.field(repr=False)
    threat: ThreatRecord = dataclasses.field(repr=False)
    seed: int
    seconds: float
    versions: dict[str, str] = dataclasses.field(repr=False)
    verified_accuracy: float | None = None  # a lower bound on the true robust accuracy
    balanced_clean_accuracy: float | None = dataclasses.field(default=None, repr=False)
    balanced_verified_accuracy: float | None = dataclasses.field(default=None, repr=False)
    pool_estimate: PoolEstimate | None = None
    group_count: int | None = None  # of the scored examples, where the intervals count groups
    unsupported_layer: str | None = None  # the reason why `verified_accuracy` is None
    single_edit_accuracy: float | None = None  # under `attacked_class`, on that class's rows
    balanced_single_edit_accuracy: float | None = dataclasses.field(default=None, repr=False)
    single_edit_examples: int | None = dataclasses.field(default=None, repr=False)
    single_edit_ranges_from_data: bool = dataclasses.field(default=False, repr=False)
    column_sensitivity: list[ColumnSensitivity] = dataclasses.field(
        default_factory=list, repr=False
    )
    immovable_columns: list[str] = dataclasses.field(default_factory=list, repr=False)
    attacked_class: str | None = None
    attacked_examples: int | None = dataclasses.field(default=None, repr=False)
    recall: float | None = None
    robust_recall: float | None = None
    verified_recall: float | None = dataclasses.field(default=None, repr=False)
    false_positive_rate: float | None = None
    average_precision: float | None = dataclasses.field(default=None, repr=False)
    detection_curve: list[DetectionPoint] = dataclasses.field(default_factory=list, repr=False)
    remarks: dict[str, Remark] = dataclasses.field(default_factory=dict, repr=False)  # by title
    auc: float | None = None
    brier_score: float | None = dataclasses.field(default=None, repr=False)
    calibration_error: float | None = None
    is_calibrated: bool = dataclasses.field(default=False, repr=False)
    reliability: list[ReliabilityBin] = dataclasses.field(default_factory=list, repr=False)
    positive_class: str | None = dataclasses.field(default=None, repr=False)
    thresholds: list[ThresholdPoint] = dataclasses.field(default_factory=list, repr=False)
    # A row for each true class, and a column for each predicted one.
    confusion_matrix: list[list[int]] | None = dataclasses.field(default=None, repr=False)
    corruptions: list[CorruptionPoint] = dataclasses.field(default_factory=list, repr=False)
    plain_baseline: PlainBaseline | None = dataclasses.field(default=None, repr=False)
    query_budget: int | None = dataclasses.field(default=None, repr=False)  # for each example
    queries: int | None = dataclasses.field(default=None, repr=False)  # in all, without gradients
    device: str | None = None
    split: str | None = None
    excluded_examples: int = 0
    certified: CertificateRecord | None = dataclasses.field(default=None, repr=False)
    comparison: Comparison | None = dataclasses.field(default=None, repr=False)
    training: TrainingSummary | None = dataclasses.field(default=None, repr=False)
    verdicts: Verdicts | None = dataclasses.field(default=None, repr=False, compare=False)
    defects: tuple[Diagnostic, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def is_degenerate(self) -> bool:
        """Whether the model returns NaN, is constant or guesses. `defects` says which."""
        return bool(self.defects)

    @property
    def trusted(self) -> bool:
        return not any(diagnostic.is_failure for diagnostic in self.diagnostics)

    @property
    def warnings(self) -> list[str]:
        """The messages of all diagnostics, failures first."""
        return [d.message for d in sorted(self.diagnostics, key=lambda d: not d.is_failure)]

    @property
    def headline(self) -> tuple[str, float | None]:
        """The name and value of the main metric: robust recall, or balanced if a class is rare."""
        if self.attacked_class is not None:
            return "robust_recall", self.robust_recall
        counts = [metrics["examples"] for metrics in self.classes]
        if has_rare_class(np.repeat(np.arange(len(counts)), counts)):
            return "balanced_robust_accuracy", self.balanced_robust_accuracy
        return "robust_accuracy", self.robust_accuracy

    @property
    def is_balanced(self) -> bool:
        """Whether the headline, and so each figure beside it, is a mean over the classes."""
        return self.headline[0].startswith("balanced_")

    def with_diagnostics(self, *diagnostics: Diagnostic) -> "Report":
        """Returns a copy with `diagnostics` appended, without duplicates."""
        combined = tuple(dict.fromkeys(self.diagnostics + diagnostics))
        return dataclasses.replace(self, diagnostics=combined)

    def with_threat_description(self, description: str) -> "Report":
        return dataclasses.replace(self, threat=self.threat | {"description": description})

    def to_dict(self) -> dict[str, Any]:
        content = {"format_version": FORMAT_VERSION, "trusted": self.trusted}
        content |= {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.compare}
        return json.loads(json.dumps(content | {"warnings": self.warnings}, default=vars))

    def save(self, path: str | Path) -> None:
        files.write_json(Path(path), self.to_dict())

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        content = files.parse_versioned_json(Path(path).read_bytes(), FORMAT_VERSION, path)
        content = migrations.upgrade_report(content, add_balanced_metrics)
        content["diagnostics"] = tuple(Diagnostic(**entry) for entry in content["diagnostics"])
        return cls(
            **{f.name: content[f.name] for f in dataclasses.fields(cls) if f.name in content}
        )


def add_balanced_metrics(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a report's `fields` with the metrics that derive from its `classes`."""
    present = [metrics for metrics in fields["classes"] if metrics["examples"]]
    counts = np.array([metrics["examples"] for metrics in present])
    fields = fields | {
        "majority_class_rate": float(counts.max() / counts.sum()) if present else None,
        "intervals": dict(fields["intervals"]),
    }
    for name in ("clean_accuracy", "robust_accuracy", "verified_accuracy"):
        fields[f"balanced_{name}"] = None
        if fields.get(name) is not None:
            accuracies = np.array([metrics[name] for metrics in present])
            interval = compute_interval(np.rint(accuracies * counts), counts)
            fields[f"balanced_{name}"] = float(accuracies.mean())
            fields["intervals"][f"balanced_{name}"] = interval
    return fields


def summarize_report(report: Report) -> SplitMetrics:
    metrics = SplitMetrics(
        clean_accuracy=report.clean_accuracy,
        robust_accuracy=report.robust_accuracy,
        examples=report.examples,
        suite=report.suite,
        attacks=report.attacks,
        verified_accuracy=report.verified_accuracy,
    )
    if report.attacked_class is not None:
        metrics["recall"], metrics["robust_recall"] = report.recall, report.robust_recall
        metrics["false_positive_rate"] = report.false_positive_rate
    return metrics
