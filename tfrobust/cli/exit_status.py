"""The end of `train` and `evaluate`: prints the report, and compares it with a threshold."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from tfrobust.evaluation import Report
from tfrobust.reporting.text import format_percent, render_text
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import ValidatedOptions, define_option


@dataclasses.dataclass(frozen=True)
class ExitStatusOptions(ValidatedOptions):
    """Exit status"""

    min_robust_accuracy: float | None = define_option(
        None,
        "Exit with 1 if the headline figure is below this fraction, or is not trusted. Where a "
        "class is rare, the headline is balanced robust accuracy; with --attacked_class, it is "
        "robust recall.",
        low=0,
        high=1,
    )


def run_with_threshold(command: Callable[..., Report], options: dict[str, Any]) -> int:
    threshold = ExitStatusOptions(options.pop("min_robust_accuracy", None)).min_robust_accuracy
    if threshold is not None and options.get("attacks") == "none":
        raise InputError("--min_robust_accuracy needs an attack. Remove --attacks=none.")
    report = command(**options)
    print(render_text(report))
    metric, value = report.headline
    if threshold is None:
        return 0
    if report.pool_estimate is not None:
        value = report.pool_estimate["robust_accuracy"]
    if value is None:
        cause = "the data has no labels"
    elif value < threshold:
        cause = f"{metric.replace('_', ' ')} is {format_percent(value)}"
    elif not report.trusted:
        cause = "the result is not trusted"
    else:
        return 0
    print(f"tfrobust: --min_robust_accuracy={threshold:g} is not met: {cause}.", file=sys.stderr)
    return 1
