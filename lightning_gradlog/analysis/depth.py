"""What the chart of RMS by depth shows, whether a spreadsheet draws it or matplotlib."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .layers import Layer, LayerTable

_FARTHEST_POWER = 250


class Depth(NamedTuple):
    """The chart of RMS by depth.

    Attributes:
        series: By label, a value for each name, or None.
        low, high: The powers of ten at the ends of the axis.
    """

    title: str
    names: list[str]
    series: dict[str, list[float | None]]
    low: int
    high: int


def depth_of(table: LayerTable) -> Depth:
    """Three lines, and marks at the edges for the layers that a log axis has no place for."""
    layers = [table.layers[place] for place in table.by_depth]
    first = [_drawable(layer.first) for layer in layers]
    median = [_drawable(layer.median) for layer in layers]
    last = [_drawable(layer.last) for layer in layers]
    low, high = log_range([value for value in (*first, *median, *last) if value], fewest_decades=4)
    silent = [10.0**low if _is_silent(layer) else None for layer in layers]
    broken = [10.0**high if layer.status == "nonfinite" else None for layer in layers]
    named = [value if layer.flagged else None for layer, value in zip(layers, median, strict=True)]
    marks = {"zero or no gradient": silent, "NaN or inf": broken, "named in a finding": named}
    series = {"first step": first, "last step": last, "median": median}
    series |= {label: values for label, values in marks.items() if any(values)}
    title = f"{table.subject} RMS by depth" + " (weight matrices)" * (len(layers) < len(table.layers))
    return Depth(title, [layer.name for layer in layers], series, low, high)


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
