"""A local CSV file that only grows, whatever happens to the disk or the file in between."""

import itertools
import os
import shutil
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO
from zlib import crc32

import pandas as pd

from ..notices import LogError, counted, warn
from ..schema import ROWS, Table, frame_lines
from . import files
from .known_rows import KnownRows
from .tables import TableSource

MAX_UNWRITTEN_BYTES = 64 << 20
_MOST_IN_A_CHECKPOINT = 16 << 20


class AppendFile:
    """A table's file, and the lines that wait for it. A failed or interrupted flush can be repeated.

    Attributes:
        size: The bytes of the file that are known to be whole.
        dropped: The lines that are lost: the oldest, once more than `MAX_UNWRITTEN_BYTES` wait, and any that
            vanish from the file.
    """

    def __init__(self, table: Table, path: str) -> None:
        self.table, self.path = table, path
        self.dropped = self.unwritten_bytes = 0
        self._unwritten: deque[bytes] = deque()
        self._held: BinaryIO | None = None
        self.size: int
        self._ending: bytes
        self._interrupted: bool
        self._lines: int
        self._crc: int
        self._is_made = os.path.exists(path)
        if self._is_made:
            self._adopt()
        else:
            self.size, self._ending, self._crc = len(table.header), table.header, crc32(table.header)
            self._lines, self._interrupted = 1, False
            with suppress(OSError):  # A flush tries again, and tells why it cannot.
                self._make()

    @property
    def last_line(self) -> str:
        return self._ending.decode(errors="replace").rstrip("\n").rpartition("\n")[2]

    def add(self, lines: Iterable[str]) -> None:
        block = "".join(lines).encode(errors="backslashreplace")
        self._unwritten.append(block)
        self.unwritten_bytes += len(block)
        while self.unwritten_bytes > MAX_UNWRITTEN_BYTES and len(self._unwritten) > 1:
            oldest = self._unwritten.popleft()
            self.unwritten_bytes -= len(oldest)
            self.dropped += oldest.count(b"\n")

    def flush(self) -> str | None:
        """Append what is waiting. Returns what the user should know, if the file had to be mended."""
        if not self._is_made:
            self._make()
        news = None if self._is_intact() else self._mend()
        if data := b"".join(self._unwritten):
            self._interrupted = True
            with open(self.path, "r+b") as file:
                file.truncate(self.size)
                file.seek(self.size)
                file.write(data)
            self._lines += data.count(b"\n")
            # One statement, so that Ctrl-C cannot leave these lines both written and waiting.
            self.size, self._crc, self._ending, self._unwritten, self.unwritten_bytes, self._interrupted = (
                self.size + len(data),
                crc32(data, self._crc),
                _ending(data),
                deque(),
                0,
                False,
            )
        return news

    def copy_to(self, path: str) -> None:
        """Write all that can be recovered of this file, and the waiting lines, to another."""
        self._recover(path, b"".join(self._unwritten))

    def move(self, path: str) -> None:
        """Go on in a file that `copy_to` has written."""
        self._lines += sum(block.count(b"\n") for block in self._unwritten)
        self._unwritten, self.unwritten_bytes = deque(), 0
        self._go_on_in(path)

    def known(self) -> KnownRows:
        """For a checkpoint. A signal handler may ask for it in the middle of a flush."""
        waiting = b"".join(self._unwritten) if self.unwritten_bytes <= _MOST_IN_A_CHECKPOINT else b""
        return KnownRows(size=self.size, crc=self._crc, waiting=waiting.decode())

    def source(self) -> TableSource:
        """Every line, written or not."""
        unwritten = b"".join(self._unwritten)
        if os.path.isfile(self.path):
            return TableSource(self.table, self.path, self.size if self._interrupted else None, unwritten)
        if held := self._held_if_sound():
            held.seek(len(self.table.header))
            unwritten = held.read(self.size - len(self.table.header)) + unwritten
        elif self.table is ROWS and self._lines > 1:
            warn(f"{self.path} is gone, and with it {counted(self._lines - 1, 'row')} of this log.")
        return TableSource(self.table, None, unwritten=unwritten)

    def close(self) -> None:
        if self._held:
            self._held.close()
            self._held = None

    def _make(self) -> None:
        with files.replacing(self.path) as file:
            file.write(self.table.header)
        self._adopt()

    def _adopt(self) -> None:
        with open(self.path, "rb") as file:
            self._lines = self._crc = 0
            while block := file.read(1 << 20):
                self._lines, self._crc = self._lines + block.count(b"\n"), crc32(block, self._crc)
            self.size = file.tell()
            file.seek(max(0, self.size - (1 << 16)))
            self._ending = _ending(file.read())
        self._interrupted, self._is_made = False, True
        self.close()
        # An open file outlives its folder. On Windows it would only stop Excel from saving.
        if os.name == "posix":
            self._held = open(self.path, "rb", buffering=0)  # noqa: SIM115

    def _is_intact(self) -> bool:
        try:
            with open(self.path, "rb") as file:
                return self._holds_our_lines(file)
        except FileNotFoundError:
            return False

    def _holds_our_lines(self, file: BinaryIO) -> bool:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        header = file.read(len(self.table.header))
        file.seek(self.size - len(self._ending))
        same_ends = header == self.table.header and file.read(len(self._ending)) == self._ending
        return same_ends and (size == self.size or self._interrupted)

    def _mend(self) -> str:
        backup = keep_copy(self.path) if os.path.exists(self.path) else None
        try:
            self._recover(self.path)
        except BaseException:
            if backup:  # The next flush tries again, and would leave one more.
                os.remove(backup)
            raise
        missing = self._go_on_in(self.path)
        what = f"was changed by another program (that version is now {backup})" if backup else "vanished"
        outcome = (
            f"but {counted(missing, 'earlier row')} could not be recovered"
            if missing
            else "with its earlier rows"
        )
        return f"{self.path} {what}. It has been written again, {outcome}."

    def _go_on_in(self, path: str) -> int:
        """Returns how many lines that file lacks."""
        self.path, written = path, self._lines
        self._adopt()
        missing = max(written - self._lines, 0)
        self.dropped += missing
        return missing

    def _recover(self, target: str, more: bytes = b"") -> None:
        with files.replacing(target) as copy:
            if held := self._held_if_sound():
                held.seek(0)
                shutil.copyfileobj(held, copy)
                copy.truncate(copy.seek(self.size))
            else:
                source = TableSource(self.table, self.path, self.size if self._interrupted else None)
                try:
                    source.consume(lambda rows: write_table(copy, self.table, rows))
                except (LogError, FileNotFoundError, IsADirectoryError, NotADirectoryError):
                    write_table(copy, self.table, [])
            copy.write(more)

    def _held_if_sound(self) -> BinaryIO | None:
        with suppress(OSError):  # On a network drive, the handle of a deleted file goes stale.
            if self._held and self._holds_our_lines(self._held):
                return self._held
        return None


def write_table(file: BinaryIO, table: Table, chunks: Iterable[pd.DataFrame], start: int = 0) -> None:
    """Fill a file from its start, or after the bytes that it has up to `start`."""
    file.truncate(file.seek(start))
    file.write(b"" if start else table.header)
    for chunk in chunks:
        file.write("".join(frame_lines(table, chunk)).encode())


def keep_copy(path: str) -> str:
    """Back up a file that someone has edited, before it is put back into the log's own form."""
    backup = next(name for n in itertools.count(1) if not files.exists(name := f"{path}.edited-{n}"))
    files.copy(path, backup)
    return backup


def _ending(lines: bytes) -> bytes:
    return lines[lines.rfind(b"\n", 0, -1) + 1 :]
