"""A model as repeated blocks whose tensors have the same roles, worked out from the names alone.

Numbered siblings form a *family*, such as `layers.0`, `layers.1` or `layer1`, `layer2`. It is a *stack* if
its members are alike and hold several weight matrices each. A name's block is its first member of a stack. If
that is only a stage around another stack, the block is the inner member.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ..storage.metadata import Metadata

WHOLE = "(whole)"
_NUMBERED = re.compile(r"(.*?)\d+[a-z]?")
# These stand side by side within a block, so all of them have one role.
_SIDE_BY_SIDE = re.compile(r"(expert|head)s?[._]?\d+(?=\.|$)", re.IGNORECASE)
_VECTOR = re.compile(r"bias$|(norm|bn|ln)\w*\.weight$", re.IGNORECASE)


class Place(NamedTuple):
    """Where a name belongs. Outside any stack, as for an embedding or a head, its module is its block."""

    block: str
    role: str
    is_stacked: bool


class Layout:
    """The blocks and roles of one model. All its parameters count, so a pattern changes nothing."""

    def __init__(self, metadata: Metadata, names: Iterable[str]) -> None:
        """Without a parameter table, `names` stand in for it."""
        self._axes = {record["name"]: len(record["shape"]) for record in metadata.parameters}
        self._root, known = _Node(), list(self._axes or names)
        for name in known:
            self._root.add(name.split("."), self.is_matrix(name) and "lora" not in name.lower())
        self._places = {name: self._locate(name) for name in known}
        self._has_stacks = any(place.is_stacked for place in self._places.values())
        used = [known[index] for index in metadata.forward_order if 0 <= index < len(self._axes)]
        self._ranks: dict[str, int] = {}
        for rank, name in enumerate(used):
            self._ranks.setdefault(self._places[name].block, rank)

    def is_matrix(self, name: str) -> bool:
        return self._axes[name] > 1 if name in self._axes else not _VECTOR.search(name)

    def place(self, name: str) -> Place:
        """Of a parameter, a module or a watched tensor. A model without a stack counts as one."""
        place = self._places.get(name) or self._locate(name, is_module=bool(self._axes) or "[" in name)
        return place if self._has_stacks else place._replace(is_stacked=True)

    def role_of(self, name: str) -> str:
        """A tensor outside any stack is a role of its own."""
        place = self.place(name)
        return place.role if place.is_stacked else name

    def in_forward_order(self, blocks: Iterable[str]) -> list[str]:
        """A block that the autograd graph has not shown stays after the one before it."""
        ranks, rank = {}, -1
        for block in blocks:
            ranks[block] = rank = self._ranks.get(block, rank)
        return sorted(ranks, key=ranks.__getitem__)

    def _locate(self, name: str, *, is_module: bool = False) -> Place:
        path, bracket, part = name.partition("[") if is_module else (name, "", "")
        segments = path.split(".")
        end = stacked = self._end_of_block(segments)
        if not stacked:
            owner = len(segments) if is_module else max(len(segments) - 1, 1)
            end = next((place for place, segment in enumerate(segments, 1) if segment.isdigit()), owner)
        role = _SIDE_BY_SIDE.sub(lambda match: match[0].rstrip("0123456789") + "*", ".".join(segments[end:]))
        return Place(".".join(segments[:end]), (role or WHOLE) + bracket + part, bool(stacked))

    def _end_of_block(self, segments: Sequence[str]) -> int:
        node, block, end = self._root, None, 0
        for place, segment in enumerate(segments):
            if segment not in node.children:
                break
            family = node.families.get(_stem(segment))
            node = node.children[segment]
            if family and block is None:
                is_block = family.is_stack
            elif family and block and not _SIDE_BY_SIDE.search(".".join(segments[end : place + 1])):
                is_near = segment.isdigit() and place - end <= 1
                is_block = family.is_uniform and (is_near or family.matrices > 0.6 * block.matrices)
            else:
                is_block = False
            if is_block:
                block, end = node, place + 1
        return end


class _Node:
    """A module or a parameter. `matrices` leaves out those of LoRA, which make one layer look like three."""

    def __init__(self) -> None:
        self.children: defaultdict[str, _Node] = defaultdict(_Node)
        self.matrices = 0

    def add(self, segments: Sequence[str], is_matrix: bool) -> None:
        node = self
        for segment in segments:
            node = node.children[segment]
            node.matrices += is_matrix

    @cached_property
    def families(self) -> dict[str | None, "_Family"]:
        members = defaultdict(list)
        for segment, child in self.children.items():
            members[_stem(segment)].append(child)
        return {stem: _Family(nodes) for stem, nodes in members.items() if stem is not None}

    @cached_property
    def contents(self) -> frozenset[str]:
        """The names below, without their numbers."""
        below = ((re.sub(r"\d+", "", key), child) for key, child in self.children.items())
        return frozenset(f"{key}.{rest}" for key, child in below for rest in child.contents or [""])


class _Family:
    """Siblings whose names differ only in a number."""

    def __init__(self, members: list[_Node]) -> None:
        large = [member for member in members if member.matrices > 1]
        pairs = [*pairwise(large), *zip(large, large[2:], strict=False)]
        self.matrices = sum(member.matrices for member in members)
        self.is_stack = any(_are_alike(*pair) for pair in pairs)
        self.is_uniform = len(large) == len(members) and all(_are_alike(*pair) for pair in pairs)


def _are_alike(one: _Node, other: _Node) -> bool:
    a, b = one.contents, other.contents
    return 2 * len(a & b) > min(len(a), len(b))


def _stem(segment: str) -> str | None:
    match = _NUMBERED.fullmatch(segment)
    return match[1] if match else None
