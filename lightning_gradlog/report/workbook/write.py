"""A log as an Excel workbook."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

from ...analysis.overview import Overview
from ...schema import LOSSES, STEPS, sheet_stats
from ...storage.contents import LogContents
from .data_sheets import block_sheets, frame_sheets, histogram_sheets, part_sheets, step_sheets, wide_sheets
from .info_sheets import parameters_sheet, run_sheet
from .summary import layers_sheet, summary_sheet
from .xlsx.book import write_book
from .xlsx.sheet import Sheet

_FORMATS = {"zero_frac": "0.00%", "nonfinite": "#,##0", "cosine": "0.000"}


def write_workbook(log: LogContents, file: BinaryIO, stats: Sequence[str]) -> None:
    write_book(file, _sheets(Overview(log), list(dict.fromkeys(stats))))


def _sheets(overview: Overview, stats: Sequence[str]) -> Iterator[Sheet]:
    """The numbers come first, and what describes the run last."""
    log = overview.log
    steps, losses = log.table(STEPS), log.table(LOSSES)
    yield summary_sheet(overview)
    if overview.is_large:  # Otherwise these only repeat the Summary.
        yield from block_sheets(overview)
        yield layers_sheet(overview)
    yield from part_sheets(overview.part_maps)
    own = [stat for stat in stats if stat in overview.own_stats]
    for kind in overview.grids:
        cosine = ["cosine"] if kind == "grad" and "cosine" in stats else []
        for stat in sheet_stats(stats) + own + cosine:  # Nine digits are what the CSV holds.
            yield from wide_sheets(f"{kind} {stat}", overview.wide(kind, stat), "%.9g", _FORMATS.get(stat))
        if kind in overview.magnitudes:
            yield from histogram_sheets(overview.magnitudes[kind])
    if len(steps):
        yield from step_sheets(steps)
    yield from wide_sheets("Scalars", overview.scalars, "%r")
    if len(losses):
        yield from frame_sheets("Losses", losses)
    yield parameters_sheet(log)
    yield run_sheet(overview)
