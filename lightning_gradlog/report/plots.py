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
from ..analysis.curves import Curve, thinned
from ..analysis.depth import Depth, depth_of, log_range
from ..analysis.heat import Heat, heat_of, role_heat
from ..analysis.histograms import FORMATS as NUMBER_FORMATS, Magnitudes
from ..analysis.labels import short_labels
from ..analysis.layers import SUBJECTS, LayerTable, medians
from ..analysis.overview import Overview
from ..notices import warn
from ..storage import files
from ..storage.contents import LogContents
from . import theme
from .text import printable
from .theme import PALETTE

FORMATS = (".png", ".svg", ".pdf")

_MOST_LABELS = 22
_MOST_LINES = 8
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
    roles, curves, magnitudes = (
        overview.roles(table),
        overview.curves,
        overview.magnitudes.get(table.grid.kind),
    )
    heights = [6, 5, *[4] * bool(curves[2:] or magnitudes)]
    figure = _Figure(figsize=(13, 0.77 * sum(heights)), layout="constrained")
    # Each part fits its own labels, so that long names in one do not squeeze another.
    upper, lower, *extra = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    depth, heat = upper.subfigures(1, 2, width_ratios=[5, 4])
    _depth(depth.subplots(), depth_of(table, roles))
    over_time, side = lower.subfigures(1, 2, width_ratios=[3, 2]) if curves else (lower, None)
    if overview.is_large and len(roles.leading) > 2:
        names, title = [role.summary.name for role in roles.leading], f"{table.subject} RMS by role and block"
        _heat_map(heat.subplots(), role_heat(roles, roles.leading, _HEAT_SPANS), names, title)
        _roles_over_time(over_time.subplots(), overview, table)
    else:
        names, title = short_labels(table.grid.names, 28), f"{table.subject} RMS by layer and step"
        _heat_map(heat.subplots(), heat_of(table, _HEAT_SPANS), names, title)
        _over_time(over_time.subplots(), table)
    for axes, curve in zip(
        side.subplots(len(curves[:2]), sharex=True, squeeze=False)[:, 0] if side else (), curves, strict=False
    ):
        _curve(axes, curve)
    for row in extra:
        panels = list(row.subplots(1, len(curves[2:]) + bool(magnitudes), squeeze=False)[0])
        if magnitudes:
            _distribution(panels.pop(), magnitudes)
        for axes, curve in zip(panels, curves[2:], strict=True):
            _curve(axes, curve)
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


def _depth(axes: Axes, depth: Depth) -> None:
    places = np.arange(len(depth.names))
    axes.set_yscale("log")
    axes.set_ylim(10.0**depth.low / 1.5, 10.0**depth.high * 1.5)
    for series, look in zip(depth.series, theme.depth_looks(depth), strict=True):
        axes.plot(
            places, np.array(series.values, dtype=float), marker="o", label=series.label, **_line_style(look)
        )
    ticks, labels = places[:: math.ceil(len(places) / _MOST_LABELS)], depth.labels
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(
        ticks, [_literal(labels[place]) for place in ticks], **slant if max(map(len, labels)) > 3 else {}
    )
    _legend(axes, [series.label for series in depth.series], is_outside=len(depth.series) > 5)
    _finish(axes, depth.title)


