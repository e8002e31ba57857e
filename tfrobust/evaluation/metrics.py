"""The metrics of a report, computed from the per-example verdicts."""

from typing import Any

import numpy as np

from tfrobust.evaluation.attack_runner import RoundResult
from tfrobust.evaluation.intervals import compute_interval
from tfrobust.evaluation.report import (
    AttackRecord,
    ClassMetrics,
    Decomposition,
    ThreatRecord,
    Verdicts,
    add_balanced_metrics,
)
from tfrobust.threats import Ball


def get_scored_examples(predictions: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the mask of correct examples, and the denominator of accuracy.

    Without any label, every prediction counts as correct, so accuracy equals stability.
    """
    labeled = labels >= 0
    if not labeled.any():
        return ~labeled, len(labels)
    return labeled & (predictions == labels), int(labeled.sum())


def compute_metrics(
    verdicts: Verdicts, results: list[RoundResult], classes: list[str]
) -> dict[str, Any]:
    """Returns the fields of `Report` that derive from the verdicts."""
    labeled, was_attacked = verdicts.labels >= 0, bool(results)
    masks = {
        "clean_accuracy": verdicts.clean[labeled],
        "robust_accuracy": verdicts.robust[labeled] if was_attacked else np.empty(0),
        "verified_accuracy": np.empty(0) if verdicts.proved is None else verdicts.verified[labeled],
        "stability": verdicts.stable if was_attacked else np.empty(0),
    }
    rates = {name: float(mask.mean()) for name, mask in masks.items() if len(mask)}
    fields: dict[str, Any] = {name: rates.get(name) for name in masks} | {
        "intervals": {k: compute_interval(masks[k].sum(), len(masks[k])) for k in rates},
        "examples": get_scored_examples(verdicts.predictions, verdicts.labels)[1],
        "attacks": _describe_attacks(verdicts, results),
        "classes": _compute_class_metrics(verdicts, classes, was_attacked),
        "defence_success_rate": None,
        "decomposition": None,
    }
    if "robust_accuracy" in rates:
        clean, robust = rates["clean_accuracy"], rates["robust_accuracy"]
        instability = float(1 - verdicts.stable[labeled].mean())
        fields["defence_success_rate"] = robust / clean if clean else None
        fields["decomposition"] = Decomposition(
            robust_error=1 - robust,
            instability=instability,
            clean_error=1 - clean,
            bound=instability + 1 - clean,
        )
    return add_balanced_metrics(fields)


def _describe_attacks(verdicts: Verdicts, results: list[RoundResult]) -> list[AttackRecord]:
    correct, total = get_scored_examples(verdicts.predictions, verdicts.labels)
    return [
        AttackRecord(
            name=round_.name,
            settings=round_.get_settings(),
            attacked=attacked_count,
            broken=int(np.sum(success & correct)),
            alone=round_.attacks_all_examples,
            robust_accuracy=float(
                np.sum(correct & (~success if round_.attacks_all_examples else stable)) / total
            ),
        )
        for round_, attacked_count, success, stable in results
    ]


def _compute_class_metrics(
    verdicts: Verdicts, classes: list[str], was_attacked: bool
) -> list[ClassMetrics]:
    def count_by_class(indices: np.ndarray) -> list[int]:
        return np.bincount(indices[indices >= 0], minlength=len(classes)).tolist()

    labels = verdicts.labels
    masks = verdicts.clean, verdicts.robust, verdicts.verified
    subsets = labels, verdicts.predictions, *(labels[mask] for mask in masks)
    subsets += (verdicts.predictions[labels >= 0],)
    return [
        ClassMetrics(
            name=name,
            examples=count,
            predicted=predicted,
            clean_accuracy=clean / count if count else None,
            robust_accuracy=robust / count if count and was_attacked else None,
            verified_accuracy=verified / count if count and verdicts.proved is not None else None,
            precision=clean / labeled_predicted if labeled_predicted else None,
        )
        for name, count, predicted, clean, robust, verified, labeled_predicted in zip(
            classes, *map(count_by_class, subsets), strict=True
        )
    ]


def describe_threat(threat: Ball) -> ThreatRecord:
    low, high, scale = (np.where(np.isfinite(v), v, np.array(None)).tolist() for v in threat.limits)
    return ThreatRecord(norm=threat.norm, epsilon=threat.radius, bounds=[low, high], scale=scale)
