"""A log as an Excel workbook."""

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from ...analysis.overview import Overview
from ...schema import LOSSES, STEPS, sheet_stats
from ...storage.contents import LogContents
from .data_sheets import frame_sheets, scalar_sheets, stat_sheets, step_sheets
from .heat_sheets import block_sheets, histogram_sheets
from .info_sheets import parameters_sheet, run_sheet
from .summary import layers_sheet, summary_sheet
from .xlsx.book import write_book
from .xlsx.sheet import Sheet

# Told how many data cells are written, and how many there are.
Progress = Callable[[int, int], object]


def write_workbook(
    log: LogContents, file: BinaryIO, stats: Sequence[str], *, progress: Progress | None = None
) -> None:
    sheets = list(_sheets(Overview(log), list(dict.fromkeys(stats))))
    total = sum(sheet.numbers.values.size for sheet in sheets if sheet.numbers)
    write_book(file, sheets, counting(total, progress))


def _sheets(overview: Overview, stats: Sequence[str]) -> Iterator[Sheet]:
    """Programs may know the sheets up to `Run` by their place, so any new one comes after it."""
    log = overview.log
    yield summary_sheet(overview)
    for kind in overview.grids:
        for stat in sheet_stats(stats):
            yield from stat_sheets(kind, stat, overview.wide(kind, stat))
    yield from scalar_sheets(overview.scalars)
    yield parameters_sheet(log)
    yield run_sheet(log, overview.grids)
    yield from block_sheets(overview)
    if overview.is_large:
        yield layers_sheet(overview)
    if len(steps := log.table(STEPS)):
        yield from step_sheets(steps)
    if "cosine" in stats and "grad" in overview.grids:
        yield from stat_sheets("grad", "cosine", overview.wide("grad", "cosine"))
    if len(losses := log.table(LOSSES)):
        yield from frame_sheets("Losses", losses)
    for magnitudes in overview.magnitudes.values():
        yield from histogram_sheets(magnitudes)


def counting(total: int, progress: Progress | None) -> Callable[[int], None]:
    """Adds up the cells that a book reports, piece by piece."""
    done = 0

    def advance(cells: int) -> None:
        nonlocal done
        done += cells
        if progress:
            progress(done, total)

    return advance
