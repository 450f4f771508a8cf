"""Reading one CSV file of a log: quickly and in chunks as we wrote it, else as someone re-saved it."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..notices import warn
from ..schema import KINDS, ROWS, STATS, STATUSES, Floats, Table, unescape_name
from . import files
from .resaved.parse import check_lines, parse_resaved

T = TypeVar("T")

_BLOCK_BYTES = 8 << 20
_LONGEST_LINE = 1 << 16
_DAMAGED_NAME = re.compile(r"^$|^\s|\s$|[?\ufffd]")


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
        """Pass the rows to `use` in chunks. If the file proves to be re-saved, `use` starts again."""
        try:
            return use(self.chunks())
        except NotAsWritten:
            assert self.path is not None
            with files.open_binary(self.path) as file:
                saved = parse_resaved(file, self.table, self.path)
            return use([saved, *TableSource(self.table, None, unwritten=self.unwritten).chunks()])

    def chunks(self) -> Iterator[pd.DataFrame]:
        with files.open_binary(self.path) if self.path else io.BytesIO(self.table.header) as file:
            if file.read(len(self.table.header)) != self.table.header:
                raise NotAsWritten
            end, tail = self._whole_lines(file)
            start = file.seek(max(self.start, len(self.table.header)))
            zeroed = b"\0" in tail
            for block in _blocks(file, end - start):
                self.on_block(len(block))
                lines = _without_zeroed_lines(block)
                zeroed |= lines is not block
                try:
                    yield _parse(self.table, lines)
                except NotAsWritten:
                    self._raise_if_damaged(file, start, block)
                    raise
                start += len(block)
        if zeroed:
            warn(
                f"{self.path} has NUL bytes in place of some rows, as a power cut leaves. Those rows are "
                "left out."
            )
            tail = _without_zeroed_lines(tail)
        if tail or self.unwritten:
            yield _parse(self.table, tail + self.unwritten)

    def _raise_if_damaged(self, file: BinaryIO, start: int, block: bytes) -> None:
        """Report a damaged line from its block alone. Checking every line of the file takes far longer."""
        if self.path and start + len(block) > _BLOCK_BYTES // 2:
            file.seek(0)
            before = sum(part.count(b"\n") for part in _blocks(file, start))
            check_lines(self.table.header + block, self.table, self.path, before - 1)

    def _whole_lines(self, file: BinaryIO) -> tuple[int, bytes]:
        """Where the last line break ends, and the line after it unless that may be torn."""
        file.seek(0, os.SEEK_END)
        size = min(file.tell(), self.size or file.tell())
        start = max(0, size - _LONGEST_LINE)
        file.seek(start)
        tail = file.read(size - start).rpartition(b"\n")[2]
        if b"\0" in tail:
            return size - len(tail), b"\0"
        if b"\r" in tail:
            raise NotAsWritten
        whole = False
        if self.table is ROWS:
            # The last cell is a count, so a 0 there is all of it; `no_grad` rows end in empty cells.
            cells = tail.rsplit(b",", len(STATS) + 2)
            whole = len(cells) == len(STATS) + 3 and cells[1].decode(errors="replace") in STATUSES
            whole = whole and cells[-1] == (b"" if cells[1] == b"no_grad" else b"0")
        whole = whole or tail.decode(errors="replace") == self.last_line
        is_unvouched = self.size is None and self.last_line is None
        if not whole and is_unvouched and tail.count(b",") >= len(self.table.dtypes) - 1:
            warn(
                f"The last line of {self.path} has no line break, so it may be cut short and is left out. "
                "If it is whole, end it with a line break."
            )
        return size - len(tail), tail + b"\n" if whole else b""


def concat(table: Table, chunks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """One frame, in the order of steps."""
    filled = [chunk for chunk in chunks if len(chunk)]
    frame = pd.concat(filled, ignore_index=True) if filled else table.empty()
    if frame["global_step"].is_monotonic_increasing:
        return frame
    return frame.sort_values("global_step", kind="stable", ignore_index=True)


def _blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The next `size` bytes, which end with a line, in blocks of whole lines. The file may be growing."""
    while size > 0 and (block := file.read(min(size, _BLOCK_BYTES))):
        block += b"" if block.endswith(b"\n") else file.readline()
        size -= len(block)
        yield block


def _without_zeroed_lines(lines: bytes) -> bytes:
    """What follows the zeros may have lost its first digits, so it goes too."""
    if b"\0" not in lines:
        return lines
    return b"".join(line for line in lines.splitlines(keepends=True) if b"\0" not in line)


def _parse(table: Table, lines: bytes) -> pd.DataFrame:
    # We write a small e. A capital one is a spreadsheet's, which may have rounded a count.
    if b"E" in lines and b"E+" in lines:
        raise NotAsWritten
    texts = table.of_type(str)
    # Other tables have all 17 digits, and the last may be lost in the number parser of older pandas.
    exact = [] if table is ROWS else table.of_type("float64")
    try:
        chunk = pd.read_csv(
            io.BytesIO(lines),
            names=list(table.dtypes),
            dtype=table.dtypes | dict.fromkeys(texts, "category") | dict.fromkeys(exact, object),
            keep_default_na=False,
            na_values={stat: ["", "nan"] for stat in STATS} if table is ROWS else None,
            low_memory=False,  # Or pandas would miss some lines with too many cells.
        )
        if not _has_sound_labels(table, chunk) or (table is ROWS and not _has_sound_rows(chunk)):
            raise NotAsWritten
        return chunk.assign(
            **{column: _unescaped(chunk[column]) for column in texts},
            **{column: _exact(chunk[column].to_numpy(), table) for column in exact},
        )
    except (ValueError, OverflowError) as error:
        raise NotAsWritten from error


def _exact(cells: NDArray[Any], table: Table) -> Floats:
    return (np.where(cells == "", "nan", cells) if table.has_gaps else cells).astype(np.float64)


def _has_sound_labels(table: Table, chunk: pd.DataFrame) -> bool:
    """pandas takes the extra cells of a long line for an index. The other signs are a spreadsheet's."""
    texts = (cell for column in table.of_type(str) for cell in chunk[column].cat.categories.tolist())
    return (
        isinstance(chunk.index, pd.RangeIndex)
        and not any((chunk[column] < 0).any() for column in table.of_type("int64") if column != "epoch")
        and not any(map(_DAMAGED_NAME.search, texts))
    )


def _has_sound_rows(chunk: pd.DataFrame) -> bool:
    """pandas pads a short line with gaps, so look for gaps where the format has none."""
    measured = chunk["status"] != "no_grad"
    finite = (chunk["nonfinite"] == 0) & (chunk["numel"] > 0)
    return bool(
        set(chunk["kind"].cat.categories) <= set(KINDS)
        and set(chunk["status"].cat.categories) <= set(STATUSES)
        and not (measured & chunk["nonfinite"].isna()).any()
        and not (finite & chunk.filter(STATS).isna().any(axis=1)).any()
    )


def _unescaped(column: "pd.Series[Any]") -> "pd.Series[Any]":
    distinct = pd.Series([unescape_name(cell) for cell in column.cat.categories.tolist()], dtype=str)
    return distinct.take(np.asarray(column.cat.codes)).set_axis(column.index)
