"""Numbers as spreadsheets spell them, put back as the format spells them."""

import re
from decimal import Decimal

_NOT_FINITE = (
    dict.fromkeys(["nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none"], "nan")
    | dict.fromkeys(["inf", "+inf", "infinity", "+infinity", "∞"], "inf")
    | dict.fromkeys(["-inf", "-infinity", "-∞"], "-inf")
)
# Excel takes -inf for a formula, and saves its error in the user's language: #NAME?, #NOM?, #¿NOMBRE?.
NAME_ERROR = re.compile(r"#\D{2,12}\?")
# Spaces and apostrophes that group digits, in Unicode and as undecoded bytes of a legacy code page.
_GAPS = " '\u00a0\u2009\u202f\u2019\udca0\udc92"


class Notation:
    """A way to write numbers: with one decimal mark, while the other mark may group digits."""

    def __init__(self, mark: str) -> None:
        self.mark = mark
        point, groups = re.escape(mark), ("," if mark == "." else ".") + _GAPS
        fraction = rf"(?:{point}[0-9]*)?"
        self._plain = re.compile(rf"-?[0-9]+{fraction}(?:[eE][+-]?[0-9]{{1,3}})?")
        self._grouped = re.compile(
            rf"[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{2,3}})*[{groups}][0-9]{{3}}{fraction}"
        )
        self._ungroup = dict.fromkeys(map(ord, groups))

    def number(self, cell: str) -> str | None:
        """The cell as Python would read it: empty if it is empty, None if it is not a number."""
        if self._plain.fullmatch(cell):
            return cell.replace(",", ".")
        text = bare(cell).replace("\u2212", "-").lower()
        if not text or text in _NOT_FINITE:
            return _NOT_FINITE.get(text, "")
        if text.startswith("(") and text.endswith(")"):
            text = "-" + text[1:-1]
        sign, text = ("-", text[1:]) if text.startswith("-") else ("", text.removeprefix("+"))
        is_percent, text = text.endswith("%"), text.removesuffix("%").rstrip(_GAPS)
        if self._grouped.fullmatch(text):
            text = text.translate(self._ungroup)
        elif text.startswith(self.mark) and text[1:2].isdigit():
            text = "0" + text
        if text.startswith("-") or not self._plain.fullmatch(text):
            return None
        text = sign + text.replace(",", ".")
        return str(Decimal(text).scaleb(-2)) if is_percent else text


POINT, COMMA = Notation("."), Notation(",")


def bare(cell: str) -> str:
    """A cell without padding, and without the `'1`, `=1` or `="1"` of a spreadsheet."""
    text = cell.strip()
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text.lstrip("='")


def whole(number: str) -> int | None:
    """The count that a number stands for, or None if it is not a count."""
    if number in ("", "nan", "inf", "-inf"):
        return None
    value = Decimal(number)
    return int(value) if 0 <= value < 2**63 and value == value.to_integral_value() else None


def last_digit(number: str) -> int:
    """What the last digit of a count is worth: 1 unless digits were cut, as in 1.23E+08."""
    return int(10 ** max(int(Decimal(number).as_tuple().exponent), 0))
