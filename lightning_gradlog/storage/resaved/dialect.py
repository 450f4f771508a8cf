"""Telling from the start of a CSV file how it was saved, and where a table's header is."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...schema import Table

# A header is looked for this far, so a foreign file of any size is refused at once.
START_BYTES = 1 << 16

_SEPARATORS = ",;\t|"
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_UNICODE = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


@dataclass(frozen=True)
class Dialect:
    """The way in which a table was saved.

    Attributes:
        encoding: "utf-8" also stands for the legacy code pages, which agree with it on all but names.
        header: The cells of the header, spelled as the format spells them.
        header_line: The header's line number, from 1.
    """

    encoding: str
    separator: str
    header: tuple[str, ...]
    header_line: int

    @property
    def errors(self) -> str:
        """Bytes of a legacy code page are kept, to be decoded once all names are known."""
        return "surrogateescape" if self.encoding == "utf-8" else "replace"

    def cells(self, line: str) -> list[str]:
        return _cells(line, self.separator)

    def has_open_quote(self, line: str) -> bool:
        """Whether the line ends inside a cell, as it does where a note has a line break."""
        return '"' in line and self.cells(line.rstrip("\n") + self.separator)[-1] != ""


def sniff(start: bytes, table: Table) -> Dialect | None:
    """The dialect of the first line that names most of the table's columns, if any does."""
    for encoding in _encodings(start):
        lines = io.StringIO(start.decode(encoding, "replace"), newline=None)
        separators = _SEPARATORS
        for number, line in enumerate(lines, 1):
            line = line.lstrip("\ufeff").removeprefix("ï»¿")
            if declared := re.match(r'"?sep=([^"\n])', line, re.IGNORECASE):
                separators = declared[1] + _SEPARATORS
            elif "epoch" in line.lower() or "step" in line.lower():
                for separator in separators:
                    header = tuple(map(keyword, _cells(line, separator)))
                    if 2 * len(table.dtypes.keys() & header) > len(table.dtypes):
                        return Dialect(encoding, separator, header, number)
    return None


def keyword(cell: str) -> str:
    """A column's name, a kind or a status as the format spells it: `Global Step` is `global_step`."""
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def _encodings(start: bytes) -> Iterator[str]:
    for encoding in _UNICODE:
        if start.startswith(codecs.encode("\ufeff", encoding)):
            yield encoding
            return
    yield "utf-8"
    if b"\0" in start:
        yield from _UNICODE[1:]


def _cells(line: str, separator: str) -> list[str]:
    line = line.rstrip("\n")
    if '"' not in line:
        return line.split(separator)
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        # A spreadsheet that expects another separator takes the line for one cell, and quotes it.
        if len(cells) == 1 and separator in cells[0] and line.endswith('"'):
            cells = next(csv.reader(cells, delimiter=separator))
    except csv.Error:
        return [line]
    return cells
