"""The lines of a re-saved table, checked one by one and spelled again as the format spells them."""

import io
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import BinaryIO, NamedTuple

from ...notices import DamagedLine, LogError, listed, warn
from ...schema import KINDS, ROWS, STATS, STATUSES, Table
from .dialect import START_BYTES, Dialect, keyword
from .numbers import COMMA, NAME_ERROR, POINT, Notation, bare, last_digit, whole

_CHOICES = {"kind": KINDS, "status": STATUSES}
_UNSIGNED = set(STATS) - {"mean", "min", "max"}
_BLANK = ' \t\n\0\x1a",;`'
_MEND = "Mend or delete that line."


class _Record(NamedTuple):
    """One row as the file has it."""

    line: int
    text: str
    cells: list[str]

    @property
    def is_terminated(self) -> bool:
        return self.text.endswith("\n")


class _Incomplete(LogError):
    """A line lacks cells. At the end of the file that is a torn line, and elsewhere it is damage."""


class LineCleaner:
    """A reader that checks the lines below the header, and writes each again in the log's own form.

    Args:
        skipped: How many lines of the real file are missing below this one's header.

    Attributes:
        names: Each distinct name cell, with the number that stands for it in the cleaned lines.
        rounded: The rows whose `numel` has lost digits, with what its last digit is worth.
    """

    def __init__(self, file: BinaryIO, table: Table, path: str, dialect: Dialect, skipped: int = 0) -> None:
        self._file, self._table, self._path, self._dialect = file, table, path, dialect
        self._skipped = skipped
        self._places = {column: dialect.header.index(column) for column in table.dtypes}
        self._notation = self._find_notation()
        self._floats = set(table.of_type("float64"))
        self._rows = 0
        self.name_columns = [column for column in table.of_type(str) if column not in _CHOICES]
        self.names: dict[str, int] = {}
        self.rounded: dict[int, int] = {}

    def clean(self, may_be_cut: bool, last_whole_line: str | None) -> BinaryIO:
        """The table as a plain CSV file, without a torn last line.

        Args:
            may_be_cut: Whether an unterminated line may have been cut off within its last cell.
            last_whole_line: A line that is known not to be.
        """
        lines = io.BytesIO()
        lines.write(self._table.header)
        torn: _Incomplete | None = None
        with closing(self._records()) as records:
            for record in records:
                if torn:
                    raise DamagedLine(f"{torn} {_MEND}")
                if not record.is_terminated and (
                    self._is_short(record)
                    or (may_be_cut and self._goes_on(record.cells[-1]) and record.text != last_whole_line)
                ):
                    break
                try:
                    lines.write(self._line(record).encode())
                    self._rows += 1
                except _Incomplete as error:
                    if not record.is_terminated:
                        break
                    torn = error
        if torn:
            warn(f"{torn} It is the last line and may be torn, so it is left out.")
        lines.seek(0)
        return lines

    def _is_short(self, record: _Record) -> bool:
        return len(record.cells) <= max(self._places.values())

    def _goes_on(self, last_cell: str) -> bool:
        """Whether a line's last cell may be the start of a longer one. No count starts with 0."""
        return self._table is not ROWS or last_cell not in ("", "0")

    def _records(self) -> Generator[_Record, None, None]:
        """What lies below the header, less empty rows and comments."""
        self._file.seek(0)
        dialect = self._dialect
        text = io.TextIOWrapper(self._file, dialect.encoding, dialect.errors, newline=None)
        try:
            lines = islice(enumerate(text, 1), dialect.header_line - 1, None)
            for number, line in lines:
                while dialect.has_open_quote(line) and "\n" in line:
                    more = next(lines, (0, ""))[1]
                    if not more or len(line) > START_BYTES:
                        raise LogError(f"{self._path}, line {number}: a quote is never closed. {_MEND}")
                    line += more
                is_empty = not line.strip(_BLANK + dialect.separator) or line.startswith("# ")
                if number > dialect.header_line and not is_empty:
                    yield _Record(number + self._skipped, line, dialect.cells(line))
        finally:
            text.detach()

    def _find_notation(self) -> Notation:
        """The notation of the first number that can be read in only one. All others must follow it."""
        places = {c: place for c, place in self._places.items() if self._table.dtypes[c] is not str}
        doubt = None
        with closing(self._records()) as records:
            for record in records:
                for column, place in places.items():
                    cell = record.cells[place] if place < len(record.cells) else ""
                    if "." not in cell and "," not in cell:
                        continue
                    readings = {notation: notation.number(cell) for notation in (POINT, COMMA)}
                    is_count = self._table.dtypes[column] == "int64"
                    fitting = [
                        n for n, text in readings.items() if text and not (is_count and whole(text) is None)
                    ]
                    if len(fitting) == 1:
                        return fitting[0]
                    # Between commas, a point is what we wrote ourselves.
                    if fitting and ("," in cell or self._dialect.separator != ","):
                        doubt = doubt or LogError(
                            f"{self._where(record)}: {column} is {cell!r}, which could be "
                            f"{readings[POINT]} or {readings[COMMA]}. "
                            "Save the file with decimal points, and commas between its cells."
                        )
        if doubt:
            raise doubt
        return POINT

    def _line(self, record: _Record) -> str:
        cells, width = record.cells, len(self._dialect.header)
        if any(map(str.strip, cells[width:])):
            raise DamagedLine(
                f"{self._where(record)} has {len(cells)} cells, and the header {width}. {_MEND}"
            )
        cells = cells + [""] * (width - len(cells))
        row = {column: cells[place] for column, place in self._places.items()}
        self._check_complete(row, record)
        for column, cell in row.items():
            if column in _CHOICES:
                row[column] = self._choice(column, cell, record)
            elif column in self.name_columns:
                row[column] = str(self.names.setdefault(cell, len(self.names)))
            elif column in self._floats:
                row[column] = self._number(column, cell, record)
            elif not (cell.isascii() and cell.isdigit() and len(cell) < 19):
                row[column] = str(self._count(column, cell, record))
        return ",".join(row.values()) + "\n"

    def _check_complete(self, row: dict[str, str], record: _Record) -> None:
        """A cell may be empty only where we leave it so, or write NaN, which pandas saves as a gap."""
        gaps = [column for column, cell in row.items() if not cell.strip()]
        if not gaps:
            return
        is_short = self._is_short(record)
        if self._table is not ROWS:
            allowed = set() if is_short or not record.is_terminated else self._floats
        elif keyword(row["status"]) == "no_grad":
            allowed = set(STATS)
        elif not is_short and (_is_zero(row["numel"]) or not _is_zero(row["nonfinite"])):
            allowed = set(STATS) - {"nonfinite"}
        else:
            allowed = set()
        if missing := [column for column in gaps if column not in allowed]:
            count = f"only {len(record.cells)} of {len(self._dialect.header)} cells, and " if is_short else ""
            raise _Incomplete(f"{self._where(record)} has {count}no {listed(missing)}.")

    def _choice(self, column: str, cell: str, record: _Record) -> str:
        choices = _CHOICES[column]
        if (word := cell if cell in choices else keyword(cell)) not in choices:
            raise self._bad_cell(column, cell, record, f"not one of {listed(choices, len(choices))}. {_MEND}")
        return word

    def _number(self, column: str, cell: str, record: _Record) -> str:
        if (number := self._notation.number(cell)) is not None:
            return number
        if column in self._floats and column not in _UNSIGNED and NAME_ERROR.fullmatch(bare(cell)):
            return "-inf"
        if POINT.number(cell) or COMMA.number(cell):
            raise self._bad_cell(
                column,
                cell,
                record,
                f"but earlier numbers have {self._notation.mark!r} as their decimal mark. A spreadsheet may "
                "have misread the file: restore it from a copy, and import it with '.' as the decimal mark.",
            )
        raise self._bad_cell(column, cell, record, f"not a number. {_MEND}")

    def _count(self, column: str, cell: str, record: _Record) -> int:
        number = self._number(column, cell, record)
        if (count := whole(number)) is None:
            raise self._bad_cell(column, cell, record, f"not a count. {_MEND}")
        if count and (worth := last_digit(number)) > 1:
            if column != "numel" or self._table is not ROWS:
                fix = "Format that column as a number without decimals, and save it again from the original."
                raise self._bad_cell(column, cell, record, f"which has lost its last digits. {fix}")
            self.rounded[self._rows] = worth
        return count

    def _bad_cell(self, column: str, cell: str, record: _Record, fault: str) -> LogError:
        return DamagedLine(f"{self._where(record)}: {column} is {cell[:40]!r}, {fault}")

    def _where(self, record: _Record) -> str:
        return f"{self._path}, line {record.line}"


def _is_zero(cell: str) -> bool:
    return "0" in cell and not bare(cell).strip("0.,Ee+")
