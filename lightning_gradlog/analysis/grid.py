"""A log's rows as arrays of steps by names, in which a gap, a NaN and an overflow stay apart."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..schema import PARAMETER_KINDS, STATUSES, Floats, Integers, Mask
from ..storage.contents import LogContents

_ROWS_AT_ONCE = 1 << 18


class Wide(NamedTuple):
    """One number for each step and name. Where it is `missing`, `values` holds NaN."""

    steps: Integers
    names: list[str]
    values: Floats
    missing: Mask
    overflow: Mask

    @property
    def counted(self) -> Mask:
        """The values that say something about training: present, and not at a step that the scaler skips."""
        return ~(self.missing | self.overflow)

    @property
    def finite(self) -> Floats:
        """The counted, finite values, and NaN elsewhere."""
        return np.where(self.counted & np.isfinite(self.values), self.values, np.nan)

    def as_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.values, pd.Index(self.steps, name="global_step"), self.names)


@dataclass(frozen=True)
class Grid:
    """The rows of one kind.

    Attributes:
        places: For each step and name, its row in `frame`, or -1.
        status: For each step and name, an index into `STATUSES`, or -1.
    """

    frame: pd.DataFrame
    kind: str
    steps: Integers
    names: list[str]
    places: Integers
    status: NDArray[np.int8]

    def has(self, *statuses: str) -> Mask:
        return np.isin(self.status, [STATUSES.index(status) for status in statuses], kind="sort")

    def steps_with(self, *statuses: str) -> Integers:
        return self.steps[self.has(*statuses).any(axis=1)]

    def strips(self) -> Iterator["Grid"]:
        """A few names at a time, so that the work on a long log takes little memory."""
        width = _ROWS_AT_ONCE // max(len(self.steps), 1) + 1
        for start in range(0, len(self.names), width):
            cut = slice(start, start + width)
            yield replace(self, names=self.names[cut], places=self.places[:, cut], status=self.status[:, cut])

    def cells(self, column: str) -> pd.DataFrame:
        """Any column of the rows, as it was logged."""
        values = self.frame[column].to_numpy()[self.places]
        cells = pd.DataFrame(values, pd.Index(self.steps, name="global_step"), self.names)
        return cells.where(self.places >= 0)

    def wide(self, stat: str) -> Wide:
        empty = self.frame["numel"].to_numpy()[self.places] == 0
        missing = (self.places < 0) | self.has("no_grad") | empty
        values = self.frame[stat].to_numpy()[self.places]
        values[missing] = np.nan
        return Wide(self.steps, self.names, values, missing, self.has("overflow"))


def grid_of(log: LogContents, kind: str, is_wanted: Mask) -> Grid:
    """Of some rows, with their names in model order. Of duplicates, the last wins."""
    frame = log.rows
    steps, labels = frame["global_step"].to_numpy(), pd.Categorical(frame["name"])
    own_steps, own_codes = np.sort(pd.unique(steps[is_wanted])), pd.Index(pd.unique(labels.codes[is_wanted]))
    places = np.full((len(own_steps), len(own_codes)), -1, dtype=np.min_scalar_type(-len(frame) - 1))
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        rows = start + np.flatnonzero(is_wanted[start : start + _ROWS_AT_ONCE])
        across = own_codes.get_indexer(pd.Index(labels.codes[rows]))
        places[np.searchsorted(own_steps, steps[rows]), across] = rows
    names = labels.categories[own_codes].tolist()
    order = _model_order(log, kind, names, places)
    places = places[:, order]
    statuses = pd.Categorical(frame["status"])
    indices = np.array([STATUSES.index(status) for status in statuses.categories], dtype=np.int8)
    status = np.where(places < 0, -1, indices[statuses.codes[places]])
    return Grid(frame, kind, own_steps.astype(np.int64), [names[column] for column in order], places, status)


def _model_order(log: LogContents, kind: str, names: list[str], places: Integers) -> list[int]:
    """The order of a grid's columns: that of the parameter table, or else of the rows."""
    positions = {record["name"]: position for position, record in enumerate(log.metadata.parameters)}
    if not names or (kind in PARAMETER_KINDS and positions.keys() >= set(names)):
        return sorted(range(len(names)), key=lambda column: positions[names[column]])
    # Each step lists its names in model order. Those that join later are fitted between the others.
    order: list[int] = []
    for rows in places[np.unique((places >= 0).argmax(axis=0))]:
        known = set(order)
        before: dict[int, list[int]] = {}
        new: list[int] = []
        for column in np.argsort(rows)[np.count_nonzero(rows < 0) :].tolist():
            if column in known:
                before[column], new = new, []
            else:
                new.append(column)
        order = [column for old in order for column in (*before.get(old, ()), old)] + new
    return order


def spread(rows: pd.DataFrame, column: str, steps: Integers, names: list[str], overflow: Any = False) -> Wide:
    """A column of another table, at these steps and names. Of duplicates, the last wins."""
    down = pd.Index(steps).get_indexer(pd.Index(rows["global_step"]))
    across = pd.Index(names).get_indexer(pd.Index(rows["name"]))
    is_wanted = (down >= 0) & (across >= 0)
    cells = down[is_wanted], across[is_wanted]
    values = np.full((len(steps), len(names)), np.nan)
    missing = np.ones(values.shape, dtype=bool)
    values[cells], missing[cells] = rows[column].to_numpy()[is_wanted], False
    return Wide(steps, names, values, missing, np.broadcast_to(overflow, values.shape))


def shared(one: Grid, other: Grid) -> tuple[Grid, Grid]:
    """Both grids, with only the rows that they have in common."""
    steps = np.intersect1d(one.steps, other.steps)
    names = pd.Index(one.names).intersection(pd.Index(other.names), sort=False)
    cells = [
        np.ix_(np.searchsorted(grid.steps, steps), pd.Index(grid.names).get_indexer(names))
        for grid in (one, other)
    ]
    in_both = (one.places[cells[0]] >= 0) & (other.places[cells[1]] >= 0)

    def cut(grid: Grid, own: Any) -> Grid:
        places, status = np.where(in_both, grid.places[own], -1), np.where(in_both, grid.status[own], -1)
        return Grid(grid.frame, grid.kind, steps, names.tolist(), places, status)

    return cut(one, cells[0]), cut(other, cells[1])


def medians(values: Floats) -> Floats:
    """Of each column, without its NaNs. `numpy.nanmedian` would warn about a column with nothing else."""
    ordered, count = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    across = np.arange(values.shape[1])
    return np.asarray(ordered[(count - 1) // 2, across] / 2 + ordered[count // 2, across] / 2)


def median_by_name(names: list[str], values: Floats) -> dict[str, float]:
    """Over the steps, for the names that have any value."""
    if not len(values):
        return {}
    found = zip(names, medians(values).tolist(), strict=True)
    return {name: median for name, median in found if not np.isnan(median)}
