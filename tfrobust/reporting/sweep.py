"""A sweep's results: means, deviations and paired differences, as tables and a plot."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tfrobust.evaluation import Report


def _list_metrics(results: pd.DataFrame) -> list[str]:
    return [name.removesuffix("_mean") for name in results if name.endswith("_mean")]


def summarize_runs(
    labels: Sequence[Mapping[str, str]], reports: Sequence[Sequence[Report | None]]
) -> pd.DataFrame:
    """Returns a row for each setting. `reports` has one for each seed; None is a diverged run.

    A difference is paired by seed, and is from the first setting that has the same value of every
    flag but the grid's first.
    """
    results = pd.DataFrame(labels)
    headlines = [report.headline[0] for runs in reports for report in runs if report]
    metrics = dict.fromkeys(["clean_accuracy", "robust_accuracy", *headlines])
    values = {
        name: pd.DataFrame(
            [[getattr(r, name, None) for r in runs] for runs in reports], dtype=float
        )
        for name in metrics
    }
    groups = [tuple(row.values())[1:] for row in labels]
    baselines = [groups.index(group) for group in groups]
    values |= {f"{name}_difference": v - v.to_numpy()[baselines] for name, v in values.items()}
    for name, by_seed in values.items():
        results[f"{name}_mean"] = by_seed.mean(axis=1, skipna=False)
        results[f"{name}_std"] = by_seed.std(axis=1, skipna=False)
    return results.assign(trusted=[all(r and r.trusted for r in runs) for runs in reports])


def _format_cells(results: pd.DataFrame) -> pd.DataFrame:
    def format_cell(mean: float, deviation: float, sign: str) -> str:
        text = "" if np.isnan(mean) else f"{100 * mean:{sign}.1f}"
        return text if np.isnan(deviation) else f"{text} ± {100 * deviation:.1f}"

    cells = results.iloc[:, : results.columns.get_loc("clean_accuracy_mean")].copy()
    for name in _list_metrics(results):
        pairs = zip(results[f"{name}_mean"], results[f"{name}_std"], strict=True)
        sign = "+" * name.endswith("_difference")
        cells[f"{name.replace('_', ' ')} (%)"] = [format_cell(*pair, sign) for pair in pairs]
    return cells.assign(trusted=np.where(results.trusted, "yes", "no"))


def render_markdown(results: pd.DataFrame) -> str:
    cells = _format_cells(results)
    rows = [list(cells), ["---"] * cells.shape[1], *cells.to_numpy().tolist()]
    escaped = [[re.sub(r"([\\|<>*`\[\]])", r"\\\1", cell) for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in escaped)


def render_latex(results: pd.DataFrame) -> str:
    style = _format_cells(results).style.hide().format(escape="latex")
    return style.format_index(escape="latex", axis=1).to_latex(hrules=True).replace("±", r"$\pm$")


def plot_sweep(results: pd.DataFrame) -> Figure:
    """Draws each metric's mean and standard deviation, a row for each setting."""
    labels = results.iloc[:, : results.columns.get_loc("clean_accuracy_mean")]
    names = [", ".join(f"{k}={v}" for k, v in row.items() if v) for _, row in labels.iterrows()]
    figure = Figure(figsize=(8, 1.3 + 0.35 * len(results)), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(results))
    for name in _list_metrics(results):
        if not name.endswith("_difference"):
            mean, deviation = results[f"{name}_mean"], results[f"{name}_std"].fillna(0)
            axes.errorbar(
                mean, rows, xerr=deviation, fmt="o", capsize=3, label=name.replace("_", " ")
            )
    axes.set_yticks(rows, [name.removeprefix("setting=") for name in names], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1.0))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
