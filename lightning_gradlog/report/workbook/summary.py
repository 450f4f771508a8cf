"""The sheet that opens first: what is wrong, the charts, and the layers or their roles."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, TwoCellAnchor

from ...analysis.curves import FEW_LAYERS, layer_curve
from ...analysis.depth import depth_of
from ...analysis.groups import group_table
from ...analysis.overview import Overview
from .. import theme
from ..text import text_width
from . import styles
from .charts import curve_chart, depth_chart
from .summary_table import HEAT_COLUMNS, figure_titles, group_rows, layer_rows, role_rows
from .xlsx.sheet import BLANK, Cell, Sheet, Style

Table = list[list[Cell]]

_CHART_ROWS, _LOWER_CHART_ROWS = 22, 20
# In characters. Sentences wrap here, even where long names push the heat map further right.
_SCREEN_WIDTH = 175
_LEAST_FIGURE_WIDTH = 14  # The table of groups has its titles in the same columns.
_LABEL_STYLES = {
    **{severity: style._replace(fill=None) for severity, style in styles.SEVERITIES.items()},
    "answer": styles.TEXT._replace(bold=True, color=theme.NAVY),
}


def summary_sheet(overview: Overview) -> Sheet:
    """For a large model, the roles stand in for the layers."""
    with_updates = _has_updates(overview)
    if overview.is_large:
        tables = [role_rows(roles, with_updates) for roles in overview.roles]
    else:
        tables = [layer_rows(table, with_updates) for table in overview.tables]
    group_titles, groups = group_table(overview.telling_groups)
    label_widths = [1.4 * len(overview.verdict.title), *(text_width(label) for label, _, _ in groups)]
    page = _Page("Summary", tables, with_updates, max(label_widths))
    page.add_verdict(overview)
    # A short table fits on the first screen above the charts.
    above = tables[:1] if tables and len(tables[0][2:]) <= FEW_LAYERS else []
    page.add_tables(above)
    page.add_charts(overview)
    page.add_tables(tables[len(above) :])
    if groups:
        page.add_tables([group_rows(group_titles, groups)])
    page.add_more_charts()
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
        titles = figure_titles(with_updates, of_roles=True)
        figures = [max(len(title) + 2, _LEAST_FIGURE_WIDTH) for title in titles]
        body = [cells for table in tables for cells in table[2:]]
        names = max([26, least_width, *(text_width(str(cells[0][0])) + 2 for cells in body)])
        rules = max([10, *(len(str(cells[2 + len(figures)][0])) + 4 for cells in body)])
        widths: list[float] = [min(names, 70), 10, *figures, min(rules, 30)]
        self._heat_start, self._end = len(widths), len(widths) + HEAT_COLUMNS
        self._sheet = Sheet(name, widths=widths + [2] * HEAT_COLUMNS, page=True)
        self._more_charts: list[Any] = []

    def add_verdict(self, overview: Overview) -> None:
        verdict = overview.verdict
        banner = styles.GOOD if verdict.tone == "good" else styles.SEVERITIES.get(verdict.tone, styles.NOTE)
        self._add_line(verdict.title, overview.extent, banner._replace(size=15), banner)
        self._sheet.heights[0] = max(self._sheet.heights[0], 30)
        for label, text, tone in overview.remarks:
            self._add_line(label, text, _LABEL_STYLES.get(tone, styles.MUTED), styles.TEXT)
        hint = " The sheet Run lists them." if verdict.check_lists else ""
        self._add_line("Checks", verdict.check_count + hint, styles.MUTED, styles.MUTED)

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
            if self._sheet.rows:
                self._sheet.rows.append([])
            self._sheet.heights[len(self._sheet.rows)] = 19
            self._sheet.rows += table

    def add_charts(self, overview: Overview) -> None:
        """The layers over the table's columns, and two curves one above the other over the heat map's."""
        layers = self._layer_charts(overview) if overview.tables else []
        curves = [curve_chart(self._sheet, curve, overview.step_range) for curve in overview.curves]
        top, left = len(self._sheet.rows) + 1, self._heat_start if layers else 0
        if layers:
            self._add_chart(layers[0], (top, 0), (top + _CHART_ROWS, left))
        height = _CHART_ROWS // 2 if len(curves) > 1 else _CHART_ROWS
        for place, chart in enumerate(curves[:2]):
            self._add_chart(chart, (top + place * height, left), (top + (place + 1) * height, self._end))
        self._more_charts = layers[1:] + curves[2:]

    def _layer_charts(self, overview: Overview) -> list[Any]:
        """Someone who has picked a few layers looks for their course over the steps, and others for depth."""
        table = overview.tables[0]
        charts = []
        curve = None if overview.is_large else layer_curve(overview, table)
        if curve and curve.lines:
            charts.append(curve_chart(self._sheet, curve, overview.step_range))
        if len(table.layers) > 1 or not charts:
            charts.append(depth_chart(self._sheet, depth_of(table, overview.roles[0])))
        return charts if len(table.layers) <= FEW_LAYERS else charts[::-1]

    def add_more_charts(self) -> None:
        """Two in each row."""
        first, edges = len(self._sheet.rows) + 1, (0, self._heat_start, self._end)
        for place, chart in enumerate(self._more_charts):
            row, side = divmod(place, 2)
            top = first + row * _LOWER_CHART_ROWS
            self._add_chart(chart, (top, edges[side]), (top + _LOWER_CHART_ROWS, edges[side + 1]))

    def _add_chart(self, chart: Any, start: tuple[int, int], stop: tuple[int, int]) -> None:
        """It covers the cells from `start` up to `stop`, as (row, column)."""
        corners = [AnchorMarker(row=row, col=column) for row, column in (start, stop)]
        chart.anchor = TwoCellAnchor("twoCell", corners[0], corners[1])
        self._sheet.charts.append(chart)
        self._sheet.rows += [[] for _ in range(stop[0] - len(self._sheet.rows))]

    def finish(self) -> Sheet:
        rows, plain = self._sheet.rows, Style()
        for column, values in enumerate(self._sheet.chart_data.values(), self._end):
            rows += [[] for _ in range(1 + len(values) - len(rows))]
            for cells, value in zip(rows[1:], values, strict=False):
                cells += [BLANK] * (column - len(cells))
                cells.append((value, plain))
        return self._sheet
