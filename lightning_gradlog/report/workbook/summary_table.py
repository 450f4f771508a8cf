"""The layer table of the Summary sheet, with its heat map."""

import numpy as np

from ...analysis.heat import Heat, heat_of
from ...analysis.layers import Layer, LayerTable
from .. import theme
from ..theme import PALETTE
from . import styles
from .xlsx.sheet import BLANK, Cell
from .xlsx.styles import Style

HEAT_COLUMNS = 40

_COLUMNS_PER_LABEL = 5
_SMALL = styles.MUTED._replace(size=9)
_MARK = Style(size=8, bold=True, color="FFFFFF", align="center")
_ZERO: Cell = ("0", _MARK._replace(color="7F3F00", fill=theme.PALE_ORANGE))
_NO_GRAD: Cell = ("-", _MARK._replace(fill=theme.ORANGE))
_NONFINITE: Cell = ("!", _MARK._replace(fill=theme.RED))
_SHADES: list[Cell] = [(None, Style(fill=color)) for color in PALETTE]


def figure_titles(with_ratio: bool) -> list[str]:
    return ["First RMS", "Median RMS", "Last RMS", "Largest RMS", *["Update / weight"] * with_ratio]


def table_rows(table: LayerTable, with_ratio: bool) -> list[list[Cell]]:
    """A heading with the colour key, a header, and a row per layer."""
    heat = heat_of(table, HEAT_COLUMNS)
    # With few steps, a span takes several columns.
    spans = np.arange(HEAT_COLUMNS) * len(heat.starts) // HEAT_COLUMNS
    header: list[Cell] = [("Layer", styles.HEADER), ("Status", styles.HEADER)]
    header += [(title, styles.NUMBER_HEADER) for title in figure_titles(with_ratio)]
    header.append(("Finding", styles.HEADER._replace(indent=1)))
    heading: list[Cell] = [(f"{table.subject} by layer, in model order", styles.HEADING)]
    rows = [heading + [BLANK] * (len(header) - 1) + _key(heat), header + _step_labels(heat, spans.tolist())]
    looks = [*_SHADES, _ZERO, _NO_GRAD, _NONFINITE, BLANK]
    choice = np.select(
        [heat.nonfinite, heat.no_grad, heat.zero], [-2, -3, -4], default=heat.shades(len(PALETTE))
    )
    for layer, cells in zip(table.layers, choice[:, spans].tolist(), strict=True):
        rows.append(_figures(layer, with_ratio) + [looks[look] for look in cells])
    return rows


def _figures(layer: Layer, with_ratio: bool) -> list[Cell]:
    alarm = styles.SEVERITIES.get(next(iter(layer.findings.values()), ""), styles.TEXT)
    return [
        (layer.name, alarm if layer.flagged else styles.TEXT),
        (
            layer.status,
            alarm if layer.flagged and layer.status == "ok" else styles.status_style(layer.status),
        ),
        *map(styles.number_cell, layer.figures(with_ratio)),
        (", ".join(layer.findings) or None, alarm._replace(indent=1)),
    ]


def _key(heat: Heat) -> list[Cell]:
    def label(text: str, columns: int) -> list[Cell]:
        return [(text, _SMALL), *[BLANK] * (columns - 1)]

    cells = [*label(f"RMS 1E{heat.low:+03d}", 5), *_SHADES[::3], *label(f" 1E{heat.high:+03d}", 4)]
    marks = [(heat.zero, _ZERO, " zero", 3), (heat.no_grad, _NO_GRAD, " no gradient", 6)]
    for where, cell, text, columns in [*marks, (heat.nonfinite, _NONFINITE, " NaN or inf", 5)]:
        if where.any():
            cells += [cell, *label(text, columns)]
    return cells


def _step_labels(heat: Heat, spans: list[int]) -> list[Cell]:
    """Where a span starts, if there is room. Text runs on over the empty cells after it."""
    style = styles.TEXT._replace(size=9, bold=True, color=theme.NAVY, fill="E4E9F2")
    cells: list[Cell] = [(None, style)] * HEAT_COLUMNS
    free = 0
    for column, span in enumerate(spans):
        text = f"{heat.starts[span]:,}" if column else f"step {heat.starts[span]:,}"
        room = max(_COLUMNS_PER_LABEL, len(text) // 2 + 1)
        if free <= column <= HEAT_COLUMNS - room and spans.index(span) == column:
            cells[column], free = (text, style), column + room
    return cells
