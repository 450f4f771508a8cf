"""Heat maps, coloured by the logarithm of RMS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..schema import Floats, Integers, Mask
from .blocks import Layout
from .depth import log_range
from .labels import short_labels
from .layers import NO_GRADIENT, NONFINITE, ZERO, LayerTable
from .roles import Role, RoleTable

EMPTY = -1
_FEWEST_DECADES = 4


class Heat(NamedTuple):
    """A heat map. Its arrays have a row per layer or role, and a column per span of steps or blocks.

    Attributes:
        labels: The first step or block of each span.
        values: The RMS that stands for the span, or NaN.
        low, high: The powers of ten at the ends of the palette.
    """

    labels: list[str]
    values: Floats
    nonfinite: Mask
    no_grad: Mask
    low: int
    high: int

    @property
    def zero(self) -> Mask:
        return np.equal(self.values, 0)

    @property
    def marks(self) -> dict[str, Mask]:
        """The cells that have no shade but a mark, in the order of `looks`."""
        return {ZERO: self.zero, NO_GRADIENT: self.no_grad, NONFINITE: self.nonfinite}

    def looks(self, count: int) -> Integers:
        """Each cell's place in a list of `count` colours, then the three `marks`, and last `EMPTY`."""
        positive = self.values > 0
        share = (np.log10(np.where(positive, self.values, 1)) - self.low) / (self.high - self.low)
        shades = np.clip(share * count, 0, count - 1).astype(np.int64)
        cases = [self.nonfinite, self.no_grad, self.zero, positive]
        return np.select(cases, [count + 2, count + 1, count, shades], EMPTY)


def heat_of(table: LayerTable, most_spans: int) -> Heat:
    """Layers by steps. A span shows its largest RMS."""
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
    labels = [f"{step:,}" for step in grid.steps[shown][edges]]
    # The palette has room for every layer's usual size, and a late explosion cannot stretch it.
    sizes = [*_bulk(largest[table.by_depth], 1, 90), *table.medians_by_depth]
    return Heat(labels, largest, nonfinite, no_grad, *log_range(sizes, _FEWEST_DECADES))


def role_heat(table: RoleTable, roles: Sequence[Role], most_spans: int) -> Heat:
    """Roles by blocks. A span shows its smallest RMS, so that one starved block is not lost."""
    blocks = sorted({block for role in roles for block in role.statuses})
    spans = min(most_spans, len(blocks))
    span_of = {block: place * spans // len(blocks) for place, block in enumerate(blocks)}
    values = np.full((len(roles), spans), np.nan)
    nonfinite, no_grad, zero = np.zeros((3, *values.shape), dtype=bool)
    for row, role in enumerate(roles):
        np.fmin.at(values[row], [span_of[block] for block in role.by_block], list(role.by_block.values()))
        for mask, status in ((nonfinite, "nonfinite"), (no_grad, "no_grad"), (zero, "zero")):
            mask[row, [span_of[block] for block, own in role.statuses.items() if own == status]] = True
    labels = short_labels([table.blocks[block] for block in blocks], 4)
    firsts = np.unique(list(span_of.values()), return_index=True)[1]
    matrices = values[[role.is_matrix for role in roles]]
    low, high = log_range(matrices if matrices.size else values, 3)
    values[zero] = 0
    return Heat([labels[first] for first in firsts], values, nonfinite, no_grad, low, high)


def block_heat(sizes: pd.DataFrame, table: LayerTable, layout: Layout) -> Heat:
    """Blocks by roles, as in `sizes`. A layer that has died or gone NaN is marked, whatever its median."""
    heat = heat_of_values(sizes.to_numpy(copy=True))
    marks = heat.marks
    for layer in table.layers:
        if layer.mark:
            block, role, _ = layout.place(layer.name)
            marks[layer.mark][sizes.index.get_loc(block), sizes.columns.get_loc(role)] = True
    heat.values[marks[ZERO]] = 0
    return heat


def heat_of_values(values: Floats) -> Heat:
    """With a palette that a few stray values cannot stretch."""
    nonfinite, no_grad = np.zeros((2, *values.shape), dtype=bool)
    return Heat([], values, nonfinite, no_grad, *log_range(_bulk(values, 2, 99), 3))


def _bulk(values: Floats, *percentiles: int) -> Floats:
    """These percentiles of the positive values, if there are any."""
    positive = values[values > 0]
    return np.percentile(positive, percentiles, method="nearest") if positive.size else positive
