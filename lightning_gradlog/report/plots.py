"""One matplotlib figure of a log. Importing this module needs the `plot` extra."""

import io
import math
import warnings
from typing import Any, BinaryIO

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from ..analysis.curves import Curve, layer_curve, role_curve
from ..analysis.depth import Depth, depth_of
from ..analysis.heat import Heat, heat_of, role_heat
from ..analysis.histograms import FORMATS as NUMBER_FORMATS, Magnitudes
from ..analysis.labels import short_labels
from ..analysis.layers import NONFINITE, SUBJECTS
from ..analysis.overview import Overview
from ..notices import warn
from ..schema import Integers
from ..storage.contents import LogContents
from . import theme
from .text import printable

FORMATS = (".png", ".svg", ".pdf")

_COLORMAP = ListedColormap([f"#{color}" for color in theme.PALETTE])
_MOST_LABELS = 22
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
    """The first kind of the log by depth, as a heat map and over time, with all curves and its histograms."""
    overview = Overview(log)
    if not overview.tables:
        raise ValueError("This log has no rows to plot. Try again after the run's first flush.")
    table = overview.tables[0]
    curves, magnitudes = overview.curves, overview.magnitudes.get(table.grid.kind)
    heights = [6, 5, 4] if curves[2:] or magnitudes else [6, 5]
    figure = _Figure(figsize=(13, 0.77 * sum(heights)), layout="constrained")
    # Each part fits its own labels, so that long names in one do not squeeze another.
    upper, lower, *extra = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    left, right = upper.subfigures(1, 2, width_ratios=[5, 4])
    over_time, side = lower.subfigures(1, 2, width_ratios=[3, 2]) if curves else (lower, None)
    _layers(overview, left.subplots(), right.subplots(), over_time.subplots())
    panels = list(side.subplots(len(curves[:2]), sharex=True, squeeze=False)[:, 0]) if side else []
    for row in extra:
        panels += list(row.subplots(1, len(curves[2:]) + bool(magnitudes), squeeze=False)[0])
    if magnitudes:
        _distribution(panels.pop(), magnitudes)
    for axes, curve in zip(panels, curves, strict=True):
        _curve(axes, curve)
    color = theme.RED if overview.verdict.alarms else theme.NAVY
    figure.suptitle(_literal(overview.verdict.headline), fontsize=14, fontweight="bold", color=f"#{color}")
    _add_fallback_fonts(figure)
    return figure


def _layers(overview: Overview, by_depth: Axes, heat: Axes, over_time: Axes) -> None:
    """A large model is shown by its roles."""
    table, roles = overview.tables[0], overview.roles[0]
    depth = depth_of(table, roles)
    _depth(by_depth, depth)
    if overview.is_large and len(roles.leading) > 2:
        names = [role.summary.name for role in roles.leading]
        title = f"{table.subject} RMS by role and block"
        _heat_map(heat, role_heat(roles, roles.leading, _HEAT_SPANS), names, title)
        looks = dict(zip((series.label for series in depth.series), theme.depth_looks(depth), strict=True))
        _curve(over_time, role_curve(overview, table, roles), looks, has_legend_outside=True)
    else:
        title = f"{table.subject} RMS by layer and step"
        _heat_map(heat, heat_of(table, _HEAT_SPANS), short_labels(table.grid.names, 28), title)
        _curve(over_time, layer_curve(overview, table), has_legend_outside=True)


def save(figure: Figure, file: BinaryIO, kind: str) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure.savefig(file, format=kind, dpi=120)
    # matplotlib warns once for each character.
    if any("missing from" in str(warning.message) for warning in caught):
        warn("No installed font has every character of these names. Install one, such as Noto Sans CJK.")


def _depth(axes: Axes, depth: Depth) -> None:
    places = np.arange(len(depth.names))
    axes.set_yscale("log")
    axes.set_ylim(10.0**depth.low / 1.5, 10.0**depth.high * 1.5)
    for series, look in zip(depth.series, theme.depth_looks(depth), strict=True):
        axes.plot(places, np.array(series.values, dtype=float), label=series.label, **_line_style(look))
    labels = depth.labels
    ticks = places[:: math.ceil(len(places) / _MOST_LABELS)]
    slant: dict[str, Any] = {}
    if max(map(len, labels)) > 3:
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(ticks, [_literal(labels[place]) for place in ticks], **slant)
    _legend(axes, [series.label for series in depth.series], is_outside=len(depth.series) > 5)
    _finish(axes, depth.title)


