"""The native charts of the Summary sheet."""

import math
from collections.abc import Sequence

from ...analysis.curves import Curve
from ...analysis.depth import Depth, log_range
from ...analysis.labels import short_labels
from .. import theme
from .xlsx.charts import Axis, Chart, Column, Series

_MOST_LABELS = 24
_MOST_MARKERS = 60
_MOST_TICKS = 8


class ChartData:
    """The columns that the charts read, from `first_column` on.

    Charts cannot read the data sheets: Excel draws the text `NaN` as 0, and complains of 0 on a log axis.
    """

    def __init__(self, first_column: int) -> None:
        self._first_column = first_column
        self.columns: list[Column] = []

    def add(self, values: Sequence[float | str | None]) -> Column:
        self.columns.append(Column(1, self._first_column + len(self.columns), values))
        return self.columns[-1]


def depth_chart(depth: Depth, data: ChartData) -> Chart:
    labels = data.add(short_labels(depth.names, 26))
    roomy = len(depth.names) <= _MOST_MARKERS
    series = []
    for label, values in depth.series.items():
        color, width, marker = theme.DEPTH_LOOKS[label]
        series.append(
            Series(label, labels, data.add(values), color, width, marker if roomy or not width else 0)
        )
    across = Axis(unit=math.ceil(len(depth.names) / _MOST_LABELS))
    return Chart(depth.title, series, across, _log_axis(depth.low, depth.high, 12), labelled=True)


def curve_chart(title: str, curve: Curve, last_step: int, data: ChartData) -> Chart:
    """On a log axis, unless the values reach zero or below."""
    axis = _log_axis(*log_range(curve.values, fewest_decades=1), 6) if curve.is_positive else Axis()
    series = [
        Series(
            line.label,
            data.add(line.steps.tolist()),
            data.add(line.values.tolist()),
            theme.LINES[place % len(theme.LINES)],
            marker=4 if len(line.steps) <= _MOST_MARKERS // 2 else 0,
        )
        for place, line in enumerate(curve.lines)
    ]
    if broken := curve.nonfinite_steps.tolist():
        top = [axis.high or float(curve.values.max())] * len(broken)
        series.append(Series("NaN or inf", data.add(broken), data.add(top), theme.RED, 0, 6))
    first_step = min([*broken[:1], *(int(line.steps[0]) for line in curve.lines)])
    return Chart(title, series, _step_axis(first_step, last_step), axis)


def _log_axis(low: int, high: int, most_ticks: int) -> Axis:
    stride = math.ceil((high - low) / most_ticks)
    return Axis(10.0**low, 10.0**high, 10.0**stride, log=True, number="0E+00", fine=high - low <= 2)


def _step_axis(first: int, last: int) -> Axis:
    """Ticks on round, whole steps."""
    rough = max(last - first, 1) / _MOST_TICKS
    power = 10 ** max(0, math.floor(math.log10(rough)))
    unit = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    low = first // unit * unit
    return Axis(low, max(math.ceil(last / unit) * unit, low + unit), unit, number="#,##0")
