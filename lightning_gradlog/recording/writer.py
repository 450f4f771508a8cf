"""A session's way out to files. A writer is handed rows and snapshots, and calls nothing back."""

import errno
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..notices import counted, say, warn
from ..options import Options
from ..schema import ROWS, STEPS, Rows
from ..step.parts import TensorPart, assemble
from ..storage import files
from ..storage.appending import MAX_UNWRITTEN_BYTES
from ..storage.claims import stems
from ..storage.contents import LogContents
from ..storage.files import Attempt, Location
from ..storage.log import LogFiles
from ..storage.metadata import Metadata
from ..storage.resume import rescue_folders, rescue_name
from ..tensors.ranks import Ranks
from .workbook import Workbook

# After a failure that took this long, such as a time-out, wait so many times as long.
_SLOW_FAILURE_SECONDS, _PATIENCE = 2, 20
_EARLY_FLUSH_BYTES = 8 << 20
_MOST_WAITING_TENSOR_BYTES = 256 << 20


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

    owes_workbook = False
    last_workbook: str | None = None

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

    def save_incident(self, step: int, content: Mapping[str, Any]) -> None:
        """Write a bad step at once. It is too large to wait."""

    def flush(self, metadata: Metadata, *, workbook: bool | None = None) -> None:
        """Write the tables and the JSON file. By default the workbook follows if its budget allows."""

    def contents(self, metadata: Metadata | None = None) -> LogContents:
        """Everything logged so far, by default with the last metadata that was written."""
        return LogContents()

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs in order to continue the log."""
        return {}

    def close(self, state: str, metadata: Metadata | None) -> None:
        """Write everything, if need be somewhere else. A large workbook is left over."""

    def write_last_workbook(self) -> None:
        """If `close` has left it over."""


def open_writer(options: Options, ranks: Ranks, start: Start, metadata: Metadata) -> Writer:
    """A collective: if rank 0 cannot write, every rank raises."""
    writer, problem = Writer(), None
    try:
        if ranks.rank == 0:
            writer = FileWriter(options, start, metadata, at_once=ranks.size > 1)
    except (OSError, Warning) as error:
        problem = str(error)
        raise
    finally:
        problem = ranks.from_first(problem)
    if problem:
        raise OSError(problem)
    return writer


class FileWriter(Writer):
    """Rank 0's writer. Once open it never raises: what cannot be written is kept, reported and tried again.

    With `at_once`, local tables get each sample as it comes: when a rank fails, the others may be killed.
    """

    def __init__(self, options: Options, start: Start, metadata: Metadata, *, at_once: bool) -> None:
        self._options, self._metadata, self._at_once = options, metadata, at_once
        folder, step, state, nearby = start
        folder = files.normalize(folder)
        with Attempt() as attempt:
            self._log = LogFiles(folder, options.name, step, state.get("log"), nearby, metadata)
        if attempt.error:  # It is not chained, as it may hold a URL with its password.
            raise OSError(
                f"Cannot write the gradient log in {folder}: {files.cause(attempt.error)}. "
                "Give a writable folder as `dirpath`."
            )
        self._retry_at = 0.0
        self._has_warned = False
        self._is_blocked = False
        self._workbook = Workbook(self._log, options)
        self._waiting_tensors: dict[int, Sequence[TensorPart]] = {}
        self._dropped_tensor_files = 0

    @property
    def is_full(self) -> bool:
        return self._log.unwritten_bytes > _EARLY_FLUSH_BYTES and not self._is_blocked

    @property
    def location(self) -> Location:
        return self._log.location

    @property
    def paths(self) -> str:
        workbook = self.last_workbook or self.location.path(".xlsx")
        rows = self.location.path(ROWS.suffix)
        if not self._options.excel:
            return rows
        return f"{workbook} and .csv" if workbook[:-5] == rows[:-4] else f"{workbook} and {rows}"

    def add(self, step: int, epoch: int, rows: Sequence[Rows]) -> None:
        for each in rows:
            self._log.add(step, epoch, each)
        with Attempt() as attempt:
            self._workbook.collect()
        self._complain(attempt.error)
        if self._at_once and not self._is_blocked:
            # The table of steps gets a row at every step, and on some mounts each write is an upload.
            for table in {each.table for each in rows} - {STEPS}:
                self._log.flush_table_if_cheap(table)

    def add_between_steps(self, step: int, epoch: int, scalars: Mapping[str, float]) -> None:
        self._log.add_between_steps(step, epoch, scalars)

    def save_tensors(self, step: int, parts: Sequence[TensorPart]) -> None:
        self._waiting_tensors[step] = parts
        with Attempt() as attempt:
            self._write_tensors()
        self._complain(attempt.error)
        while len(self._waiting_tensors) > 1 and _bytes(self._waiting_tensors) > _MOST_WAITING_TENSOR_BYTES:
            del self._waiting_tensors[min(self._waiting_tensors)]
            self._dropped_tensor_files += 1

    def save_incident(self, step: int, content: Mapping[str, Any]) -> None:
        path = self.location.tensor_path(step, files.INCIDENT_FOLDER)
        with Attempt() as attempt, files.replacing(path) as file:
            torch.save(content, file)
        if attempt.error:
            warn(f"Step {step} could not be saved in {self.location.folder}: {files.cause(attempt.error)}.")

    def flush(self, metadata: Metadata, *, workbook: bool | None = None) -> None:
        self._metadata = metadata
        start = time.monotonic()
        if start < self._retry_at and workbook is None:
            return
        attempt = self._write_log()
        spent = time.monotonic() - start
        if attempt.error and spent > _SLOW_FAILURE_SECONDS:
            self._retry_at = time.monotonic() + _PATIENCE * spent
        elif self._options.excel:
            with attempt:
                if workbook:
                    self._workbook.write(self._metadata, self.location.path(".xlsx"))
                elif workbook is None:
                    self._workbook.refresh(metadata)
        self._complain(attempt.error)

    def contents(self, metadata: Metadata | None = None) -> LogContents:
        return self._log.contents(metadata or self._metadata)

    def state(self) -> dict[str, Any]:
        return {"log": self._log.state()}

    def close(self, state: str, metadata: Metadata | None) -> None:
        self._metadata = replace(metadata or self._metadata, state=state)
        try:
            self._workbook.stop_helper()
            error = self._write_log().error
            if error:
                self._rescue(error, self._rescue_log)
            # The user's own checkpoint is yet to come, and a scheduler will not wait long for it.
            self.owes_workbook = self._options.excel and not self._workbook.is_quick(self._metadata)
            if self._options.excel and not self.owes_workbook:
                self._write_last_workbook()
            if self._log.dropped_rows:
                warn(f"{counted(self._log.dropped_rows, 'row')} could not be kept, and the log lacks them.")
            lost = self._missing_tensor_files
            if lost:
                warn(f"The saved tensors of {counted(lost, 'step')} could not be written, and are lost.")
        finally:
            self._waiting_tensors = {}
            self._log.close()

    def write_last_workbook(self) -> None:
        is_owed, self.owes_workbook = self.owes_workbook, False
        if is_owed and not self._log.is_taken_over:  # A resumed run writes its own.
            self._write_last_workbook()

    @property
    def _missing_tensor_files(self) -> int:
        return self._dropped_tensor_files + len(self._waiting_tensors)

    def _write_last_workbook(self) -> None:
        with Attempt() as attempt:
            self._workbook.write(self._metadata, self.location.path(".xlsx"))
            self.last_workbook = self.location.path(".xlsx")
        if attempt.error:
            self._rescue(attempt.error, self._rescue_workbook)

    def _write_tensors(self) -> None:
        for step, parts in list(self._waiting_tensors.items()):
            with files.replacing(self.location.tensor_path(step)) as file:
                torch.save(assemble(parts), file)
            del self._waiting_tensors[step]

    def _write_log(self) -> Attempt:
        """A file that is locked does not hold up the others."""
        with Attempt() as attempt:
            self._move_if_need_be()
        if attempt.error:
            self._is_blocked = True
            return attempt
        for table in self._log.tables:
            with attempt:
                self._log.flush_table(table)
        if self._is_blocked and not attempt.error:
            say(f"gradlog: the rows that were waiting are now in {self.location.path(ROWS.suffix)}")
        self._is_blocked = attempt.error is not None
        with attempt:
            self._write_tensors()
        self._metadata = replace(self._metadata, dropped_tensor_files=self._missing_tensor_files)
        with attempt:
            self._log.write_metadata(self._metadata)
        return attempt

    def _move_if_need_be(self) -> None:
        reason = self._log.reason_to_move()
        if reason is None:
            return
        dropped_before = self._log.dropped_rows
        self._workbook.stop_helper()  # The old files may be another run's now.
        self._log.move(self.location.folder, self._metadata)
        lost = self._log.dropped_rows - dropped_before
        outcome = (
            f"but {counted(lost, 'earlier row')} could not be recovered" if lost else "with all its rows"
        )
        warn(f"{reason} The log goes on in {self.location.path(ROWS.suffix)}, {outcome}.")

    def _complain(self, error: Exception | None) -> None:
        if error is None or self._has_warned:
            return
        self._has_warned = True
        may_be_open = isinstance(error, OSError) and error.errno == errno.EACCES
        advice = " If a file is open in Excel, close it." if may_be_open else ""
        warn(
            f"Cannot write the gradient log in {self.location.folder}: {files.cause(error)}.{advice} "
            f"Training goes on; up to {MAX_UNWRITTEN_BYTES >> 20} MB of rows are kept and written as soon as "
            "possible, at the end into a '-rescued' file if need be."
        )

    def _rescue(self, error: Exception, write_in: Callable[[str], str]) -> None:
        """At the end: write under a free name, in the first folder that takes it."""
        home = self.location.folder
        for folder in (home, *rescue_folders()):
            with Attempt():
                path = write_in(folder)
                warn(f"Could not finish writing the gradient log ({files.cause(error)}). See {path} instead.")
                return
        warn(
            f"Cannot write in {home} ({files.cause(error)}), nor in the current or the temporary folder. "
            "The rows are still in memory: save them with monitor.frame.to_csv(...)."
        )

    def _rescue_log(self, folder: str) -> str:
        self._log.move(folder, self._metadata)
        self._is_blocked = False
        self._write_log()  # For the saved tensors that are waiting.
        return self.location.path(ROWS.suffix)

    def _rescue_workbook(self, folder: str) -> str:
        taken = files.names_in(folder)
        names = (f"{stem}.xlsx" for stem in stems(rescue_name(self.location.stem)))
        path = files.join(folder, next(name for name in names if name not in taken))
        self._workbook.write(self._metadata, path)
        self.last_workbook = path
        return path


def _bytes(tensors: Mapping[int, Sequence[TensorPart]]) -> int:
    return sum(
        part.tensor.numel() * part.tensor.element_size() for parts in tensors.values() for part in parts
    )
