"""The layer table, folded into blocks by roles."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..schema import PARAMETER_KINDS, SEVERITIES
from .blocks import Layout
from .labels import role_labels, short_labels
from .layers import Layer, LayerTable
from .samples import Samples

_MOST_ROWS = 16
# Roles that lie at least so many times below all others are pointed out.
_GAP = 10
_GRAVEST_FIRST = ("nonfinite", "no_grad", "zero", "overflow", "ok")


class Role(NamedTuple):
    """The tensors that do the same job in each block. One outside any stack is a role of its own.

    Attributes:
        summary: Under a short label. `first` and `last` are the first and the last block's medians, and
            `median` and `largest` are over the blocks'.
        by_block: The median RMS in each block that has one.
        statuses: The gravest status in each block that has this role.
        flagged: The blocks in which a warning or an error names it.
        layers: Its tensors, in the layer table.
    """

    summary: Layer
    by_block: dict[int, float]
    statuses: dict[int, str]
    flagged: set[int]
    layers: list[int]
    is_matrix: bool
    is_stacked: bool

    @property
    def is_repeated(self) -> bool:
        return self.is_matrix and self.is_stacked and len(self.statuses) > 1


class Gap(NamedTuple):
    """In this subject's RMS, the roles `below` are at least `factor` times smaller than all others."""

    subject: str
    below: list[str]
    factor: float


class RoleTable(NamedTuple):
    """The roles of one kind over its blocks, which are in forward order.

    Attributes:
        gaps: The repeated weight roles that lie far below all others, in size or in their updates.
    """

    subject: str
    blocks: list[str]
    roles: list[Role]
    gaps: list[Gap]

    @property
    def weakest(self) -> list[str]:
        return list(dict.fromkeys(name for gap in self.gaps for name in gap.below))

    @property
    def leading(self) -> list[Role]:
        """As many as fit a screen, in their own order: those with trouble, and then the most telling."""

        def rank(place: int) -> tuple[bool, ...]:
            role = self.roles[place]
            is_fine = role.summary.verdict == "ok" and role.summary.name not in self.weakest
            return is_fine, not role.is_repeated, not role.is_matrix

        chosen = sorted(range(len(self.roles)), key=rank)[:_MOST_ROWS]
        return [self.roles[place] for place in sorted(chosen)]


class _Key(NamedTuple):
    """What the tensors of one role have in common."""

    name: str
    is_matrix: bool
    is_stacked: bool


def role_table(table: LayerTable, layout: Layout) -> RoleTable:
    places = [layout.place(layer.name) for layer in table.layers]
    blocks = layout.in_forward_order(place.block for place in places)
    index = {block: number for number, block in enumerate(blocks)}
    members: dict[_Key, dict[int, list[int]]] = defaultdict(dict)
    for number, (layer, place) in enumerate(zip(table.layers, places, strict=True)):
        is_matrix = table.grid.kind not in PARAMETER_KINDS or layout.is_matrix(layer.name)
        key = _Key(layout.role_of(layer.name), is_matrix, place.is_stacked)
        members[key].setdefault(index[place.block], []).append(number)
    roles = [_role(label, key, table, members[key]) for key, label in _labels(members).items()]
    roles.sort(key=lambda role: (not role.is_repeated, not role.is_matrix))
    repeated = [role.summary for role in roles if role.is_repeated]
    sizes = {role.name: role.median for role in repeated}
    sizes |= {role.name: 0 for role in repeated if role.median is None and role.status == "no_grad"}
    gaps = [*_gaps(table.subject, sizes), *_gaps("Update", {role.name: role.update_rms for role in repeated})]
    return RoleTable(table.subject, blocks, roles, gaps)


def _labels(keys: Collection[_Key]) -> dict[_Key, str]:
    stacked = [key for key in keys if key.is_stacked]
    lone = [key for key in keys if not key.is_stacked]
    names = []
    for key in stacked:
        # In a Sequential, the weights of convolutions and of norms have one name.
        is_namesake = not key.is_matrix and key._replace(is_matrix=True) in keys
        names.append(f"{key.name} (vectors)" if is_namesake else key.name)
    labels = role_labels(names) + role_labels(short_labels([key.name for key in lone], 40))
    return dict(zip(stacked + lone, labels, strict=True))


def block_frame(samples: Samples, kind: str, stat: str) -> pd.DataFrame:
    """A row per block and a column per role. Where experts share a cell, it has their median."""
    layout, values = samples.layout, samples.medians(kind, stat)
    cells: dict[tuple[str, str], list[float | None]] = defaultdict(list)
    for name in samples.grid(kind).names:
        cells[layout.place(name)[:2]].append(values.get(name))
    blocks = pd.Index(layout.in_forward_order(block for block, _ in cells), name="block")
    roles = pd.Index([role for _, role in cells]).unique()
    table = np.full((len(blocks), len(roles)), np.nan)
    for (block, role), own in cells.items():
        table[blocks.get_loc(block), roles.get_loc(role)] = middle(own)
    return pd.DataFrame(table, blocks, roles)


def _role(label: str, key: _Key, table: LayerTable, members: Mapping[int, list[int]]) -> Role:
    sizes, statuses, flagged = {}, {}, set()
    for block in sorted(members):
        own = [table.layers[place] for place in members[block]]
        sizes[block], statuses[block] = middle(layer.median for layer in own), _gravest(own)
        if any(layer.flagged for layer in own):
            flagged.add(block)
    known = {block: size for block, size in sizes.items() if size is not None}
    places = list(chain(*members.values()))
    layers = [table.layers[place] for place in places]
    summary = Layer(
        label,
        _gravest(layers),
        first=sizes[min(sizes)],
        median=middle(known.values()),
        last=sizes[max(sizes)],
        largest=max(known.values(), default=None),
        update_ratio=middle(layer.update_ratio for layer in layers),
        findings=_gravest_findings(layers),
        update_rms=middle(layer.update_rms for layer in layers),
    )
    return Role(summary, known, statuses, flagged, places, key.is_matrix, key.is_stacked)


def middle(values: Iterable[float | None]) -> float | None:
    """The median of those that are known."""
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _gravest(layers: Iterable[Layer]) -> str:
    return min((layer.status for layer in layers), key=_GRAVEST_FIRST.index)


def _gravest_findings(layers: Iterable[Layer]) -> dict[str, str]:
    """A rule may warn of one layer and only note another."""
    findings = [item for layer in layers for item in layer.findings.items()]
    findings.sort(key=lambda item: SEVERITIES.index(item[1]) if item[1] in SEVERITIES else 0)
    gravest: dict[str, str] = {}
    for rule, severity in findings:
        gravest.setdefault(rule, severity)
    return gravest


def _gaps(subject: str, by_role: Mapping[str, float | None]) -> Iterator[Gap]:
    """The roles that have nothing, and among the others the widest gap in the lower half, if it is wide."""
    sizes = sorted((size, name) for name, size in by_role.items() if size)
    zeros = [name for name, size in by_role.items() if size == 0]
    if sizes and zeros:
        yield Gap(subject, zeros, np.inf)
    gaps = [(sizes[count][0] / sizes[count - 1][0], count) for count in range(1, len(sizes) // 2 + 1)]
    factor, count = max(gaps, default=(1, 0))
    if factor >= _GAP:
        yield Gap(subject, [name for _, name in sizes[:count]], factor)
