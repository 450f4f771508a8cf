"""Reading as much of a long log as a workbook should hold, in memory that does not grow with the log."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..schema import HISTOGRAMS, PARTS, ROWS, SCALARS, STEPS, Floats, Integers, Mask, own_stats
from .contents import LogContents
from .files import Location
from .metadata import Metadata
from .tables import TableSource, concat

MAX_CELLS = 1_000_000
_SMALL_BYTES = 16 << 20  # A log up to this size is read once, whole; a larger one twice, in chunks.
_HISTOGRAM_STEPS, _HISTOGRAM_ROWS = 40, 12_000
_WHOLE_STEPS_BYTES, _BYTES_PER_STEP, _SPANS = 1 << 20, 80, 1000
# A thinned curve keeps so many points on each side of a finding.
_NEAR = 20


class _Outline(NamedTuple):
    """The size of a table. `series` groups its steps by their first name, which sets optimizers apart."""

    series: list[Integers]
    columns: int

    @property
    def steps(self) -> int:
        return sum(map(len, self.series))


def thinned_contents(
    sources: Iterable[TableSource], metadata: Metadata, location: Location, sheets_per_kind: int
) -> LogContents:
    """As much of a log as a workbook should hold."""
    keep = [finding.first_step for finding in metadata.findings]
    left = {source.table: source for source in sources}
    rows, scalars, steps_logged = _read_thinned(left.pop(ROWS), left.pop(SCALARS), sheets_per_kind, keep)
    tables, kept = {ROWS: rows, SCALARS: scalars}, rows["global_step"].unique()
    for table, source in left.items():
        if table is STEPS:
            tables[table] = _read_extremes(source, keep)
        elif table is HISTOGRAMS or (table is PARTS and not own_stats(metadata.settings.get("stats", ()))):
            tables[table] = few_samples(source)
        else:
            tables[table] = source.read() if steps_logged is None else _read_steps(source, kept)
    has_all_steps = STEPS not in left or _bytes(left[STEPS]) <= _WHOLE_STEPS_BYTES
    return LogContents(tables, metadata, location, steps_logged, has_all_steps)


def few_samples(source: TableSource) -> pd.DataFrame:
    """The histograms or parts of evenly spaced steps, and enough for any picture."""
    outline = source.consume(_outline)
    wanted = histogram_steps(outline.columns) * len(outline.series)
    if outline.steps <= wanted:
        return source.read()
    return _read_steps(source, _spaced(outline, wanted / outline.steps))


def histogram_steps(tensors: int) -> int:
    """At how many steps the histograms of so many tensors are shown."""
    return min(_HISTOGRAM_STEPS, max(_HISTOGRAM_ROWS // max(tensors, 1), 2))


def spaced_samples(rows: pd.DataFrame, most: int) -> Mask:
    """Evenly spaced steps of each name. They are counted back from its last, as optimizers may take turns."""
    steps = rows.groupby("name")["global_step"]
    stride = np.ceil(steps.transform("nunique") / most)
    return np.asarray((steps.rank(method="dense", ascending=False) - 1) % stride == 0)


def extremes(values: Floats, span: int) -> tuple[Integers, Integers]:
    """For each `span` rows, and each column, the rows of the lowest and the highest value, if it has one."""
    count = math.ceil(len(values) / span)
    padded = np.full((count * span, *values.shape[1:]), np.nan)
    padded[: len(values)] = values
    spans = padded.reshape(count, span, *values.shape[1:])
    starts = (np.arange(count) * span).reshape(count, *[1] * (values.ndim - 1))
    lowest = np.where(np.isnan(spans), np.inf, spans).argmin(axis=1)
    highest = np.where(np.isnan(spans), -np.inf, spans).argmax(axis=1)
    return starts + lowest, starts + highest


def near(steps: Integers, wanted: Collection[int]) -> Mask:
    """Which of some ascending steps are close to one that is wanted."""
    is_near = np.zeros(len(steps), dtype=bool)
    for step in wanted:
        if len(steps) and steps[0] <= step <= steps[-1]:
            place = int(np.searchsorted(steps, step))
            is_near[max(place - _NEAR, 0) : place + _NEAR + 1] = True
    return is_near


def _read_extremes(source: TableSource, keep: Collection[int]) -> pd.DataFrame:
    """Of a long table of steps, those with the lowest and highest norms and losses in each range of steps."""
    if _bytes(source) <= _WHOLE_STEPS_BYTES:
        return source.read()
    span = _bytes(source) // (_BYTES_PER_STEP * _SPANS)

    def thinned(chunk: pd.DataFrame) -> pd.DataFrame:
        is_kept = near(chunk["global_step"].to_numpy(), keep)
        figures = chunk[["global_step", "loss", "grad_norm", "total_norm", "nonfinite"]].to_numpy(float)
        for rows in map(np.asarray, chunk.groupby(["optimizer", "skipped"]).indices.values()):
            is_kept[rows[np.ravel(extremes(figures[rows], span))]] = True
        return chunk[is_kept]

    return source.consume(lambda chunks: concat(STEPS, map(thinned, filter(len, chunks))))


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
        chosen.append(np.union1d(steps[:: math.ceil(len(steps) / quota)], steps[-1:]))
        room -= len(chosen[-1])
    return np.concatenate(chosen)


def _read_steps(source: TableSource, steps: ArrayLike) -> pd.DataFrame:
    return source.consume(
        lambda chunks: concat(source.table, (chunk[np.isin(chunk["global_step"], steps)] for chunk in chunks))
    )
