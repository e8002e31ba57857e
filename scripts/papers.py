"""What the programs for the papers share: a sweep over flagfiles, and its tables and plots.

Any flag of `tfrobust train` overrides every run's. Programs with the same --out share their runs.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from matplotlib.figure import Figure

import tfrobust
from tfrobust import cli
from tfrobust.cli.flags import expand_flagfiles, parse_flags

OUT = flags.DEFINE_string("out", "runs/papers", "The directory for the runs and the results.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Label splits for each row.", lower_bound=1)
ROWS = flags.DEFINE_string("rows", "", "Run only the rows whose name matches this pattern.")
LABEL_FRACTION = flags.DEFINE_float("label_share", 1.0, "Scales each run's label count.", 0, 1)
BATCH_FRACTION = flags.DEFINE_float("batch_share", 1.0, "Scales each run's batch sizes.", 0, 1)
EXPERIMENT = flags.DEFINE_enum(
    "experiment", "mnist", ["mnist", "svhn", "cifar10"], "The data set of SSDRL's programs."
)

FLAGFILES = Path(__file__).parents[1] / "flags"
_LINE_STYLES = {"γ2": "--", "γ3": ":"}
Reports = dict[str, list[Any]]  # By row title, a report for each seed.
Metric = Callable[[Any], float]


def run_program(main: Callable[[Sequence[str]], None]) -> None:
    """Calls `main` with the flags that are not the program's own."""

    def parse_own_flags(argv: list[str]) -> list[str]:
        return flags.FLAGS([argv[0], *expand_flagfiles(argv[1:])], known_only=True)[1:]

    cli.configure_process()
    app.run(
        lambda overrides: cli.run_reporting_errors(lambda: main(overrides)),
        flags_parser=parse_own_flags,
    )


def _parse_row(row: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """`row` is a flagfile's name, followed by any flags that override all others."""
    flagfile, *row_flags = row.split()
    options = parse_flags("train", [f"--flagfile={FLAGFILES / flagfile}.cfg"])
    for name in options.keys() & {"labels", "labeled_batch", "unlabeled_batch"}:
        fraction = (LABEL_FRACTION if name == "labels" else BATCH_FRACTION).value
        options[name] = max(round(options[name] * fraction), 1)
    return options | parse_flags("train", [*overrides, *row_flags])


def run_rows(rows: Mapping[str, str], overrides: Sequence[str]) -> Reports:
    selected = {title: row for title, row in rows.items() if re.search(ROWS.value, title)}
    if not selected:
        raise tfrobust.InputError(f"--rows matches none of: {'; '.join(rows)}")
    grid = {row.replace(" ", ""): _parse_row(row, overrides) for row in selected.values()}
    reports = tfrobust.run_sweep(grid=grid, seed_count=SEEDS.value, run_dir=OUT.value).reports
    if not all(map(all, reports)):
        raise tfrobust.RunError("A run diverged, so the table is incomplete.")
    return dict(zip(selected, reports, strict=True))


def write_table(name: str, reports: Reports, columns: Mapping[str, Metric]) -> None:
    """Prints and writes percentages, each the mean ± the standard deviation over the seeds."""

    def format_cell(values: list[float]) -> str:
        deviation = f" ± {100 * np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
        return f"{100 * np.mean(values):.1f}{deviation}"

    table = pd.DataFrame(
        {
            heading: {title: format_cell([*map(metric, runs)]) for title, runs in reports.items()}
            for heading, metric in columns.items()
        }
    )
    table.to_csv(Path(OUT.value, f"{name}.csv"))
    print(table.to_string())


def write_error_curves(
    name: str,
    reports: Reports,
    get_curve: Callable[[Any], dict[float, float]],
    x_label: str,
    x_scale: str,
) -> None:
    """Plots and tabulates the error. `get_curve` maps attack strength to a report's accuracy."""
    strengths = sorted(get_curve(next(iter(reports.values()))[0]))
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    colours: dict[str, str] = {}  # One for each method; the line style shows the training γ.
    for title, runs in reports.items():
        method, _, gamma = title.partition(", ")
        style = colours.setdefault(method, f"C{len(colours)}") + _LINE_STYLES.get(gamma, "-")
        errors = [[100 * (1 - get_curve(report)[x]) for x in strengths] for report in runs]
        axes.plot(strengths, np.mean(errors, 0), style, marker="o", markersize=3, label=title)
    axes.set(xlabel=x_label, ylabel="test error (%)", xscale=x_scale, ylim=(0, None))
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(Path(OUT.value, f"{name}.png"), dpi=120)
    columns: dict[str, Any] = {f"{x:.3g}": lambda r, x=x: 1 - get_curve(r)[x] for x in strengths}
    write_table(name, reports, columns)


PASS_COLUMNS: dict[str, Metric] = {
    "clean, train": lambda report: report.training["train"]["clean_accuracy"],
    "clean, test": lambda report: report.clean_accuracy,
    "robust, train": lambda report: report.training["train"]["robust_accuracy"],
    "robust, test": lambda report: report.robust_accuracy,
    "defence success": lambda report: report.defence_success_rate or 0.0,
}


def list_pass_rows(with_vat: bool) -> dict[str, str]:
    rows = {}
    for labels in ("5k", "10k"):
        rows[f"{labels}: PGD"] = f"pass/pgd_{labels}"
        rows |= {f"{labels}: PASS, λ = {x}": f"pass/pass_{labels}_{x}" for x in (0.1, 0.2, 0.3)}
        rows |= {f"{labels}: VAT": f"pass/vat_{labels}"} if with_vat else {}
    return rows | {"all: PGD": "pass/pgd_all --attacks=pgd-7"}


def list_ssdrl_rows() -> dict[str, str]:
    """The paper's γ for DRL is not known, so DRL runs at each of F-SSDRL's."""
    directory = f"ssdrl/{EXPERIMENT.value}"
    rows = {"PL": "pseudo_label", "VAT": "vat", "SSDRL, γ1": "ssdrl"}
    for index in (1, 2, 3):
        gamma = _parse_row(f"{directory}/fast_ssdrl_{index}")["gamma"]
        rows |= {
            f"DRL, γ{index}": f"drl --gamma={gamma}",
            f"F-SSDRL, γ{index}": f"fast_ssdrl_{index}",
        }
    return {title: f"{directory}/{row}" for title, row in rows.items()}
