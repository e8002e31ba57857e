"""`report.html`: one self-contained page, without absolute paths."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tfrobust.evaluation import Report
from tfrobust.reporting import advice, audit, plots, text
from tfrobust.reporting.comparison import format_comparison
from tfrobust.reporting.templates import TEMPLATES

_MAX_EXAMPLE_COUNT, _MAX_COLUMN_COUNT, _MAX_BAR_COUNT = 8, 6, 15
_MAX_MATRIX_CLASSES, _MIN_BIN_COUNT = 20, 5
# The directory part of an absolute POSIX or Windows path without spaces.
_DIRECTORY_PATTERN = re.compile(
    r"""(?<![^\s'"=,(])(?:[A-Za-z]:|~)?[/\\]+(?:\S*[/\\])?(?=[^\s/\\])"""
)
TEMPLATES.filters["percent"] = text.format_percent


def render_page(
    report: Report,
    command: str,
    flags: Mapping[str, str],
    feature_names: Sequence[str] | None,
    show_examples: bool,
) -> str:
    """Returns the page. It holds input images or rows only if `show_examples` is true."""
    arguments = [
        shlex.quote(f"--{name}={_strip_directories(value, [value])}")
        for name, value in flags.items()
    ]
    return TEMPLATES.get_template("report.html").render(
        report=report,
        headline=text.format_headline(report),
        context=text.format_context(report),
        threat=text.format_threat(report),
        warnings=[_strip_directories(warning, flags.values()) for warning in report.warnings],
        comparison=[
            _strip_directories(s, flags.values()) for s in format_comparison(report.comparison)
        ],
        splits=text.get_split_metrics(report),
        split_columns=text.get_split_columns(report),
        plain=text.format_plain_baseline(report),
        scores=text.format_scores(report),
        score_plots=_plot_scores(report),
        confusions=_list_confusions(report),
        attacked_metric=text.get_attacked_metric(report),
        costly_changes=advice.list_costly_changes(report),
        advice=advice.list_advice(report),
        audit=audit.format_audit(report),
        sensitivity_plots=_plot_sensitivity(report),
        curves=_plot_curves(report),
        examples=_describe_examples(report, feature_names) if show_examples else [],
        training_curves=_plot_training_curves(report),
        command=["tfrobust", command, *arguments],
    )


def _strip_directories(message: str, flag_values: Iterable[str]) -> str:
    """Shortens absolute paths. Known directories are removed first, as they may contain spaces."""
    directories = [Path(value).parent for value in flag_values] + [Path.cwd(), Path.home()]
    for directory in sorted(directories, key=lambda path: -len(path.parts)):
        if directory.is_absolute() and directory.name:
            message = re.sub(rf"(?<![\w./\\]){re.escape(f'{directory}{os.sep}')}", "", message)
    return _DIRECTORY_PATTERN.sub("", message)


def _describe_examples(
    report: Report, feature_names: Sequence[str] | None
) -> list[dict[str, object]]:
    verdicts, examples = report.verdicts, []
    if verdicts is None:
        return []
    indices = np.setdiff1d(list(verdicts.adversarial_examples), np.where(verdicts.misclassified))
    for index in indices[:_MAX_EXAMPLE_COUNT].tolist():
        x = verdicts.read_inputs(np.array([index]))[0]
        x_adv, adversarial_prediction = verdicts.adversarial_examples[index]
        delta = x_adv - x
        before, after = (
            report.classes[k]["name"] if k >= 0 else "NaN"
            for k in (verdicts.predictions[index], adversarial_prediction)
        )
        example: dict[str, object] = {"number": index + 1, "before": before, "after": after}
        if x.ndim == 3:
            low, high = min(x.min(), x_adv.min(), 0), max(x.max(), x_adv.max(), 1)
            magnitude = np.abs(delta).max()
            views = (x, low, high), (delta, -magnitude, magnitude), (x_adv, low, high)
            example["images"] = [plots.encode_image(*view) for view in views]
        elif feature_names is not None:
            magnitudes = np.abs(delta) / np.maximum(report.threat["scale"], 1e-30)
            order = np.argsort(-magnitudes.round(4), kind="stable")[: np.count_nonzero(delta)]
            changes = [(feature_names[k], x[k], x_adv[k]) for k in order[:_MAX_COLUMN_COUNT]]
            example |= {"changes": changes, "omitted_count": len(order) - len(changes)}
        examples.append(example)
    return examples


def _plot_sensitivity(report: Report) -> list[tuple[str, str]]:
    entries = [entry for entry in report.column_sensitivity[:_MAX_BAR_COUNT] if entry["flip_rate"]]
    if not entries:
        return []
    names, rates = [e["column"] for e in entries], [e["flip_rate"] for e in entries]
    caption = "Correct predictions that one edit flips, for the most sensitive columns"
    return [(caption, plots.plot_bars(names, rates, "flip rate"))]


def _plot_detection_curve(report: Report) -> tuple[str, str]:
    points, own_rate = report.detection_curve, report.false_positive_rate
    series = {"clean": [(point["false_positive_rate"], point["recall"]) for point in points]}
    if attacked := [
        (point["false_positive_rate"], point["robust_recall"])
        for point in points
        if point["robust_recall"] is not None
    ]:
        series["attacked"] = attacked
    url = plots.plot_lines(
        series, "false-positive rate", "recall", log_x=True, marked_x=own_rate or None
    )
    return "Recall at other thresholds" + "; the model's own is dotted" * bool(own_rate), url


def _plot_scores(report: Report) -> list[tuple[str, str]]:
    figures = [_plot_detection_curve(report)] if report.detection_curve else []
    bins = [entry for entry in report.reliability if entry["examples"] >= _MIN_BIN_COUNT]
    if bins:
        kind = "calibrated probability" if report.is_calibrated else "score"
        url = plots.plot_reliability(
            [(entry["probability"], entry["frequency"], entry["examples"]) for entry in bins], kind
        )
        outcome = report.positive_class or "a correct prediction"
        caption = f"How often {outcome} occurs at each {kind}. Larger points have more examples."
        figures.append((caption, url))
    return figures


def _list_confusions(report: Report) -> list[tuple[str, str, int]] | None:
    """Returns the most frequent errors, or None if the whole matrix fits the page."""
    if len(report.confusion_matrix or ()) <= _MAX_MATRIX_CLASSES:
        return None
    names = [metrics["name"] for metrics in report.classes]
    errors = np.array(report.confusion_matrix) * ~np.eye(len(names), dtype=bool)
    cells = sorted(np.argwhere(errors).tolist(), key=lambda cell: -errors[*cell])[:_MAX_BAR_COUNT]
    return [(names[row], names[column], errors[row, column]) for row, column in cells]


def _plot_curves(report: Report) -> list[tuple[str, str]]:
    """Returns the caption and the data URL of each plot."""
    figures, attacked_metric = [], text.get_attacked_metric(report)
    metric = "stability" if report.clean_accuracy is None else "accuracy"
    if len(report.radius_curve) > 1:
        series = {"": [(point["radius"], point["accuracy"]) for point in report.radius_curve]}
        url = plots.plot_lines(series, "radius", attacked_metric, marked_x=report.threat["epsilon"])
        figures.append((f"{attacked_metric.capitalize()} against the radius", url))
    if report.wasserstein:
        series = {"": [(1 / point["gamma"], point["accuracy"]) for point in report.wasserstein]}
        caption = f"Under the Wasserstein attack, on {report.wasserstein[0]['examples']:,} examples"
        figures.append((caption, plots.plot_lines(series, "1/γ", attacked_metric, log_x=True)))
    if report.certified:
        series = {"": [(point["radius"], point["accuracy"]) for point in report.certified["curve"]]}
        caption = f"Certified for the model smoothed by noise of σ = {report.certified['sigma']:g}"
        figures.append((caption, plots.plot_lines(series, "L2 radius", f"certified {metric}")))
    return figures


def _plot_training_curves(report: Report) -> list[tuple[str, str]]:
    figures = []
    groups = {"progress": ("validation", "labeled", "unlabeled"), "loss": ("loss",)}
    for stage in report.training["stages"] if report.training else []:
        history = stage["history"]
        for title, prefixes in groups.items() if history else ():
            series = {
                name.replace("/", ": ").replace("_", " "): [
                    (entry["step"], entry[name]) for entry in history if name in entry
                ]
                for name in history[-1]
                if name.startswith(prefixes)
            }
            url = plots.plot_lines(series, "step", "", is_fraction=title == "progress")
            figures.append((f"{stage['name']}: {title}", url))
    return figures
