"""The plot of a search."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from tfrobust.reporting.plots import COLORS

_MARKERS = {"ok": ("o", "finished"), "stopped": ("v", "stopped early")}


def _plot_trials(axes: Axes, trials: pd.DataFrame, x: str, y: str, norm: Normalize) -> None:
    for status, (marker, label) in _MARKERS.items():
        if len(rows := trials[trials.status == status]):
            sizes = 30 + 70 * rows.steps / trials.steps.max()
            axes.scatter(
                rows[x],
                rows[y],
                sizes,
                rows.score,
                marker=marker,
                norm=norm,
                ec="#333333",
                label=label,
            )
    axes.scatter(trials[x][:1], trials[y][:1], 360, "none", ec=COLORS[1], label="best")
    if len(rows := trials[~trials.status.isin(_MARKERS)]):
        axes.scatter(rows[x], rows[y], marker="x", color="#777777", label="diverged or constant")
    for name, axis, set_scale in (
        (x, axes.xaxis, axes.set_xscale),
        (y, axes.yaxis, axes.set_yscale),
    ):
        values = trials[name]
        if name == "score":
            axis.set_major_formatter(PercentFormatter(1.0))
        elif values.dtype.kind == "f" and values.max() - values.min() > 3 * values.abs().min():
            set_scale("log" if values.min() > 0 else "symlog")
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(
                "{x:g}" if values.max() < 10 * values.min() else NullFormatter()
            )
        axis.set_label_text(name)
    axes.margins(0.1)


def plot_search(trials: pd.DataFrame, names: list[str]) -> Figure:
    """Plots the score against each option in `names`, and over the first two. The best is first."""
    trials = trials.fillna({"score": 0.0})
    pairs = [(name, "score") for name in names] + [(*names[:2],)] * (len(names) > 1)
    figure = Figure(figsize=(2 + 3.4 * len(pairs), 4), layout="constrained")
    norm = Normalize(trials.score.min(), trials.score.max())
    for axes, (x, y) in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        _plot_trials(axes, trials.dropna(subset=[x, y]), x, y, norm)
    label = "score: robust validation accuracy"
    figure.colorbar(axes.collections[0], label=label, format=PercentFormatter(1.0))
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
        markerscale=0.6,
    )
    return figure
