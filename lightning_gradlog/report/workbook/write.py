"""A log as an Excel workbook."""

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from ...analysis.grid import grids_of, scalars_of
from ...storage.contents import LogContents
from .data_sheets import scalar_sheets, stat_sheets
from .info_sheets import parameters_sheet, run_sheet
from .summary import summary_sheet
from .xlsx.book import write_book
from .xlsx.sheet import Sheet

# Told how many data cells are written, and how many there are.
Progress = Callable[[int, int], object]


def write_workbook(
    log: LogContents, file: BinaryIO, stats: Sequence[str], *, progress: Progress | None = None
) -> None:
    """Write `Summary`, a sheet for each kind and each of `stats`, `Scalars`, `Parameters` and `Run`."""
    stats = list(dict.fromkeys(stats))
    grids = grids_of(log)
    scalars = scalars_of(log, grids)
    total = len(stats) * sum(grid.places.size for grid in grids.values()) + scalars.values.size

    def sheets() -> Iterator[Sheet]:
        yield summary_sheet(log, grids, scalars)
        for kind, grid in grids.items():
            for stat in stats:
                yield from stat_sheets(kind, stat, grid.wide(stat))
        yield from scalar_sheets(scalars)
        yield parameters_sheet(log)
        yield run_sheet(log, grids)

    write_book(file, sheets(), counting(total, progress))


def counting(total: int, progress: Progress | None) -> Callable[[int], None]:
    """Adds up the cells that a book reports, piece by piece."""
    done = 0

    def advance(cells: int) -> None:
        nonlocal done
        done += cells
        if progress:
            progress(done, total)

    return advance
