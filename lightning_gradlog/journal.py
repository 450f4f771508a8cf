"""Everything that leaves the process: the log, the workbook and the console. Only rank 0 has one.

Once it is open, a journal does not raise. What cannot be written is kept, reported once, and tried again.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

from .notices import counted, say, warn
from .options import Options
from .report.live import console_line
from .report.workbook import write_workbook
from .storage import files
from .storage.appending import MAX_UNWRITTEN_BYTES
from .storage.claims import stems
from .storage.files import Location
from .storage.log import Log
from .storage.run import Run
from .storage.schema import ROWS, TABLES, Rows, Table

# The workbook may cost this much: so many seconds, plus this share of the run's time.
_WORKBOOK_SECONDS, _WORKBOOK_SHARE = 2.0, 0.01
# After a failure that took long, such as a time-out, wait this many times as long.
_PATIENCE = 20
_EARLY_FLUSH_BYTES = 8 << 20


class Journal:
    """`describe` gives the contents of the JSON file as of now. The other arguments are as for `Log`."""

    def __init__(
        self,
        options: Options,
        folder: str,
        describe: Callable[[], dict[str, Any]],
        step: int,
        state: Mapping[str, Any] | None,
        nearby: Iterable[str],
    ) -> None:
        self._options, self._describe = options, describe
        try:
            self.log = Log(folder, options.name, step, state, nearby, describe())
        except Warning:
            raise
        except Exception as error:
            raise OSError(
                f"Cannot write the gradient log in {folder}: {_cause(error)}. "
                "Give a writable folder as `dirpath`."
            ) from error
        self._opened = time.monotonic()
        self._workbook_seconds = self._retry_at = 0.0
        self._has_warned = self._has_told_of_mending = self._is_blocked = False
        self._workbook: str | None = None

    @property
    def paths(self) -> str:
        """The files that a user would open."""
        workbook = self._workbook or self.log.location.path(".xlsx")
        rows = self.log.location.path(ROWS.suffix)
        if not self._options.excel:
            return rows
        return f"{workbook} and .csv" if workbook[:-5] == rows[:-4] else f"{workbook} and {rows}"

    def record(self, step: int, epoch: int, rows: Sequence[Rows], scalars: Mapping[str, float]) -> None:
        for block in rows:
            self.log.add_rows(step, epoch, block)
        self.log.add_scalars(step, epoch, scalars)
        if self.log.unwritten_bytes > _EARLY_FLUSH_BYTES and not self._is_blocked:
            self.flush(workbook=False)

    def announce(self, step: int, rows: Sequence[Rows], scalars: Mapping[str, float]) -> None:
        if self._options.verbose:
            say(console_line(step, scalars, rows[0] if rows else None, self._options.stats))

    def save_tensors(self, step: int, write: Callable[[BinaryIO], None]) -> None:
        def save() -> None:
            with files.replacing(self.log.location.tensor_path(step)) as file:
                write(file)

        self._complain(_attempt(save))

    def flush(self, *, workbook: bool | None = None) -> None:
        """Write the tables and the JSON file. By default the workbook is written if its budget allows."""
        start = time.monotonic()
        if start < self._retry_at and workbook is None:
            return
        if workbook is None:
            workbook = self._workbook_seconds < _WORKBOOK_SECONDS + _WORKBOOK_SHARE * (start - self._opened)
        error = self._write_log()
        if error and (spent := time.monotonic() - start) > 1:
            self._retry_at = time.monotonic() + _PATIENCE * spent
        elif workbook and self._options.excel:
            error = self._write_workbook(self.log.location.path(".xlsx")) or error
        self._complain(error)

    def write_through(self) -> None:
        """Append the new rows to local tables at once, for a process that may be killed without notice."""
        if not files.is_remote(self.log.location.folder):
            self._complain(self._write_tables())

    def run(self) -> Run:
        return self.log.run(self._describe())

    def close(self) -> None:
        """Write everything, if need be somewhere else."""
        try:
            if error := self._write_log():
                self._rescue(error, self._rescue_log)
            if self._options.excel and (error := self._write_workbook(self.log.location.path(".xlsx"))):
                self._rescue(error, self._rescue_workbook)
            if self.log.dropped_rows:
                warn(f"{counted(self.log.dropped_rows, 'row')} could not be kept, and the log lacks them.")
        finally:
            self.log.close()

    def _write_tables(self) -> Exception | None:
        errors = [_attempt(partial(self._write_table, table)) for table in TABLES]
        error = next(filter(None, errors), None)
        if self._is_blocked and not error:
            say(f"gradlog: the rows that were waiting are now in {self.log.location.path(ROWS.suffix)}")
        self._is_blocked = error is not None
        return error

    def _write_table(self, table: Table) -> None:
        if (news := self.log.flush_table(table)) and not self._has_told_of_mending:
            self._has_told_of_mending = True
            warn(news)

    def _write_log(self) -> Exception | None:
        if error := _attempt(self.log.keep_claim):
            return error
        error = self._write_tables()
        return _attempt(lambda: self.log.write_meta(self._describe())) or error

    def _write_workbook(self, path: str) -> Exception | None:
        def write() -> None:
            run = self.log.thinned_run(self._describe(), len(self._options.stats))
            with files.replacing(path) as file:
                write_workbook(run, file, self._options.stats)
            self._workbook = path

        start = time.monotonic()
        error = _attempt(write)
        self._workbook_seconds += time.monotonic() - start
        return error

    def _complain(self, error: Exception | None) -> None:
        if error and not self._has_warned:
            self._has_warned = True
            warn(
                f"Cannot write the gradient log in {self.log.location.folder}: {_cause(error)}. If a file is "
                f"open in Excel, close it. Training goes on; up to {MAX_UNWRITTEN_BYTES >> 20} MB of rows "
                "are kept and written as soon as possible, at the end into a '-rescued' file if need be."
            )

    def _rescue(self, error: Exception, write: Callable[[str, str], str]) -> None:
        home = self.log.location
        folders: list[Callable[[], str]] = [lambda: home.folder, os.getcwd, tempfile.gettempdir]
        for folder in folders:
            try:
                path = write(folder(), f"{home.stem}-rescued")
            except Exception:
                continue
            warn(f"Could not finish writing the gradient log ({_cause(error)}). See {path} instead.")
            return
        warn(
            f"Cannot write in {home.folder} ({_cause(error)}), nor in the current or the temporary folder. "
            "The rows are still in memory: save them with monitor.frame.to_csv(...)."
        )

    def _rescue_log(self, folder: str, name: str) -> str:
        self.log.move(folder, name)
        if error := self._write_log():
            raise error
        return self.log.location.path(ROWS.suffix)

    def _rescue_workbook(self, folder: str, name: str) -> str:
        taken = files.names_in(folder)
        path = Location(folder, next(stem for stem in stems(name) if f"{stem}.xlsx" not in taken)).path(
            ".xlsx"
        )
        if error := self._write_workbook(path):
            raise error
        return path


def _attempt(action: Callable[[], object]) -> Exception | None:
    """Remote file systems raise errors of every kind, and none may stop the training."""
    try:
        action()
    except Warning:  # The user has asked for warnings to be errors.
        raise
    except Exception as error:
        return error
    return None


def _cause(error: Exception) -> str:
    return (str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}").rstrip(".")