def _heat_map(axes: Axes, heat: Heat, names: list[str], title: str) -> None:
    colors = to_rgba_array([*(f"#{swatch.fill}" for swatch in theme.SWATCHES), "white"])
    image = colors[heat.looks(len(theme.PALETTE))]
    # With more layers than pixels, `nearest` would leave some out altogether.
    axes.imshow(image, aspect="auto", interpolation="nearest" if len(image) <= 300 else "antialiased")
    rows = np.arange(len(image))[:: math.ceil(len(image) / _MOST_LABELS)]
    axes.set_yticks(rows, [_literal(names[row]) for row in rows])
    most_ticks = min(8, 45 // max(map(len, heat.labels)) + 1)
    spans = range(0, len(heat.labels), math.ceil(len(heat.labels) / most_ticks))
    axes.set_xticks(spans, [_literal(heat.labels[span]) for span in spans])
    scale = ScalarMappable(LogNorm(10.0**heat.low, 10.0**heat.high), _COLORMAP)
    axes.figure.colorbar(scale, ax=axes, pad=0.02, aspect=30).ax.tick_params(labelsize=8)
    shown = [mark for mark, where in heat.marks.items() if where.any()]
    keys = [Patch(color=f"#{theme.MARKS[mark]}", label=mark) for mark in shown]
    if keys:
        axes.legend(
            handles=keys, fontsize=8, frameon=False, ncols=3, bbox_to_anchor=(0.5, -0.06), loc="upper center"
        )
    _finish(axes, title, grid=False)


def _distribution(axes: Axes, magnitudes: Magnitudes) -> None:
    distribution = magnitudes.distribution()
    steps, shares, lowest, *_ = distribution
    edges = 2.0 ** np.arange(lowest, lowest + shares.shape[1] + 1)
    starts = np.append(steps, steps[-1] + max(np.diff(steps[-2:]), default=1))
    axes.set_yscale("log")
    axes.pcolormesh(starts, edges, shares.T, cmap=_COLORMAP)
    for name, power in NUMBER_FORMATS.items():
        if edges[0] <= 2.0**power <= edges[-1]:
            axes.axhline(2.0**power, color=f"#{theme.RED}", linewidth=0.8, linestyle="--")
            axes.text(
                starts[0], 2.0**power, f" smallest {name}", fontsize=7, va="bottom", color=f"#{theme.RED}"
            )
    _marks(axes, distribution.marks)
    if distribution.marks:
        axes.legend(fontsize=8, loc="center right")
    _finish(axes, f"{SUBJECTS[magnitudes.kind]} magnitudes", grid=False)
    _step_axis(axes)


def _curve(
    axes: Axes, curve: Curve, looks: dict[str, theme.Look] | None = None, *, has_legend_outside: bool = False
) -> None:
    low, high, unit = curve.scale
    axes.set_yscale("linear" if unit else "log")
    axes.set_ylim(low, high)
    for (label, steps, values), usual in zip(curve.lines, theme.curve_looks(curve), strict=True):
        look = (looks or {}).get(label, usual)._replace(marker=usual.marker)
        axes.plot(steps, values, label=label, **_line_style(look))
    for label, level in curve.levels:
        axes.axhline(level, color=f"#{theme.RED}", linewidth=1.1, linestyle="--", label=label)
    _marks(axes, curve.marks)
    if has_legend_outside or curve.marks or len(axes.lines) > 1:
        _legend(axes, [str(line.get_label()) for line in axes.lines], is_outside=has_legend_outside)
    _finish(axes, curve.title)
    _step_axis(axes)


def _marks(axes: Axes, marks: dict[str, Integers]) -> None:
    for label, steps in marks.items():
        heights = np.full(steps.shape, 0.97 if label == NONFINITE else 0.03)
        style: dict[str, Any] = {"color": f"#{theme.MARKS[label]}", "markersize": 4, "label": label}
        axes.plot(steps, heights, "o", transform=axes.get_xaxis_transform(), **style)


def _step_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _finish(axes: Axes, title: str, *, grid: bool = True) -> None:
    axes.set_title(title, fontsize=10, fontweight="bold", loc="left")
    axes.tick_params(which="both", labelsize=8)
    if grid:
        axes.grid(axis="y", color="#E8E8E8")
        axes.spines[["top", "right"]].set_visible(False)


def _legend(axes: Axes, labels: list[str], *, is_outside: bool = False) -> None:
    """For all of the axes' lines."""
    if labels:
        place: dict[str, Any] = {"bbox_to_anchor": (1, 1), "loc": "upper left"} if is_outside else {}
        legend = axes.legend(axes.lines, ["name"] * len(labels), fontsize=8, frameon=False, **place)
        # Set afterwards, since a legend drops any label that starts with an underscore.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(_literal(label))


def _line_style(look: theme.Look) -> dict[str, Any]:
    line = {"color": f"#{look.color}", "linewidth": look.width, "linestyle": "--" if look.dashed else "-"}
    return line | {"marker": "o", "markersize": look.marker}


def _literal(text: str) -> str:
    """matplotlib takes what lies between two dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def _add_fallback_fonts(figure: Figure) -> None:
    installed = [name for name in _WIDE_FONTS if name in font_manager.get_font_names()]
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily([*rcParams["font.family"], *installed])
