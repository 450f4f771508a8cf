"""From live tensors to moments: start the work on each device, then fetch it all in one transfer."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..notices import warn
from ..schema import Floats
from . import foreach, kernel_torch, moments
from .moments import BINS, COUNT, EXTREMES, NONFINITE, SEEN, SQUARES, SUM, ZEROS

# Below this, a norm taken in float32 may have lost squares to underflow.
_SMALLEST_SAFE_NORM = 1e-15
_NORM_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Measurement:
    """The moments of some tensors, a row each. `table` is complete once it has been through `fetch`.

    Attributes:
        shards: If the tensors are shards, how many make up each whole.
    """

    def __init__(self, rows: int, *, with_bins: bool = False) -> None:
        self.table = moments.empty(rows, with_bins=with_bins)
        self.shards: list[int] = []
        self._on_device: list[tuple[Tensor, Callable[[Floats], object]]] = []
        self._rough: dict[int, Tensor] = {}

    def defer(self, owners: list[int], columns: Sequence[int], records: Tensor) -> None:
        def receive(values: Floats) -> None:
            complete = moments.empty(len(owners))
            complete[:, columns] = values.reshape(-1, len(owners)).T
            _mark_nonfinite(complete, only_if=list(columns) == [SQUARES])
            moments.merge_into(self.table, owners, complete)

        self._on_device.append((records, receive))

    def defer_bins(self, row: int, counts: Tensor) -> None:
        target = self.table[row, BINS]
        self._on_device.append((counts, lambda values: np.add(target, values, out=target)))


class Elements(Measurement):
    """A copy of some small vectors, end to end. `values` is complete once it has been through `fetch`."""

    def __init__(self, vectors: Sequence[Tensor]) -> None:
        super().__init__(0)
        self.sizes = np.array([len(vector) for vector in vectors], dtype=np.int64)
        self.values = np.empty(self.sizes.sum())
        owners = np.repeat(np.arange(len(vectors)), self.sizes)
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for row, vector in enumerate(vectors):
            groups[vector.device, vector.dtype].append(row)
        with torch.no_grad():
            for rows in groups.values():
                receive = partial(np.place, self.values, np.isin(owners, rows))
                self._on_device.append((_as_float64(torch.cat([vectors[row] for row in rows])), receive))


def measure(
    tensors: Sequence[Tensor | None], *, norms_only: bool = False, bin_unit: Tensor | float | None = None
) -> Measurement:
    """Start reducing tensors of any dtype and layout. None gives a row that has seen nothing.

    With `norms_only`, rely only on `SEEN`, `COUNT`, `SQUARES`, and on whether `NONFINITE` is above 0,
    and `fetch` before the tensors change, since it may look at some of them again.
    With `bin_unit`, each row also gets the histogram of its values divided by that number.
    """
    result = Measurement(len(tensors), with_bins=bin_unit is not None)
    fused = _fused_kernel(bin_unit is not None) if os.environ.get("GRADLOG_KERNEL") != "torch" else None
    groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
    counts = [-1] * len(tensors)
    with torch.no_grad():
        for row, tensor in enumerate(tensors):
            if tensor is None:
                continue
            if not (is_ordinary := _is_ordinary(tensor)):
                tensor, implicit_zeros = _stored_values(tensor)
                is_ordinary = _is_ordinary(tensor)
                if implicit_zeros:
                    result.table[row, [COUNT, ZEROS]] = implicit_zeros
                    result.table[row, EXTREMES] = 0
                    result.table[row, BINS][:1] = implicit_zeros
            counts[row] = count = tensor.numel()
            if count:
                is_fused = fused and is_ordinary and tensor.dtype is torch.float32 and tensor.is_cpu
                groups[None if is_fused else (tensor.device, tensor.dtype)][row] = tensor
        for key, group in groups.items():
            rows, members = list(group), list(group.values())
            if key is None and fused:
                for share in fused.reduce(members, norms_only=norms_only):
                    moments.merge_into(result.table, rows, share)
            elif norms_only and members[0].dtype in _NORM_DTYPES:
                _start_norms(result, group)
            else:
                owners, records = kernel_torch.reduce(members)
                result.defer([rows[owner] for owner in owners], kernel_torch.COLUMNS, records)
            if bin_unit is not None:
                _start_bins(result, group, bin_unit, fused if key is None else None)
    result.table[:, SEEN] = np.greater_equal(counts, 0)
    result.table[:, COUNT] += np.maximum(counts, 0)
    _mark_nonfinite(result.table, only_if=norms_only)
    return result


def measure_products(left: Sequence[Tensor | None], right: Sequence[Tensor | None]) -> Measurement:
    """Start the inner product of each pair, which is its row's `SUM`. One with a None is not `SEEN`."""
    with torch.no_grad():
        pairs = list(zip(left, right, strict=True))
        result = measure_numbers(
            [0 if a is None or b is None else kernel_torch.product(a, b) for a, b in pairs]
        )
    result.table[:, SEEN] = [a is not None and b is not None for a, b in pairs]
    return result


def measure_numbers(numbers: Sequence[Tensor | float]) -> Measurement:
    """Start fetching one-element tensors. Each value is its row's `SUM`."""
    result = Measurement(len(numbers))
    groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
    with torch.no_grad():
        for row, number in enumerate(numbers):
            if isinstance(number, Tensor):
                groups[number.device, number.dtype][row] = number.reshape(1)
            else:
                result.table[row, SUM] = number
        for group in groups.values():
            result.defer(list(group), [SUM], _as_float64(torch.stack(list(group.values())).real))
    return result


