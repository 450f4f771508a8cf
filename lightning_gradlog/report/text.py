"""Laying out text: numbers, names, paragraphs and columns."""

import math
import shutil
import textwrap
import unicodedata
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any


def printable(text: str) -> str:
    """With control characters spelled out, so that a name can neither break a line nor steer the terminal."""
    if text.isprintable():
        return text
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2e}" if math.isfinite(value) else spelled(value)


def utc(seconds: float | None) -> str | None:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M:%S} UTC" if seconds else None


def paragraph(text: str, first: str = "", rest: str = "  ") -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 40), 110)
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def columns(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """Rows as aligned columns. `alignment` has a `<` or `>` for each."""
    cells = [[printable(text) for text in row] for row in rows]
    widths = [max(map(text_width, column)) for column in zip(*cells, strict=True)]

    def padded(text: str, side: str, width: int) -> str:
        gap = " " * (width - text_width(text))
        return text + gap if side == "<" else gap + text

    return "\n".join("  ".join(map(padded, row, alignment, widths)).rstrip() for row in cells)


def spelled(value: float) -> str:
    """`NaN`, `inf` or `-inf`, in the spelling that pandas reads back."""
    return "NaN" if math.isnan(value) else str(value)


def with_nan_spelled(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or inf, and null already means that nothing was measured."""
    broken = (key for key, value in record.items() if isinstance(value, float) and not math.isfinite(value))
    return record | {key: spelled(record[key]) for key in broken}


def text_width(text: str) -> int:
    """In columns of a terminal or digits of a sheet; Chinese characters take two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
