"""Moments of contiguous float32 CPU tensors in one fused pass. Imported only if numba is installed."""

import math
from collections.abc import Callable, Sequence
from threading import Thread
from typing import Any, cast

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from .. import bins
from ..schema import Floats, Integers
from . import kernel_torch
from .lanes import LANES, STREAMS, reduce_lanes
from .measurement import ALL, Rows
from .moments import ABS_SUM, MAX, NEG_MIN, NONFINITE, RECORD, SQUARES, SUM, ZEROS, merge_into

_BLOCK = 4 * 66_000  # Quarters that are not a power of two apart do not compete for cache lines.
_LEAST_PER_THREAD = 1 << 23  # For a few milliseconds after a backward, torch's idle threads hold the cores.
_VECTORS_AHEAD, _SHORT = 32, 1 << 14
_MAGNITUDE = 0x7FFFFFFF
_CARRY_AT_ROOT_TWO = (1 << 23) - 0x3504F4
_TALLY_RUN, _LANE = 256, 1040  # Runs this short let the next one's loads overlap the counting.


def _compiled(function: Callable[..., Any]) -> Any:
    # Reordered sums let the loops vectorize. The other fast-math flags would assume NaN away.
    options = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(**options)(function)


def _as_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.types.float32)(address), generate


_pointer: Any = intrinsic(_as_pointer)


@_compiled
def _add(values: Any, lanes: Any, ahead: int, record: Any) -> None:
    whole = values.size - values.size % (LANES * STREAMS)
    reduce_lanes(values[:whole], lanes, ahead)
    # Plain loops: with array methods, this would take as long as a thousand values do.
    abs_sum = 0.0
    for lane in range(LANES):
        abs_sum += lanes[ABS_SUM, lane]
    if not np.isfinite(abs_sum):  # NaN and inf are rare, so they are only counted in a second look.
        whole = 0
    else:
        for lane in range(LANES):
            for column in (SUM, SQUARES, ABS_SUM, ZEROS):
                record[column] += lanes[column, lane]
            for column in (MAX, NEG_MIN):
                record[column] = max(record[column], lanes[column, lane])
    _add_singly(values[whole:], record)


@_compiled
def _add_singly(values: Any, record: Any) -> None:
    for narrow in values:
        value = np.float64(narrow)
        record[SUM] += value
        record[SQUARES] += value * value
        record[ABS_SUM] += abs(value)
        record[ZEROS] += value == 0
        record[NONFINITE] += not np.isfinite(value)
        record[MAX], record[NEG_MIN] = max(record[MAX], value), max(record[NEG_MIN], -value)


@_compiled
def _sum_of_squares(values: Any) -> Any:
    n = values.size // 4
    a, b, c, d = values[:n], values[n : 2 * n], values[2 * n : 3 * n], values[3 * n : 4 * n]
    of_a = of_b = of_c = of_d = 0.0
    for i in range(n):
        of_a, of_b = of_a + np.float64(a[i]) ** 2, of_b + np.float64(b[i]) ** 2
        of_c, of_d = of_c + np.float64(c[i]) ** 2, of_d + np.float64(d[i]) ** 2
    for value in values[4 * n :]:
        of_a += np.float64(value) ** 2
    return of_a + of_b + of_c + of_d


@_compiled
def _blocks(layout: Any, share: int, shares: int) -> Any:
    """This thread's share of the blocks, each with the row of its tensor. A generator would leak memory."""
    found, blocks = [], 0
    for row in range(layout.shape[1]):
        values = numba.carray(_pointer(layout[0, row]), layout[1, row])
        for start in range(0, values.size, _BLOCK):
            blocks += 1
            if blocks % shares == share:
                found.append((row, values[start : start + _BLOCK]))
    return found


@_compiled
def _reduce_all(layout: Any, share: int, tables: Any) -> None:
    tables[share, :, MAX] = tables[share, :, NEG_MIN] = -np.inf
    lanes = np.empty((RECORD, LANES))
    for row, block in _blocks(layout, share, len(tables)):
        # The streams of a short part end before they pick up speed, so they fetch those of the next.
        is_followed = row + 1 < layout.shape[1] and layout[0, row + 1] == layout[0, row] + block.nbytes
        ahead = block.size // LANES if is_followed and block.size <= _SHORT else _VECTORS_AHEAD
        _add(block, lanes, ahead, tables[share, row])


@_compiled
def _square_all(layout: Any, share: int, totals: Any) -> None:
    for row, block in _blocks(layout, share, len(totals)):
        totals[share, row] += _sum_of_squares(block)


