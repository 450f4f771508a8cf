"""The files of a log that is being written."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO

from ..notices import LogError, warn
from ..schema import FORMAT_VERSION, ROWS, SCALARS, TABLES, Records, Rows, Table
from . import files, resume
from .appending import AppendFile, KnownRows
from .claims import Claim, free_locations
from .contents import LogContents
from .files import Location
from .metadata import Metadata, Segment, encoded, peek_metadata, write_metadata
from .mirror import Mirror
from .reader import has_table
from .tables import TableSource, step_of


@contextmanager
def _undone_on_failure(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise


class LogFiles:
    """A log's tables and JSON file, at a location that this run has claimed.

    On a full disk, the log starts without files. Its rows wait until `move` finds room for them.

    Args:
        folder: Where the log goes.
        name: The stem of its files, unless that is taken.
        step: The step that training starts from.
        state: The `state()` of the log that this one continues.
        nearby: More folders in which to look for that log, in case it has been moved.
        metadata: What the JSON file starts with.
    """

    def __init__(
        self,
        folder: str,
        name: str,
        step: int,
        state: Mapping[str, Any] | None,
        nearby: Iterable[str],
        metadata: Metadata,
    ) -> None:
        state = state or {}
        self._started = self._last_write = time.time()
        self._longest_pause = 0.0
        self._last_step: int = state.get("last_step", -1)
        self._dropped_before: int = state.get("dropped_rows", 0)
        self._known: Mapping[str, KnownRows] = state.get("known", {})
        before = state["scalars"] if state.get("scalars_step") == step else []
        self._scalars_step, self._scalars = step, set(before)
        self._lineage: list[Segment] = [*state.get("lineage", []), resume.new_segment(step, before)]
        self._files = {table: AppendFile(table) for table in (ROWS, SCALARS)}
        self._mirror: Mirror | None = None

        old = self._find_old(state, [folder, *nearby]) if state else None
        if old and self._continue(*old, folder, name, metadata):
            return
        try:
            self._go_on_at(Claim.new(folder, name, self._writer), metadata)
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            self._claim = Claim(next(free_locations(folder, name)), self._writer)

    @property
    def location(self) -> Location:
        return self._claim.location

    @property
    def local_location(self) -> Location:
        """Where the tables grow: in the log itself, or in its mirror."""
        return self._mirror.location if self._mirror else self.location

    @property
    def tables(self) -> list[Table]:
        return list(self._files)

    @property
    def is_taken_over(self) -> bool:
        return self._claim.is_lost()

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files.values())

    @property
    def unwritten_bytes(self) -> int:
        return sum(file.unwritten_bytes for file in self._files.values())

    @property
    def dropped_rows(self) -> int:
        return self._dropped_before + sum(file.dropped for file in self._files.values())

    # Writing

    def add(self, step: int, epoch: int, rows: Rows) -> None:
        if rows.table is ROWS:
            self._last_step = step
        if rows.table not in self._files:
            self._files = self._files | {rows.table: AppendFile(rows.table)}
            with suppress(OSError):  # A flush tries again, and tells why it cannot.
                self._make_new_files()
        self._files[rows.table].add(rows.lines(step, epoch))

    def add_between_steps(self, step: int, epoch: int, scalars: Mapping[str, float]) -> None:
        """Scalars from before `step`, which a resume at that step keeps, and so must not get again."""
        if step != self._scalars_step:
            self._scalars_step, self._scalars = step, set()
        new = [item for item in scalars.items() if item[0] not in self._scalars]
        self.add(step, epoch, Records(SCALARS, new))
        self._scalars.update(scalars)

    def reason_to_move(self) -> str | None:
        """Why the log cannot go on in its files, as a sentence. Ask this before each flush."""
        if self.is_taken_over:
            return f"Another run has taken over {self.location.path(ROWS.suffix)}."
        if self._files[ROWS].path is None:
            return "The disk was full when the run started."
        self._make_new_files()
        for table, file in self._files.items():
            path = self.local_location.path(table.suffix)
            if not os.path.isfile(path):
                return f"{path} has vanished."
            if file.path != path or not file.is_intact():
                return f"{path} was changed by another program, and is left as it is."
        return None

    def flush_table(self, table: Table) -> None:
        self._files[table].flush()
        if self._mirror:
            self._mirror.publish(table.suffix)

    def flush_table_if_cheap(self, table: Table) -> None:
        """Between flushes. Whatever stands in the way is left to the next."""
        with suppress(OSError):
            if not self._mirror and self._files[table].is_intact():
                self._files[table].flush()

    def write_metadata(self, metadata: Metadata) -> None:
        now = time.time()
        self._longest_pause = max(self._longest_pause, now - self._last_write)
        self._last_write = now
        write_metadata(self.location, self.completed(metadata))

    def move(self, folder: str, metadata: Metadata) -> None:
        """Go on under a free name, with all rows so far. If that fails, nothing is left there."""
        left = self._claim
        old = left.location
        suffixes = [".json", *(table.suffix for table in TABLES)]
        if folder == old.folder and not any(files.exists(old.path(suffix)) for suffix in suffixes):
            left.lock.release()
            if left.take():
                self._go_on_at(left, metadata)
                return
        self._go_on_at(Claim.new(folder, resume.rescue_name(old.stem), self._writer), metadata)
        left.lock.release()
        with files.Attempt():  # The rows matter more, and the old folder may be out of reach.
            for kind in files.STEP_FOLDERS:
                for step in old.tensor_steps(kind):
                    files.copy(old.tensor_path(step, kind), self.location.tensor_path(step, kind))
            last = peek_metadata(old.path(".json"))
            if last.writer == self._writer:
                reason = f"The log went on in {self.location.path(ROWS.suffix)}"
                write_metadata(old, replace(last, state="failed", stopped_by=reason))

    def close(self) -> None:
        self._claim.lock.release()
        for file in self._files.values():
            file.close()

    # Reading

    def contents(self, metadata: Metadata) -> LogContents:
        """Everything logged so far, written or not."""
        tables = {source.table: source.read() for source in self.sources()}
        return LogContents(tables, self.completed(metadata), self.location)

    def sources(self) -> list[TableSource]:
        return [file.source() for file in self._files.values()]

    def completed(self, metadata: Metadata, claim: Claim | None = None) -> Metadata:
        """With what only the files know. `claim` is for a location that the log is about to go on at."""
        return replace(
            metadata,
            gradlog_format=FORMAT_VERSION,
            writer=self._writer,
            started=self._started,
            updated=time.time(),
            longest_pause=self._longest_pause,
            locked_at=(claim or self._claim).lock.place,
            dropped_rows=self.dropped_rows,
            lineage=self._lineage,
            last_lines={table.suffix: file.last_line for table, file in self._files.items()},
        )

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs in order to continue this log. Builtins only."""
        return {
            "folder": self.location.folder,
            "stem": self.location.stem,
            "lineage": list(self._lineage),
            "last_step": self._last_step,
            "scalars_step": self._scalars_step,
            "scalars": sorted(self._scalars),
            "dropped_rows": self.dropped_rows,
            "known": {table.suffix: file.known() for table, file in self._files.items()},
        }

    # Settling at a location

    @property
    def _writer(self) -> str:
        return self._lineage[-1]["id"]

    def _go_on_at(self, claim: Claim, metadata: Metadata) -> None:
        """Copy the tables to a location that has just been claimed."""
        with _undone_on_failure(claim.give_up):
            self._settle(claim, metadata, self.tables, lambda table, draft: self._files[table].copy_to(draft))

    def _settle(
        self, claim: Claim, metadata: Metadata, tables: list[Table], fill: Callable[[Table, BinaryIO], None]
    ) -> None:
        """Write the log's files and go on in them. None is replaced until all are drafted."""
        mirror = Mirror.if_needed(claim.location)
        local = mirror.location if mirror else claim.location
        with files.replacing(claim.location.path(".json")) as json_draft:
            json_draft.write(encoded(self.completed(metadata, claim)))
            json_draft.flush()
            with ExitStack() as drafts:
                for table in tables:
                    draft = drafts.enter_context(files.replacing(local.path(table.suffix)))
                    fill(table, draft)
                    draft.flush()  # A full disk must show before any file is replaced.
            if mirror:
                for table in tables:
                    mirror.publish(table.suffix)
        self._claim, self._mirror = claim, mirror
        self._files = {table: self._files.get(table) or AppendFile(table) for table in tables}
        for table, file in self._files.items():
            file.adopt(local.path(table.suffix))

    def _make_new_files(self) -> None:
        """For tables that have got their first row, as long as the log has its other files."""
        for table, file in self._files.items():
            path = self.local_location.path(table.suffix)
            if file.path is None and self._files[ROWS].is_intact() and not os.path.exists(path):
                with files.replacing(path) as draft:
                    file.copy_to(draft)
                file.adopt(path)

    # Resuming

    def _find_old(self, state: Mapping[str, Any], folders: list[str]) -> tuple[Location, Metadata] | None:
        saved = Location(files.keep_credentials(state["folder"], are_current=False), state["stem"])
        try:
            old = resume.find_log(saved, state["lineage"], folders)
        except (LogError, OSError) as error:
            self._warn_of_lost_history(saved, error)
            return None
        if old is None:
            warn(
                f"The log of this checkpoint, {saved.path(ROWS.suffix)}, is gone, so the new log starts at "
                f"step {self._lineage[-1]['start']}. To keep the history, put its files in {folders[0]}."
            )
        return old

    def _continue(self, old: Location, history: Metadata, folder: str, name: str, metadata: Metadata) -> bool:
        """Go on in the old log, or else in a copy of it. False if neither can be done."""
        claim, obstacle = Claim(old, self._writer), None
        if old.folder == folder and claim.lock.acquire():
            try:
                with _undone_on_failure(claim.lock.release):
                    self._carry_over(old, history, claim, metadata)
                return True
            except (LogError, OSError) as error:
                obstacle = error
        try:
            claim = Claim.new(folder, name, self._writer)
            with _undone_on_failure(claim.give_up):
                self._carry_over(old, history, claim, metadata)
        except (LogError, OSError) as error:
            self._warn_of_lost_history(old, error)
            return False
        if obstacle:
            copy = self.location.path(ROWS.suffix)
            warn(f"Cannot go on in the old log ({files.cause(obstacle)}), so its copy is {copy}.")
        return True

    def _carry_over(self, old: Location, history: Metadata, claim: Claim, metadata: Metadata) -> None:
        carrier = resume.Carrier(old, history, claim.location, self._lineage, self._known)
        tables = [table for table in TABLES if table in self._files or has_table(old, table)]
        self._settle(claim, metadata, tables, carrier.carry_table)
        for kind in files.STEP_FOLDERS:
            try:
                carrier.carry_tensors(kind)
            except OSError as error:
                warn(f"Some saved tensors stay behind in {old.path(kind)}: {files.cause(error)}.")
        last_step = step_of(self._files[ROWS].last_line.encode())
        if last_step < self._last_step < self._lineage[-1]["start"]:
            warn(
                f"{old.path(ROWS.suffix)} lacks the rows from step {last_step + 1} to step "
                f"{self._last_step}, which came before this checkpoint. The log goes on with a gap there."
            )

    def _warn_of_lost_history(self, old: Location, error: Exception) -> None:
        warn(
            f"Cannot continue the log of this checkpoint: {files.cause(error)}. {old.path(ROWS.suffix)} is "
            f"left as it is, and a new log starts at step {self._lineage[-1]['start']}."
        )
