"""One matplotlib figure of a log. Importing this module needs the `plot` extra."""

import io
import math
import os
import warnings
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from ..analysis import verdict
from ..analysis.curves import SCALAR_TITLES, Curve, scalar_curve, thinned
from ..analysis.depth import depth_of, log_range
from ..analysis.grid import grids_of, scalars_of
from ..analysis.heat import heat_of
from ..analysis.labels import short_labels
from ..analysis.layers import LayerTable, layer_table
from ..notices import warn
from ..storage import files
from ..storage.contents import LogContents
from . import theme
from .text import printable
from .theme import PALETTE

FORMATS = (".png", ".svg", ".pdf")

_MOST_LABELS = 22
_MOST_LINES = 8
_MOST_MARKERS = 60
_HEAT_SPANS = 200
# Tried, where installed, for the characters that the default font lacks.
_WIDE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS")


class _Figure(Figure):
    """A figure that shows itself in a notebook, although pyplot never sees it."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def draw(log: LogContents) -> Figure:
    """The first kind of the log by depth, as a heat map and over time, beside the total norm and the loss."""
    grids = grids_of(log)
    if not grids:
        raise ValueError("This log has no rows to plot. Try again after the run's first flush.")
    table, scalars = layer_table(log, grids, next(iter(grids))), scalars_of(log, grids)
    curves = {name: curve for name in SCALAR_TITLES if (curve := scalar_curve(log, grids, scalars, name))}
    figure = _Figure(figsize=(13, 8.5), layout="constrained")
    # Each quarter fits its own labels, so that long names in one do not squeeze another.
    upper, lower = figure.subfigures(2, 1, squeeze=False, height_ratios=[6, 5])[:, 0]
    depth, heat = upper.subfigures(1, 2)
    _depth(depth.subplots(), table)
    _heat_map(heat.subplots(), table)
    over_time, side = lower.subfigures(1, 2, width_ratios=[3, 2]) if curves else (lower, None)
    _over_time(over_time.subplots(), table)
    if side:
        stack = side.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
        for axes, (name, curve) in zip(stack, curves.items(), strict=True):
            _curve(axes, SCALAR_TITLES[name], curve)
    color = f"#{theme.RED if verdict.is_alarming(log) else theme.NAVY}"
    figure.suptitle(_literal(verdict.headline(log)), fontsize=14, fontweight="bold", color=color)
    _add_fallback_fonts(figure)
    return figure


def save(figure: Figure, path: str) -> None:
    with warnings.catch_warnings(record=True) as caught, files.replacing(path) as file:
        warnings.simplefilter("always")
        figure.savefig(file, format=os.path.splitext(path)[1][1:].lower(), dpi=120)
    # matplotlib warns once for each character.
    if any("missing from" in str(warning.message) for warning in caught):
        warn("No installed font has every character of these names. Install one, such as Noto Sans CJK.")


def _depth(axes: Axes, table: LayerTable) -> None:
    depth = depth_of(table)
    places = np.arange(len(depth.names))
    axes.set_yscale("log")
    axes.set_ylim(10.0**depth.low / 1.5, 10.0**depth.high * 1.5)
    for label, values in depth.series.items():
        color, width, marker = theme.DEPTH_LOOKS[label]
        size = marker if not width or len(places) <= _MOST_MARKERS else 0
        style: dict[str, Any] = {"color": f"#{color}", "linewidth": width, "markersize": size}
        axes.plot(places, np.array(values, dtype=float), marker="o", label=label, **style)
    ticks = places[:: math.ceil(len(places) / _MOST_LABELS)]
    axes.set_xticks(ticks, _labels(depth.names, ticks), rotation=45, ha="right", rotation_mode="anchor")
    axes.legend(fontsize=8, frameon=False)
    _finish(axes, depth.title)


def _heat_map(axes: Axes, table: LayerTable) -> None:
    heat = heat_of(table, _HEAT_SPANS)
    colors = [f"#{color}" for color in PALETTE]
    image = to_rgba_array([*colors, "white"])[heat.shades(len(PALETTE))]
    marks = [
        ("zero", heat.zero, theme.PALE_ORANGE),
        ("no gradient", heat.no_grad, theme.ORANGE),
        ("NaN or inf", heat.nonfinite, theme.RED),
    ]
    for _, where, color in marks:
        image[where] = to_rgba_array(f"#{color}")
    # With more layers than pixels, `nearest` would leave some out altogether.
    axes.imshow(image, aspect="auto", interpolation="nearest" if len(image) <= 300 else "antialiased")
    rows = np.arange(len(image))[:: math.ceil(len(image) / _MOST_LABELS)]
    axes.set_yticks(rows, _labels(table.grid.names, rows))
    spans = np.arange(len(heat.starts))[:: math.ceil(len(heat.starts) / 8)]
    axes.set_xticks(spans, [f"{step:,}" for step in heat.starts[spans]])
    scale = ScalarMappable(LogNorm(10.0**heat.low, 10.0**heat.high), ListedColormap(colors))
    axes.figure.colorbar(scale, ax=axes, pad=0.02, aspect=30).ax.tick_params(labelsize=8)
    if keys := [Patch(color=f"#{color}", label=label) for label, where, color in marks if where.any()]:
        axes.legend(
            handles=keys, fontsize=8, frameon=False, ncols=3, bbox_to_anchor=(0.5, -0.06), loc="upper center"
        )
    _finish(axes, f"{table.subject} RMS by layer and step", grid=False)


def _over_time(axes: Axes, table: LayerTable) -> None:
    """A few layers from evenly spaced depths, and those that findings name."""
    finite = table.grid.wide("rms").finite
    drawable = [place for place in table.by_depth if (finite[:, place] > 0).any()]
    even = np.linspace(0, len(drawable) - 1, min(len(drawable), _MOST_LINES)).round().astype(int)
    flagged = [place for place in drawable if table.layers[place].flagged][:2]
    chosen = sorted({*flagged, *(drawable[place] for place in even)})
    low, high = log_range(finite[:, chosen].ravel(), fewest_decades=1)
    axes.set_yscale("log")
    axes.set_ylim(10.0**low, 10.0**high)
    for place, color in zip(chosen, colormaps["plasma"](np.linspace(0, 0.85, len(chosen))), strict=True):
        positive = finite[:, place] > 0
        _, steps, values = thinned("", table.grid.steps[positive], finite[positive, place])
        axes.plot(steps, values, color=color, linewidth=1.3, marker="." if len(steps) <= 30 else "")
    if chosen:
        legend = axes.legend(
            ["name"] * len(chosen), fontsize=8, frameon=False, bbox_to_anchor=(1, 1), loc="upper left"
        )
        # Set afterwards, since a legend drops any label that starts with an underscore.
        for text, label in zip(legend.get_texts(), _labels(table.grid.names, chosen), strict=True):
            text.set_text(label)
    share = f" ({len(chosen)} of {len(table.layers):,} layers)" if len(chosen) < len(table.layers) else ""
    _finish(axes, f"{table.subject} RMS by step{share}")
    _step_axis(axes)


def _curve(axes: Axes, title: str, curve: Curve) -> None:
    if curve.is_positive:
        low, high = log_range(curve.values, fewest_decades=1)
        axes.set_yscale("log")
        axes.set_ylim(10.0**low, 10.0**high)
    for place, (label, steps, values) in enumerate(curve.lines):
        color = f"#{theme.LINES[place % len(theme.LINES)]}"
        axes.plot(
            steps, values, color=color, label=label, linewidth=1.3, marker="." if len(steps) <= 30 else ""
        )
    if (broken := curve.nonfinite_steps).size:
        style: dict[str, Any] = {"color": f"#{theme.RED}", "markersize": 4, "label": "NaN or inf"}
        axes.plot(broken, np.full(broken.shape, 0.97), "o", transform=axes.get_xaxis_transform(), **style)
    if broken.size or len(curve.lines) > 1:
        axes.legend(fontsize=8, frameon=False)
    _finish(axes, title)
    _step_axis(axes)


def _step_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _finish(axes: Axes, title: str, *, grid: bool = True) -> None:
    axes.set_title(title, fontsize=11, fontweight="bold", loc="left")
    axes.tick_params(which="both", labelsize=8)
    if grid:
        axes.grid(axis="y", color="#E8E8E8")
        axes.spines[["top", "right"]].set_visible(False)


def _labels(names: list[str], places: Any) -> list[str]:
    labels = short_labels(names, 28)
    return [_literal(labels[place]) for place in places]


def _literal(text: str) -> str:
    """matplotlib takes what lies between two dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def _add_fallback_fonts(figure: Figure) -> None:
    installed = [name for name in _WIDE_FONTS if name in font_manager.get_font_names()]
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily([*rcParams["font.family"], *installed])
