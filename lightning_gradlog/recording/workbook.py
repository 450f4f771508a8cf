"""Keeping the workbook current without holding up the training."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from ..notices import ProgressBar, say, warn
from ..options import Options
from ..report.workbook import write
from ..storage import files
from ..storage.log import LogFiles
from ..storage.metadata import Metadata, write_metadata
from ..storage.thinning import thinned_contents

# A workbook up to these sizes takes a few tenths of a second, and is written while training waits.
_QUICK_BYTES, _QUICK_TENSORS = 2 << 20, 500
# Unless the user has chosen how often to flush, a write is followed by a rest: at least so many seconds
# in this process, and so many times as long as it took.
_REST_SECONDS, _REST_FACTOR = 10, 10
# A larger share of the run's time is worth a remark, once it adds up to some seconds.
_COSTLY_SHARE, _COSTLY_SECONDS = 0.1, 3


class Workbook:
    """The workbook of a log that is being written. A large one is left to a helper process."""

    def __init__(self, log: LogFiles, options: Options) -> None:
        self._log, self._stats = log, options.stats
        self._follows_every_flush = options.flush_every_n_steps is not None
        self._owed: Metadata | None = None  # Of a flush that the workbook does not show yet.
        self._opened = self._rests_until = monotonic()
        self._seconds_spent = 0.0
        self._helper: subprocess.Popen[bytes] | None = None
        self._uploaded: tuple[int, int] | None = None
        self._has_told_of_cost = self._has_told_of_helper = False

    def is_quick(self, metadata: Metadata) -> bool:
        return self._log.size <= _QUICK_BYTES and len(metadata.parameters) <= _QUICK_TENSORS

    def refresh(self, metadata: Metadata) -> None:
        """After a flush: now, or as soon as the rest is over."""
        self._owed = metadata
        self.collect()

    def collect(self) -> None:
        """At any step: look after the helper, and catch up with the last flush."""
        if self._helper:
            self._check_on(self._helper)
        if self._owed is None or monotonic() < self._rests_until:
            return
        metadata, self._owed = self._owed, None
        if self.is_quick(metadata) or getattr(sys, "frozen", False):  # A frozen program cannot start Python.
            self._write_and_rest(metadata)
        else:
            self._ask_helper(metadata)

    def write(self, metadata: Metadata, path: str) -> None:
        """Now, however long it takes."""
        self.stop_helper()
        self._owed = None
        log = self._log
        with ProgressBar("gradlog: reading the log", "B", 2 * log.size) as bar:  # A large log is read twice.
            sources = [replace(source, on_block=bar.update) for source in log.sources()]
            contents = thinned_contents(sources, log.completed(metadata), log.location, len(self._stats))
        with files.replacing(path) as file:
            write.write_workbook(contents, file, self._stats)

    def stop_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.kill()
            helper.communicate()

    def _write_and_rest(self, metadata: Metadata) -> None:
        start = monotonic()
        try:
            self.write(metadata, self._log.location.path(".xlsx"))
        finally:
            seconds = monotonic() - start
            if self._follows_every_flush:
                self._count_cost(seconds)
            else:
                self._rests_until = monotonic() + max(_REST_SECONDS, _REST_FACTOR * seconds)

    def _count_cost(self, seconds: float) -> None:
        self._seconds_spent += seconds
        if self._has_told_of_cost or self._seconds_spent < _COSTLY_SECONDS:
            return
        share = self._seconds_spent / (monotonic() - self._opened)
        if share > _COSTLY_SHARE:
            self._has_told_of_cost = True
            say(
                f"gradlog: writing the workbook at every flush has taken {share:.0%} of the training's time. "
                "To save that, raise flush_every_n_steps or leave it out, or pass excel=False."
            )

    def _ask_helper(self, metadata: Metadata) -> None:
        """If it is busy, it writes once more when it is done."""
        if self._log.local_location != self._log.location:
            write_metadata(self._log.local_location, self._log.completed(metadata))
        self._helper = self._helper or self._start_helper()
        assert self._helper.stdin
        with suppress(OSError):  # It has just ended, which the next step will notice.
            self._helper.stdin.write(b".")

    def _start_helper(self) -> "subprocess.Popen[bytes]":
        local, location = self._log.local_location, self._log.location
        rest_factor = 0 if self._follows_every_flush else _REST_FACTOR
        arguments = [local.folder, local.stem, location.folder, location.stem, str(rest_factor), *self._stats]
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        return subprocess.Popen(
            [sys.executable, "-m", f"{write.__package__}.job", *arguments],
            cwd=Path(__file__).parents[2],  # `-m` imports from there, which must not be the user's folder.
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"},
            **_in_the_background(),
        )

    def _check_on(self, helper: "subprocess.Popen[bytes]") -> None:
        """A helper ends only if it fails. The last workbook, which is written here, will tell why."""
        if helper.poll() is None:
            self._upload_new_workbook()
            return
        helper.communicate()
        self._helper = None
        self._rests_until = monotonic() + _REST_SECONDS
        if not self._has_told_of_helper:
            self._has_told_of_helper = True
            warn(
                f"The helper process could not write {self._log.location.path('.xlsx')}, so that may lag "
                "until the run ends. If it is open in Excel, close it. The CSV file is not affected."
            )

    def _upload_new_workbook(self) -> None:
        """The helper writes only on this machine, as it lacks this process's credentials."""
        local, location = self._log.local_location, self._log.location
        if local == location or not os.path.exists(local.path(".xlsx")):
            return
        status = os.stat(local.path(".xlsx"))
        if self._uploaded != (status.st_mtime_ns, status.st_size):
            self._uploaded = status.st_mtime_ns, status.st_size
            files.upload(local.path(".xlsx"), location.path(".xlsx"))


def _in_the_background() -> dict[str, Any]:
    """Ctrl-C and a scheduler's signals are for the training. On POSIX the helper lowers its own priority."""
    if sys.platform == "win32":
        apart = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        return {"creationflags": apart | subprocess.BELOW_NORMAL_PRIORITY_CLASS}
    return {"start_new_session": True}
