"""A comparison with a baseline model, as sentences for the terminal and the page."""

from tfrobust.evaluation.comparison import Comparison, PairedDifference
from tfrobust.utils.errors import format_names

_SIGNIFICANCE_LEVEL, _MAX_INPUT_COUNT = 0.05, 8


def _format_difference(entry: PairedDifference) -> str:
    name = entry["metric"].replace("_", " ").capitalize()
    name += "" if entry["class_name"] is None else f" of the class {entry['class_name']}"
    difference, low, high = (f"{100 * v:+.1f}" for v in (entry["difference"], *entry["interval"]))
    verdict = "significant" if entry["p_value"] < _SIGNIFICANCE_LEVEL else "not significant"
    return (
        f"{name}: {entry['model']:.1%} against {entry['baseline']:.1%}, {difference} points (95% "
        f"interval {low} to {high}). Of {entry['examples']:,} examples, {entry['gained']:,} gained "
        f"and {entry['lost']:,} lost: {verdict} (paired test, p = {entry['p_value']:.2g})."
    )


def _describe_method(comparison: Comparison) -> list[str]:
    sentences = []
    if "false_positive_rate" in comparison:
        rate, count = comparison["false_positive_rate"], comparison["negative_examples"]
        sentences.append(
            f"Both are compared at a false-positive rate of {100 * rate:g}%, with thresholds set "
            f"on the {count:,} evaluated examples of other classes."
        )
        if rate * count < 1:
            sentences.append(f"They are too few for that rate; expect {1 / (count + 1):.1%}.")
    if "groups" in comparison:
        sentences.append(f"The intervals and tests count {comparison['groups']:,} groups.")
    return sentences


def format_comparison(comparison: Comparison | None) -> list[str]:
    if comparison is None:
        return []
    caveat = "" if comparison["baseline_trusted"] else ", whose evaluation is NOT TRUSTED"
    differences = sorted(comparison["differences"], key=lambda d: "balanced" not in d["metric"])
    changes = {"Gained": comparison["gained_inputs"], "Lost": comparison["lost_inputs"]}
    return [
        f"Compared with {comparison['baseline_model']} on the same examples{caveat}:",
        *_describe_method(comparison),
        *map(_format_difference, differences),
        *(
            f"{name} (see examples.csv): {format_names(inputs, _MAX_INPUT_COUNT)}."
            for name, inputs in changes.items()
            if inputs
        ),
    ]
