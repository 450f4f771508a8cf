"""Native line and scatter charts."""

from collections.abc import Sequence
from typing import NamedTuple

from .markup import RELATIONSHIPS, SCHEMAS, escape, letters

_DRAWING = f"{SCHEMAS}/drawingml/2006"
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


class Chart(NamedTuple):
    """Lines over labels or over numbers. It covers the cells from `start` up to `stop`, as (row, column)."""

    title: str
    series: Sequence[Series]
    x: Axis
    y: Axis
    labelled: bool = False
    start: tuple[int, int] = (0, 0)
    stop: tuple[int, int] = (16, 8)


def chart_xml(chart: Chart, sheet: str) -> str:
    series = "".join(_series(place, one, sheet, chart.labelled) for place, one in enumerate(chart.series))
    lines, axes = f'<c:varyColors val="0"/>{series}', '<c:axId val="1"/><c:axId val="2"/>'
    if chart.labelled:
        plot = f'<c:lineChart><c:grouping val="standard"/>{lines}<c:marker val="1"/>{axes}</c:lineChart>'
        plot += _label_axis(chart.x) + _number_axis(chart.y, 2, "between")
    else:
        plot = f'<c:scatterChart><c:scatterStyle val="lineMarker"/>{lines}{axes}</c:scatterChart>'
        plot += _number_axis(chart.x, 1, "midCat") + _number_axis(chart.y, 2, "midCat")
    needs_legend = len(chart.series) > 1 or not chart.series[0].width
    legend = f'<c:legend><c:legendPos val="t"/><c:overlay val="0"/>{_lettering()}</c:legend>'
    return (
        f'<c:chartSpace xmlns:c="{_DRAWING}/chart" xmlns:a="{_DRAWING}/main"><c:roundedCorners val="0"/>'
        f'<c:chart>{_title(chart.title)}<c:autoTitleDeleted val="0"/>'
        f"<c:plotArea><c:layout/>{plot}</c:plotArea>{legend if needs_legend else ''}"
        '<c:plotVisOnly val="0"/><c:dispBlanksAs val="gap"/></c:chart>'
        f"<c:spPr>{_paint('FFFFFF')}{_line(_GRID)}</c:spPr></c:chartSpace>"
    )


def drawing_xml(charts: Sequence[Chart]) -> str:
    """The frames that hold a sheet's charts, which it links as rId1, rId2 and so on."""
    frames = "".join(
        f"<xdr:twoCellAnchor>{_corner('from', *chart.start)}{_corner('to', *chart.stop)}"
        f'<xdr:graphicFrame macro=""><xdr:nvGraphicFramePr><xdr:cNvPr id="{number + 1}" '
        f'name="Chart {number}" descr="{escape(chart.title)}"/><xdr:cNvGraphicFramePr/>'
        '</xdr:nvGraphicFramePr><xdr:xfrm><a:off x="0" y="0"/><a:ext cx="0" cy="0"/></xdr:xfrm>'
        f'<a:graphic><a:graphicData uri="{_DRAWING}/chart"><c:chart xmlns:c="{_DRAWING}/chart" '
        f'xmlns:r="{RELATIONSHIPS}" r:id="rId{number}"/></a:graphicData></a:graphic></xdr:graphicFrame>'
        "<xdr:clientData/></xdr:twoCellAnchor>"
        for number, chart in enumerate(charts, 1)
    )
    spaces = f'xmlns:xdr="{_DRAWING}/spreadsheetDrawing" xmlns:a="{_DRAWING}/main"'
    return f"<xdr:wsDr {spaces}>{frames}</xdr:wsDr>"


def _corner(tag: str, row: int, column: int) -> str:
    return (
        f"<xdr:{tag}><xdr:col>{column}</xdr:col><xdr:colOff>0</xdr:colOff>"
        f"<xdr:row>{row}</xdr:row><xdr:rowOff>0</xdr:rowOff></xdr:{tag}>"
    )


def _series(place: int, series: Series, sheet: str, labelled: bool) -> str:
    line = _line(series.color, series.width) if series.width else "<a:ln><a:noFill/></a:ln>"
    marker = '<c:symbol val="none"/>'
    if series.marker:
        marker = (
            f'<c:symbol val="circle"/><c:size val="{series.marker}"/>'
            f"<c:spPr>{_paint(series.color)}{_line(series.color)}</c:spPr>"
        )
    x, y = ("cat", "val") if labelled else ("xVal", "yVal")
    return (
        f'<c:ser><c:idx val="{place}"/><c:order val="{place}"/><c:tx><c:v>{escape(series.name)}</c:v></c:tx>'
        f"<c:spPr>{line}</c:spPr><c:marker>{marker}</c:marker>"
        f"<c:{x}>{_reference(series.x, sheet, 'str' if labelled else 'num')}</c:{x}>"
        f'<c:{y}>{_reference(series.y, sheet, "num")}</c:{y}><c:smooth val="0"/></c:ser>'
    )