class Numbers:
    """Named scalars, which stay on their device unless their values are asked for."""

    def __init__(self, numbers: Mapping[str, Tensor | float]) -> None:
        self.names = numbers.keys()
        self._numbers = list(numbers.values())
        self._measurement: Measurement | None = None

    def start(self) -> Measurement:
        """For a `fetch` together with other measurements."""
        self._measurement = self._measurement or measure_numbers(self._numbers)
        return self._measurement

    def values(self) -> dict[str, float]:
        fetch([self.start()])
        return dict(zip(self.names, self.start().table[:, SUM].tolist(), strict=True))


def fetch(measurements: Iterable[Measurement]) -> None:
    """Complete these measurements, with one transfer from each device that holds a part of them."""
    measurements = list(measurements)
    parts = defaultdict(list)
    for measurement in measurements:
        for tensor, receive in measurement._on_device:
            parts[tensor.device].append((tensor, receive))
        measurement._on_device = []
    for waiting in parts.values():
        with torch.no_grad():
            host = torch.cat([tensor.reshape(-1) for tensor, _ in waiting]).cpu().numpy()
        for tensor, receive in waiting:
            receive(host[: tensor.numel()])
            host = host[tensor.numel() :]
    for measurement in measurements:
        _recheck(measurement)


def moments_of(tensors: Sequence[Tensor | None]) -> Floats:
    """Measure and fetch at once."""
    measurement = measure(tensors)
    fetch([measurement])
    return measurement.table


@cache
def _fused_kernel(with_bins: bool) -> ModuleType | None:
    """The numba kernel, once it has given a right answer. Its compiler and cache can fail in many ways."""
    try:
        if find_spec("numba") is None or (with_bins and not _fused_kernel(False)):
            return None
        from . import kernel_numba

        sample = torch.arange(9, dtype=torch.float32, device="cpu")
        if kernel_numba.reduce([sample], norms_only=False)[0, 0, SQUARES] != sum(n * n for n in range(9)):
            raise ArithmeticError("its test gave a wrong sum")
        if with_bins:  # Compiling this takes time, so it waits until it is needed.
            kernel_numba.count_bins([sample], 1.0, [0], moments.empty(1, with_bins=True)[:, BINS])
    except Exception as error:
        warn(
            "The numba kernel cannot be used, so torch alone measures, which is slower. The cause: "
            f"{error!r:.200}"
        )
        return None
    return kernel_numba


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is real numbers, one after another, at its data pointer."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor.is_neg())
        and tensor.is_contiguous()
        and tensor.data_ptr() != 0
    )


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


def _start_bins(result: Measurement, group: dict[int, Tensor], unit: Tensor | float, fused: Any) -> None:
    rows = list(group)
    if fused and not (isinstance(unit, Tensor) and not unit.is_cpu):
        is_counted = fused.count_bins(list(group.values()), float(unit), rows, result.table[:, BINS])
        rows = [row for row, is_done in zip(rows, is_counted, strict=True) if not is_done]
    for row in rows:
        result.defer_bins(row, kernel_torch.count_bins(group[row], unit))


def _start_norms(result: Measurement, group: dict[int, Tensor]) -> None:
    if kernel_torch.widens_in_place(next(iter(group.values())).device):
        norms = foreach.norms(list(group.values()), torch.float64)
        result.defer(list(group), [SQUARES], norms.square_())
        return
    # Elsewhere a wider dtype would copy each tensor whole, so `_recheck` looks again at doubtful norms.
    result._rough |= group
    is_half = (
        next(iter(group.values())).element_size() < 4
    )  # In its own type, a norm would have three digits.
    if large := {row: tensor for row, tensor in group.items() if _suits_blas(tensor)}:
        tensors = list(large.values())
        squares = (
            kernel_torch.half_squares(tensors)
            if is_half
            else torch.stack([t.view(-1).dot(t.view(-1)) for t in tensors])
        )
        result.defer(list(large), [SQUARES], _as_float64(squares))
    if small := {row: tensor for row, tensor in group.items() if row not in large}:
        norms = foreach.norms(list(small.values()), torch.float32 if is_half else None)
        result.defer(list(small), [SQUARES], _as_float64(norms).square_())


def _suits_blas(tensor: Tensor) -> bool:
    """A dot product is faster than a norm and uses all threads, but takes a call for each tensor."""
    if tensor.element_size() < 4:
        return tensor.numel() >= 1 << 12
    return tensor.numel() >= 1 << 17 and tensor.dtype is torch.float32 and tensor.is_contiguous()


def _recheck(measurement: Measurement) -> None:
    rough, measurement._rough = measurement._rough, {}
    if rough:
        squares = measurement.table[:, SQUARES]
        doubtful = np.flatnonzero((squares < _SMALLEST_SAFE_NORM**2) | (squares == np.inf))
        # On the host, a gradient of zeros is told from an underflow in one quick pass.
        if rows := [row for row in doubtful.tolist() if row in rough and not _is_seen_to_be_zero(rough[row])]:
            exact = moments_of([rough[row] for row in rows])
            measurement.table[rows, SQUARES] = exact[:, SQUARES]
            measurement.table[rows, NONFINITE] = exact[:, NONFINITE]


def _is_seen_to_be_zero(tensor: Tensor) -> bool:
    return kernel_torch.is_host(tensor.device) and not torch.count_nonzero(tensor)


def _mark_nonfinite(table: Floats, *, only_if: bool) -> None:
    if only_if:
        table[:, NONFINITE] += ~np.isfinite(table[:, SQUARES])


def _as_float64(tensor: Tensor) -> Tensor:
    return tensor.to(kernel_torch.float64_device(tensor.device)).to(torch.float64)
