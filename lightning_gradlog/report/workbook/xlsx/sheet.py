"""What a worksheet holds, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from openpyxl.utils import get_column_letter

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
# At up to 64 bytes a cell, more could pass 2 GB and need ZIP64, of which Excel accepts only some forms.
MAX_CELLS = 32_000_000


class Style(NamedTuple):
    """The look of a cell. Colours are RRGGBB, `number` is a number format, and `rule` a line below."""

    number: str = "General"
    size: int = 11
    bold: bool = False
    color: str = "000000"
    fill: str | None = None
    rule: str | None = None
    align: str = "general"
    wrap: bool = False
    indent: int = 0


# A number must be finite. Text is always stored as text, so it never becomes a formula or a number.
Cell = tuple[str | float | None, Style]
BLANK: Cell = (None, Style())


def address(row: int, column: int) -> str:
    return f"{get_column_letter(column + 1)}{row + 1}"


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
        charts: openpyxl's, with their anchors.
        chart_data: The values in each range that a chart reads. None is a gap.
        page: Show it without gridlines, and print it one page wide.
    """

    name: str
    rows: list[list[Cell]] = field(default_factory=list)
    numbers: NumberRows | None = None
    widths: list[float] = field(default_factory=list)
    heights: dict[int, float] = field(default_factory=dict)
    frozen: tuple[int, int] = (1, 0)
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    charts: list[Any] = field(default_factory=list)
    chart_data: dict[str, Sequence[float | str | None]] = field(default_factory=dict)
    page: bool = False

    def chart_range(self, values: Sequence[float | str | None]) -> str:
        """Take a new hidden column for these values, from the second row down."""
        self.widths.append(0)
        column = get_column_letter(len(self.widths))
        cells = f"'{self.name}'!${column}$2:${column}${len(values) + 1}"
        self.chart_data[cells] = values
        return cells

    @property
    def extent(self) -> str:
        """The range of all cells, such as `A1:D9`."""
        height, width = self.numbers.values.shape if self.numbers else (0, 0)
        height, width = len(self.rows) + height, max([width + 1, *map(len, self.rows)])
        return f"A1:{address(max(height, 1) - 1, width - 1)}"

    @property
    def styles(self) -> list[Style]:
        found = [style for cells in self.rows for _, style in cells]
        if self.numbers:
            found.append(self.numbers.label_style)
            found += [look if isinstance(look, Style) else look[1] for look in self.numbers.looks]
        return list(dict.fromkeys(found))
