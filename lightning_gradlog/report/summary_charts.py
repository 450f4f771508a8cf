"""The native charts of the Summary sheet."""

import math
from collections.abc import Sequence

from . import theme
from .curves import Curve
from .layers import LayerTable, short_labels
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


def depth_chart(table: LayerTable, data: ChartData) -> Chart:
    layers = [table.layers[place] for place in table.backbone]
    labels = data.add(short_labels([layer.name for layer in layers], 22))
    first = [_drawable(layer.first) for layer in layers]
    median = [_drawable(layer.median) for layer in layers]
    last = [_drawable(layer.last) for layer in layers]
    axis = _log_axis([value for value in (*first, *median, *last) if value], fewest_decades=4)
    dot = 4 if len(layers) <= _MOST_MARKERS else 0
    series = [
        Series("first step", labels, data.add(first), theme.PALE_BLUE, 1, dot),
        Series("last step", labels, data.add(last), theme.BLUE, 1, dot),
        Series("median", labels, data.add(median), theme.NAVY, 2.25, dot + 2),
    ]
    marks = {
        ("zero or no gradient", theme.ORANGE): [
            axis.low if layer.status in ("zero", "no_grad") else None for layer in layers
        ],
        ("NaN or inf", theme.RED): [axis.high if layer.status == "nonfinite" else None for layer in layers],
        ("named in a finding", theme.MAGENTA): [
            value if layer.flagged else None for layer, value in zip(layers, median, strict=True)
        ],
    }
    series += [
        Series(name, labels, data.add(at), color, 0, 9) for (name, color), at in marks.items() if any(at)
    ]
    title = f"{table.subject} RMS by depth" + " (weight matrices)" * (len(layers) < len(table.layers))
    return Chart(title, series, Axis(unit=math.ceil(len(layers) / _MOST_LABELS)), axis, labelled=True)


def curve_chart(title: str, curve: Curve, last_step: int, data: ChartData) -> Chart:
    """On a log axis, unless the values reach zero or below."""
    values = [value for line in curve.lines for value in line.values.tolist()]
    axis = _log_axis(values, fewest_decades=1) if min(values, default=1) > 0 else Axis()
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
        top = [axis.high or max(values)] * len(broken)
        series.append(Series("NaN or inf", data.add(broken), data.add(top), theme.RED, 0, 6))
    first_step = min(float(one.x.values[0] or 0) for one in series)
    return Chart(title, series, _step_axis(first_step, last_step), axis)


def _drawable(value: float | None) -> float | None:
    return value if value is not None and 0 < value < math.inf else None


def _log_axis(values: list[float], fewest_decades: int) -> Axis:
    """Whole decades. A floor on their number keeps small differences from looking like large ones."""
    high = math.ceil(math.log10(max(values, default=1)))
    low = min(math.floor(math.log10(min(values, default=1))), high - fewest_decades)
    stride = math.ceil((high - low) / _MOST_TICKS)
    low -= (low - high) % stride
    bottom, top, unit = (float(f"1e{min(max(power, -300), 300)}") for power in (low, high, stride))
    return Axis(bottom, top, unit, log=True, number="0E+00")


def _step_axis(first: float, last: int) -> Axis:
    """Ticks on round, whole steps."""
    rough = max(last - first, 1) / _MOST_TICKS
    power = 10 ** max(0, math.floor(math.log10(rough)))
    unit = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    low = first // unit * unit
    return Axis(low, max(math.ceil(last / unit) * unit, low + unit), unit, number="#,##0")
