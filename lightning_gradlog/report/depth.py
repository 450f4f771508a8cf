"""What the chart of RMS by depth shows, whether a spreadsheet draws it or matplotlib."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import theme
from .layers import Layer, LayerTable

_FARTHEST_POWER = 250


class Trace(NamedTuple):
    """A value for each layer, or None. `width` of the line and size of the `marker` are in points."""

    label: str
    values: list[float | None]
    color: str
    width: float
    marker: int


class Depth(NamedTuple):
    """`low` and `high` are the powers of ten at the ends of the axis."""

    title: str
    names: list[str]
    traces: list[Trace]
    low: int
    high: int


def depth_of(table: LayerTable) -> Depth:
    """Three lines, and marks at the edges for the layers that a log axis has no place for."""
    layers = [table.layers[place] for place in table.backbone]
    first = [_drawable(layer.first) for layer in layers]
    median = [_drawable(layer.median) for layer in layers]
    last = [_drawable(layer.last) for layer in layers]
    low, high = log_range([value for value in (*first, *median, *last) if value], fewest_decades=4)
    silent = [10.0**low if _is_silent(layer) else None for layer in layers]
    broken = [10.0**high if layer.status == "nonfinite" else None for layer in layers]
    named = [value if layer.flagged else None for layer, value in zip(layers, median, strict=True)]
    marks = [
        Trace("zero or no gradient", silent, theme.ORANGE, 0, 7),
        Trace("NaN or inf", broken, theme.RED, 0, 7),
        Trace("named in a finding", named, theme.MAGENTA, 0, 10),
    ]
    traces = [
        Trace("first step", first, theme.PALE_BLUE, 1, 3),
        Trace("last step", last, theme.BLUE, 1, 3),
        Trace("median", median, theme.NAVY, 2.25, 5),
        *(mark for mark in marks if any(mark.values)),
    ]
    title = f"{table.subject} RMS by depth" + " (weight matrices)" * (len(layers) < len(table.layers))
    return Depth(title, [layer.name for layer in layers], traces, low, high)


def log_range(values: ArrayLike, fewest_decades: int) -> tuple[int, int]:
    """Powers of ten around the positive values. A wide range keeps small differences looking small."""
    array = np.asarray(values, dtype=float)
    positive = array[array > 0]
    if not positive.size:
        return -fewest_decades, 0
    least, most = np.clip(np.log10([positive.min(), positive.max()]), -_FARTHEST_POWER, _FARTHEST_POWER)
    return min(math.floor(least), math.ceil(most) - fewest_decades), math.ceil(most)


def _is_silent(layer: Layer) -> bool:
    return layer.status in ("zero", "no_grad") or layer.median == 0


def _drawable(value: float | None) -> float | None:
    return value if value is not None and 0 < value < math.inf else None
