"""Moments with torch alone, on any device, in a number of launches that follows the bytes.

Tensors are cut into pieces, and pieces of like size are copied side by side into the rows of a buffer.
Each reduction over the rows then serves many tensors at once. Sums are taken in float64; extremes and
counts are exact in float32.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import compress
from math import inf, isfinite, prod
from operator import not_

import numpy as np
import torch
from torch import Tensor

from .. import bins
from ..schema import Floats
from . import devices, foreach
from .measurement import ALL, Rows
from .moments import SQUARES

# Elements in the buffers, at up to 24 bytes each. On a CPU, each thread's share fits its cache.
BUFFER_PER_THREAD, CPU_BUFFER, ACCELERATOR_BUFFER = 1 << 17, 1 << 20, 1 << 23
_CARRY_AT_ROOT_TWO = (1 << 52) - 0x6A09E667F3BCD
_FIT_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)
# Below this, a norm taken in float32 may have lost squares to underflow.
_SMALLEST_SAFE_NORM = 1e-15
# On a CPU, so many tensors of at most this size are faster copied together than given a norm each.
_MANY, _TINY = 32, 256
# A dot product is faster than a norm and uses all threads, but takes a call for each tensor.
_LEAST_FOR_DOT, _LEAST_FOR_HALF_DOT = 1 << 17, 1 << 12


@torch.no_grad()
def reduce(tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    device = devices.float64_device(tensors[0].device)
    on_host, capacity = devices.is_host(device), _capacity(device)
    pieces = [(piece.numel(), i, piece) for i, whole in enumerate(tensors) for piece in _cut(whole, capacity)]
    pieces.sort(key=lambda entry: -entry[0])
    sizes = [size for size, _, _ in pieces]
    work = _Workspace(tensors[0].dtype, device, min(capacity, 2 * sum(sizes)), len(pieces), on_host)
    for batch in _batches(sizes, capacity):
        rows = work.side_by_side([piece for _, _, piece in pieces[batch]], sizes[batch])
        work.reduce(batch, rows, sizes[batch])
    return [owner for _, owner, _ in pieces], work.records()


@torch.no_grad()
def reduce_rows(tensors: Sequence[Tensor]) -> tuple[Rows, Tensor]:
    """Rows that are short enough lie side by side already."""
    device = devices.float64_device(tensors[0].device)
    capacity = _capacity(device)
    matrices = [tensor.reshape(tensor.shape[0], -1) for tensor in tensors]
    if any(2 * matrix.shape[1] > capacity for matrix in matrices) or device != tensors[0].device:
        return reduce([row for matrix in matrices for row in matrix.unbind()])
    size, count = min(capacity, max(map(Tensor.numel, matrices))), sum(map(len, matrices))
    work, start = _Workspace(tensors[0].dtype, device, size, count, devices.is_host(device)), 0
    for matrix in matrices:
        for block in matrix.split(capacity // matrix.shape[1]):
            rows, width = block.shape
            work.reduce(slice(start, start + rows), work.take_rows(block), [width] * rows)
            start += rows
    return ALL, work.records()


@torch.no_grad()
def squares(tensors: Sequence[Tensor]) -> Tensor | Floats:
    device, dtype = tensors[0].device, tensors[0].dtype
    if dtype not in _FIT_FLOAT32 and dtype is not torch.float64:
        return _exact_squares(tensors)
    if devices.is_cuda(device):
        return torch.stack(foreach.norms(tensors, torch.float64)).square_()
    is_tiny = [tensor.numel() <= _TINY for tensor in tensors]
    if sum(is_tiny) < _MANY or not devices.is_host(device):
        return _checked_squares(tensors)
    found = np.empty(len(tensors))
    found[is_tiny] = _tiny_squares(list(compress(tensors, is_tiny)))
    is_larger = list(map(not_, is_tiny))
    if any(is_larger):
        found[is_larger] = _checked_squares(list(compress(tensors, is_larger)))
    return found


@torch.no_grad()
def count_bins(tensors: Sequence[Tensor], unit: Tensor | float) -> Tensor:
    return torch.stack([_histogram(tensor, unit) for tensor in tensors])


def _histogram(tensor: Tensor, unit: Tensor | float) -> Tensor:
    """From the bits of its values in float64."""
    device = devices.float64_device(tensor.device)
    unit = unit.to(device) if isinstance(unit, Tensor) else unit
    counts = torch.zeros(bins.COUNT + 1, dtype=torch.float64, device=device)  # The last takes NaN and inf.
    for piece in _cut(tensor, _capacity(device) // 2):
        values = piece.to(device).to(torch.float64, copy=True).div_(unit).reshape(-1)
        bits = values.abs().view(torch.int64)
        # The exponent, and the exponent once more after a carry that comes from the square root of 2 on.
        places = (bits + _CARRY_AT_ROOT_TWO).bitwise_right_shift_(52).add_(bits.bitwise_right_shift_(52))
        places.sub_(2 * 1023 + bins.LOWEST - 1).clamp_(1, bins.PER_SIGN).add_(values < 0, alpha=bins.PER_SIGN)
        places.masked_fill_(values == 0, bins.ZERO).masked_fill_(bits == 2047, bins.COUNT)
        counts.scatter_add_(0, places, values.fill_(1))
    return counts[:-1]


def product(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of two tensors of one shape, in float64. A complex number counts as two."""
    device = devices.float64_device(a.device)
    if a.layout is not torch.strided or b.layout is not torch.strided:
        wide = torch.promote_types(a.dtype, torch.float64)
        return (a.to(device).to(wide).conj() * b.to(device).to(wide)).sum().real
    total = torch.zeros((), dtype=torch.float64, device=device)
    flat = ((torch.view_as_real(t.resolve_conj()) if t.is_complex() else t).reshape(-1) for t in (a, b))
    for x, y in zip(*(values.split(_capacity(device)) for values in flat), strict=True):
        total += torch.dot(x.to(device).double(), y.to(device).double())
    return total


