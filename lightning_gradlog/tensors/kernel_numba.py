"""Moments of contiguous float32 CPU tensors in one fused pass. Imported only if numba is installed."""

import math
from collections.abc import Callable, Sequence
from threading import Thread
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from .. import bins
from ..schema import Floats
from . import moments
from .moments import ABS_SUM, MAX, NEG_MIN, NONFINITE, SQUARES, SUM, ZEROS

_BLOCK = 4 * 66_000  # Quarters that are not a power of two apart do not compete for cache lines.
_LEAST_PER_THREAD = 1 << 23  # For a few milliseconds after a backward, torch's idle threads hold the cores.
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
def _ordered(bits: Any) -> Any:
    """A float's bits as an integer of the same order, or the reverse. Unlike floats, these vectorize."""
    return np.int32(bits ^ ((bits >> 31) & _MAGNITUDE))


@_compiled
def _sorted(a: Any, b: Any) -> Any:
    """Unlike `min` and `max`, this does not look for NaN, so each half is one instruction."""
    return (a if a < b else b), (a if a > b else b)


@_compiled
def _add_fours(a: Any, b: Any, c: Any, d: Any, record: Any) -> None:
    # Each addition to a sum waits for the one before, so a sum is split for its parts to overlap.
    total_ab = total_cd = squares_ab = squares_cd = abs_sum = 0.0
    zeros = np.int32(0)
    high, low = np.int32(-_MAGNITUDE - 1), np.int32(_MAGNITUDE)
    for i in range(a.size):
        w, x, y, z = np.float64(a[i]), np.float64(b[i]), np.float64(c[i]), np.float64(d[i])
        total_ab, total_cd = total_ab + w + x, total_cd + y + z
        squares_ab, squares_cd = squares_ab + w * w + x * x, squares_cd + y * y + z * z
        abs_sum += np.float64(abs(a[i]) + abs(b[i]) + abs(c[i]) + abs(d[i]))
        zeros = np.int32(zeros + (a[i] == 0) + (b[i] == 0) + (c[i] == 0) + (d[i] == 0))
        (low_ab, high_ab), (low_cd, high_cd) = _sorted(a[i], b[i]), _sorted(c[i], d[i])
        low = min(low, _ordered(np.float32(_sorted(low_ab, low_cd)[0]).view(np.int32)))
        high = max(high, _ordered(np.float32(_sorted(high_ab, high_cd)[1]).view(np.int32)))
    if not np.isfinite(abs_sum):  # NaN and inf are rare, so they are only counted in a second look.
        for values in (a, b, c, d):
            _add_singly(values, record)
    elif a.size:
        record[SUM] += total_ab + total_cd
        record[SQUARES] += squares_ab + squares_cd
        record[ABS_SUM] += abs_sum
        record[ZEROS] += zeros
        record[MAX] = max(record[MAX], np.int32(_ordered(high)).view(np.float32))
        record[NEG_MIN] = max(record[NEG_MIN], -np.int32(_ordered(low)).view(np.float32))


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
def _add_squares(a: Any, b: Any, c: Any, d: Any, record: Any) -> None:
    of_a = of_b = of_c = of_d = 0.0
    for i in range(a.size):
        of_a, of_b = of_a + np.float64(a[i]) ** 2, of_b + np.float64(b[i]) ** 2
        of_c, of_d = of_c + np.float64(c[i]) ** 2, of_d + np.float64(d[i]) ** 2
    record[SQUARES] += of_a + of_b + of_c + of_d


