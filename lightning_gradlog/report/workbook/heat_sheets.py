"""The sheets that are coloured tables: blocks by roles, and what the histograms show."""

from collections.abc import Iterator

import numpy as np

from ...analysis.heat import heat_of_values
from ...analysis.histograms import FORMATS, Magnitudes
from ...analysis.labels import shared_prefix
from ...analysis.overview import Overview
from ...schema import Floats, Integers
from ..theme import PALETTE
from .data_sheets import coloured_sheets
from .xlsx.sheet import Sheet


def block_sheets(overview: Overview) -> Iterator[Sheet]:
    for table in overview.tables[:1]:
        frame = overview.block_frame("rms", table.grid.kind)
        values, prefix = frame.to_numpy(), shared_prefix(list(frame.index))
        header = ["block" + f" within {prefix[:-1]}" * bool(prefix), *frame.columns]
        blocks = [block.removeprefix(prefix) for block in frame.index]
        yield from coloured_sheets(
            "Blocks", header, blocks, values, heat_of_values(values).shades(len(PALETTE)), "0.0E+00"
        )


def histogram_sheets(magnitudes: Magnitudes) -> Iterator[Sheet]:
    """The largest magnitudes are at the top, and the steps run from left to right."""
    steps, shares, lowest, zeros = magnitudes.distribution()
    marks = {power: f", smallest {name}" for name, power in FORMATS.items()}
    labels = [
        f"from {2.0**power:.1e}{marks.get(power, '')}"
        for power in range(lowest + 1, lowest + shares.shape[1])
    ]
    labels = [*labels[::-1], "smaller", "exactly zero, of all values"]
    values = np.vstack([shares.T[::-1], zeros])
    shades = np.vstack([_shades(values[:-1] / values[:-1].max()), np.full(len(steps), -1)])
    header = ["share of nonzero values, by step", *(f"{step:,}" for step in steps)]
    yield from coloured_sheets(f"{magnitudes.kind} histogram", header, labels, values, shades, "0.0%;;")
    lost = magnitudes.underflow()[list(FORMATS)]
    header, values = ["share of nonzero values too small for", *FORMATS], lost.to_numpy()
    yield from coloured_sheets(
        f"{magnitudes.kind} underflow", header, list(lost.index), values, _shades(values), "0.0%"
    )


def _shades(shares: Floats) -> Integers:
    return np.where(shares > 0, np.nan_to_num(shares) * (len(PALETTE) - 1), -1).astype(np.int64)
