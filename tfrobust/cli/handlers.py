"""For each command, a call of its public function, and the printing of the result."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tfrobust
from tfrobust.reporting import labeling, spreadsheet, sweep, text
from tfrobust.utils import outputs
from tfrobust.utils.errors import InputError, RunError, format_names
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


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """Output"""

    out: str | None = define_option(None, "The CSV file to write. Default: standard output.")


def _print_report(
    command: Callable[..., tfrobust.Report], min_robust_accuracy: float | None = None, **flags: Any
) -> None:
    """Raises `RunError` after the printing if the report is below `min_robust_accuracy`."""
    if min_robust_accuracy is not None and flags.get("attacks") == "none":
        raise InputError("--min_robust_accuracy needs an attack. Remove --attacks=none.")
    report = command(**flags)
    print(text.render_text(report), flush=True)
    metric, value = report.headline
    if min_robust_accuracy is None:
        return
    if report.pool_estimate is not None:
        value = report.pool_estimate["robust_accuracy"]
    if value is None:
        cause = "the data has no labels"
    elif value < min_robust_accuracy:
        cause = f"{metric.replace('_', ' ')} is {text.format_percent(value)}"
    elif not report.trusted:
        cause = "the result is not trusted"
    else:
        return
    raise RunError(f"--min_robust_accuracy={min_robust_accuracy:g} is not met: {cause}.")


def run_train(**flags: Any) -> None:
    _print_report(tfrobust.train, **flags)


def run_evaluate(**flags: Any) -> None:
    _print_report(tfrobust.runs.evaluate_file, **flags)


def run_predict(out: str | None = None, **flags: Any) -> None:
    if out is None:
        sys.stdout.write(spreadsheet.render_csv(tfrobust.predict(**flags)))
        return
    path = Path(out).expanduser()
    with outputs.guard_output(path, "predict", flags):
        spreadsheet.write_csv(path, tfrobust.predict(**flags))


def run_suggest(**flags: Any) -> None:
    table = tfrobust.suggest_examples(**flags)
    if "out" not in flags:
        sys.stdout.write(spreadsheet.render_csv(labeling.format_floats(table)))


def run_tune(**flags: Any) -> None:
    if (result := tfrobust.tune(**flags)) is not None:
        print(result.trials.to_string(index=False, na_rep="-", float_format="{:.3g}".format))


def run_sweep(**flags: Any) -> None:
    sys.stdout.write(sweep.render_markdown(tfrobust.run_sweep(**flags).results))


def run_export(**flags: Any) -> None:
    summary = tfrobust.export_model(**flags)
    print(f"Wrote {summary.path}.")
    print(f"Inputs: {format_names(f'{name}: {spec}' for name, spec in summary.inputs.items())}")
    print(f"Outputs: {format_names(summary.outputs)}")
    print(f"Classes: {format_names(summary.classes)}")
    print(
        f"On {summary.checked_count} synthetic inputs, it differs from `tfrobust predict` by at "
        f"most {summary.max_difference:.1e}."
    )
