"""The plots that reports use. Each function returns an image with the numbers that it shows."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from latentcode.reporting.document import Plot, PlotPoint
from latentcode.stats.bootstrap import Estimate

# The Okabe-Ito palette, which is distinguishable with color blindness.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_LINE_STYLES = ["--", ":", "-.", (0, (1, 4))]
_apply_style = matplotlib.rc_context(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
)


@dataclass(frozen=True)
class Panel:
    """One subplot: `curves` over `x`, and `baselines` as horizontal gray lines."""

    title: str
    x: Sequence[int]
    curves: Mapping[str, Sequence[float]]
    baselines: Mapping[str, float] = field(default_factory=dict)


@_apply_style
def plot_curves(panels: Sequence[Panel], x_label: str, y_label: str) -> Plot:
    """Plot `panels` side by side, with axes named `x_label` and `y_label` and the first panel's legend."""
    figure = Figure(figsize=(2.2 + 4 * len(panels), 3.4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(all_axes, panels, strict=True):
        for (name, values), color in zip(panel.curves.items(), cycle(_COLORS)):
            axes.plot(panel.x, values, label=name, color=color, marker=".")
        for (name, value), line_style in zip(panel.baselines.items(), cycle(_LINE_STYLES)):
            axes.axhline(value, label=name, color="#666", linestyle=line_style, linewidth=1)
        axes.set(title=panel.title, xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    all_axes[0].set_ylabel(y_label)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    points = []
    for panel in panels:
        for name, values in panel.curves.items():
            points += [PlotPoint(panel.title, name, x, value) for x, value in zip(panel.x, values, strict=True)]
        points += [PlotPoint(panel.title, name, None, value) for name, value in panel.baselines.items()]
    return Plot(_encode_png(figure), points)


@_apply_style
def plot_intervals(estimates: Mapping[str, Estimate], x_label: str) -> Plot:
    """Draw a forest plot of `estimates` on an axis named `x_label`, with a reference line at zero."""
    figure = Figure(figsize=(7.5, 0.9 + 0.26 * len(estimates)), layout="constrained")
    axes = figure.subplots()
    values, lows, highs = np.array(list(map(astuple, estimates.values()))).T
    axes.axvline(0, color="#666", linewidth=1)
    axes.hlines(range(len(values)), lows, highs, color=_COLORS[0])
    axes.plot(values, range(len(values)), "o", color=_COLORS[0])
    axes.set_yticks(range(len(values)), list(estimates))
    axes.set(xlabel=x_label, ylim=(len(values) - 0.5, -0.5))
    return Plot(_encode_png(figure), [PlotPoint("", name, None, *astuple(value)) for name, value in estimates.items()])


@_apply_style
def plot_heatmap(values: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> Plot:
    """Plot `values` in [0, 1], labeled by `rows` and `columns`, with a percentage in each cell."""
    figure = Figure(figsize=(3.4 + 1.15 * len(columns), 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(values, cmap="Blues", aspect="auto")
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    axes.xaxis.tick_top()
    for (row, column), value in np.ndenumerate(values):
        color = "white" if value > values.min() + 0.6 * np.ptp(values) else "black"
        axes.text(column, row, f"{100 * value:.0f}", ha="center", va="center", color=color)
    points = [PlotPoint("", rows[row], columns[column], value) for (row, column), value in np.ndenumerate(values)]
    return Plot(_encode_png(figure), points)


@_apply_style
def plot_head_heatmap(values: np.ndarray, layers: Sequence[int], label: str, center: float) -> Plot:
    """Plot `values` of shape [`layers`, heads] on a diverging color scale named `label` and centered at `center`."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    mesh = axes.pcolormesh(layers, range(values.shape[1]), values.T, cmap="RdBu_r", norm=CenteredNorm(center))
    axes.set(xlabel="layer", ylabel="head")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(mesh, label=label)
    points = [PlotPoint("", f"head {head}", layers[index], value) for (index, head), value in np.ndenumerate(values)]
    return Plot(_encode_png(figure), points)


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
