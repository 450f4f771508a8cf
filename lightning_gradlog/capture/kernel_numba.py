"""Moments of contiguous float32 CPU tensors in one fused pass. Imported only if numba is installed."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from torch import Tensor

from ..storage.schema import Floats
from . import moments
from .moments import ABS_SUM, MAX, NEG_MIN, NONFINITE, SQUARES, SUM, ZEROS

_BLOCK = 4096
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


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
def _add_block(values: Any, record: Any) -> None:
    # Extremes and counts work on the bits, as integers, which vectorize where float comparisons do not.
    bits = values.view(np.int32)
    total = squares = abs_sum = 0.0
    zeros = nonfinite = np.int32(0)
    high, low = np.int32(-_MAGNITUDE - 1), np.int32(_MAGNITUDE)
    for i in range(values.size):
        value = np.float64(values[i])
        total += value
        squares += value * value
        abs_sum += abs(value)
        magnitude = np.int32(bits[i] & _MAGNITUDE)
        zeros = np.int32(zeros + (magnitude == 0))
        nonfinite = np.int32(nonfinite + (magnitude >= _INFINITY))
        ordered = np.int32(bits[i] ^ ((bits[i] >> 31) & _MAGNITUDE))
        high, low = max(high, ordered), min(low, ordered)
    record[SUM] += total
    record[SQUARES] += squares
    record[ABS_SUM] += abs_sum
    record[ZEROS] += zeros
    record[NONFINITE] += nonfinite
    record[MAX] = max(record[MAX], _from_ordered(high))
    record[NEG_MIN] = max(record[NEG_MIN], -_from_ordered(low))


@_compiled
def _from_ordered(ordered: Any) -> Any:
    return np.int32(ordered ^ ((ordered >> 31) & _MAGNITUDE)).view(np.float32)


@_compiled
def _all_moments(addresses: Any, sizes: Any, table: Any) -> None:
    for row in range(sizes.size):
        values = numba.carray(_pointer(addresses[row]), sizes[row])
        for start in range(0, values.size, _BLOCK):
            _add_block(values[start : start + _BLOCK], table[row])


@_compiled
def _all_squares(addresses: Any, sizes: Any, table: Any) -> None:
    for row in range(sizes.size):
        values = numba.carray(_pointer(addresses[row]), sizes[row])
        squares = 0.0
        for i in range(values.size):
            squares += np.float64(values[i]) * np.float64(values[i])
        table[row, SQUARES] = squares


def reduce(tensors: Sequence[Tensor], *, norms_only: bool) -> Floats:
    """A record for each tensor, less `SEEN` and `COUNT`."""
    addresses = np.array([tensor.data_ptr() for tensor in tensors], dtype=np.uint64)
    sizes = np.array([tensor.numel() for tensor in tensors], dtype=np.int64)
    table = moments.empty(len(tensors))
    (_all_squares if norms_only else _all_moments)(addresses, sizes, table)
    return table
