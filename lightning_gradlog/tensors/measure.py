"""From live tensors of any kind to moments: sort them into groups, and start a kernel on each."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from .. import bins
from . import kernel_torch, kernels
from .kernels import Kernel
from .measurement import ALL, Measurement, Rows
from .moments import BINS, RECORD, SQUARES, SUM, ZEROS

_PLAIN = {Tensor, nn.Parameter}
_kind = attrgetter("layout", "is_nested", "dtype", "device")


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


def measure_norms(tensors: Sequence[Tensor | None]) -> Measurement:
    """The same for only the sums of squares, which cost less."""
    groups, counts, absent, _ = _sorted(tensors, False)
    result = Measurement(counts, absent, has_norms_only=True)
    for rows, members, kernel in groups:
        result.add_sums(rows, SQUARES, kernel.squares(members))
    return result


@torch.no_grad()
def measure_rows(
    tensors: Sequence[Tensor], firsts: Sequence[int], total: int, absent: list[int]
) -> Measurement:
    """Start reducing each index of each tensor's first axis into a row, from that tensor's `first` on."""
    counts = np.zeros(total, dtype=np.int64)
    result = Measurement(counts, absent)
    groups: defaultdict[object, list[tuple[range, Tensor]]] = defaultdict(list)
    for number, (first, tensor) in enumerate(zip(firsts, tensors, strict=True)):
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        span = range(first, first + tensor.shape[0])
        counts[span.start : span.stop] += tensor.numel() // len(span)
        # One that has to be copied is a group of its own, so that one buffer serves them all.
        groups[(tensor.dtype, tensor.device) if tensor.is_contiguous() else number].append((span, tensor))
    buffers: dict[object, Tensor] = {}
    for group in groups.values():
        members = [_packed_copy(tensor, buffers) for _, tensor in group]
        rows = np.concatenate([np.arange(span.start, span.stop) for span, _ in group])
        kernel: Kernel = kernel_torch
        if all(map(_is_packed, members)):
            kernel = kernels.choose(members[0].dtype, members[0].device, False)
        owners, records = kernel.reduce_rows(members)
        is_in_order = owners is ALL and len(rows) == total and np.array_equal(rows, np.arange(total))
        result.add_records(ALL if is_in_order else rows[owners], records)
    return result


def _packed_copy(tensor: Tensor, buffers: dict[object, Tensor]) -> Tensor:
    """The tensor itself if it is contiguous. New memory for each copy would cost more than the copying."""
    if tensor.is_contiguous():
        return tensor
    key, size = (tensor.dtype, tensor.device), tensor.numel()
    if key not in buffers or buffers[key].numel() < size:
        buffers[key] = tensor.new_empty(size)
    return buffers[key][:size].view(tensor.shape).copy_(tensor)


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


def _sorted(
    tensors: Sequence[Tensor | None], with_bins: bool
) -> tuple[list[_Group], list[int], list[int], dict[int, int]]:
    """The groups, each tensor's count, the rows without a tensor, and the zeros that sparse ones omit."""
    if _are_packed_alike(tensors):  # As a model's gradients usually are.
        members = cast(list[Tensor], list(tensors))
        kernel = kernels.choose(members[0].dtype, members[0].device, with_bins)
        return [_Group(ALL, members, kernel)], list(map(Tensor.numel, members)), [], {}
    by_kind: defaultdict[tuple[Any, ...], dict[int, Tensor]] = defaultdict(dict)
    counts, absent, implicit_zeros = [0] * len(tensors), [], {}
    for row, tensor in enumerate(tensors):
        if tensor is None:
            absent.append(row)
            continue
        is_packed = _is_packed(tensor)
        if not is_packed:
            tensor, counts[row] = _stored_values(tensor)
            is_packed = _is_packed(tensor)
            if counts[row]:
                implicit_zeros[row] = counts[row]
        if tensor.numel():
            counts[row] += tensor.numel()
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


def _are_packed_alike(tensors: Sequence[Any]) -> bool:
    """Whether all are packed, not empty, and of one type and device. It is quicker than asking each."""
    if not (tensors and set(map(type, tensors)) <= _PLAIN and len(set(map(_kind, tensors))) == 1):
        return False
    return (
        _is_packed(tensors[0])
        and all(map(Tensor.is_contiguous, tensors))
        and all(map(Tensor.data_ptr, tensors))
        and all(map(Tensor.numel, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )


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
