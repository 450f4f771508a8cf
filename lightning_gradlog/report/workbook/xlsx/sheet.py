"""A worksheet, and its XML."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .charts import Chart
from .markup import RELATIONSHIPS, SPREADSHEET, address
from .styles import Numbering, Style

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384

_CELLS_AT_ONCE = 1 << 16

# A number must be finite. Text is always stored as text, so it never becomes a formula or a number.
Cell = tuple[str | float | None, Style]
BLANK: Cell = (None, Style())


class NumberRows(NamedTuple):
    """Many rows of numbers, each after a label.

    Attributes:
        looks: The ways that a cell can be drawn: a `Style` shows its value, a `Cell` takes its place.
        choice: Which of `looks` each cell has.
        digits: The %-format in which the values are stored.
    """

    labels: Sequence[int | str]
    label_style: Style
    values: NDArray[Any]
    looks: Sequence[Style | Cell]
    choice: NDArray[np.integer[Any]]
    digits: str


@dataclass
class Sheet:
    """Rows of cells, then perhaps many rows of numbers. Rows and columns count from 0.

    Attributes:
        widths: Of the columns, in characters; 0 hides one.
        heights: Of some rows, in points.
        frozen: How many rows and columns stay in view.
        merged: Cells that are joined, as (row, first column, last column).
        page: Show it without gridlines, and print it one page wide.
    """

    name: str
    rows: list[list[Cell]] = field(default_factory=list)
    numbers: NumberRows | None = None
    widths: list[float] = field(default_factory=list)
    heights: dict[int, float] = field(default_factory=dict)
    frozen: tuple[int, int] = (1, 0)
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    page: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        height, width = self.numbers.values.shape if self.numbers else (0, 0)
        return len(self.rows) + height, max([width + 1, *map(len, self.rows)])

    @property
    def extent(self) -> str:
        """The range of all cells, such as `A1:D9`."""
        height, width = self.shape
        return f"A1:{address(max(height, 1) - 1, width - 1)}"


class SheetWriter:
    """A writer of sheets as XML, which gathers the styles and texts that they share."""

    def __init__(self, progress: Callable[[int], object] | None = None) -> None:
        self.styles = Numbering({Style(): 0})
        self.texts = Numbering()
        self._progress = progress

    def pieces(self, sheet: Sheet, *, selected: bool) -> Iterator[str]:
        fit = '<sheetPr><pageSetUpPr fitToPage="1"/></sheetPr>' * sheet.page
        yield (
            f'<worksheet xmlns="{SPREADSHEET}" xmlns:r="{RELATIONSHIPS}">{fit}'
            f'<dimension ref="{sheet.extent}"/>{_view(sheet, selected)}'
            f'<sheetFormatPr defaultRowHeight="15"/>{_columns(sheet.widths)}<sheetData>'
        )
        yield "".join(self._row(row, cells, sheet.heights.get(row)) for row, cells in enumerate(sheet.rows))
        if sheet.numbers:
            yield from self._number_rows(sheet.numbers, len(sheet.rows))
        yield f"</sheetData>{_ending(sheet)}</worksheet>"

    def _row(self, row: int, cells: list[Cell], height: float | None) -> str:
        size = f' ht="{height:g}" customHeight="1"' if height else ""
        return f'<row r="{row + 1}"{size}>{"".join(map(self._cell, cells))}</row>'

    def _cell(self, cell: Cell) -> str:
        """Cells carry no address: each follows the one before it, which halves the work."""
        if cell is BLANK:
            return "<c/>"
        value, style = cell
        start = f'<c s="{self.styles[style]}"'
        if value is None:
            return f"{start}/>"
        if isinstance(value, str):
            return f'{start} t="s"><v>{self.texts[value]}</v></c>'
        if isinstance(value, bool):
            return f'{start} t="b"><v>{value:d}</v></c>'
        if not math.isfinite(value):
            raise ValueError(f"A cell cannot hold the number {value}. Write it as text.")
        return f"{start}><v>{value}</v></c>"

    def _number_rows(self, numbers: NumberRows, first_row: int) -> Iterator[str]:
        """Build one template for thousands of cells, and fill in their numbers with a single `%`."""
        shows_value = np.array([isinstance(look, Style) for look in numbers.looks])
        templates = np.array([self._template(look, numbers.digits) for look in numbers.looks], dtype=object)
        height, width = numbers.values.shape
        stride = max(1, _CELLS_AT_ONCE // max(width, 1))
        for start in range(0, height, stride):
            part = slice(start, start + stride)
            choice = numbers.choice[part]
            rows = zip(numbers.labels[part], templates[choice].tolist(), strict=True)
            template = "".join(
                f'<row r="{row}">{self._cell((label, numbers.label_style))}{"".join(cells)}</row>'
                for row, (label, cells) in enumerate(rows, first_row + start + 1)
            )
            yield template % tuple(numbers.values[part][shows_value[choice]].tolist())
            if self._progress:
                self._progress(choice.size)

    def _template(self, look: Style | Cell, digits: str) -> str:
        return (
            f'<c s="{self.styles[look]}"><v>{digits}</v></c>' if isinstance(look, Style) else self._cell(look)
        )


def _view(sheet: Sheet, selected: bool) -> str:
    rows, columns = sheet.frozen
    split = f'xSplit="{columns}" ' * bool(columns) + f'ySplit="{rows}"'
    active, corner = "bottomRight" if columns else "bottomLeft", address(rows, columns)
    return (
        f'<sheetViews><sheetView showGridLines="{not sheet.page:d}" tabSelected="{selected:d}" '
        f'workbookViewId="0"><pane {split} topLeftCell="{corner}" activePane="{active}" state="frozen"/>'
        f'<selection pane="{active}" activeCell="{corner}" sqref="{corner}"/></sheetView></sheetViews>'
    )


def _columns(widths: list[float]) -> str:
    spans, done = [], 0
    for width, same in groupby(widths):
        first, done = done + 1, done + len(list(same))
        size = f'width="{width:.4g}" customWidth="1"' if width else 'width="9" hidden="1"'
        spans.append(f'<col min="{first}" max="{done}" {size}/>')
    return f"<cols>{''.join(spans)}</cols>" if spans else ""


def _ending(sheet: Sheet) -> str:
    merged = "".join(
        f'<mergeCell ref="{address(row, first)}:{address(row, last)}"/>' for row, first, last in sheet.merged
    )
    parts = [
        f"<mergeCells>{merged}</mergeCells>" if merged else "",
        '<pageMargins left="0.4" right="0.4" top="0.4" bottom="0.4" header="0.2" footer="0.2"/>',
        '<pageSetup orientation="landscape" fitToHeight="0"/>' * sheet.page,
        # Without this, Excel flags a layer named `0` and offers to turn it into a number.
        f'<ignoredErrors><ignoredError sqref="{sheet.extent}" numberStoredAsText="1"/></ignoredErrors>',
        '<drawing r:id="rId1"/>' * bool(sheet.charts),
    ]
    return "".join(parts)