def _tiny_squares(tensors: list[Tensor]) -> list[float]:
    found = []
    at_once = BUFFER_PER_THREAD // _TINY
    for start in range(0, len(tensors), at_once):
        some = tensors[start : start + at_once]
        values = foreach.joined(some).double()
        lengths = torch.tensor(list(map(Tensor.numel, some)), device=values.device)
        found += torch.segment_reduce(values * values, "sum", lengths=lengths).tolist()
    return found


def _checked_squares(tensors: Sequence[Tensor]) -> Floats:
    """Except on CUDA, a norm in a wider dtype copies each tensor whole. So doubtful ones get a second look.

    A tensor of zeros needs none: the host can check for that at once, and a device sends the largest along.
    """
    rough = _rough_norms(tensors)
    on_host = devices.is_host(tensors[0].device)
    if on_host:
        norms = list(map(Tensor.item, rough))
    else:
        norms, largest = torch.stack(rough + foreach.norms(tensors, order=inf)).view(2, -1).tolist()
    doubtful = []
    for row, norm in enumerate(norms):
        is_out_of_range = norm < _SMALLEST_SAFE_NORM or norm == inf
        if is_out_of_range and (tensors[row].count_nonzero() if on_host else largest[row]):
            doubtful.append(row)
    found = np.array([norm * norm for norm in norms])
    if doubtful:
        found[doubtful] = _exact_squares([tensors[row] for row in doubtful]).tolist()
    return found


def _rough_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In float32, or in the tensors' own type if that is wider."""
    is_half = tensors[0].element_size() < 4  # In its own type, a norm would have three digits.
    dtype = torch.float32 if is_half else None
    least = _LEAST_FOR_HALF_DOT if is_half else _LEAST_FOR_DOT
    is_large = [tensor.numel() >= least for tensor in tensors]
    if not any(is_large):
        return foreach.norms(tensors, dtype)
    large = list(compress(tensors, is_large))
    small = list(compress(tensors, map(not_, is_large)))
    large_squares = _half_squares(large) if is_half else torch.stack(list(map(_dot, large)))
    of_large = iter(large_squares.sqrt_())
    of_small = iter(foreach.norms(small, dtype) if small else ())
    return [next(of_large if is_dot else of_small) for is_dot in is_large]


