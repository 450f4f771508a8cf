"""A session's way out to files. A writer is handed rows and snapshots, and calls nothing back."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ..notices import counted, say, warn
from ..options import Options
from ..report.workbook.write import write_workbook
from ..schema import ROWS, Rows, Table
from ..step.parts import TensorPart, assemble
from ..storage import files
from ..storage.appending import MAX_UNWRITTEN_BYTES
from ..storage.claims import stems
from ..storage.contents import LogContents
from ..storage.files import Location
from ..storage.log import LogFiles
from ..storage.metadata import Metadata
from ..tensors.ranks import Ranks

# The workbook may cost this much: so many seconds, plus this share of the run's time.
_WORKBOOK_SECONDS, _WORKBOOK_SHARE = 2.0, 0.01
# After a failure that took long, such as a time-out, wait this many times as long.
_PATIENCE = 20
_EARLY_FLUSH_BYTES = 8 << 20


class Start(NamedTuple):
    """Where and from what a run starts.

    Attributes:
        state: The state of the session that this one continues.
        nearby: More folders in which to look for that session's log.
    """

    folder: str
    step: int
    state: Mapping[str, Any]
    nearby: Sequence[str] = ()


class Writer:
    """The writer of every rank but 0, which does nothing."""

    @property
    def is_full(self) -> bool:
        """Whether so many rows are waiting that they should be flushed now."""
        return False

    @property
    def location(self) -> Location | None:
        return None

    @property
    def paths(self) -> str:
        """The files that a user would open."""
        return ""

    def add(self, step: int, epoch: int, rows: Sequence[Rows]) -> None:
        """Keep rows for the next flush."""

    def add_between_steps(self, step: int, epoch: int, scalars: Mapping[str, float]) -> None:
        """Keep scalars from before `step`."""

    def save_tensors(self, step: int, parts: Sequence[TensorPart]) -> None:
        """Write a step's whole tensors at once."""

    def flush(self, metadata: Metadata, *, workbook: bool | None = None) -> None:
        """Write the tables and the JSON file. By default the workbook is written if its budget allows."""

    def contents(self, metadata: Metadata | None = None) -> LogContents:
        """Everything logged so far, by default with the last metadata that was written."""
        return LogContents()

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs in order to continue the log."""
        return {}

    def close(self, state: str, metadata: Metadata | None) -> None:
        """Write everything, if need be somewhere else."""


def open_writer(
    options: Options, ranks: Ranks, start: Start, tables: Iterable[Table], metadata: Metadata
) -> Writer:
    """A collective: if rank 0 cannot write, every rank raises."""
    writer, problem = Writer(), None
    try:
        if ranks.rank == 0:
            writer = FileWriter(options, start, tables, metadata, at_once=ranks.size > 1)
    except Exception as error:
        problem = str(error)
        raise
    finally:
        problem = ranks.from_first(problem)
    if problem:
        raise OSError(problem)
    return writer


class FileWriter(Writer):
    """Rank 0's writer. Once open it never raises: what cannot be written is kept, reported and tried again.

    With `at_once`, local tables get each row as it comes: when a rank fails, the others may be killed.
    """

    def __init__(
        self, options: Options, start: Start, tables: Iterable[Table], metadata: Metadata, *, at_once: bool
    ) -> None:
        self._options, self._metadata, self._at_once = options, metadata, at_once
        folder, step, state, nearby = start
        try:
            self._log = LogFiles(folder, options.name, step, state.get("log"), nearby, tables, metadata)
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
    def is_full(self) -> bool:
        return self._log.unwritten_bytes > _EARLY_FLUSH_BYTES and not self._is_blocked

    @property
    def location(self) -> Location:
        return self._log.location

    @property
    def paths(self) -> str:
        workbook = self._workbook or self.location.path(".xlsx")
        rows = self.location.path(ROWS.suffix)
        if not self._options.excel:
            return rows
        return f"{workbook} and .csv" if workbook[:-5] == rows[:-4] else f"{workbook} and {rows}"

    def add(self, step: int, epoch: int, rows: Sequence[Rows]) -> None:
        for each in rows:
            self._log.add(step, epoch, each)
        if rows and self._at_once and not files.is_remote(self.location.folder):
            self._complain(self._write_tables())

    def add_between_steps(self, step: int, epoch: int, scalars: Mapping[str, float]) -> None:
        self._log.add_between_steps(step, epoch, scalars)

    def save_tensors(self, step: int, parts: Sequence[TensorPart]) -> None:
        def save() -> None:
            with files.replacing(self.location.tensor_path(step)) as file:
                torch.save(assemble(parts), file)

        self._complain(_attempt(save))

    def flush(self, metadata: Metadata, *, workbook: bool | None = None) -> None:
        self._metadata = metadata
        start = time.monotonic()
        if start < self._retry_at and workbook is None:
            return
        if workbook is None:
            workbook = self._workbook_seconds < _WORKBOOK_SECONDS + _WORKBOOK_SHARE * (start - self._opened)
        error = self._write_log()
        if error and (spent := time.monotonic() - start) > 1:
            self._retry_at = time.monotonic() + _PATIENCE * spent
        elif workbook and self._options.excel:
            error = self._write_workbook(self.location.path(".xlsx")) or error
        self._complain(error)

    def contents(self, metadata: Metadata | None = None) -> LogContents:
        return self._log.contents(metadata or self._metadata)

    def state(self) -> dict[str, Any]:
        return {"log": self._log.state()}

    def close(self, state: str, metadata: Metadata | None) -> None:
        self._metadata = replace(metadata or self._metadata, state=state)
        try:
            if error := self._write_log():
                self._rescue(error, self._rescue_log)
            if self._options.excel and (error := self._write_workbook(self.location.path(".xlsx"))):
                self._rescue(error, self._rescue_workbook)
            if self._log.dropped_rows:
                warn(f"{counted(self._log.dropped_rows, 'row')} could not be kept, and the log lacks them.")
        finally:
            self._log.close()

    def _write_tables(self) -> Exception | None:
        errors = [_attempt(partial(self._write_table, table)) for table in self._log.tables]
        error = next(filter(None, errors), None)
        if self._is_blocked and not error:
            say(f"gradlog: the rows that were waiting are now in {self.location.path(ROWS.suffix)}")
        self._is_blocked = error is not None
        return error

    def _write_table(self, table: Table) -> None:
        if (news := self._log.flush_table(table)) and not self._has_told_of_mending:
            self._has_told_of_mending = True
            warn(news)

    def _write_log(self) -> Exception | None:
        if error := _attempt(self._log.keep_claim):
            return error
        error = self._write_tables()
        return _attempt(lambda: self._log.write_metadata(self._metadata)) or error

    def _write_workbook(self, path: str) -> Exception | None:
        def write() -> None:
            contents = self._log.thinned_contents(self._metadata, len(self._options.stats))
            with files.replacing(path) as file:
                write_workbook(contents, file, self._options.stats)
            self._workbook = path

        start = time.monotonic()
        error = _attempt(write)
        self._workbook_seconds += time.monotonic() - start
        return error

    def _complain(self, error: Exception | None) -> None:
        if error and not self._has_warned:
            self._has_warned = True
            warn(
                f"Cannot write the gradient log in {self.location.folder}: {_cause(error)}. If a file is "
                f"open in Excel, close it. Training goes on; up to {MAX_UNWRITTEN_BYTES >> 20} MB of rows "
                "are kept and written as soon as possible, at the end into a '-rescued' file if need be."
            )

    def _rescue(self, error: Exception, write: Callable[[str, str], str]) -> None:
        home = self.location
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
        self._log.move(folder, name)
        if error := self._write_log():
            raise error
        return self.location.path(ROWS.suffix)

    def _rescue_workbook(self, folder: str, name: str) -> str:
        taken = files.names_in(folder)
        path = files.join(folder, next(f"{stem}.xlsx" for stem in stems(name) if f"{stem}.xlsx" not in taken))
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