def _reference(cells: Column, sheet: str, kind: str) -> str:
    """A range, with a copy of its values for the viewers that do not look into cells."""
    points = "".join(
        f'<c:pt idx="{place}"><c:v>{escape(value) if isinstance(value, str) else value}</c:v></c:pt>'
        for place, value in enumerate(cells.values)
        if value is not None
    )
    column, quoted = letters(cells.column), escape(sheet.replace("'", "''"))
    return (
        f"<c:{kind}Ref><c:f>'{quoted}'!${column}${cells.row + 1}:${column}${cells.row + len(cells.values)}"
        f'</c:f><c:{kind}Cache><c:ptCount val="{len(cells.values)}"/>{points}</c:{kind}Cache></c:{kind}Ref>'
    )


def _label_axis(axis: Axis) -> str:
    return (
        '<c:catAx><c:axId val="1"/><c:scaling><c:orientation val="minMax"/></c:scaling><c:delete val="0"/>'
        f'<c:axPos val="b"/>{_ticks("@", degrees=-45)}<c:crossAx val="2"/>'
        f'<c:crosses val="min"/><c:auto val="0"/><c:tickLblSkip val="{int(axis.unit or 1)}"/>'
        '<c:noMultiLvlLbl val="1"/></c:catAx>'
    )


def _number_axis(axis: Axis, number: int, crossing: str) -> str:
    upright = number == 2
    scaling = '<c:logBase val="10"/>' * axis.log + '<c:orientation val="minMax"/>'
    scaling += _optional("max", axis.high) + _optional("min", axis.low)
    grid = f"<c:majorGridlines><c:spPr>{_line(_GRID)}</c:spPr></c:majorGridlines>" * upright
    grid += f"<c:minorGridlines><c:spPr>{_line(_FINE_GRID)}</c:spPr></c:minorGridlines>" * axis.fine
    return (
        f'<c:valAx><c:axId val="{number}"/><c:scaling>{scaling}</c:scaling><c:delete val="0"/>'
        f'<c:axPos val="{"l" if upright else "b"}"/>{grid}{_ticks(axis.number)}'
        f'<c:crossAx val="{3 - number}"/><c:crosses val="min"/><c:crossBetween val="{crossing}"/>'
        f"{_optional('majorUnit', axis.unit)}</c:valAx>"
    )


def _optional(tag: str, value: float | None) -> str:
    return "" if value is None else f'<c:{tag} val="{value}"/>'


def _ticks(number: str, degrees: int = 0) -> str:
    return (
        f'<c:numFmt formatCode="{escape(number)}" sourceLinked="0"/><c:majorTickMark val="none"/>'
        f'<c:minorTickMark val="none"/><c:tickLblPos val="low"/><c:spPr>{_line(_FRAME)}</c:spPr>'
        f"{_lettering(degrees)}"
    )


def _lettering(degrees: int = 0) -> str:
    return (
        f'<c:txPr><a:bodyPr rot="{degrees * 60_000}" vert="horz"/><a:p><a:pPr><a:defRPr sz="900">'
        f'{_paint(_TEXT)}<a:latin typeface="Calibri"/></a:defRPr></a:pPr><a:endParaRPr lang="en-US"/>'
        "</a:p></c:txPr>"
    )


def _title(text: str) -> str:
    return (
        '<c:title><c:tx><c:rich><a:bodyPr/><a:p><a:r><a:rPr lang="en-US" sz="1100" b="1">'
        f'{_paint(_TEXT)}<a:latin typeface="Calibri"/></a:rPr><a:t>{escape(text)}</a:t></a:r></a:p>'
        '</c:rich></c:tx><c:overlay val="0"/></c:title>'
    )


def _line(color: str, width: float = 0.75) -> str:
    return f'<a:ln w="{round(width * _EMU_PER_POINT)}">{_paint(color)}<a:round/></a:ln>'


def _paint(color: str) -> str:
    return f'<a:solidFill><a:srgbClr val="{color}"/></a:solidFill>'
