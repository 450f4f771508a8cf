"""Measuring the parts of a tensor, such as its experts or heads, from whatever piece of it this rank has."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..schema import Floats, Integers, Mask
from . import moments
from .measure import measure_rows
from .measurement import Measurement
from .moments import COUNT, SEEN, WIDTH


class Split(NamedTuple):
    """So many equal parts along a dimension. `noun` says what they are: `experts`, `heads` or `parts`."""

    dim: int
    number: int
    noun: str


class Slab(NamedTuple):
    """What a rank holds of some neighbouring parts, from `first` on. They lie along the first axis."""

    first: int
    values: Tensor


def slabs_of_box(box: Tensor, dim: int, offset: int, size: int) -> Iterator[Slab]:
    """Views of a box that begins at `offset` along a dimension which is cut into parts of this `size`."""
    done, length = 0, box.shape[dim]
    while done < length and box.numel():
        part, inside = divmod(offset + done, size)
        parts, width = (length - done) // size, size
        if inside or not parts:
            parts, width = 1, min(size - inside, length - done)
        values = box if parts * width == length else box.narrow(dim, done, parts * width)
        values = values.view(*box.shape[:dim], parts, width, *box.shape[dim + 1 :])
        yield Slab(part, values.movedim(dim, 0) if dim else values)
        done += parts * width


def slabs_of_flat(flat: Tensor, start: int, shape: Sequence[int], split: Split) -> Iterator[Slab]:
    """The same for the elements from `start` on. Taken as a matrix, they are whole rows between two ends."""
    row = prod(shape[split.dim :])
    for _, rows in slabs_of_box(flat, 0, start, row):
        yield from slabs_of_box(rows, 1, start % row, row // split.number)
        start += rows.numel()


def measure_slabs(tensors: Sequence[Sequence[Slab] | None], splits: Sequence[Split]) -> Measurement:
    """Start on a row for each part of each tensor, one tensor after another."""
    *starts, total = accumulate((split.number for split in splits), initial=0)
    absent: list[int] = []
    firsts, matrices = [], []
    for start, split, slabs in zip(starts, splits, tensors, strict=True):
        if slabs is None:
            absent += range(start, start + split.number)
        for first, values in slabs or ():
            firsts.append(start + first)
            matrices.append(values)
    return measure_rows(matrices, firsts, total, absent)


def dense(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()


class SplitMeasurement(Measurement):
    """A row for each of some tensors. Those that are split are measured by their parts, which add up to them.

    Args:
        wholes: Of the tensors at `whole_rows`. A split one may be among them, for its histogram.
        of_parts: Of the parts of the tensors that `splits` has by row.
    """

    def __init__(
        self, wholes: Measurement, whole_rows: list[int], of_parts: Measurement, splits: Mapping[int, Split]
    ) -> None:
        super().__init__(())
        self.parts = wholes.parts + of_parts.parts
        self._wholes, self._whole_rows, self._of_parts, self._splits = wholes, whole_rows, of_parts, splits
        self._starts = list(accumulate((split.number for split in splits.values()), initial=0))[:-1]

    @cached_property
    def table(self) -> Floats:
        wholes, rows = self._wholes.table, list(self._splits)
        table = moments.empty(len({*self._whole_rows, *rows}), with_bins=wholes.shape[1] > WIDTH)
        table[rows, :WIDTH] = moments.folded(self._of_parts.table, self._starts)
        table[self._whole_rows] = wholes
        return table

    def sizes(self, rows: Integers) -> tuple[Floats, Mask]:
        return self.table[rows, COUNT], self.table[rows, SEEN] > 0

    def by_part(self) -> dict[int, Floats]:
        table = self._of_parts.table
        splits = zip(self._splits.items(), self._starts, strict=True)
        return {row: table[start : start + split.number] for (row, split), start in splits}
