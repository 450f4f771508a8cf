"""A sheet's rows as XML. openpyxl would build an object for each cell, which takes 20 times as long."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from xml.sax.saxutils import escape

import numpy as np
from openpyxl.xml.constants import SHEET_MAIN_NS

from .sheet import BLANK, Cell, NumberRows, Sheet, Style

_CELLS_AT_ONCE = 1 << 16
_LONGEST_TEXT = 32_767
# What XML cannot hold or would change, and an underscore that would be taken for the start of such a code.
_NEEDS_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


class RowWriter:
    """`styles` has the number that the workbook has given to each. `progress` gets counts of cells."""

    def __init__(self, styles: Mapping[Style, int], progress: Callable[[int], object]) -> None:
        self._styles, self._progress = styles, progress
        self._texts: dict[str, int] = {}

    def shared_strings(self) -> str:
        """The texts that the rows so far refer to."""
        texts = "".join(f'<si><t xml:space="preserve">{_escaped(text)}</t></si>' for text in self._texts)
        return f'<sst xmlns="{SHEET_MAIN_NS}">{texts}</sst>'

    def pieces(self, sheet: Sheet) -> Iterator[str]:
        for row, cells in enumerate(sheet.rows):
            size = f' ht="{sheet.heights[row]:g}" customHeight="1"' if row in sheet.heights else ""
            yield f'<row r="{row + 1}"{size}>{"".join(map(self._cell, cells))}</row>'
        if sheet.numbers:
            yield from self._number_rows(sheet.numbers, len(sheet.rows))

    def _cell(self, cell: Cell) -> str:
        """Cells carry no address: each follows the one before it, which halves the work."""
        if cell is BLANK:
            return "<c/>"
        value, style = cell
        start = f'<c s="{self._styles[style]}"'
        if value is None:
            return f"{start}/>"
        if isinstance(value, str):
            return f'{start} t="s"><v>{self._texts.setdefault(value, len(self._texts))}</v></c>'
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
            template = []
            for row, (label, cells) in enumerate(rows, first_row + start + 1):
                first = self._cell((label, numbers.label_style))
                template.append(f'<row r="{row}">{first}{"".join(cells)}</row>')
            yield "".join(template) % tuple(numbers.values[part][shows_value[choice]].tolist())
            self._progress(choice.size)

    def _template(self, look: Style | Cell, digits: str) -> str:
        if isinstance(look, Style):
            return f'<c s="{self._styles[look]}"><v>{digits}</v></c>'
        return self._cell(look)


def with_chart_data(chart: str, sheet: Sheet) -> str:
    """A chart's XML with a copy of each range that it reads, for the viewers that do not look into cells."""

    def with_copy(reference: re.Match[str]) -> str:
        kind, values = reference["kind"], sheet.chart_data[reference["cells"]]
        points = []
        for place, value in enumerate(values):
            if value is not None:
                points.append(f'<pt idx="{place}"><v>{escape(str(value))}</v></pt>')
        return f'{reference[0]}<{kind}Cache><ptCount val="{len(values)}"/>{"".join(points)}</{kind}Cache>'

    return re.sub(r"<(?P<kind>num|str)Ref><f>(?P<cells>.*?)</f>", with_copy, chart)


def _escaped(text: str) -> str:
    """In a form that a spreadsheet reads back unchanged."""
    return _NEEDS_CODE.sub(lambda match: f"_x{ord(match[0]):04X}_", escape(text[:_LONGEST_TEXT]))
