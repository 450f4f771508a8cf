"""Reading as much of a long log as a workbook should hold, in memory that does not grow with the log."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..schema import ROWS, SCALARS, Floats, Integers
from .contents import LogContents
from .files import Location
from .metadata import Metadata
from .tables import TableSource, concat

MAX_CELLS = 1_000_000
_SMALL_BYTES = 16 << 20  # A log up to this size is read once, whole; a larger one twice, in chunks.


class _Outline(NamedTuple):
    """The size of a table. `series` groups its steps by their first name, which sets optimizers apart."""

    series: list[Integers]
    columns: int

    @property
    def steps(self) -> int:
        return sum(map(len, self.series))


def thinned_contents(
    rows: TableSource, scalars: TableSource, metadata: Metadata, location: Location, sheets_per_kind: int
) -> LogContents:
    """As much of a log as a workbook should hold."""
    keep = [finding.first_step for finding in metadata.findings]
    *frames, steps_logged = _read_thinned(rows, scalars, sheets_per_kind, keep)
    return LogContents({ROWS: frames[0], SCALARS: frames[1]}, metadata, location, steps_logged)


def _read_thinned(
    rows: TableSource, scalars: TableSource, sheets_per_kind: int, keep: Collection[int]
) -> tuple[pd.DataFrame, pd.DataFrame, int | None]:
    """Both tables, cut to about `MAX_CELLS` data cells, and the number of steps logged if any were cut.

    What stays is evenly spaced steps, the last, and those in `keep`.
    """
    sources = (rows, scalars)
    is_small = sum(_bytes(source) for source in sources) < _SMALL_BYTES
    frames = (rows.read(), scalars.read()) if is_small else None
    outlines = [_outline([f]) for f in frames] if frames else [source.consume(_outline) for source in sources]
    cells = (
        outlines[0].steps * outlines[0].columns * sheets_per_kind + outlines[1].steps * outlines[1].columns
    )
    if cells <= MAX_CELLS:
        return *(frames or (rows.read(), scalars.read())), None
    thinned = [
        _read_steps(source, np.concatenate([_spaced(outline, MAX_CELLS / cells), list(keep)]))
        for source, outline in zip(sources, outlines, strict=True)
    ]
    return thinned[0], thinned[1], outlines[0].steps


def _bytes(source: TableSource) -> int:
    return len(source.unwritten) + (os.path.getsize(source.path) if source.path else 0)


def _outline(chunks: Iterable[pd.DataFrame]) -> _Outline:
    series = defaultdict(list)
    columns: set[tuple[str, ...]] = set()
    previous = None
    for chunk in filter(len, chunks):
        labels = chunk[[column for column in ("kind", "name") if column in chunk]]
        columns.update(labels.drop_duplicates().itertuples(index=False, name=None))
        firsts = chunk.drop_duplicates("global_step")
        for name, steps in firsts[firsts["global_step"] != previous].groupby("name")["global_step"]:
            series[name].append(steps.to_numpy())
        previous = chunk["global_step"].iloc[-1]
    return _Outline([np.concatenate(parts) for parts in series.values()], len(columns))


def _spaced(outline: _Outline, share: float) -> Floats:
    """Every n-th step and the last of each series. Short series, such as validation metrics, stay whole."""
    room, chosen = int(outline.steps * share), [np.empty(0)]
    for done, steps in enumerate(sorted(outline.series, key=len)):
        quota = max(1, room // (len(outline.series) - done) - 1)
        chosen.append(np.union1d(steps[:: -(-len(steps) // quota)], steps[-1:]))
        room -= len(chosen[-1])
    return np.concatenate(chosen)


def _read_steps(source: TableSource, steps: Floats) -> pd.DataFrame:
    return source.consume(
        lambda chunks: concat(source.table, (chunk[np.isin(chunk["global_step"], steps)] for chunk in chunks))
    )
