"""A log as an Excel workbook."""

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from ..storage.run import Run
from .data_sheets import scalar_sheets, stat_sheets
from .grid import grids_of, scalars_of
from .xlsx.book import write_book
from .xlsx.sheet import Sheet


def write_workbook(
    run: Run, file: BinaryIO, stats: Sequence[str], *, progress: Callable[[int], object] | None = None
) -> None:
    write_book(file, _sheets(run, stats), progress)


def _sheets(run: Run, stats: Sequence[str]) -> Iterator[Sheet]:
    grids = grids_of(run)
    yield Sheet("Summary")
    for kind, grid in grids.items():
        for stat in dict.fromkeys(stats):
            yield from stat_sheets(kind, stat, grid.wide(stat))
    yield from scalar_sheets(scalars_of(run, grids))
