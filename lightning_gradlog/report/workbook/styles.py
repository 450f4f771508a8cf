"""How the workbook's cells look."""

import math

from ..text import spelled
from ..theme import GREEN, GREY, NAVY, PALE_ORANGE
from .xlsx.sheet import Cell, Style

TEXT = Style(align="left")
MUTED = Style(align="left", color=GREY)
HEADING = Style(size=13, bold=True, color=NAVY, align="left")
HEADER = Style(bold=True, color="FFFFFF", fill=NAVY, align="left")
NUMBER_HEADER = HEADER._replace(align="right")
SCIENTIFIC = Style(number="0.00E+00")
COUNT = Style(number="#,##0")
# With the general format, LibreOffice shows a truth value as 1 or 0.
TRUTH = '"TRUE";"TRUE";"FALSE"'

ERROR = Style(bold=True, color="9C0006", fill="FFC7CE", align="left")
WARNING = Style(bold=True, color="7F3F00", fill=PALE_ORANGE, align="left")
NOTE = Style(color="404040", fill="EDEDED", align="left")
GOOD = Style(bold=True, color="1E5C22", fill="DFF0DB", align="left")

WEAKEST = Style(bold=True, color="C00000", align="left")
NOT_FINITE = ERROR._replace(align="right")
SEVERITIES = {"error": ERROR, "warning": WARNING, "note": NOTE}
_STATUSES = {"nonfinite": ERROR, "no_grad": WARNING, "zero": WARNING, "ok": TEXT._replace(color=GREEN)}


def status_style(status: str) -> Style:
    return _STATUSES.get(status, MUTED)


def number_cell(value: float | None, style: Style = SCIENTIFIC) -> Cell:
    """A number, an empty cell for None, and red text for NaN and inf."""
    return (value, style) if value is None or math.isfinite(value) else (spelled(value), NOT_FINITE)
