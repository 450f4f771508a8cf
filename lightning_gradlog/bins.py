"""The bins of a histogram, and their counts as text.

Bin `k` takes the magnitudes from `2**(k/2)` up to `2**((k+1)/2)`. The lowest also takes all smaller ones, and
the highest all larger ones, which only float64 has.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

LOWEST, HIGHEST = -384, 256
PER_SIGN = HIGHEST - LOWEST + 1
# A row of counts has the zeros first, and then the bins of each sign from the lowest to the highest.
ZERO, POSITIVE, NEGATIVE = 0, slice(1, 1 + PER_SIGN), slice(1 + PER_SIGN, 1 + 2 * PER_SIGN)
COUNT = 1 + 2 * PER_SIGN
EDGES = np.array([0, *2.0 ** (np.arange(LOWEST + 1, HIGHEST + 1) / 2), np.inf])

_TEXT = re.compile(r"z (\d+)(?: p (-?\d+) ([\d ]+?))?(?: n (-?\d+) ([\d ]+))?")


def as_texts(counts: NDArray[np.int64]) -> Iterator[str]:
    """`z 7 p -20 1 0 4 n -19 2` is 7 zeros, positive values in the bins from -20 on, and negative ones."""
    positives, negatives = _runs("p", counts[:, POSITIVE]), _runs("n", counts[:, NEGATIVE])
    for zeros, positive, negative in zip(counts[:, ZERO].tolist(), positives, negatives, strict=True):
        yield f"z {zeros}{positive}{negative}"


def _runs(letter: str, counts: NDArray[np.int64]) -> Iterator[str]:
    is_filled = counts > 0
    starts, ends = is_filled.argmax(axis=1).tolist(), (PER_SIGN - is_filled[:, ::-1].argmax(axis=1)).tolist()
    for row, start, end in zip(counts, starts, ends, strict=True):
        if row[start]:
            yield f" {letter} {LOWEST + start}" + " %d" * (end - start) % tuple(row[start:end].tolist())
        else:
            yield ""


def from_text(text: str) -> NDArray[np.int64] | None:
    """None if the text is damaged."""
    match = _TEXT.fullmatch(text)
    if not match:
        return None
    counts = np.zeros(COUNT, dtype=np.int64)
    try:
        counts[ZERO] = int(match[1])
        for side, first, run in ((POSITIVE, match[2], match[3]), (NEGATIVE, match[4], match[5])):
            if run:
                values: list[Any] = run.split()
                if not LOWEST <= int(first) <= HIGHEST + 1 - len(values):
                    return None
                counts[side][int(first) - LOWEST :][: len(values)] = values
    except OverflowError:
        return None
    return counts


def as_buckets(counts: NDArray[np.int64], most_per_sign: int) -> tuple[list[int], list[float]]:
    """Counts and edges without a gap, as loggers want them. The middle has zero and the smallest values."""
    positive, negative = counts[POSITIVE], counts[NEGATIVE]
    filled = np.flatnonzero(positive + negative).tolist() or [-LOWEST]
    high = filled[-1] + 1
    low = max(filled[0], high - most_per_sign)
    middle = counts[ZERO] + positive[:low].sum() + negative[:low].sum()
    edges = 2.0 ** ((np.arange(low, high + 1) + LOWEST) / 2)
    buckets = np.r_[negative[low:high][::-1], middle, positive[low:high]]
    return buckets.tolist(), np.r_[-edges[::-1], edges].tolist()
