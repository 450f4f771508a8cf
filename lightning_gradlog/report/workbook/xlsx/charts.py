"""Native line and scatter charts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from openpyxl.chart import LineChart, ScatterChart, data_source, series as native_series
from openpyxl.chart.axis import ChartLines
from openpyxl.chart.marker import Marker
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.chart.text import RichText, Text
from openpyxl.chart.title import Title
from openpyxl.drawing import text as drawn
from openpyxl.drawing.line import LineProperties
from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, TwoCellAnchor
from openpyxl.utils import get_column_letter, quote_sheetname

from ...text import printable

_EMU_PER_POINT = 12_700
_TEXT, _FRAME, _GRID, _FINE_GRID = "404040", "BFBFBF", "DDDDDD", "F0F0F0"


class Column(NamedTuple):
    """Cells of the chart's own sheet, from `row` downwards, and what they hold. None is a gap."""

    row: int
    column: int
    values: Sequence[float | str | None]


class Series(NamedTuple):
    """One line of a chart. Its `width` and the size of its `marker` are in points; 0 means none."""

    name: str
    x: Column
    y: Column
    color: str
    width: float = 1.5
    marker: int = 0
    dashed: bool = False


class Axis(NamedTuple):
    """An axis of a chart. A `fine` one has gridlines between its ticks too.

    `unit` is the distance between ticks: a factor on a log axis, a count on an axis of labels.
    """

    low: float | None = None
    high: float | None = None
    unit: float | None = None
    log: bool = False
    number: str = "General"
    fine: bool = False
    slanted: bool = False


class Chart(NamedTuple):
    """Lines over labels or over numbers. It covers the cells from `start` up to `stop`, as (row, column)."""

    title: str
    series: Sequence[Series]
    x: Axis
    y: Axis
    labelled: bool = False
    start: tuple[int, int] = (0, 0)
    stop: tuple[int, int] = (16, 8)


def native_chart(chart: Chart, sheet: str) -> Any:
    native: Any = LineChart() if chart.labelled else ScatterChart(scatterStyle="lineMarker")
    native.series = [_series(place, one, sheet, chart.labelled) for place, one in enumerate(chart.series)]
    run = drawn.RegularTextRun(_lettering(11, bold=True), printable(chart.title))
    native.title = Title(Text(rich=RichText(p=[drawn.Paragraph(r=[run])])), overlay=False)
    native.varyColors = native.roundedCorners = native.visible_cells_only = False
    native.graphical_properties = GraphicalProperties(solidFill="FFFFFF", ln=_line(_GRID))
    native.anchor = TwoCellAnchor(
        "twoCell", *(AnchorMarker(col=c, row=r) for r, c in (chart.start, chart.stop))
    )
    native.legend.position, native.legend.overlay = "t" if len(chart.series) <= 5 else "r", False
    native.legend.txPr = _small_text()
    if len(chart.series) == 1 and chart.series[0].width:
        native.legend = None
    _set_axis(native.x_axis, chart.x, "b", is_labelled=chart.labelled)
    _set_axis(native.y_axis, chart.y, "l")
    native.y_axis.crossBetween = "between" if chart.labelled else "midCat"
    return native


def _series(place: int, series: Series, sheet: str, labelled: bool) -> Any:
    line = _line(series.color, series.width, series.dashed) if series.width else LineProperties(noFill=True)
    dots = GraphicalProperties(solidFill=series.color, ln=_line(series.color))
    native: Any = (native_series.Series if labelled else native_series.XYSeries)(
        idx=place,
        order=place,
        tx=native_series.SeriesLabel(v=printable(series.name)),
        spPr=GraphicalProperties(ln=line),
        marker=Marker("circle", series.marker, dots) if series.marker else Marker("none"),
        smooth=False,
    )
    values = data_source.NumDataSource(_numbers(series.y, sheet))
    if labelled:
        texts = [data_source.StrVal(n, printable(str(label))) for n, label in enumerate(series.x.values)]
        labels = data_source.StrRef(_range(series.x, sheet), data_source.StrData(len(texts), texts))
        native.cat, native.val = data_source.AxDataSource(strRef=labels), values
    else:
        native.xVal, native.yVal = data_source.AxDataSource(numRef=_numbers(series.x, sheet)), values
    return native


def _numbers(cells: Column, sheet: str) -> Any:
    """A range, with a copy of its values for the viewers that do not look into cells."""
    points = [
        data_source.NumVal(n, v=str(value)) for n, value in enumerate(cells.values) if value is not None
    ]
    return data_source.NumRef(_range(cells, sheet), data_source.NumData(ptCount=len(cells.values), pt=points))


def _range(cells: Column, sheet: str) -> str:
    column = get_column_letter(cells.column + 1)
    return f"{quote_sheetname(sheet)}!${column}${cells.row + 1}:${column}${cells.row + len(cells.values)}"


def _set_axis(native: Any, axis: Axis, side: str, *, is_labelled: bool = False) -> None:
    native.delete, native.axPos, native.crosses, native.tickLblPos = False, side, "min", "low"
    native.numFmt = data_source.NumFmt("@" if is_labelled else axis.number, sourceLinked=False)
    native.spPr, native.txPr = GraphicalProperties(ln=_line(_FRAME)), _small_text(-45 * axis.slanted)
    native.majorGridlines = ChartLines(GraphicalProperties(ln=_line(_GRID))) if side == "l" else None
    native.minorGridlines = ChartLines(GraphicalProperties(ln=_line(_FINE_GRID))) if axis.fine else None
    if is_labelled:
        native.auto, native.noMultiLvlLbl, native.tickLblSkip = False, True, int(axis.unit or 1)
    else:
        native.scaling.min, native.scaling.max, native.majorUnit = axis.low, axis.high, axis.unit
        native.scaling.logBase = 10 if axis.log else None


def _small_text(degrees: int = 0) -> Any:
    paragraph = drawn.Paragraph(drawn.ParagraphProperties(defRPr=_lettering(9)), drawn.CharacterProperties())
    paragraph.r = []
    return RichText(drawn.RichTextProperties(rot=degrees * 60_000, vert="horz"), p=[paragraph])


def _lettering(size: int, *, bold: bool = False) -> Any:
    return drawn.CharacterProperties(sz=100 * size, b=bold, solidFill=_TEXT, latin=drawn.Font("Calibri"))


def _line(color: str, width: float = 0.75, dashed: bool = False) -> Any:
    return LineProperties(
        w=round(width * _EMU_PER_POINT), solidFill=color, prstDash="sysDash" if dashed else "solid"
    )
