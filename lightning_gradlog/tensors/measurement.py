"""A table of moments that is put together from the kernels' results: on the host, or over ranks."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..schema import Floats, Integers, Mask
from . import devices, moments
from .moments import COUNT, EXTREMES, NONFINITE, SEEN, SQUARES, SUMS
from .pending import Part, Pending, fetch

# Rows of a table: all of them, or some.
Rows = slice | Sequence[int] | Integers
ALL = slice(None)


class Measurement(Pending):
    """The moments of some tensors, a row each.

    Args:
        counts: Each tensor's number of elements.
        absent: The rows that have no tensor.
        has_norms_only: Only `SEEN`, `COUNT` and `SQUARES` are measured, and whether `NONFINITE` is above 0.
    """

    def __init__(
        self,
        counts: Sequence[int] | Integers,
        absent: Sequence[int] = (),
        *,
        with_bins: bool = False,
        has_norms_only: bool = False,
    ) -> None:
        super().__init__()
        self._counts, self._absent = counts, absent
        self._with_bins, self._has_norms_only = with_bins, has_norms_only

    def add_records(self, owners: Rows, records: Tensor | Floats) -> None:
        """A kernel's records. Several may have the same owner."""
        self.parts.append(Part((owners, None), records))

    def add_sums(self, rows: Rows, columns: int | slice, sums: Tensor | Floats) -> None:
        """Each row may be named only once."""
        self.parts.append(Part((rows, columns), sums))

    @cached_property
    def table(self) -> Floats:
        fetch([self])
        table = self._table_of(self.parts)
        if self._has_norms_only:
            table[:, NONFINITE] = ~np.isfinite(table[:, SQUARES])
        return table

    def squares(self) -> Floats:
        """That column of `table`, which a lone part gives without building the rest."""
        if len(self.parts) == 1 and self.parts[0].place[0] is ALL and self.parts[0].place[1] == SQUARES:
            return self.parts[0].array()
        return self.table[:, SQUARES]

    def sizes(self, rows: Integers) -> tuple[Floats, Mask]:
        """For these rows, the number of elements and whether there is a tensor at all."""
        if self._absent:
            return self.table[rows, COUNT], self.table[rows, SEEN] > 0
        return np.array(self._counts, dtype=float)[rows], np.ones(len(rows), dtype=bool)

    def by_part(self) -> dict[int, Floats]:
        """For the row of each tensor that is split, the moments of its parts."""
        return {}

    def merged(self, copies: Floats, device: torch.device) -> "Measurement":
        """Start merging each row over all ranks, counting once the elements that `copies` ranks hold alike.

        The table is put together on the device, so nothing waits for it.
        """
        known = self._table_of(part for part in self.parts if part.on_device is None)
        both = devices.upload(np.column_stack([known, copies]), torch.float64, device)
        table, divisors = both[:, :-1], both[:, -1:]
        for part in self.parts:
            if part.on_device is not None:
                rows, columns = part.place
                _merge_on_device(table, rows, columns, part.on_device.to(device))
        size, with_bins, has_norms_only = len(known), self._with_bins, self._has_norms_only
        whole = Measurement([0] * size, range(size), with_bins=with_bins, has_norms_only=has_norms_only)
        sums = (table[:, SUMS] / divisors).contiguous()
        dist.all_reduce(sums)
        whole.add_sums(ALL, SUMS, sums)
        if not has_norms_only:
            extremes = table[:, EXTREMES].contiguous()
            dist.all_reduce(extremes, dist.ReduceOp.MAX)
            whole.add_records(ALL, extremes)
        return whole

    def _table_of(self, parts: Iterable[Part]) -> Floats:
        table = moments.empty(len(self._counts), with_bins=self._with_bins)
        table[:, COUNT], table[:, SEEN] = self._counts, 1
        if self._absent:
            table[self._absent, SEEN] = 0
        for part in parts:
            rows, columns = part.place
            if columns is None:
                moments.merge_into(table, rows, part.array())
            else:
                table[rows, columns] += part.array()
        return table


def _merge_on_device(table: Tensor, rows: Any, columns: int | slice | None, values: Tensor) -> None:
    if rows is ALL:
        index = torch.arange(len(table), device=table.device)
    else:
        index = devices.upload(rows, torch.int64, table.device)
    if columns is None:
        extremes = values[:, EXTREMES]
        table[:, EXTREMES].scatter_reduce_(0, index[:, None].expand_as(extremes), extremes, "amax")
        columns, values = slice(SUMS.start, values.shape[1]), values[:, SUMS]
    table[:, columns].index_add_(0, index, values)
