"""A report as text for the terminal. The page uses the same sentences."""

import textwrap
from collections.abc import Mapping
from typing import Any

from tfrobust.evaluation.report import Report, SplitMetrics, summarize_report
from tfrobust.evaluation.suites import COMPLETE_SUITES
from tfrobust.reporting import audit
from tfrobust.reporting.comparison import format_comparison
from tfrobust.utils.errors import format_names


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def get_split_metrics(report: Report) -> dict[str, SplitMetrics]:
    """Returns the rows of the accuracy table: the scored split and, after training, the others."""
    name = report.split or "test"
    training: Mapping[str, Any] = report.training or {}
    metrics = summarize_report(report)
    balanced = metrics | {
        "clean_accuracy": report.balanced_clean_accuracy,
        "robust_accuracy": report.balanced_robust_accuracy,
        "verified_accuracy": report.balanced_verified_accuracy,
    }
    rows = {
        f"{name}, balanced": balanced if report.is_balanced else None,
        f"{name}, not in the pool" if "transductive" in training else name: metrics,
        f"{name}, in the pool": training.get("transductive"),
        "training data": training.get("train"),
        f"{name}, labels only (pgd)": training.get("baseline"),
    }
    return {name: row for name, row in rows.items() if row is not None}


def get_split_columns(report: Report) -> dict[str, str]:
    """Returns the title of each column of the accuracy table, by its key in `SplitMetrics`."""
    if report.attacked_class is None:
        names = ["clean", "robust", *(["verified"] if report.verified_accuracy else [])]
        return {f"{name}_accuracy": name for name in names}
    return {
        "recall": "recall",
        "robust_recall": "robust recall",
        "false_positive_rate": "false positives",
    }


def format_headline(report: Report) -> str:
    """Returns the result with every qualification that it needs, and the audit's figure."""
    if report.stability is None:
        return f"Clean accuracy is {format_percent(report.clean_accuracy)}; no attack was run."
    metric, value = report.headline
    if value is None:
        metric, value = "stability", report.stability
    attack = "attack"
    if report.suite not in COMPLETE_SUITES:
        attack = ", ".join(record["name"] for record in report.attacks) + " alone"
    percent, count = format_percent(value), f"{report.examples:,} examples"
    if report.attacked_class is not None:
        count = f"{report.attacked_examples:,} examples of {report.attacked_class}"
    if report.group_count is not None:
        count += f" in {report.group_count:,} groups"
    sentence = {
        "robust_recall": f"{percent} of {count} stayed detected under {attack}",
        "stability": f"{percent} of {count} kept their prediction under {attack}",
        "robust_accuracy": f"{percent} of {count} stayed correctly classified under {attack}",
        "balanced_robust_accuracy": f"Balanced robust accuracy, the mean over the classes since "
        f"one is rare, is {percent} on {count} under {attack}",
    }[metric]
    low, high = map(format_percent, report.intervals[metric])
    sentence += f" (95% interval {low} to {high}). {audit.format_single_edit_accuracy(report)}"
    if estimate := report.pool_estimate:
        low, high = map(format_percent, estimate["interval"])
        sentence = (
            f"Robust accuracy is {format_percent(estimate['robust_accuracy'])} (95% interval {low} "
            f"to {high}), estimated from {report.examples:,} labeled and "
            f"{estimate['unlabeled_examples']:,} unlabeled held-out examples. Counted directly, "
            f"{sentence}"
        )
    return ("" if report.trusted else "NOT TRUSTED: ") + sentence.rstrip()


def format_context(report: Report) -> str:
    """Returns the majority-class baseline, the verified accuracy and what was scored."""
    sentences = audit.format_detection(report)
    if report.majority_class_rate is not None and report.attacked_class is None:
        baseline = format_percent(report.majority_class_rate)
        if report.is_balanced:
            class_count = sum(metrics["examples"] > 0 for metrics in report.classes)
            baseline += f", or {format_percent(1 / class_count)} balanced"
        sentences.append(f"Always predicting the majority class scores {baseline}.")
    kind = "balanced verified" if report.is_balanced else "verified"
    if verified := getattr(report, f"{kind} accuracy".replace(" ", "_")):
        percent = format_percent(verified)
        sentences.append(f"Bounds prove {percent} robust against every attack ({kind} accuracy).")
    elif report.unsupported_layer is not None:
        sentences.append(f"Nothing is verified: bounds do not support {report.unsupported_layer}.")
    absent_names = [metrics["name"] for metrics in report.classes if not metrics["examples"]]
    if absent_names and report.clean_accuracy is not None and report.attacked_class is None:
        sentences.append(f"No scored example has the class {format_names(absent_names, 5)}.")
    if report.split is not None:
        sentences.append(f"Scored split: {report.split}.")
    if report.excluded_examples:
        sentences.append(f"Excluded as training examples or copies: {report.excluded_examples:,}.")
    return " ".join(sentences)


def format_threat(report: Report) -> str:
    threat = report.threat
    return threat.get("description", f"{threat['norm']} radius {threat['epsilon']:g}")


def render_text(report: Report) -> str:
    lines = [f"{format_threat(report)}; {report.suite_title}", ""]
    rows = get_split_metrics(report)
    width = max(26, *(len(name) + 1 for name in rows))
    if report.clean_accuracy is not None:
        columns = get_split_columns(report)
        titles = [*columns.values(), "examples"]
        table = {"": titles} | {
            name: [*(format_percent(row.get(key)) for key in columns), f"{row['examples']:,}"]  # type: ignore[arg-type]
            for name, row in rows.items()
        }
        widths = [max(len(title) + 2, 9) for title in titles]
        lines += [
            f"{name:{width}}" + "".join(map(str.rjust, table[name], widths)) for name in table
        ]
    metrics: list[tuple[str, float | None]] = [
        *((f"under {a['name']}", a["robust_accuracy"]) for a in report.attacks if a["alone"]),
        ("balanced over classes", None if report.is_balanced else report.balanced_robust_accuracy),
        ("defence success rate", report.defence_success_rate),
        ("stability", report.stability),
        ("under a single edit, balanced", report.balanced_single_edit_accuracy)
        if report.is_balanced
        else ("under a single edit", report.single_edit_accuracy),
    ]
    for point in report.certified["curve"][::2] if report.certified else ():
        metrics.append((f"certified at L2 {point['radius']:g}", point["accuracy"]))
    lines += [f"{name:{width + 9}}{format_percent(v):>9}" for name, v in metrics if v is not None]
    lines += ["", *filter(None, [format_headline(report), format_context(report)])]
    lines += audit.format_audit(report)[1:]
    lines += [sentence for remark in report.remarks.values() for sentence in remark["sentences"]]
    lines.append("Trusted: " + ("yes" if report.trusted else "NO"))
    lines += [
        textwrap.fill(
            warning,
            100,
            initial_indent="- ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        for warning in report.warnings
    ]
    lines += [
        textwrap.fill(s, 100, subsequent_indent="  ") for s in format_comparison(report.comparison)
    ]
    return "\n".join(lines)
