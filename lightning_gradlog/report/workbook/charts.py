"""The Summary's charts, as openpyxl's objects. Their numbers go into the sheet's `chart_data`.

Charts cannot read the data sheets: Excel draws the text `NaN` as 0, and complains of 0 on a log axis.
"""

import math
from typing import Any

from openpyxl.chart import LineChart, ScatterChart
from openpyxl.chart.axis import ChartLines
from openpyxl.chart.data_source import AxDataSource, NumDataSource, NumFmt, NumRef, StrRef
from openpyxl.chart.marker import Marker
from openpyxl.chart.series import Series, SeriesLabel
from openpyxl.chart.shapes import GraphicalProperties
from openpyxl.chart.text import RichText, Text
from openpyxl.chart.title import Title
from openpyxl.drawing import text as drawn
from openpyxl.drawing.line import LineProperties

from ...analysis.curves import Curve, Scale, linear_scale
from ...analysis.depth import Depth
from ...analysis.layers import NONFINITE
from .. import theme
from ..text import printable
from .xlsx.sheet import Sheet

_EMU_PER_POINT, _ANGLE_UNITS_PER_DEGREE = 12_700, 60_000
_TEXT, _FRAME, _GRID, _FINE_GRID = "404040", "BFBFBF", "DDDDDD", "F0F0F0"
_MOST_LABELS, _MOST_STEP_TICKS, _MOST_KEYS_ON_TOP = 32, 8, 5


def depth_chart(sheet: Sheet, depth: Depth) -> Any:
    chart: Any = LineChart()
    labels = AxDataSource(strRef=StrRef(sheet.chart_range(list(map(printable, depth.labels)))))
    for (label, _, values), look in zip(depth.series, theme.depth_looks(depth), strict=True):
        sizes = NumDataSource(NumRef(sheet.chart_range(values)))
        _add_series(chart, label, look, cat=labels, val=sizes)
    _finish(chart, depth.title, Scale(10.0**depth.low, 10.0**depth.high, None), most_ticks=12)
    across = chart.x_axis
    across.numFmt = NumFmt("@", sourceLinked=False)
    across.auto, across.noMultiLvlLbl = False, True
    across.tickLblSkip = math.ceil(len(depth.names) / _MOST_LABELS)
    across.txPr = _small_text(-45 if max(map(len, depth.labels)) > 3 else 0)
    chart.y_axis.crossBetween = "between"
    return chart


def curve_chart(sheet: Sheet, curve: Curve, steps: tuple[int, int]) -> Any:
    """From the first of `steps` to the last."""
    chart: Any = ScatterChart(scatterStyle="lineMarker")
    scale = curve.scale

    def add(label: str, x: list[int], y: list[float], look: theme.Look) -> None:
        across = AxDataSource(NumRef(sheet.chart_range(x)))
        up = NumDataSource(NumRef(sheet.chart_range([None if math.isnan(value) else value for value in y])))
        _add_series(chart, label, look, xVal=across, yVal=up)

    for line, look in zip(curve.lines, theme.curve_looks(curve), strict=True):
        add(line.label, line.steps.tolist(), line.values.tolist(), look)
    for label, level in curve.levels:
        add(label, list(steps), [level] * 2, theme.Look(theme.RED, 1.25, 0, dashed=True))
    for label, marked in curve.marks.items():
        edge = scale.high if label == NONFINITE else scale.low
        add(label, marked.tolist(), [edge] * len(marked), theme.Look(theme.MARKS[label], 0, 6))
    _finish(chart, curve.title, scale, most_ticks=6)
    _set_scale(chart.x_axis, linear_scale(*steps, max((steps[1] - steps[0]) / _MOST_STEP_TICKS, 1)), "#,##0")
    chart.y_axis.crossBetween = "midCat"
    return chart


def _add_series(chart: Any, label: str, look: theme.Look, **data: Any) -> None:
    line = _line(look.color, look.width, look.dashed) if look.width else LineProperties(noFill=True)
    dots = GraphicalProperties(solidFill=look.color, ln=_line(look.color))
    series = Series(
        idx=len(chart.series),
        order=len(chart.series),
        tx=SeriesLabel(v=printable(label)),
        spPr=GraphicalProperties(ln=line),
        marker=Marker("circle", look.marker, dots) if look.marker else Marker("none"),
        smooth=False,
        **data,
    )
    chart.series.append(series)


def _finish(chart: Any, title: str, scale: Scale, most_ticks: int) -> None:
    """The title, the legend and the axes. `scale` and `most_ticks` are those of the upright one."""
    run = drawn.RegularTextRun(_lettering(11, bold=True), printable(title))
    chart.title = Title(Text(rich=RichText(p=[drawn.Paragraph(r=[run])])), overlay=False)
    chart.varyColors = chart.roundedCorners = chart.visible_cells_only = False
    chart.graphical_properties = GraphicalProperties(solidFill="FFFFFF", ln=_line(_GRID))
    chart.legend.position = "t" if len(chart.series) <= _MOST_KEYS_ON_TOP else "r"
    chart.legend.overlay, chart.legend.txPr = False, _small_text()
    if len(chart.series) == 1 and not chart.series[0].spPr.ln.noFill:  # The title says what a lone line is.
        chart.legend = None
    for axis, side in ((chart.x_axis, "b"), (chart.y_axis, "l")):
        axis.delete, axis.axPos, axis.crosses, axis.tickLblPos = False, side, "min", "low"
        axis.spPr, axis.txPr = GraphicalProperties(ln=_line(_FRAME)), _small_text()
    chart.x_axis.majorGridlines = None
    up = chart.y_axis
    up.majorGridlines = ChartLines(GraphicalProperties(ln=_line(_GRID)))
    if scale.unit:
        _set_scale(up, scale, "General")
        return
    decades = round(math.log10(scale.high) - math.log10(scale.low))
    _set_scale(up, scale._replace(unit=10.0 ** math.ceil(decades / most_ticks)), "0E+00")
    up.scaling.logBase = 10
    if decades <= 2:
        up.minorGridlines = ChartLines(GraphicalProperties(ln=_line(_FINE_GRID)))


def _set_scale(axis: Any, scale: Scale, number_format: str) -> None:
    axis.scaling.min, axis.scaling.max, axis.majorUnit = scale
    axis.numFmt = NumFmt(number_format, sourceLinked=False)


def _small_text(degrees: int = 0) -> Any:
    paragraph = drawn.Paragraph(drawn.ParagraphProperties(defRPr=_lettering(9)), drawn.CharacterProperties())
    paragraph.r = []
    properties = drawn.RichTextProperties(rot=degrees * _ANGLE_UNITS_PER_DEGREE, vert="horz")
    return RichText(properties, p=[paragraph])


def _lettering(size: int, *, bold: bool = False) -> Any:
    return drawn.CharacterProperties(sz=100 * size, b=bold, solidFill=_TEXT, latin=drawn.Font("Calibri"))


def _line(color: str, width: float = 0.75, dashed: bool = False) -> Any:
    dash: Any = "sysDash" if dashed else "solid"
    return LineProperties(w=round(width * _EMU_PER_POINT), solidFill=color, prstDash=dash)
