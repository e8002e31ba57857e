"""The figures of the clean predictions that need scores: ranking, calibration and thresholds."""

import dataclasses

import numpy as np
from scipy import special, stats

from tfrobust.evaluation.attack_runner import AttackRunner
from tfrobust.evaluation.report import ReliabilityBin, Report, ThresholdPoint
from tfrobust.networks.calibration import Calibration

_BIN_COUNT = 10
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
_MAX_CONFUSION_CLASSES = 200


def compute_log_probabilities(
    runner: AttackRunner, calibration: Calibration | None = None
) -> np.ndarray:
    """Returns those of the clean inputs, in float64, where saturated scores are still ranked."""
    classifier, logits = runner.context.engine.classifier, runner.clean_logits.astype(float)
    if classifier.capabilities.scores == "own":
        chunks = map(runner.threat.convert_inputs, runner.x.iter_chunks())
        logits = np.concatenate([classifier.compute_log_probabilities(x.numpy()) for x in chunks])
    logits = np.nan_to_num(logits, posinf=1e30, neginf=-1e30)
    return special.log_softmax(calibration.transform_logits(logits) if calibration else logits, 1)


def compute_auc(
    log_probabilities: np.ndarray, labels: np.ndarray, class_index: int | None = None
) -> float | None:
    """Returns the AUC of one class against all others, or its mean over the classes in `labels`."""
    scores, labels = log_probabilities[labels >= 0], labels[labels >= 0]
    if scores.shape[1] == 2:
        scores = scores - scores[:, ::-1]
    classes, counts = np.unique(labels, return_counts=True)
    if len(classes) < 2 or class_index not in (None, *classes):
        return None
    ranks = stats.rankdata(scores[:, classes], axis=0)
    rank_sums = np.sum(ranks, 0, where=labels[:, None] == classes)
    areas = (rank_sums - counts * (counts + 1) / 2) / (counts * (len(labels) - counts))
    return float(areas.mean() if class_index is None else areas[classes == class_index][0])


def _compute_bins(probabilities: np.ndarray, outcomes: np.ndarray) -> list[ReliabilityBin]:
    indices = np.minimum(probabilities * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    return [
        ReliabilityBin(
            probability=float(probabilities[mask].mean()),
            frequency=float(outcomes[mask].mean()),
            examples=int(mask.sum()),
        )
        for mask in indices == np.unique(indices)[:, None]
    ]


def _compute_thresholds(probabilities: np.ndarray, is_positive: np.ndarray) -> list[ThresholdPoint]:
    if is_positive.all() or not is_positive.any():
        return []
    return [
        ThresholdPoint(
            probability=threshold,
            recall=float(is_flagged[is_positive].mean()),
            precision=float(is_positive[is_flagged].mean()),
            false_positive_rate=float(is_flagged[~is_positive].mean()),
        )
        for threshold in _THRESHOLDS
        if (is_flagged := probabilities >= threshold).any()
    ]


def add_score_metrics(
    report: Report, runner: AttackRunner, labels: np.ndarray, calibration: Calibration | None
) -> Report:
    """Adds the confusion matrix and, unless the model returns only labels, the other figures.

    The positive class is the attacked one, or else the rarer of two. Its probability is the one
    that is checked for calibration; without a positive class, that of the prediction is.
    """
    mask, names = (labels >= 0) & (runner.predictions >= 0), [c["name"] for c in report.classes]
    if not mask.any():
        return report
    labels, predictions = labels[mask], runner.predictions[mask]
    if len(names) <= _MAX_CONFUSION_CLASSES:
        counts = np.bincount(labels * len(names) + predictions, minlength=len(names) ** 2)
        matrix = counts.reshape(len(names), -1).tolist()
        report = dataclasses.replace(report, confusion_matrix=matrix)
    if runner.context.engine.capabilities.scores == "none":
        return report

    positive = None if report.attacked_class is None else names.index(report.attacked_class)
    if positive is None and len(names) == 2:
        positive = int(labels.mean() <= 0.5)
    log_probabilities = compute_log_probabilities(runner, calibration)[mask]
    probabilities, rows = np.exp(log_probabilities), np.arange(len(labels))
    checked_classes = predictions if positive is None else positive
    checked, outcomes = probabilities[rows, checked_classes], labels == checked_classes
    bins = _compute_bins(checked, outcomes)
    total_error = sum(b["examples"] * abs(b["probability"] - b["frequency"]) for b in bins)
    squared_errors = np.square(probabilities).sum(1) - 2 * probabilities[rows, labels] + 1
    return dataclasses.replace(
        report,
        auc=compute_auc(log_probabilities, labels, positive),
        brier_score=float(squared_errors.mean() / (2 if len(names) == 2 else 1)),
        calibration_error=total_error / len(labels),
        is_calibrated=calibration is not None,
        reliability=bins,
        positive_class=None if positive is None else names[positive],
        thresholds=[] if positive is None else _compute_thresholds(checked, outcomes),
    )
