"""The colours and cell styles that the workbook and the plots share."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from .xlsx.sheet import Cell
from .xlsx.styles import Style

NAVY, BLUE, PALE_BLUE = "1F3864", "2E75B6", "A9C7E6"
RED, ORANGE, GREEN, MAGENTA = "C00000", "ED7D31", "2E7D32", "E0218A"
PALE_ORANGE, GREY, LIGHT_GREY = "FFDDB0", "6B6B6B", "D9D9D9"
LINES = (BLUE, ORANGE, GREEN, "7030A0", "00A0B0", "8C564B")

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

NOT_FINITE = ERROR._replace(align="right")
SEVERITIES = {"error": ERROR, "warning": WARNING, "note": NOTE}
_STATUSES = {"nonfinite": ERROR, "no_grad": WARNING, "zero": WARNING, "ok": TEXT._replace(color=GREEN)}


def blend(colors: Sequence[tuple[int, int, int]], place: float, low: float = 0, high: float = 1) -> str:
    """The RRGGBB at `place`, with the colours spread evenly from `low` to `high`."""
    stops = np.linspace(low, high, len(colors))
    return "".join(f"{round(np.interp(place, stops, channel)):02X}" for channel in np.transpose(colors))


def status_style(status: str) -> Style:
    return _STATUSES.get(status, MUTED)


def spelled(value: float) -> str:
    """`NaN`, `inf` or `-inf`, in the spelling that pandas reads back."""
    return "NaN" if math.isnan(value) else str(value)


def number_cell(value: float | None, style: Style = SCIENTIFIC) -> Cell:
    """A number, an empty cell for None, and red text for NaN and inf."""
    return (value, style) if value is None or math.isfinite(value) else (spelled(value), NOT_FINITE)


def text_width(text: str) -> int:
    """In columns of a terminal or digits of a sheet; Chinese characters take two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
