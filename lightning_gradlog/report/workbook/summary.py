"""The sheet that opens first: what is wrong, the charts, and the layers or their roles."""

import math
from dataclasses import replace
from itertools import accumulate

from ...analysis import verdict
from ...analysis.depth import depth_of
from ...analysis.groups import group_labels
from ...analysis.overview import Overview
from .. import theme
from ..text import text_width
from . import styles
from .summary_charts import ChartData, curve_chart, depth_chart
from .summary_table import HEAT_COLUMNS, figure_titles, group_rows, layer_rows, role_rows
from .xlsx.charts import Chart
from .xlsx.sheet import BLANK, Cell, Sheet, Style

Table = list[list[Cell]]

_CHART_ROWS = 22
# In characters. Sentences wrap here, even where long names push the heat map further right.
_SCREEN_WIDTH = 175
# A table up to this long fits on the first screen above the charts. A longer one goes below them.
_SHORT_TABLE = 12


def summary_sheet(overview: Overview) -> Sheet:
    """For a large model, the roles stand in for the layers, and the checks come last."""
    log, with_updates = overview.log, _has_updates(overview)
    tables = [
        role_rows(overview.roles(table), with_updates)
        if overview.is_large
        else layer_rows(table, with_updates)
        for table in overview.tables
    ]
    labels = [1.4 * len(verdict.tally(log)), *map(text_width, group_labels(overview.telling_groups))]
    page = _Page("Summary", tables, with_updates, max(labels))
    page.add_verdict(overview)
    if not overview.is_large:
        page.add_checks(overview)
    above = tables[:1] if tables and len(tables[0]) - 2 <= _SHORT_TABLE else []
    page.add_tables(above)
    page.add_charts(overview)
    page.add_tables(tables[len(above) :])
    if overview.telling_groups:
        page.add_tables([group_rows(overview.telling_groups, with_updates)])
    page.add_more_charts(overview)
    if overview.is_large:
        page.add_tables([[]])
        page.add_checks(overview)
    return page.finish()


def layers_sheet(overview: Overview) -> Sheet:
    """The layer tables that the Summary of a large model has no room for."""
    tables = [layer_rows(table, _has_updates(overview)) for table in overview.tables]
    page = _Page("Layers", tables, _has_updates(overview), 0)
    page.add_tables(tables)
    return replace(page.finish(), frozen=(2, 1))


def _has_updates(overview: Overview) -> bool:
    return any(table.has_updates for table in overview.tables)


class _Page:
    """A sheet, filled from top to bottom. Left to right: the table, the heat map, hidden chart data."""

    def __init__(self, name: str, tables: list[Table], with_updates: bool, least_width: float) -> None:
        figures = [len(title) + 2 for title in figure_titles(with_updates, of_roles=True)]
        body = [cells for table in tables for cells in table[2:]]
        names = max([26, least_width, *(text_width(str(cells[0][0])) + 2 for cells in body)])
        rules = max([10, *(len(str(cells[2 + len(figures)][0])) + 4 for cells in body)])
        widths: list[float] = [min(names, 70), 10, *figures, min(rules, 30)]
        self._heat_start, self._end = len(widths), len(widths) + HEAT_COLUMNS
        self._sheet = Sheet(name, widths=widths + [2] * HEAT_COLUMNS, page=True)
        self._data = ChartData(self._end)

    def add_verdict(self, overview: Overview) -> None:
        log, grids = overview.log, overview.grids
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
        for label, text in overview.answers:
            self._add_line(label, text, styles.TEXT._replace(bold=True, color=theme.NAVY), styles.TEXT)

    def add_checks(self, overview: Overview) -> None:
        for label, text in verdict.checks(overview.log):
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

    def add_tables(self, tables: list[Table]) -> None:
        for table in tables:
            self._sheet.rows += [[]] if self._sheet.rows else []
            self._sheet.heights[len(self._sheet.rows)] = 19
            self._sheet.rows += table

    def add_charts(self, overview: Overview) -> None:
        """Depth over the table's columns, and two curves one above the other over the heat map's."""
        top, left = len(self._sheet.rows) + 1, self._heat_start if overview.tables else 0
        for table in overview.tables[:1]:
            chart = depth_chart(depth_of(table, overview.roles(table)), self._data)
            self._add_chart(chart, (top, 0), (top + _CHART_ROWS, left))
        curves = overview.curves[:2]
        for place, curve in enumerate(curves):
            start, stop = (top + edge * _CHART_ROWS // len(curves) for edge in (place, place + 1))
            self._add_chart(
                curve_chart(curve, overview.step_range, self._data), (start, left), (stop, self._end)
            )

    def add_more_charts(self, overview: Overview) -> None:
        """Two in each row."""
        first, edges = len(self._sheet.rows) + 1, (0, self._heat_start, self._end)
        for place, curve in enumerate(overview.curves[2:]):
            top, side = first + place // 2 * _CHART_ROWS // 2, place % 2
            chart = curve_chart(curve, overview.step_range, self._data)
            self._add_chart(chart, (top, edges[side]), (top + _CHART_ROWS // 2, edges[side + 1]))

    def _add_chart(self, chart: Chart, start: tuple[int, int], stop: tuple[int, int]) -> None:
        self._sheet.charts.append(chart._replace(start=start, stop=stop))
        self._sheet.rows += [[] for _ in range(stop[0] - len(self._sheet.rows))]

    def finish(self) -> Sheet:
        rows, plain = self._sheet.rows, Style()
        for first_row, column, values in self._data.columns:
            rows += [[] for _ in range(first_row + len(values) - len(rows))]
            for cells, value in zip(rows[first_row:], values, strict=False):
                cells += [BLANK] * (column - len(cells))
                cells.append((value, plain))
        self._sheet.widths += [0] * len(self._data.columns)
        return self._sheet
