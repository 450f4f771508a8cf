"""From live tensors of any kind to moments: sort them into groups, and start a kernel on each."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import bins
from ..schema import Floats
from . import kernel_torch, kernels
from .kernels import Kernel
from .measurement import ALL, Measurement, Rows
from .moments import BINS, RECORD, SQUARES, SUM, ZEROS
from .pending import fetch

_PLAIN = Tensor, nn.Parameter
_kind = attrgetter("__class__", "layout", "is_nested", "dtype", "is_cpu", "requires_grad")


class _Group(NamedTuple):
    rows: Rows
    tensors: list[Tensor]
    kernel: Kernel


def measure(tensors: Sequence[Tensor | None], *, bin_unit: Tensor | float | None = None) -> Measurement:
    """Start reducing tensors of any dtype and layout. None gives a row that has seen nothing.

    With `bin_unit`, each row also gets the histogram of its values divided by that number.
    """
    with_bins = bin_unit is not None
    groups, counts, absent, implicit_zeros = _sorted(tensors, with_bins)
    result = Measurement(counts, absent, with_bins=with_bins)
    for rows, members, kernel in groups:
        owners, records = kernel.reduce(members)
        result.add_records(owners if rows is ALL else np.asarray(rows)[owners], records)
        if bin_unit is not None:
            result.add_sums(rows, BINS, kernel.count_bins(members, bin_unit))
    for row, count in implicit_zeros.items():
        record = np.zeros((1, RECORD))
        record[0, ZEROS] = count
        result.add_records([row], record)
        if with_bins:
            result.add_sums([row], BINS.start + bins.ZERO, record[:, ZEROS])
    return result


@torch.no_grad()
def measure_norms(tensors: Sequence[Tensor | None]) -> Measurement:
    """The same for only the sums of squares, which cost less."""
    groups, counts, absent, _ = _sorted(tensors, False)
    result = Measurement(counts, absent, has_norms_only=True)
    for rows, members, kernel in groups:
        result.add_sums(rows, SQUARES, kernel.squares(members))
    return result


class RepeatedNorms:
    """`measure_norms` for step after step on a CPU, where sorting small tensors costs more than their norms.

    While the tensors are all of one kind, they go straight to the kernel that was chosen for it.
    """

    _kinds: set[tuple[Any, ...]] | None = None
    _kernel: Kernel

    def squares(self, tensors: Sequence[Tensor]) -> Floats:
        kinds = set(map(_kind, tensors))
        if kinds == self._kinds and (self._kernel is kernel_torch or _are_in_order(tensors)):
            return np.asarray(self._kernel.squares(tensors))
        first = tensors[0]
        if len(kinds) == 1 and first.is_cpu and not first.requires_grad and all(map(_is_packed, tensors)):
            self._kinds, self._kernel = kinds, kernels.choose(first.dtype, first.device, False)
        return measure_norms(tensors).squares()


@torch.no_grad()
def measure_products(left: Sequence[Tensor | None], right: Sequence[Tensor | None]) -> Measurement:
    """Start the inner product of each pair, which is its row's `SUM`. One with a None is not `SEEN`."""
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    absent = []
    for row, (a, b) in enumerate(zip(left, right, strict=True)):
        if a is None or b is None:
            absent.append(row)
        else:
            by_device.setdefault(a.device, {})[row] = kernel_torch.product(a, b)
    result = Measurement([0] * len(left), absent, has_norms_only=True)
    for products in by_device.values():
        result.add_sums(list(products), SUM, torch.stack(list(products.values())))
    return result


def moments_of(tensors: Sequence[Tensor | None]) -> Floats:
    """Measure and fetch at once."""
    fetch([measurement := measure(tensors)])
    return measurement.table


def _sorted(
    tensors: Sequence[Tensor | None], with_bins: bool
) -> tuple[list[_Group], list[int], list[int], dict[int, int]]:
    """The groups, each tensor's count, the rows without a tensor, and the zeros that sparse ones omit."""
    by_kind: defaultdict[tuple[Any, ...], dict[int, Tensor]] = defaultdict(dict)
    counts, absent, implicit_zeros = [0] * len(tensors), [], {}
    for row, tensor in enumerate(tensors):
        if tensor is None:
            absent.append(row)
            continue
        if not (is_packed := _is_packed(tensor)):
            tensor, counts[row] = _stored_values(tensor)
            is_packed = _is_packed(tensor)
            if counts[row]:
                implicit_zeros[row] = counts[row]
        if count := tensor.numel():
            counts[row] += count
            by_kind[tensor.dtype, tensor.is_cpu or tensor.device, is_packed][row] = tensor
    groups = []
    for (*_, is_packed), group in by_kind.items():
        members = list(group.values())
        kernel = kernels.choose(members[0].dtype, members[0].device, with_bins) if is_packed else kernel_torch
        groups.append(_Group(ALL if len(group) == len(tensors) else list(group), members, kernel))
    return groups, counts, absent, implicit_zeros


def _is_packed(tensor: Tensor) -> bool:
    """Whether the tensor is real numbers, one after another, at its data pointer."""
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and tensor.dtype.is_floating_point
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.is_contiguous()
        and tensor.data_ptr() != 0
    )


def _are_in_order(tensors: Sequence[Tensor]) -> bool:
    """What `_is_packed` asks beyond a tensor's kind, but for the sign, which squares do not mind."""
    return all(map(Tensor.is_contiguous, tensors)) and all(map(Tensor.data_ptr, tensors))


@torch.no_grad()
def _stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor's real values in some order, copied only if need be, and how many zeros it leaves out."""
    implicit_zeros = 0
    if tensor.is_nested:
        tensor = tensor.contiguous().values()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout is not torch.strided:
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        values = (wide.coalesce() if wide.is_sparse else wide).values()
        tensor, implicit_zeros = values, tensor.numel() - values.numel()
    if tensor.is_complex():
        tensor, implicit_zeros = torch.view_as_real(tensor.resolve_conj()), 2 * implicit_zeros
    # In the order of memory, a channels_last or transposed tensor is contiguous.
    by_stride = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.resolve_neg().permute(by_stride), implicit_zeros
