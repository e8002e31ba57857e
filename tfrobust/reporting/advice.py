"""What to do next, as sentences that follow from a report's own figures."""

from collections.abc import Iterator

from tfrobust.evaluation.report import CorruptionPoint, Report

_MAX_INTERVAL_WIDTH = 0.1
_MIN_TEACHER_ACCURACY, _MAX_STUDENT_GAP, _MAX_TRAINING_GAP = 0.9, 0.03, 0.1
_MAX_CALIBRATION_ERROR, _MIN_CALIBRATION_COUNT = 0.05, 300
_MAX_CLASS_GAP, _MIN_CLASS_COUNT = 0.2, 20


def list_costly_changes(report: Report) -> list[CorruptionPoint]:
    """Returns the mild ordinary changes that cost more than the attack, the worst first."""
    figures = report.robust_accuracy, report.robust_recall, report.stability
    robust = next((figure for figure in figures if figure is not None), 0.0)
    mild = [p for p in report.corruptions if p["severity"] == 1 and p["accuracy"] < robust]
    return sorted(mild, key=lambda point: point["accuracy"])


def _advise_on_test_size(report: Report) -> Iterator[str]:
    interval = report.intervals.get(report.headline[0])
    low, high = report.pool_estimate["interval"] if report.pool_estimate else interval or (0, 0)
    if high - low > _MAX_INTERVAL_WIDTH:
        count = report.group_count or report.attacked_examples or report.examples
        unit = "groups" if report.group_count else "examples"
        unit += f" of {report.attacked_class}" if report.attacked_class else ""
        yield (
            f"Label more test examples. The headline's interval is {100 * (high - low):.0f} points "
            f"wide; about {count * ((high - low) / _MAX_INTERVAL_WIDTH) ** 2:,.0f} {unit} would "
            f"narrow it to {100 * _MAX_INTERVAL_WIDTH:.0f}."
        )


def _advise_on_training(report: Report) -> Iterator[str]:
    if (plain := report.plain_baseline) is None or (training := report.training) is None:
        return
    if report.attacked_class is not None:
        metric, reference, own = "recall", plain.get("recall"), report.recall
    elif report.is_balanced:
        metric, reference = "balanced accuracy", plain["balanced_clean_accuracy"]
        own = report.balanced_clean_accuracy
    else:
        metric, reference, own = "accuracy", plain["clean_accuracy"], report.clean_accuracy
    if reference is None or own is None:
        return
    if max(reference, own) < _MIN_TEACHER_ACCURACY:
        yield (
            f"Label more training examples. Without any defence, {plain['name']} has a clean "
            f"{metric} of only {reference:.1%} on your {training['labels']:,} labels, and a robust "
            "model cannot do much better. The command suggest, with --model, chooses the examples."
        )
    if reference - own > _MAX_STUDENT_GAP:
        remedy = "Raise --steps, or lower --epsilon."
        if (training["train"]["clean_accuracy"] or 0) - (
            report.clean_accuracy or 0
        ) > _MAX_TRAINING_GAP or not training["unlabeled"]:
            remedy = "Add unlabeled data."
        elif report.attacked_class is not None:
            remedy = "Raise --steps, or add labels of the other classes for a tighter threshold."
        yield (
            f"{remedy} The model's clean {metric} is {100 * (reference - own):.0f} points below "
            f"that of {plain['name']}."
        )


def _advise_on_failures(report: Report) -> Iterator[str]:
    accuracies = {
        metrics["name"]: metrics["robust_accuracy"]
        for metrics in report.classes
        if metrics["examples"] >= _MIN_CLASS_COUNT and metrics["robust_accuracy"] is not None
    }
    if accuracies and report.balanced_robust_accuracy is not None:
        name = min(accuracies, key=accuracies.__getitem__)
        if accuracies[name] < report.balanced_robust_accuracy - _MAX_CLASS_GAP:
            yield (
                f"Check the labels of the class {name}, and add more. Its robust accuracy is "
                f"{accuracies[name]:.1%}, and the mean over the classes is "
                f"{report.balanced_robust_accuracy:.1%}."
            )
    if changes := list_costly_changes(report):
        names = ", ".join(point["name"] for point in changes)
        yield f"Keep these constant in deployment, or train on images that vary in them: {names}."
    error = report.calibration_error or 0
    if error > _MAX_CALIBRATION_ERROR and report.examples >= _MIN_CALIBRATION_COUNT:
        remedy = " Train with more --validation labels." if report.is_calibrated else ""
        yield f"Do not read scores as probabilities: their mean error is {error:.0%}.{remedy}"


def list_advice(report: Report) -> list[str]:
    """Returns the advice, the most urgent first."""
    if not report.trusted:
        return ["Resolve the failed checks at the top, and run the command again."]
    parts = _advise_on_test_size, _advise_on_training, _advise_on_failures
    return [sentence for advise in parts for sentence in advise(report)]
