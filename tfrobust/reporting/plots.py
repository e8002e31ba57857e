"""The report's plots and images, as data URLs."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

COLORS = ("#1f5fa8", "#c8571b", "#3c8a4e", "#7a5aa6", "#777777")


def _encode_data_url(subtype: str, content: io.BytesIO) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content.getvalue()).decode()}"


def _encode_figure(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    return _encode_data_url("svg+xml", content)


def plot_lines(
    series: Mapping[str, Sequence[tuple[float, float]]],
    x_label: str,
    y_label: str,
    is_fraction: bool = True,
    log_x: bool = False,
    marked_x: float | None = None,
) -> str:
    figure = Figure(figsize=(4.6, 3.1))
    figure.subplots_adjust(0.16, 0.16, 0.97, 0.96)
    axes = figure.subplots()
    axes.set_prop_cycle(color=COLORS)
    for name, points in series.items():
        axes.plot(*np.transpose(points), marker="o", markersize=3, label=name, clip_on=False)
    if marked_x is not None:
        axes.axvline(marked_x, color="#999999", linestyle=":")
    if is_fraction:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    axes.set(xlabel=x_label, ylabel=y_label, xscale="log" if log_x else "linear")
    if log_x:
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    else:
        axes.locator_params("x", nbins=5)  # More labels of small radii would overlap.
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if any(series):
        axes.legend(frameon=False, fontsize=8)
    return _encode_figure(figure)


def plot_reliability(bins: Sequence[tuple[float, float, int]], x_label: str) -> str:
    """`bins` are the mean probability, the observed frequency and the example count of each."""
    figure = Figure(figsize=(4.6, 3.1), layout="constrained")
    axes, (probabilities, frequencies, counts) = figure.subplots(), np.transpose(bins)
    axes.plot([0, 1], [0, 1], color="#999999", linestyle=":")
    axes.plot(probabilities, frequencies, color=COLORS[0])
    sizes = 10 + 150 * counts / counts.sum()
    axes.scatter(probabilities, frequencies, sizes, COLORS[0], clip_on=False)
    axes.set(xlabel=x_label, ylabel="observed frequency", xlim=(0, 1), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return _encode_figure(figure)


def plot_bars(names: Sequence[str], fractions: Sequence[float], x_label: str) -> str:
    figure = Figure(figsize=(4.6, 0.7 + 0.2 * len(names)), layout="constrained")
    axes, positions = figure.subplots(), -np.arange(len(names))
    axes.barh(positions, fractions, color=COLORS[0])
    labels = [name if len(name) <= 28 else f"{name[:27]}…" for name in names]
    axes.set_yticks(positions, labels, fontsize=8, parse_math=False)
    axes.set(xlabel=x_label, ymargin=0.01)
    axes.xaxis.set_major_formatter(PercentFormatter(1.0))
    axes.spines[["top", "right"]].set_visible(False)
    with warnings.catch_warnings():  # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            return _encode_figure(figure)


def encode_image(image: np.ndarray, low: float, high: float) -> str:
    pixels = np.rint(255 * (image - low) / ((high - low) or 1)).clip(0, 255).astype(np.uint8)
    thumbnail = Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0])
    thumbnail.thumbnail((256, 256))
    content = io.BytesIO()
    thumbnail.save(content, "PNG")
    return _encode_data_url("png", content)