@_compiled
def _tally(bits: Any, places: Any, tallies: Any) -> None:
    """Count floats by their sign and half octave. 0 stands for zero, and 1 for a subnormal number."""
    for i in range(bits.size):  # This loop vectorizes, and the next cannot.
        size = np.uint32(bits[i] & _MAGNITUDE)
        place = np.uint32(np.uint32(size >> 23) + np.uint32(np.uint32(size + _CARRY_AT_ROOT_TWO) >> 23))
        places[i] = np.uint32(
            min(max(place, np.uint32(size != 0)), np.uint32(511)) | np.uint32((bits[i] >> 22) & 512)
        )
    # Neighbours often share a bin. In a tally each, one count need not wait for the other.
    fours = bits.size // 4
    for i in range(fours):
        for lane in range(4):
            tallies[np.uint64(lane * _LANE) + np.uint64(places[np.uint64(4 * i + lane)])] += np.uint32(1)
    for i in range(4 * fours, bits.size):
        tallies[places[i]] += 1


@_compiled
def _tally_all(layout: Any, share: int, totals: Any) -> None:
    places, tallies = np.empty(_TALLY_RUN, np.uint32), np.empty(4 * _LANE, np.uint32)
    for row, block in _blocks(layout, share, len(totals)):
        bits, total = block.view(np.uint32), totals[share, row]
        tallies[:] = 0
        for run in range(0, bits.size, _TALLY_RUN):
            _tally(bits[run : run + _TALLY_RUN], places, tallies)
        for lane in range(4):
            counts = tallies[lane * _LANE :]
            for place in range(1024):
                total[place] += counts[place]


def reduce(tensors: Sequence[Tensor]) -> tuple[Rows, Floats]:
    return ALL, _reduced(_layout(tensors))


def reduce_rows(tensors: Sequence[Tensor]) -> tuple[Rows, Floats]:
    """By their addresses alone: making a view of a small expert takes longer than measuring it."""
    starts, sizes = _layout(tensors)
    rows = np.array([tensor.shape[0] for tensor in tensors])
    numbers = np.arange(rows.sum()) - np.repeat(rows.cumsum() - rows, rows)
    sizes = np.repeat(sizes // rows, rows)
    addresses = np.repeat(starts, rows) + numbers * sizes * tensors[0].element_size()
    return ALL, _reduced(np.array([addresses, sizes]))


def squares(tensors: Sequence[Tensor]) -> Floats:
    return _total(_in_threads(_square_all, _layout(tensors)))


def count_bins(tensors: Sequence[Tensor], unit: Tensor | float) -> Tensor | Floats:
    """The bits of a float32 tell its bin unless it is subnormal, or the unit is no power of two."""
    fraction, exponent = math.frexp(unit)
    first = 2 * (-126 - (exponent - 1)) - bins.LOWEST  # The bin of the smallest normal number.
    if fraction != 0.5 or not 0 <= first <= bins.PER_SIGN - 508:
        return kernel_torch.count_bins(tensors, unit)
    tallies = _total(_in_threads(_tally_all, _layout(tensors), 1024)).reshape(-1, 2, 512)
    counts = np.zeros((len(tensors), bins.COUNT))
    counts[:, bins.ZERO] = tallies[:, :, 0].sum(axis=1)
    for sign, side in enumerate((bins.POSITIVE, bins.NEGATIVE)):
        counts[:, side.start + first : side.start + first + 508] = tallies[:, sign, 2:510]
    subnormal = np.flatnonzero(tallies[:, :, 1].any(axis=1)).tolist()
    if subnormal:
        counts[subnormal] = kernel_torch.count_bins([tensors[row] for row in subnormal], unit).numpy()
    return counts


def _layout(tensors: Sequence[Tensor]) -> Integers:
    """A row of addresses, and one of sizes."""
    return np.array([list(map(Tensor.data_ptr, tensors)), list(map(Tensor.numel, tensors))], dtype=np.int64)


def _reduced(layout: Integers) -> Floats:
    table, *others = _in_threads(_reduce_all, layout, RECORD)
    for other in others:
        merge_into(table, ALL, other)
    return cast(Floats, table)


def _in_threads(work: Callable[[Any, int, Floats], None], layout: Integers, *shape: int) -> Floats:
    """For each thread and tensor, a result of this shape.

    The threads are our own, and for this call only: numba's pool is not safe across a data loader's fork.
    """
    threads = min(torch.get_num_threads(), sum(layout[1].tolist()) // _LEAST_PER_THREAD) or 1
    results = np.zeros((threads, layout.shape[1], *shape))
    helpers = [Thread(target=work, args=(layout, share, results)) for share in range(1, threads)]
    for helper in helpers:
        helper.start()
    try:
        work(layout, 0, results)
    finally:
        for helper in helpers:
            helper.join()
    return results


def _total(shares: Floats) -> Floats:
    total: Floats = shares[0] if len(shares) == 1 else shares.sum(axis=0)
    return total