@_compiled
def _reduce_all(addresses: Any, sizes: Any, norms_only: bool, share: int, tables: Any) -> None:
    """Reduce this thread's share of the blocks into `tables[share]`.

    Memory sets the pace, and it delivers four streams faster than one. So a block is read in quarters.
    """
    table, blocks = tables[share], 0
    for row in range(sizes.size):
        for start in range(0, sizes[row], _BLOCK):
            blocks += 1
            if blocks % len(tables) != share:
                continue
            values = numba.carray(_pointer(addresses[row]), sizes[row])[start : start + _BLOCK]
            n = values.size // 4
            a, b, c, d = values[:n], values[n : 2 * n], values[2 * n : 3 * n], values[3 * n : 4 * n]
            if norms_only:
                _add_squares(a, b, c, d, table[row])
            else:
                _add_fours(a, b, c, d, table[row])
            _add_singly(values[4 * n :], table[row])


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
def _tally_all(addresses: Any, sizes: Any, share: int, totals: Any) -> None:
    places, tallies, blocks = np.empty(_TALLY_RUN, np.uint32), np.empty(4 * _LANE, np.uint32), 0
    for row in range(sizes.size):
        bits = numba.carray(_pointer(addresses[row]), sizes[row]).view(np.uint32)
        for start in range(0, sizes[row], _BLOCK):
            blocks += 1
            if blocks % len(totals) != share:
                continue
            block = bits[start : start + _BLOCK]
            tallies[:] = 0
            for run in range(0, block.size, _TALLY_RUN):
                _tally(block[run : run + _TALLY_RUN], places, tallies)
            total = totals[share, row]
            for lane in range(4):
                counts = tallies[lane * _LANE :]
                for place in range(1024):
                    total[place] += counts[place]


def reduce(tensors: Sequence[Tensor], *, norms_only: bool) -> Floats:
    """For each thread, a record of each tensor, less `SEEN` and `COUNT`.

    With `norms_only`, only `SQUARES` is whole.
    """
    addresses, sizes, threads = _layout(tensors)
    tables = moments.empty(threads * len(tensors)).reshape(threads, len(tensors), -1)
    _in_threads(threads, lambda share: _reduce_all(addresses, sizes, norms_only, share, tables))
    return tables


def count_bins(tensors: Sequence[Tensor], unit: float, rows: Sequence[int], counts: Floats) -> list[bool]:
    """Add the histogram of each tensor divided by `unit` to its row of `counts`. Returns which were counted.

    The bits of a float32 tell its bin unless it is subnormal, or the unit is no power of two.
    """
    fraction, exponent = math.frexp(unit)
    first = 2 * (-126 - (exponent - 1)) - bins.LOWEST  # The bin of the smallest normal number.
    if fraction != 0.5 or not 0 <= first <= bins.PER_SIGN - 508:
        return [False] * len(tensors)
    addresses, sizes, threads = _layout(tensors)
    totals = np.zeros((threads, len(tensors), 1024), np.int64)
    _in_threads(threads, lambda share: _tally_all(addresses, sizes, share, totals))
    tallies = (totals[0] if threads == 1 else totals.sum(axis=0)).reshape(-1, 2, 512)
    is_counted = ~tallies[:, :, 1].any(axis=1)
    tallies[~is_counted] = 0
    counts[rows, bins.ZERO] += tallies[:, :, 0].sum(axis=1)
    for sign, side in enumerate((bins.POSITIVE, bins.NEGATIVE)):
        counts[rows, side.start + first : side.start + first + 508] = tallies[:, sign, 2:510]
    return list(is_counted)


def _layout(tensors: Sequence[Tensor]) -> tuple[Any, Any, int]:
    """Their addresses and sizes, and how many threads they are worth."""
    addresses = np.array([tensor.data_ptr() for tensor in tensors], dtype=np.uint64)
    sizes = np.array([tensor.numel() for tensor in tensors], dtype=np.int64)
    return addresses, sizes, max(1, min(torch.get_num_threads(), int(sizes.sum()) // _LEAST_PER_THREAD))


def _in_threads(threads: int, work: Callable[[int], None]) -> None:
    """Threads of our own, for this call only: numba's pool is not safe across a data loader's fork."""
    helpers = [Thread(target=work, args=(share,)) for share in range(1, threads)]
    for helper in helpers:
        helper.start()
    try:
        work(0)
    finally:
        for helper in helpers:
            helper.join()
