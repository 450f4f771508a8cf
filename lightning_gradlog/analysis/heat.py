"""The heat map: layers by spans of steps, coloured by the logarithm of RMS."""

from typing import NamedTuple

import numpy as np

from ..schema import Floats, Integers, Mask
from .depth import log_range
from .layers import LayerTable

_FEWEST_DECADES = 4


class Heat(NamedTuple):
    """A heat map. Its arrays have a row per layer and a column per span of steps.

    Attributes:
        starts: The first step of each span.
        largest: The largest finite RMS in the span, or NaN.
        low, high: The powers of ten at the ends of the palette.
    """

    starts: Integers
    largest: Floats
    nonfinite: Mask
    no_grad: Mask
    low: int
    high: int

    @property
    def zero(self) -> Mask:
        return np.equal(self.largest, 0)

    def shades(self, count: int) -> Integers:
        """Which of `count` colours each positive value gets, and -1 elsewhere."""
        positive = self.largest > 0
        share = (np.log10(np.where(positive, self.largest, 1)) - self.low) / (self.high - self.low)
        return np.where(positive, np.clip(share * count, 0, count - 1).astype(np.int64), -1)


def heat_of(table: LayerTable, most_spans: int) -> Heat:
    grid, rms = table.grid, table.grid.wide("rms")
    shown = ~rms.overflow.any(axis=1)
    if not shown.any():
        shown = ~shown
    # Optimizers that take turns leave each layer a row at only some steps. Wider spans close those holes.
    steps_per_layer = int(np.median((grid.places[shown] >= 0).sum(axis=0)))
    spans = max(1, min(most_spans, steps_per_layer))
    edges = np.arange(spans) * int(shown.sum()) // spans
    largest = np.fmax.reduceat(rms.finite[shown], edges).T
    nonfinite = np.logical_or.reduceat(grid.has("nonfinite")[shown], edges).T
    no_grad = np.logical_or.reduceat(grid.has("no_grad")[shown], edges).T & np.isnan(largest) & ~nonfinite
    return Heat(grid.steps[shown][edges], largest, nonfinite, no_grad, *_decades(table, largest))


def _decades(table: LayerTable, largest: Floats) -> tuple[int, int]:
    """A range with room for every layer's usual size, which a late explosion cannot stretch."""
    cells = largest[table.by_depth]
    positive = cells[cells > 0]
    bulk = np.percentile(positive, [1, 90], method="nearest") if positive.size else positive
    return log_range([*bulk, *table.medians_by_depth], _FEWEST_DECADES)
