"""Reading one CSV file of a log: quickly and in chunks as we wrote it, else as someone re-saved it."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pandas as pd

from ..notices import LogError, counted, warn
from ..schema import ROWS, STATS, STATUSES, STEPS, Table, unescape_name
from . import files
from .resaved.dialect import START_BYTES, find_dialect
from .resaved.names import DAMAGED_LETTER
from .resaved.parse import CHOICES, illegal_gaps, parse_resaved

T = TypeVar("T")

_BLOCK_BYTES = 8 << 20
_LONGEST_LINE = 1 << 16
_DAMAGED_NAME = re.compile(rf"^$|^\s|\s$|{DAMAGED_LETTER.pattern}")
# We write a small e. A capital one is a spreadsheet's, which may have rounded a count.
_SPREADSHEET_NUMBER = re.compile(rb"E\+\d+[,\r\n]")


class NotAsWritten(Exception):
    """The file has been through another program."""


@dataclass(frozen=True)
class TableSource:
    """A table's file, which may be missing, and any lines that its writer has yet to append.

    Attributes:
        size: How many bytes of the file its writer knows to be whole, if the writer is asking.
        last_line: The last line known to have been written in full, without its line break.
        start: Where in the file the first line that is wanted begins.
        on_block: Is told the bytes of each block that has been read.
    """

    table: Table
    path: str | None
    size: int | None = None
    unwritten: bytes = b""
    last_line: str | None = None
    start: int = 0
    on_block: Callable[[int], object] = lambda size: None

    def read(self) -> pd.DataFrame:
        return self.consume(lambda chunks: concat(self.table, chunks))

    def consume(self, use: Callable[[Iterable[pd.DataFrame]], T]) -> T:
        """Pass the rows to `use` in chunks. If the file proves to be edited, `use` starts again."""
        with suppress(NotAsWritten):
            return use(self.chunks())
        rows = self.read_edited("Until then, that table is left out.")
        return use([rows, parse_own(self.table, self.unwritten)])

    def chunks(self) -> Iterator[pd.DataFrame]:
        """Raises `NotAsWritten` at the first sign of an edit."""
        if self.path:
            with files.open_binary(self.path) as file:
                last_rows = self.table.empty()
                for lines in self._blocks(file):
                    chunk = _parse_unedited(self.table, lines)
                    last_rows = _check_order(self.table, last_rows, chunk)
                    yield chunk
        if self.unwritten:
            yield parse_own(self.table, self.unwritten)

    def read_edited(self, outcome: str) -> pd.DataFrame:
        """The file's rows, each once and in the order of steps, however they were saved.

        A damaged table beside the rows is empty, and gives a warning that ends with `outcome`.
        """
        assert self.path is not None
        try:
            rows = self._parse_edited(self.path)
        except LogError as error:
            if self.table is ROWS:
                raise
            warn(f"{error} {outcome}")
            return self.table.empty()
        rows = rows.drop_duplicates(ignore_index=True)
        is_outdated = rows.duplicated(_identity(self.table), keep="last")
        if is_outdated.any():
            warn(
                f"{self.path} has {counted(int(is_outdated.sum()), 'row')} twice with other numbers, as when "
                "two logs are pasted together. The later one of each pair is read."
            )
        return rows[~is_outdated].reset_index(drop=True)

    def _parse_edited(self, path: str) -> pd.DataFrame:
        """Under our own header, only the blocks that were edited take the slow way."""
        chunks, lines_before = [], 0
        with suppress(NotAsWritten), files.open_binary(path) as file:
            for lines in self._blocks(file):
                try:
                    chunks.append(_parse_unedited(self.table, lines))
                except NotAsWritten:
                    chunks.append(parse_resaved(self.table.header + lines, self.table, path, lines_before))
                lines_before += lines.count(b"\n")
            return concat(self.table, chunks)
        find_dialect(files.start_of(path, START_BYTES), self.table, path)  # Refuses a foreign file at once.
        with files.open_binary(path) as file:
            return concat(self.table, [parse_resaved(file.read(), self.table, path)])

    def _blocks(self, file: BinaryIO) -> Iterator[bytes]:
        """The whole lines below the header, in blocks. The file may be growing."""
        if file.read(len(self.table.header)) != self.table.header:
            raise NotAsWritten
        end, tail = self._whole_lines(file)
        has_zeros = b"\0" in tail
        file.seek(max(self.start, len(self.table.header)))
        for block in line_blocks(file, end):
            self.on_block(len(block))
            if b"\0" in block:  # What follows the zeros may have lost its first digits, so it goes too.
                has_zeros = True
                block = b"".join(line for line in block.splitlines(keepends=True) if b"\0" not in line)
            yield block
        if has_zeros:
            warn(
                f"{self.path} has NUL bytes in place of some rows, as a power cut leaves. Those rows are "
                "left out."
            )
        if tail and b"\0" not in tail and self._is_whole(tail):
            yield tail + b"\n"

    def _whole_lines(self, file: BinaryIO) -> tuple[int, bytes]:
        """Where the last line break ends, and what follows it."""
        size = file.seek(0, os.SEEK_END)
        size = min(size, self.size or size)
        start = file.seek(max(0, size - _LONGEST_LINE))
        tail = file.read(size - start).rpartition(b"\n")[2]
        if b"\r" in tail:
            raise NotAsWritten
        return size - len(tail), tail

    def _is_whole(self, tail: bytes) -> bool:
        """A last line without a line break was torn by a kill, or is how an editor ends a file."""
        line = tail.decode(errors="replace")
        cells = line.split(",")
        if len(cells) < len(self.table.dtypes):
            return False
        if line == self.last_line or _shows_its_end(self.table, cells):
            return True
        # A kill tears only what comes after the last line that the JSON file knows.
        if self.last_line is None or step_of(tail) < step_of(self.last_line.encode()):
            warn(
                f"The last line of {self.path} has no line break, so it may be cut short and is left out. "
                "If it is whole, end it with a line break."
            )
        return False

    def warn_if_cut_short(self, rows: pd.DataFrame) -> None:
        """If these rows, read from the file, end before the last line that was written to it."""
        line = f"{self.last_line}\n".encode()
        step = step_of(line)
        if self.path is None or step < 0 or (rows["global_step"] > step).any():
            return
        if rows.empty and self.table is not ROWS:  # A damaged one has had its warning.
            return
        try:
            last = parse_own(self.table, line)
        except NotAsWritten:
            return
        key = [column for column in ("global_step", *self.table.key) if column in rows]
        if last[key].merge(rows.loc[rows["global_step"] == step, key]).empty:
            end = f"ends at step {rows['global_step'].max()}" if len(rows) else "is empty"
            warn(
                f"{self.path} has lost its last rows: it {end}, and the run wrote it up to the end of step "
                f"{step}. A broken copy or a spreadsheet's row limit does that. Restore it from the original."
            )


def concat(table: Table, chunks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """One frame, in the order of steps."""
    filled = [chunk for chunk in chunks if len(chunk)]
    frame = pd.concat(filled, ignore_index=True) if filled else table.empty()
    if frame["global_step"].is_monotonic_increasing:
        return frame
    return frame.sort_values("global_step", kind="stable", ignore_index=True)


def line_blocks(file: BinaryIO, end: int) -> Iterator[bytes]:
    """From where the file stands up to `end`, in blocks of whole lines."""
    while file.tell() < end:
        block = file.read(min(end - file.tell(), _BLOCK_BYTES))
        if not block:
            return
        yield block if block.endswith(b"\n") else block + file.readline()


def step_of(line: bytes) -> int:
    """-1 for a header."""
    cell = line.partition(b",")[0]
    return int(cell) if cell.isdigit() else -1


def _shows_its_end(table: Table, cells: list[str]) -> bool:
    """A truth value has one digit, no count starts with 0, and a `no_grad` row ends in empty cells."""
    if table is not ROWS:
        return table is STEPS and cells[-1] != ""
    status = cells[-len(STATS) - 2]
    return status in STATUSES and cells[-1] == ("" if status == "no_grad" else "0")


def _identity(table: Table) -> list[str]:
    """The columns in which no two rows agree. Only `ROWS` never has a second value for one name and step."""
    return ["global_step", *table.key] if table is ROWS else list(table.dtypes)


def _check_order(table: Table, before: pd.DataFrame, chunk: pd.DataFrame) -> pd.DataFrame:
    """Raise if rows were sorted or doubled. Takes and returns the rows of the last step so far."""
    rows = chunk[_identity(table)]
    if len(before):
        rows = pd.concat([before, rows])
    steps = rows["global_step"]
    if not steps.is_monotonic_increasing or rows.duplicated().any():
        raise NotAsWritten
    return rows.loc[steps.eq(steps.max())]


def _parse_unedited(table: Table, lines: bytes) -> pd.DataFrame:
    if b"E" in lines and _SPREADSHEET_NUMBER.search(lines):
        raise NotAsWritten
    chunk = _read_csv(table, lines)
    is_sound = isinstance(chunk.index, pd.RangeIndex)  # pandas takes a long line's extra cells for an index.
    for column in table.of_type("int64"):
        is_sound &= column == "epoch" or not (chunk[column] < 0).any()
    for column in table.of_type(str):
        cells = chunk[column].cat.categories.tolist()
        is_sound &= not any(map(_DAMAGED_NAME.search, cells))
        is_sound &= set(cells).issubset(CHOICES.get(column, cells))
    # pandas pads a short line with gaps.
    if not is_sound or (table is ROWS and illegal_gaps(table, chunk).any(axis=None)):
        raise NotAsWritten
    return _with_names(table, chunk)


def parse_own(table: Table, lines: bytes) -> pd.DataFrame:
    """Lines that come straight from us."""
    return _with_names(table, _read_csv(table, lines))


def _read_csv(table: Table, lines: bytes) -> pd.DataFrame:
    """Texts come as categories, still escaped."""
    floats = table.of_type("float64")
    long_floats = [column for column in floats if column not in table.short_floats]
    dtypes = table.dtypes | dict.fromkeys(table.of_type(str), "category") | dict.fromkeys(long_floats, object)
    gaps = ["", "nan"] if table is ROWS or table.has_gaps else []
    try:
        chunk = pd.read_csv(
            io.BytesIO(lines),
            names=list(dtypes),
            dtype=dtypes,
            keep_default_na=False,
            na_values=dict.fromkeys(floats, gaps),
            low_memory=False,  # Or pandas would miss some lines with too many cells.
        )
        return chunk.astype(dict.fromkeys(long_floats, "float64"))
    except (ValueError, OverflowError) as error:
        raise NotAsWritten from error


def _with_names(table: Table, chunk: pd.DataFrame) -> pd.DataFrame:
    return chunk.assign(**{column: _unescaped(chunk[column]) for column in table.of_type(str)})


def _unescaped(column: "pd.Series[Any]") -> "pd.Series[Any]":
    distinct = pd.Series([unescape_name(cell) for cell in column.cat.categories.tolist()], dtype=str)
    return distinct.take(np.asarray(column.cat.codes)).set_axis(column.index)
