"""A local CSV file that only grows, and the lines that wait for it."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO, NamedTuple, TypedDict
from zlib import crc32

import pandas as pd

from ..notices import LogError, counted, warn
from ..schema import ROWS, Table, frame_lines
from .tables import TableSource, line_blocks

MAX_UNWRITTEN_BYTES = 64 << 20
_MOST_IN_A_CHECKPOINT = 16 << 20


class KnownRows(TypedDict):
    """What a checkpoint knows of a table: the size and checksum of its file, and the lines not yet in it."""

    size: int
    crc: int
    waiting: str


class _Written(NamedTuple):
    """The part of a file that is known to be whole."""

    size: int = 0
    lines: int = 0
    crc: int = 0
    last_line: bytes = b""

    def followed_by(self, lines: bytes) -> "_Written":
        last_line = lines[lines.rfind(b"\n", 0, -1) + 1 :]
        count = lines.count(b"\n")
        return _Written(self.size + len(lines), self.lines + count, crc32(lines, self.crc), last_line)


class AppendFile:
    """A table's file, and the lines that wait for it. A failed or interrupted flush can be repeated.

    Attributes:
        path: None until the table has a file.
        dropped: The lines that are lost: the oldest, once more than `MAX_UNWRITTEN_BYTES` wait, and any that
            another program has removed from the file.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self.path: str | None = None
        self.dropped = 0
        self.unwritten_bytes = 0
        self._unwritten: deque[bytes] = deque()
        self._written = _Written().followed_by(table.header)
        self._may_be_torn = False
        self._held: BinaryIO | None = None

    @property
    def size(self) -> int:
        return self._written.size + self.unwritten_bytes

    @property
    def last_line(self) -> str:
        return self._written.last_line.decode(errors="replace").rstrip("\n")

    def add(self, lines: Iterable[str]) -> None:
        block = "".join(lines).encode(errors="backslashreplace")
        self._unwritten.append(block)
        self.unwritten_bytes += len(block)
        while self.unwritten_bytes > MAX_UNWRITTEN_BYTES and len(self._unwritten) > 1:
            oldest = self._unwritten.popleft()
            self.unwritten_bytes -= len(oldest)
            self.dropped += oldest.count(b"\n")

    def is_intact(self) -> bool:
        """Whether the file is there, as we left it."""
        if self.path is None or not os.path.isfile(self.path):
            return False
        with open(self.path, "rb") as file:
            return self._holds_our_lines(file)

    def flush(self) -> None:
        """Append what is waiting to a file that is intact."""
        lines = b"".join(self._unwritten)
        if not lines or self.path is None:
            return
        self._may_be_torn = True
        with open(self.path, "r+b") as file:
            file.truncate(self._written.size)
            file.seek(self._written.size)
            file.write(lines)
        self._set_all_written(self._written.followed_by(lines))

    def copy_to(self, copy: BinaryIO) -> None:
        """Write all that can be recovered of the file, and the waiting lines, to another."""

        def write(chunks: Iterable[pd.DataFrame]) -> None:
            copy.truncate(copy.seek(0))
            copy.write(self.table.header)
            copy.writelines(frame_lines(self.table, chunk) for chunk in chunks)

        held = self._held_if_intact()
        if held:
            held.seek(0)
            copy.writelines(line_blocks(held, self._written.size))
        else:
            try:
                self._on_disk().consume(write)
            except LogError:
                write([])
        copy.writelines(self._unwritten)

    def adopt(self, path: str) -> None:
        """Go on in a file that `copy_to` or a resume has written."""
        written = _Written()
        with open(path, "rb") as file:
            for block in line_blocks(file, os.path.getsize(path)):
                written = written.followed_by(block)
        expected = self._written.lines + sum(block.count(b"\n") for block in self._unwritten)
        self.dropped += max(expected - written.lines, 0)
        self.path = path
        self._set_all_written(written)
        self.close()
        # An open file outlives its folder. On Windows it would only stop Excel from saving.
        if os.name == "posix":
            self._held = open(path, "rb", buffering=0)  # noqa: SIM115

    def known(self) -> KnownRows:
        """For a checkpoint. A signal handler may ask for it in the middle of a flush."""
        waiting = b"".join(self._unwritten) if self.unwritten_bytes <= _MOST_IN_A_CHECKPOINT else b""
        return KnownRows(size=self._written.size, crc=self._written.crc, waiting=waiting.decode())

    def source(self) -> TableSource:
        """Every line, written or not."""
        unwritten = b"".join(self._unwritten)
        source = self._on_disk(unwritten)
        if source.path:
            return source
        held = self._held_if_intact()
        if held:
            start = held.seek(len(self.table.header))
            return self._on_disk(held.read(self._written.size - start) + unwritten)
        if self.table is ROWS and self._written.lines > 1:
            warn(f"{self.path} is gone, and with it {counted(self._written.lines - 1, 'row')} of this log.")
        return source

    def close(self) -> None:
        if self._held:
            self._held.close()
            self._held = None

    def _set_all_written(self, written: _Written) -> None:
        """In one statement, so that a signal cannot find lines that are both written and waiting."""
        self._written, self._unwritten, self.unwritten_bytes, self._may_be_torn = written, deque(), 0, False

    def _on_disk(self, unwritten: bytes = b"") -> TableSource:
        path = self.path if self.path and os.path.isfile(self.path) else None
        size = self._written.size if path and self._may_be_torn else None
        return TableSource(self.table, path, size, unwritten, self.last_line)

    def _holds_our_lines(self, file: BinaryIO) -> bool:
        size = file.seek(0, os.SEEK_END)
        if size != self._written.size and not self._may_be_torn:
            return False
        header, last_line = self.table.header, self._written.last_line
        file.seek(0)
        if file.read(len(header)) != header:
            return False
        file.seek(self._written.size - len(last_line))
        return file.read(len(last_line)) == last_line

    def _held_if_intact(self) -> BinaryIO | None:
        with suppress(OSError):  # On a network drive, the handle of a deleted file goes stale.
            if self._held and self._holds_our_lines(self._held):
                return self._held
        return None
