"""The heat map: layers by spans of steps, coloured by the logarithm of RMS."""

from typing import NamedTuple

import numpy as np

from ..storage.schema import Floats
from .depth import log_range
from .grid import Integers, Mask
from .layers import LayerTable
from .theme import blend

# Pale for small and dark for large, so that a vanishing gradient fades. Lightness falls all the way,
# which keeps the order visible in greyscale and to colour-blind readers.
_ANCHORS = [(255, 253, 225), (205, 235, 185), (110, 198, 190), (40, 145, 190), (35, 75, 160), (15, 30, 90)]
_SHADES = 32
_FEWEST_DECADES = 4
PALETTE = [blend(_ANCHORS, shade / (_SHADES - 1)) for shade in range(_SHADES)]


class Heat(NamedTuple):
    """The arrays have a row per layer and a column per span of steps.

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

    def shades(self) -> Integers:
        """An index into `PALETTE` for each positive value, and -1 elsewhere."""
        positive = self.largest > 0
        share = (np.log10(np.where(positive, self.largest, 1)) - self.low) / (self.high - self.low)
        return np.where(positive, np.clip(share * _SHADES, 0, _SHADES - 1).astype(np.int64), -1)


def heat_of(table: LayerTable, most_spans: int) -> Heat:
    grid, rms = table.grid, table.rms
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
    cells = largest[table.backbone]
    positive = cells[cells > 0]
    bulk = np.percentile(positive, [1, 90], method="nearest") if positive.size else positive
    return log_range([*bulk, *table.backbone_medians], _FEWEST_DECADES)