def _heat_map(axes: Axes, heat: Heat, names: list[str], title: str) -> None:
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
    axes.set_yticks(rows, [_literal(names[row]) for row in rows])
    spans = np.arange(len(heat.labels))[
        :: math.ceil(len(heat.labels) / min(8, 45 // max(map(len, heat.labels)) + 1))
    ]
    axes.set_xticks(spans, [_literal(heat.labels[span]) for span in spans])
    scale = ScalarMappable(LogNorm(10.0**heat.low, 10.0**heat.high), ListedColormap(colors))
    axes.figure.colorbar(scale, ax=axes, pad=0.02, aspect=30).ax.tick_params(labelsize=8)
    if keys := [Patch(color=f"#{color}", label=label) for label, where, color in marks if where.any()]:
        axes.legend(
            handles=keys, fontsize=8, frameon=False, ncols=3, bbox_to_anchor=(0.5, -0.06), loc="upper center"
        )
    _finish(axes, title, grid=False)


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
    labels = short_labels(table.grid.names, 28)
    _legend(axes, [labels[place] for place in chosen], is_outside=True)
    share = f" ({len(chosen)} of {len(table.layers):,} layers)" if len(chosen) < len(table.layers) else ""
    _finish(axes, f"{table.subject} RMS by step{share}")
    _step_axis(axes)


def _roles_over_time(axes: Axes, overview: Overview, table: LayerTable) -> None:
    """In the colours of the chart by depth."""
    roles, rms = overview.roles(table), table.grid.wide("rms")
    depth, finite, labels = depth_of(table, roles), rms.finite, []
    looks = {series.label: look for series, look in zip(depth.series, theme.depth_looks(depth), strict=True)}
    for role in (role for role in roles.leading if role.is_repeated):
        values = medians(finite[:, role.layers].T)
        _, steps, values = thinned("", rms.steps[values > 0], values[values > 0])
        look = looks.get(role.summary.name, theme.Look(theme.NAVY, 1.25, 3))
        axes.plot(steps, values, marker="o" if len(steps) <= 30 else "", **_line_style(look))
        labels.append(role.summary.name)
    axes.set_yscale("log")
    _legend(axes, labels, is_outside=True)
    _finish(axes, f"{table.subject} RMS by step, the median of each role")
    _step_axis(axes)


def _distribution(axes: Axes, magnitudes: Magnitudes) -> None:
    steps, shares, lowest, _ = magnitudes.distribution()
    edges = 2.0 ** np.arange(lowest, lowest + shares.shape[1] + 1)
    starts = np.append(steps, steps[-1] + max(np.diff(steps[-2:]), default=1))
    axes.set_yscale("log")
    axes.pcolormesh(starts, edges, shares.T, cmap=ListedColormap([f"#{color}" for color in PALETTE]))
    for name, power in NUMBER_FORMATS.items():
        if edges[0] <= 2.0**power <= edges[-1]:
            axes.axhline(2.0**power, color=f"#{theme.RED}", linewidth=0.8, linestyle="--")
            axes.text(
                starts[0], 2.0**power, f" smallest {name}", fontsize=7, va="bottom", color=f"#{theme.RED}"
            )
    _finish(axes, f"{SUBJECTS[magnitudes.kind]} magnitudes", grid=False)
    _step_axis(axes)


def _curve(axes: Axes, curve: Curve) -> None:
    low, high, unit = curve.scale
    axes.set_yscale("linear" if unit else "log")
    axes.set_ylim(low, high)
    for place, (label, steps, values) in enumerate(curve.lines):
        color = f"#{theme.LINES[place % len(theme.LINES)]}"
        axes.plot(
            steps, values, color=color, label=label, linewidth=1.3, marker="." if len(steps) <= 30 else ""
        )
    for label, level in curve.levels:
        axes.axhline(level, color=f"#{theme.RED}", linewidth=1.1, linestyle="--", label=label)
    if (broken := curve.nonfinite_steps).size:
        style: dict[str, Any] = {"color": f"#{theme.RED}", "markersize": 4, "label": "NaN or inf"}
        axes.plot(broken, np.full(broken.shape, 0.97), "o", transform=axes.get_xaxis_transform(), **style)
    if broken.size or len(axes.lines) > 1:
        _legend(axes, [str(line.get_label()) for line in axes.lines])
    _finish(axes, curve.title)
    _step_axis(axes)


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
    dashes = "--" if look.dashed else "-"
    return {
        "color": f"#{look.color}",
        "linewidth": look.width,
        "markersize": look.marker,
        "linestyle": dashes,
    }


def _literal(text: str) -> str:
    """matplotlib takes what lies between two dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def _add_fallback_fonts(figure: Figure) -> None:
    installed = [name for name in _WIDE_FONTS if name in font_manager.get_font_names()]
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily([*rcParams["font.family"], *installed])
