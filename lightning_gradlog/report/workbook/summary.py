"""The sheet that opens first: what is wrong, the charts, and the layers."""

import math
from itertools import accumulate

from ...analysis import verdict
from ...analysis.curves import SCALAR_TITLES, scalar_curve
from ...analysis.depth import depth_of
from ...analysis.grid import Grid, Wide
from ...analysis.layers import LayerTable, layer_tables
from ...storage.contents import LogContents
from .. import theme
from ..text import text_width
from . import styles
from .summary_charts import ChartData, curve_chart, depth_chart
from .summary_table import HEAT_COLUMNS, figure_titles, table_rows
from .xlsx.sheet import BLANK, Sheet
from .xlsx.styles import Style

_CHART_ROWS = 22
# In characters. Sentences wrap here, even where long names push the heat map further right.
_SCREEN_WIDTH = 175
# A table up to this long fits on the first screen above the charts. A longer one goes below them.
_SHORT_TABLE = 12


def summary_sheet(log: LogContents, grids: dict[str, Grid], scalars: Wide) -> Sheet:
    tables = layer_tables(log, grids)
    page = _Page(tables, verdict.tally(log))
    page.add_verdict(log, grids)
    above = tables[:1] if tables and len(tables[0].layers) <= _SHORT_TABLE else []
    page.add_tables(above)
    page.add_charts(log, grids, scalars, tables[0] if tables else None)
    page.add_tables(tables[len(above) :])
    return page.finish()


class _Page:
    """The sheet, filled from top to bottom. Left to right: the table, the heat map, hidden chart data."""

    def __init__(self, tables: list[LayerTable], tally: str) -> None:
        layers = [layer for table in tables for layer in table.layers]
        self._with_ratio = any(table.has_ratios for table in tables)
        names = max([26, 1.4 * len(tally), *(text_width(layer.name) + 2 for layer in layers)])
        rules = max([10, *(len(", ".join(layer.findings)) + 4 for layer in layers)])
        figures = [len(title) + 2 for title in figure_titles(self._with_ratio)]
        widths: list[float] = [min(names, 70), 10, *figures, min(rules, 30)]
        self._heat_start, self._end = len(widths), len(widths) + HEAT_COLUMNS
        self._sheet = Sheet("Summary", widths=widths + [2] * HEAT_COLUMNS, page=True)
        self._data = ChartData(self._end)

    def add_verdict(self, log: LogContents, grids: dict[str, Grid]) -> None:
        findings = log.metadata.findings
        tone = styles.GOOD if verdict.is_all_clear(log) else styles.NOTE
        if verdict.is_alarming(log):
            tone = styles.SEVERITIES[findings[0].severity]
        self._add_line(verdict.tally(log), verdict.extent(log, grids), tone._replace(size=15), tone)
        self._sheet.heights[0] = max(self._sheet.heights[0], 30)
        for finding in findings:
            style = styles.SEVERITIES[finding.severity]
            label = f"{finding.severity.capitalize()}: {finding.rule}"
            self._add_line(label, finding.message, style._replace(fill=None), styles.TEXT)
        for label, text in verdict.caveats(log, grids):
            self._add_line(label, text, styles.WARNING._replace(fill=None), styles.TEXT)
        for label, text in verdict.checks(log):
            self._add_line(label, text, styles.MUTED, styles.MUTED)

    def _add_line(self, label: str, text: str, label_style: Style, text_style: Style) -> None:
        """Spreadsheets do not fit a row's height to merged cells, so the lines are counted here."""
        sheet, row = self._sheet, len(self._sheet.rows)
        label_style = label_style._replace(rule=theme.LIGHT_GREY)
        text_style = text_style._replace(rule=theme.LIGHT_GREY, wrap=True, bold=False)
        sheet.rows.append([(label, label_style), (text, text_style), *[(None, text_style)] * (self._end - 2)])
        last = max(column for column, edge in enumerate(accumulate(sheet.widths)) if edge <= _SCREEN_WIDTH)
        sheet.merged.append((row, 1, last))
        # Prose is narrower than the digits in which widths are counted, which leaves a margin for error.
        room = sum(sheet.widths[1 : last + 1])
        lines = sum(math.ceil(text_width(line) / room) for line in text.splitlines())
        sheet.heights[row] = min(4 + 15 * max(lines, 1), 400)

    def add_tables(self, tables: list[LayerTable]) -> None:
        for table in tables:
            self._sheet.heights[len(self._sheet.rows) + 1] = 19
            self._sheet.rows += [[], *table_rows(table, self._with_ratio)]

    def add_charts(
        self, log: LogContents, grids: dict[str, Grid], scalars: Wide, table: LayerTable | None
    ) -> None:
        """Depth over the table's columns, and the curves one above the other over the heat map's."""
        sheet, top = self._sheet, len(self._sheet.rows) + 1
        if table:
            chart = depth_chart(depth_of(table), self._data)
            sheet.charts.append(chart._replace(start=(top, 0), stop=(top + _CHART_ROWS, self._heat_start)))
        curves = {
            title: c
            for name, title in SCALAR_TITLES.items()
            if (c := scalar_curve(log, grids, scalars, name))
        }
        left = self._heat_start if table else 0
        for place, (title, curve) in enumerate(curves.items()):
            start, stop = (top + edge * _CHART_ROWS // len(curves) for edge in (place, place + 1))
            chart = curve_chart(title, curve, int(scalars.steps[-1]), self._data)
            sheet.charts.append(chart._replace(start=(start, left), stop=(stop, self._end)))
        if sheet.charts:
            sheet.rows += [[] for _ in range(_CHART_ROWS + 1)]

    def finish(self) -> Sheet:
        rows, plain = self._sheet.rows, Style()
        for first_row, column, values in self._data.columns:
            rows += [[] for _ in range(first_row + len(values) - len(rows))]
            for cells, value in zip(rows[first_row:], values, strict=False):
                cells += [BLANK] * (column - len(cells))
                cells.append((value, plain))
        self._sheet.widths += [0] * len(self._data.columns)
        return self._sheet
