"""The small record that every tensor is reduced to, and the statistics that follow from it.

A table of moments has a row per tensor. Two records merge by adding their sums and taking the larger
of their extremes, so pieces, calls, micro-batches, shards and ranks all merge the same way.

Plain float64 power sums are enough: they cover every float32 magnitude, and `std` loses only
(mean / std)**2 * 1e-16 to cancellation.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import bins
from ..schema import STATS, Floats

WIDTH = 9
# SEEN is above zero once any tensor has been merged in. It tells "no gradient" from "no elements".
MAX, NEG_MIN, SUM, SQUARES, ABS_SUM, ZEROS, NONFINITE, SEEN, COUNT = range(WIDTH)
# A kernel gives so many of these columns.
RECORD = SEEN
# A table may go on with the counts of a histogram, which merge as the other sums do.
EXTREMES, SUMS, BINS = slice(MAX, SUM), slice(SUM, None), slice(WIDTH, None)


def empty(rows: int, *, with_bins: bool = False) -> Floats:
    table = np.zeros((rows, WIDTH + bins.COUNT * with_bins))
    table[:, EXTREMES] = -np.inf
    return table


@np.errstate(all="ignore")
def merge_into(table: Floats, owners: ArrayLike | slice, records: Floats) -> None:
    """Merge `records[i]` into `table[owners[i]]`."""
    sums, extremes = table[:, SUM : records.shape[1]], table[:, EXTREMES]
    if isinstance(owners, slice):  # Each row comes once, which is many times as fast.
        sums[owners] += records[:, SUMS]
        extremes[owners] = np.maximum(extremes[owners], records[:, EXTREMES])
    else:
        rows = np.asarray(owners, dtype=np.intp)
        np.add.at(sums, rows, records[:, SUMS])
        np.maximum.at(extremes, rows, records[:, EXTREMES])


@np.errstate(all="ignore")
def folded(table: Floats, starts: Sequence[int] | NDArray[np.int64]) -> Floats:
    """Merge each run of rows, from one of `starts` to the next."""
    return np.hstack(
        [np.maximum.reduceat(table[:, EXTREMES], starts), np.add.reduceat(table[:, SUMS], starts)]
    )


@np.errstate(all="ignore")
def divided(table: Floats, divisor: float) -> Floats:
    """The moments of the same tensors divided by a positive number. Bins are counted that way at once."""
    table = table.copy()
    table[:, [SUM, ABS_SUM, MAX, NEG_MIN]] /= divisor
    table[:, SQUARES] /= divisor * divisor
    return table


@np.errstate(all="ignore")
def statistics(table: Floats) -> Floats:
    """A column for each of `STATS`. NaN and inf propagate as they do in numpy."""
    count = table[:, COUNT]
    mean, mean_square = table[:, SUM] / count, table[:, SQUARES] / count
    # Not every kernel or collective carries NaN through a maximum, but each does through a sum.
    undefined = np.isnan(table[:, ABS_SUM]) | (count == 0)
    high, low = np.where(undefined, np.nan, [table[:, MAX], -table[:, NEG_MIN]]) + 0.0
    variance = np.where((high == low) & np.isfinite(high), 0, np.maximum(mean_square - mean**2, 0))
    columns = {
        "mean": mean,
        "std": np.sqrt(variance),
        "rms": np.sqrt(mean_square),
        "norm": np.sqrt(table[:, SQUARES]),
        "abs_mean": table[:, ABS_SUM] / count,
        "abs_max": np.maximum(np.abs(high), np.abs(low)),
        "min": low,
        "max": high,
        "zero_frac": table[:, ZEROS] / count,
        "nonfinite": np.rint(table[:, NONFINITE]),
    }
    return np.array([columns[stat] for stat in STATS]).T


def rms(table: Floats) -> Floats:
    return np.sqrt(table[:, SQUARES] / np.maximum(table[:, COUNT], 1))


def status(table: Floats, *, skipped: bool = False) -> NDArray[np.str_]:
    """Each row's status; `skipped` says that the loss scaler skips this step."""
    if skipped:
        measured = np.array("overflow")
    else:
        is_zero = (table[:, ABS_SUM] == 0) & (table[:, SQUARES] == 0) & (table[:, COUNT] > 0)
        measured = np.where(table[:, NONFINITE] > 0, "nonfinite", np.where(is_zero, "zero", "ok"))
    return np.where(table[:, SEEN] > 0, measured, "no_grad")


def stacked(records: Sequence[Floats], *, with_bins: bool) -> Floats:
    """A table of these records, some of which may lack the bins."""
    table = empty(len(records), with_bins=with_bins)
    for row, record in zip(table, records, strict=True):
        row[: len(record)] = record
    return table


def counting(count: int, total: float = 0) -> Floats:
    """The record of so many elements with this sum, of which nothing else is known."""
    record: Floats = empty(1)[0]
    record[[COUNT, SUM]] = count, total
    return record