def _dot(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        return torch.linalg.vector_norm(tensor).square_()  # type: ignore[no-any-return]
    flat = tensor.view(-1)
    return flat.dot(flat)


def _half_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of squares of each half-precision tensor, in float32 and through one buffer."""
    device = tensors[0].device
    size = min(_capacity(device), max(tensor.numel() for tensor in tensors))
    buffer = torch.empty(size, dtype=torch.float32, device=device)
    totals = torch.zeros(len(tensors), dtype=torch.float32, device=device)
    for total, tensor in zip(totals, tensors, strict=True):
        for piece in _cut(tensor, size):
            total.add_(_dot(buffer[: piece.numel()].view(piece.shape).copy_(piece)))
    return totals


def _exact_squares(tensors: Sequence[Tensor]) -> Tensor:
    owners, records = reduce(tensors)
    index = devices.upload(owners, torch.int64, records.device)
    return records.new_zeros(len(tensors)).index_add_(0, index, records[:, SQUARES])


def _capacity(device: torch.device) -> int:
    if devices.is_host(device):
        return min(BUFFER_PER_THREAD * torch.get_num_threads(), CPU_BUFFER)
    return ACCELERATOR_BUFFER


def _cut(tensor: Tensor, capacity: int) -> Iterator[Tensor]:
    """Views that cover the tensor, none larger than the buffer."""
    if tensor.numel() <= capacity:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(capacity)
    elif tensor[0].numel() <= capacity:
        yield from tensor.split(capacity // tensor[0].numel())
    else:
        for row in tensor:
            yield from _cut(row, capacity)


def _batches(sizes: list[int], capacity: int) -> Iterator[slice]:
    """Runs of falling sizes that fit the buffer, with each row at least half full."""
    start = 0
    for end, size in enumerate(sizes):
        if (end - start + 1) * sizes[start] > capacity or 2 * size < sizes[start]:
            yield slice(start, end)
            start = end
    yield slice(start, len(sizes))


class _Workspace:
    """Buffers, and a column of results for each piece. It lives for one call, and so on one stream."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, size: int, pieces: int, on_host: bool
    ) -> None:
        narrow = torch.float32 if dtype in _FIT_FLOAT32 else torch.float64
        self._rows, self._scratch = torch.empty(2, size, dtype=narrow, device=device).unbind()
        self._wide = torch.empty(size, dtype=torch.float64, device=device)
        self._exact = torch.zeros(4, pieces, dtype=narrow, device=device)
        self._on_host = on_host
        self._sums = self._wide.new_empty(3, pieces)

    def reduce(self, batch: slice, rows: Tensor, sizes: list[int]) -> None:
        shape = count, width = len(sizes), sizes[0]
        scratch, wide = (buffer.as_strided(shape, (width, 1)) for buffer in (self._scratch, self._wide))
        total, sum_of_squares, abs_sum = self._sums[:, batch].unbind()
        high, low, zeros, nonfinite = self._exact[:, batch].unbind()
        filled = rows

        # Short rows are padded: with their first element for the extremes, then with zeros for the sums.
        is_ragged = sizes[-1] < width
        if is_ragged:
            lengths = devices.upload(sizes, torch.int64, rows.device)
            padding = torch.arange(width, dtype=torch.int32, device=rows.device) >= lengths[:, None]
            filled = torch.where(padding, rows[:, :1], rows, out=scratch)
            rows.masked_fill_(padding, 0)
        torch.amax(filled, 1, out=high)
        torch.amin(filled, 1, out=low)
        torch.sum(torch.eq(rows, 0, out=scratch), 1, out=zeros)
        if is_ragged:
            zeros.add_(lengths - width)

        torch.sum(wide.copy_(rows), 1, out=total)
        torch.sum(wide.abs_(), 1, out=abs_sum)
        # On the host it costs nothing to see that all is finite, and to save two passes.
        if not (self._on_host and isfinite(sum(abs_sum.tolist()))):
            torch.sum(torch.abs(rows, out=scratch).lt_(inf), 1, out=nonfinite).neg_().add_(width)
        if count == 1:
            torch.dot(wide[0], wide[0], out=sum_of_squares[0])
        else:
            torch.sum(wide.mul_(wide), 1, out=sum_of_squares)

    def records(self) -> Tensor:
        self._exact[1].neg_()
        exact = self._exact.double()
        return torch.cat([exact[:2].T, self._sums.T, exact[2:].T], dim=1)

    def take_rows(self, block: Tensor) -> Tensor:
        if block.dtype == self._rows.dtype and type(block) is Tensor:
            return block
        return self._rows[: block.numel()].view(block.shape).copy_(block)

    def side_by_side(self, pieces: list[Tensor], sizes: list[int]) -> Tensor:
        # A single copy that both leaves MPS and casts gives garbage, up to torch 2.13.
        if pieces[0].device != self._rows.device:
            pieces = [piece.to(self._rows.device) for piece in pieces]
        first, width = pieces[0], sizes[0]
        is_usable = first.dtype == self._rows.dtype and first.is_contiguous()
        if len(pieces) == 1 and is_usable and type(first) in (Tensor, torch.nn.Parameter):
            return first.view(1, width)
        slots = [
            self._rows.as_strided(piece.shape, _contiguous_strides(piece.shape), row * width)
            for row, piece in enumerate(pieces)
        ]
        foreach.copy_(slots, pieces)
        return self._rows.as_strided((len(pieces), width), (width, 1))


@lru_cache(maxsize=1024)
def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
