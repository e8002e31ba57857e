"""The single-edit audit and a detector's rates, as sentences for the terminal and the page."""

import shlex

from tfrobust.evaluation import Report
from tfrobust.utils.errors import format_names

_MAX_COLUMN_COUNT = 5


def _format_rate(report: Report, metric: str) -> str:
    low, high = report.intervals[metric]
    return f"{getattr(report, metric):.1%} (95% interval {low:.1%} to {high:.1%})"


def format_single_edit_accuracy(report: Report) -> str:
    """Returns the audit's figure in the headline's metric, or "" if the report lacks that."""
    value, metric = report.single_edit_accuracy, "recall" if report.attacked_class else "accuracy"
    if report.is_balanced:
        value, metric = report.balanced_single_edit_accuracy, "balanced accuracy"
    if value is None:
        return ""
    metric = "stability" if report.headline[1] is None else metric
    extent = "its range" + (" in the scored rows" if report.single_edit_ranges_from_data else "")
    return f"When any one mutable column takes any value of {extent}, {metric} is {value:.1%}."


def format_audit(report: Report) -> list[str]:
    """Returns the worst columns, those that the radius cannot change, and the flags to train."""
    if report.single_edit_accuracy is None:
        return []
    title, metric = "Single-edit accuracy", "single_edit_accuracy"
    if report.is_balanced and report.balanced_single_edit_accuracy is not None:
        title, metric = "Balanced single-edit accuracy", "balanced_single_edit_accuracy"
    sentences = [
        f"{title} is {_format_rate(report, metric)}, on {report.single_edit_examples:,} examples."
    ]
    worst = [entry for entry in report.column_sensitivity[:_MAX_COLUMN_COUNT] if entry["flip_rate"]]
    if worst:
        rates = ", ".join(f"{entry['column']} {entry['flip_rate']:.1%}" for entry in worst)
        sentences.append(f"Correct predictions that one edit of a column flips: {rates}.")
    if names := report.immovable_columns:
        sentences.append(
            f"The radius is less than one valid step of {len(names)} mutable "
            f"column{'s' * (len(names) > 1)}, so the robust figure covers no real change of "
            f"{format_names(names, 8)}."
        )
    if worst and report.threat["norm"] != "l0":
        columns = shlex.quote("--mutable_columns=" + ",".join(e["column"] for e in worst))
        sentences.append(
            "To train against the worst columns (without the last flag, against all mutable ones): "
            f"--norm=l0 --epsilon=1 {columns}"
        )
    return sentences


def format_detection(report: Report) -> list[str]:
    """Returns a detector's rates without an attack."""
    titles = {"recall": "Recall", "false_positive_rate": "The false-positive rate"}
    sentences = [
        f"{title} without an attack is {_format_rate(report, metric)}."
        for metric, title in titles.items()
        if getattr(report, metric) is not None
    ]
    if report.average_precision is not None:
        sentences.append(f"Average precision is {report.average_precision:.3f}.")
    if report.verified_recall:
        sentences.append(f"Bounds prove a robust recall of {report.verified_recall:.1%}.")
    return sentences
