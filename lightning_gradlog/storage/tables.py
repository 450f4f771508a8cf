"""Reading one CSV file of a log: quickly and in chunks as we wrote it, else as someone re-saved it."""

import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pandas as pd

from ..notices import warn
from . import files
from .resaved import parse_resaved
from .schema import KINDS, ROWS, SCALARS, STATS, STATUSES, Table, unescape_name

T = TypeVar("T")

_BLOCK_BYTES = 8 << 20
_THREADS = min(4, os.cpu_count() or 1)
_LONGEST_LINE = 1 << 16
_DAMAGED_NAME = re.compile(r"^$|^\s|\s$|[?\ufffd]")


class _NotAsWritten(Exception):
    """The file has been through another program."""


@dataclass(frozen=True)
class Source:
    """A table's file, which may be missing, and any lines that its writer has yet to append.

    Attributes:
        size: How many bytes of the file its writer knows to be whole, if the writer is asking.
        last_line: The last line known to have been written in full, without its line break.
        needless: Statistics that may be left out to save time, and then text may come as categories.
            Never the last one, whose gap shows a short line.
    """

    table: Table
    path: str | None
    size: int | None = None
    unwritten: bytes = b""
    last_line: str | None = None
    needless: frozenset[str] = frozenset()

    def read(self) -> pd.DataFrame:
        return self.consume(lambda chunks: concat(self.table, chunks))

    def consume(self, use: Callable[[Iterable[pd.DataFrame]], T]) -> T:
        """Pass the rows to `use` in chunks. If the file proves to be re-saved, `use` starts again."""
        try:
            return use(self._chunks())
        except _NotAsWritten:
            assert self.path is not None
            with files.open_binary(self.path) as file:
                saved = parse_resaved(file, self.table, self.path)
            return use([saved, *Source(self.table, None, unwritten=self.unwritten)._chunks()])

    def _chunks(self) -> Iterator[pd.DataFrame]:
        with files.open_binary(self.path) if self.path else io.BytesIO(self.table.header) as file:
            if file.read(len(self.table.header)) != self.table.header:
                raise _NotAsWritten
            end, tail = self._whole_lines(file)
            file.seek(len(self.table.header))
            parse = partial(_parse, self.table, needless=self.needless)
            # Each block has a fixed cost, and fewer columns leave room for larger blocks.
            block_size = _BLOCK_BYTES * (2 if self.needless else 1)
            yield from _parse_all(parse, _blocks(file, end - len(self.table.header), block_size))
        if tail or self.unwritten:
            yield _parse(self.table, tail + self.unwritten, self.needless)

    def _whole_lines(self, file: BinaryIO) -> tuple[int, bytes]:
        """Where the last line break ends, and the line after it unless that may be torn."""
        file.seek(0, os.SEEK_END)
        size = min(file.tell(), self.size or file.tell())
        start = max(0, size - _LONGEST_LINE)
        file.seek(start)
        tail = file.read(size - start).rpartition(b"\n")[2]
        if b"\r" in tail:
            raise _NotAsWritten
        if self.table is ROWS:
            # The last cell is a count, so a 0 there is all of it; `no_grad` rows end in empty cells.
            cells = tail.rsplit(b",", len(STATS) + 2)
            whole = len(cells) == len(STATS) + 3 and cells[1].decode(errors="replace") in STATUSES
            whole = whole and cells[-1] == (b"" if cells[1] == b"no_grad" else b"0")
        else:
            whole = False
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


def _blocks(file: BinaryIO, size: int, block_size: int) -> Iterator[bytes]:
    """The next `size` bytes, which end with a line, in blocks of whole lines. The file may be growing."""
    while size > 0 and (block := file.read(min(size, block_size))):
        block += b"" if block.endswith(b"\n") else file.readline()
        size -= len(block)
        # We write a small e. A capital one is a spreadsheet's, which may have rounded a count.
        if b"E" in block and b"E+" in block:
            raise _NotAsWritten
        yield block


def _parse_all(parse: Callable[[bytes], pd.DataFrame], blocks: Iterable[bytes]) -> Iterator[pd.DataFrame]:
    """In order, a few at a time: pandas parses without the interpreter's lock."""
    with ThreadPoolExecutor(_THREADS) as pool:
        parsing: deque[Callable[[], pd.DataFrame]] = deque()
        for block in blocks:
            try:
                parsing.append(pool.submit(parse, block).result)
            except RuntimeError:  # No thread starts while Python shuts down.
                parsing.append(partial(parse, block))
            if len(parsing) > _THREADS:
                yield parsing.popleft()()
        yield from (result() for result in parsing)


def _parse(table: Table, lines: bytes, needless: frozenset[str]) -> pd.DataFrame:
    # Once it picks columns, pandas no longer notices a line with too many cells.
    picks = bool(needless) and _count(b",", lines) == _count(b"\n", lines) * (len(table.dtypes) - 1)
    texts = [column for column, dtype in table.dtypes.items() if dtype is str]
    # A scalar has all 17 digits, and the last may be lost in the number parser of older pandas.
    exact = ["value"] if table is SCALARS else []
    try:
        chunk = pd.read_csv(
            io.BytesIO(lines),
            names=list(table.dtypes),
            dtype=table.dtypes | dict.fromkeys(texts, "category") | dict.fromkeys(exact, object),
            usecols=[column for column in table.dtypes if column not in needless] if picks else None,
            keep_default_na=False,
            na_values={stat: ["", "nan"] for stat in STATS},
            low_memory=picks,  # Faster, and likewise blind to some lines with too many cells.
        )
        if not _has_sound_labels(chunk) or (table is ROWS and not _is_sound(chunk)):
            raise _NotAsWritten
        return chunk.assign(
            **{column: _unescaped(chunk[column], as_categories=picks) for column in texts},
            **{column: chunk[column].to_numpy().astype(np.float64) for column in exact},
        )
    except (ValueError, OverflowError) as error:
        raise _NotAsWritten from error


def _count(byte: bytes, text: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(byte)))


def _has_sound_labels(chunk: pd.DataFrame) -> bool:
    """pandas takes the extra cells of a long line for an index. The other signs are a spreadsheet's."""
    return (
        isinstance(chunk.index, pd.RangeIndex)
        and all(
            chunk[column].min() >= 0 for column in ("global_step", "numel") if column in chunk and len(chunk)
        )
        and not any(_DAMAGED_NAME.search(cell) for cell in chunk["name"].cat.categories.tolist())
    )


def _is_sound(chunk: pd.DataFrame) -> bool:
    """pandas pads a short line with gaps, so look for gaps where the format has none."""
    measured = chunk["status"] != "no_grad"
    finite = (chunk["nonfinite"] == 0) & (chunk["numel"] > 0)
    return bool(
        set(chunk["kind"].cat.categories) <= set(KINDS)
        and set(chunk["status"].cat.categories) <= set(STATUSES)
        and not (measured & chunk["nonfinite"].isna()).any()
        and not (finite & chunk.filter(STATS).isna().any(axis=1)).any()
    )


def _unescaped(column: "pd.Series[Any]", *, as_categories: bool) -> "pd.Series[Any]":
    names = [unescape_name(cell) for cell in column.cat.categories.tolist()]
    distinct = pd.Series(names, dtype="category" if as_categories else str)
    return distinct.take(np.asarray(column.cat.codes)).set_axis(column.index)
