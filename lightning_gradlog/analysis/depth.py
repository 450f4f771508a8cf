"""What the chart of RMS by depth shows, whichever view draws it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..globs import heads
from .labels import short_labels
from .layers import LayerTable
from .roles import Role, RoleTable

_FARTHEST_POWER = 250
_SILENT = ("zero", "no_grad")


class Series(NamedTuple):
    """A value for each place on the axis, or None. `look` is `role`, `weakest`, or else the label itself."""

    label: str
    look: str
    values: list[float | None]


class Depth(NamedTuple):
    """The chart of RMS by depth. `low` and `high` are the powers of ten at the ends of its axis."""

    title: str
    names: list[str]
    series: list[Series]
    low: int
    high: int

    @property
    def labels(self) -> list[str]:
        is_by_layer = self.series[0].look == "first step"
        return short_labels(self.names, 26 if is_by_layer else 10)


def depth_of(table: LayerTable, roles: RoleTable) -> Depth:
    """A line for each role over the blocks. Without several roles, three lines over the layers."""
    repeated = [role for role in roles.leading if role.is_repeated]
    return _by_role(roles, repeated) if len(repeated) > 1 else _by_layer(table, roles)


def _by_role(table: RoleTable, repeated: list[Role]) -> Depth:
    shown = [role for role in table.roles if role.is_matrix or role.flagged]
    blocks = sorted({block for role in shown for block in role.statuses})

    def along(roles: Iterable[Role], only_flagged: bool = False) -> list[float | None]:
        sizes = {
            b: size
            for role in roles
            for b, size in role.by_block.items()
            if b in role.flagged or not only_flagged
        }
        return [_drawable(sizes.get(block)) for block in blocks]

    series = [
        Series(role.summary.name, "weakest" if role.summary.name in table.weakest else "role", along([role]))
        for role in repeated
    ]
    others = along(role for role in shown if role.is_matrix and not role.is_repeated)
    statuses = [{role.statuses.get(block) for role in shown} for block in blocks]
    silent, broken = ([not own.isdisjoint(which) for own in statuses] for which in (_SILENT, ["nonfinite"]))
    total = sum(role.is_repeated for role in table.roles)
    title = f"{table.subject} RMS by depth and role" + f" ({len(repeated)} of {total})" * (
        len(repeated) < total
    )
    series += [Series("other weights", "other weights", others)] * any(others)
    return _with_marks(
        title, [table.blocks[block] for block in blocks], series, silent, broken, along(shown, True)
    )


def _by_layer(table: LayerTable, roles: RoleTable) -> Depth:
    order = {block: place for place, block in enumerate(roles.blocks)}
    layers = [table.layers[place] for place in table.by_depth]
    layers.sort(
        key=lambda layer: next((order[head] for head in _nearest_first(layer.name) if head in order), 0)
    )
    figures = {"first step": "first", "last step": "last", "median": "median"}
    series = [
        Series(label, label, [_drawable(getattr(one, key)) for one in layers])
        for label, key in figures.items()
    ]
    return _with_marks(
        f"{table.subject} RMS by depth" + " (weight matrices)" * (len(layers) < len(table.layers)),
        [layer.name for layer in layers],
        series,
        [layer.status in _SILENT or layer.median == 0 for layer in layers],
        [layer.status == "nonfinite" for layer in layers],
        [_drawable(layer.median) if layer.flagged else None for layer in layers],
    )


def _with_marks(
    title: str,
    names: list[str],
    series: list[Series],
    silent: list[bool],
    broken: list[bool],
    named: list[float | None],
) -> Depth:
    """What a log axis has no place for is marked at its edges."""
    low, high = log_range(
        [value for one in (*(s.values for s in series), named) for value in one if value], 2
    )
    marks = {
        "zero or no gradient": [10.0**low if is_marked else None for is_marked in silent],
        "NaN or inf": [10.0**high if is_marked else None for is_marked in broken],
        "named in a finding": named,
    }
    return Depth(title, names, series + [Series(k, k, v) for k, v in marks.items() if any(v)], low, high)


def _nearest_first(name: str) -> list[str]:
    return sorted(heads(name), key=len, reverse=True)


def log_range(values: ArrayLike, fewest_decades: int) -> tuple[int, int]:
    """Powers of ten around the positive values. A wide range keeps small differences looking small."""
    array = np.asarray(values, dtype=float)
    positive = array[array > 0]
    if not positive.size:
        return -fewest_decades, 0
    least, most = np.clip(np.log10([positive.min(), positive.max()]), -_FARTHEST_POWER, _FARTHEST_POWER)
    return min(math.floor(least), math.ceil(most) - fewest_decades), math.ceil(most)


def _drawable(value: float | None) -> float | None:
    return value if value is not None and 0 < value < math.inf else None
