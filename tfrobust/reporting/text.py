"""A report as text for the terminal. The page uses the same sentences."""

import textwrap
from collections.abc import Mapping
from typing import Any

from tfrobust.evaluation.report import Report, SplitMetrics, summarize_report
from tfrobust.evaluation.suites import COMPLETE_SUITES
from tfrobust.reporting import advice, audit
from tfrobust.reporting.comparison import format_comparison
from tfrobust.utils.errors import format_names


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def get_attacked_metric(report: Report) -> str:
    """Returns the name of the figure that the examples under the adversary's control give."""
    if report.clean_accuracy is None:
        return "stability"
    return "accuracy" if report.recall is None else "recall"


def _get_plain_metrics(report: Report) -> dict[str, SplitMetrics]:
    if (plain := report.plain_baseline) is None:
        return {}
    metrics: Any = dict(plain)
    if report.is_balanced:
        metrics |= {
            name: metrics[f"balanced_{name}"] for name in ("clean_accuracy", "robust_accuracy")
        }
    return {"no defence" + (", balanced" if report.is_balanced else ""): metrics}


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
        **_get_plain_metrics(report),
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
    elif report.query_budget:
        attack = f"a budget of {report.query_budget:,} queries each"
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
    sentence = sentence.rstrip()
    if changes := advice.list_costly_changes(report):
        listing = ", ".join(f"{point['name']} {point['accuracy']:.1%}" for point in changes)
        sentence += f" Mild ordinary changes leave less than the attack does: {listing}."
    return ("" if report.trusted else "NOT TRUSTED: ") + sentence


def format_plain_baseline(report: Report) -> str:
    """Returns what the defence gained under attack, and what it cost without one."""
    if (plain := report.plain_baseline) is None:
        return ""
    names = "clean_accuracy", "robust_accuracy"
    if report.attacked_class is not None:
        names = "recall", "robust_recall"
    elif report.is_balanced:
        names = "balanced_clean_accuracy", "balanced_robust_accuracy"
    sentence = (
        f"The model with no defence is {plain['name']}, from the same labels; "
        f"{plain['attacked_examples']:,} of its correct predictions were attacked."
    )
    pairs: list[tuple[Any, Any]] = [(getattr(report, name), plain.get(name)) for name in names]
    if any(None in pair for pair in pairs):
        return sentence
    clean, robust = (f"{100 * (own - other):+.1f}" for own, other in pairs)
    sentence += f" Against it, this model has {robust} points under attack, and {clean} without."
    if report.attacked_class is not None:
        sentence += " Its threshold was set on the test examples, which favors it."
    return sentence


def format_scores(report: Report) -> str:
    """Returns how well the scores rank the examples, and how well they are calibrated."""
    sentences, plain_auc = [], report.plain_baseline and report.plain_baseline["auc"]
    if report.auc is not None:
        suffix = f", and {plain_auc:.3f} with no defence" if plain_auc else ""
        sentences.append(f"The AUC is {report.auc:.3f}{suffix}.")
    if report.calibration_error is not None:
        kind = "calibrated probabilities" if report.is_calibrated else "scores"
        sentences.append(
            f"The {kind} differ from the observed frequencies by "
            f"{100 * report.calibration_error:.1f} points on average (the calibration error)."
        )
    if report.training and "outlier_rate" in report.training:
        sentences.append(f"{report.training['outlier_rate']:.1%} are flagged as outliers.")
    return " ".join(sentences)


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
    if report.queries:
        sentences.append(f"The model was queried on {report.queries:,} inputs in all.")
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
    lines += filter(None, [format_plain_baseline(report), format_scores(report)])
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
