"""A session's way out to files and to the user. On ranks other than 0 it leads nowhere."""

import platform
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from typing import Any, NamedTuple

import torch

from .. import __version__
from ..diagnosis.doctor import Doctor
from ..journal import Journal
from ..notices import counted, listed, say, warn
from ..options import Options
from ..storage.run import Run
from ..storage.schema import Rows
from .patterns import describe
from .ranks import Ranks
from .saving import Piece, assemble
from .schedule import Schedule
from .targets import Targets

# A module that has not run in so many samples is reported. Routed ones may miss a few.
_SAMPLES_OF_PATIENCE = 5


class Start(NamedTuple):
    """Where and from what a run starts.

    Attributes:
        state: The state of the session that this one continues.
        nearby: More folders in which to look for that session's log.
    """

    folder: str
    step: int = 0
    state: Mapping[str, Any] | None = None
    nearby: Sequence[str] = ()


class Outlet:
    """Opening it is a collective: if rank 0 cannot write, every rank raises."""

    def __init__(
        self,
        options: Options,
        ranks: Ranks,
        start: Start,
        schedule: Schedule,
        doctor: Doctor,
        parameters: Callable[[], list[dict[str, Any]]],
    ) -> None:
        self._options, self._ranks, self._schedule, self._doctor = options, ranks, schedule, doctor
        self._parameters = parameters
        self._state = "running"
        self._selected, self._samples = "", 0
        self._has_reported_silent = self._has_saved = False
        self.journal: Journal | None = None
        problem = None
        try:
            if ranks.rank == 0:
                log_state = (start.state or {}).get("log")
                self.journal = Journal(
                    options, start.folder, self._describe, start.step, log_state, start.nearby
                )
        except Exception as error:
            problem = str(error)
            raise
        finally:
            problem = ranks.from_first(problem)
        if problem:
            raise OSError(problem)

    def greet(self, targets: Targets) -> None:
        if not self.journal:
            return
        for sentence in targets.idle:
            warn(sentence)
        what = f"{len(targets.indices):,} of {counted(len(targets.inventory.names), 'parameter tensor')}"
        what += f" and {counted(len(targets.modules), 'module')}" if targets.modules else ""
        every = "every step" if self._schedule.every == 1 else f"every {self._schedule.every:,} steps"
        say(f"gradlog: recording {what} {every} in {self.journal.paths}")
        self._selected = what

    def record(self, step: int, epoch: int, rows: Sequence[Rows], scalars: Mapping[str, float]) -> None:
        if self.journal and (rows or scalars):
            self.journal.record(step, epoch, rows, scalars)
            if self._ranks.size > 1:  # When another rank fails, this one may be killed outright.
                self.journal.write_through()

    def record_between_steps(self, step: int, epoch: int, scalars: Mapping[str, float]) -> None:
        if self.journal:
            self.journal.log.add_between_steps(step, epoch, scalars)

    def announce(self, step: int, rows: Sequence[Rows], scalars: Mapping[str, float]) -> None:
        if self.journal:
            self.journal.announce(step, rows, scalars)

    def save_tensors(self, step: int, pieces: list[Piece]) -> None:
        """A collective."""
        gathered = [piece for part in self._ranks.to_first(pieces) for piece in part]
        if self.journal and gathered:
            self._has_saved = True
            self.journal.save_tensors(step, lambda file: torch.save(assemble(gathered), file))

    def tell_findings(self) -> None:
        for finding in self._doctor.news():
            if self.journal:
                self.journal.flush(workbook=False)
                warn(f"[{finding.rule}] {finding.message}")

    def count_sample(self, targets: Targets, fired: Collection[str]) -> None:
        self._samples += 1
        if self._samples == _SAMPLES_OF_PATIENCE:
            self.report_silent(targets, fired)

    def report_silent(self, targets: Targets, fired: Collection[str]) -> None:
        """Say once what was asked for and has given nothing."""
        if self._has_reported_silent or not (self.journal and self._samples):
            return
        self._has_reported_silent = True
        if silent := [entry.name for entry in targets.modules if entry.name not in fired]:
            warn(
                f"{listed(silent)} did not run in {counted(self._samples, 'sampled step')}, so there are no "
                "rows for inputs and outputs there. A module is not seen if it is unused, scripted or called "
                "by a compiled function, if its .forward() is called directly, or if a fused operation does "
                "its work, as attention does for out_proj. If that is expected, add it to `exclude`."
            )
        if self._options.save_tensors and not self._has_saved:
            warn(
                f"`save_tensors` ({listed(map(describe, self._options.save_tensors))}) matches nothing "
                "that is recorded. It picks among the names that `include` selects, and the watched ones."
            )

    def flush(self, *, workbook: bool | None = None) -> None:
        if self.journal:
            self.journal.flush(workbook=workbook)

    def run(self) -> Run:
        return self.journal.run() if self.journal else Run()

    def state(self) -> dict[str, Any]:
        return {"log": self.journal.log.state()} if self.journal else {}

    def close(self, *, failed: bool) -> None:
        self._state = "failed" if failed else "finished"
        if not self.journal:
            return
        self.journal.close()
        # What is left must not keep the model alive.
        self._parameters = partial(list, self._parameters())
        for finding in self._doctor.news(finished=not failed):
            warn(f"[{finding.rule}] {finding.message}")
        findings = self._doctor.findings(finished=not failed)
        found = dict.fromkeys(f.rule + (" (a note)" if f.severity == "note" else "") for f in findings)
        verdict = f"found {', '.join(found)}" if found else "nothing found"
        say(
            f"gradlog: {counted(self._samples, 'sample')} of {self._selected}, {verdict}. "
            f"See {self.journal.paths}"
        )

    def _describe(self) -> dict[str, Any]:
        settings = self._options.as_json() | {
            "every_n_steps": self._schedule.every,
            "world_size": self._ranks.size,
        }
        findings = self._doctor.findings(finished=self._state == "finished")
        return {
            "state": self._state,
            "settings": settings,
            "versions": _versions(),
            "findings": [finding._asdict() for finding in findings],
            "checks": self._doctor.checks(),
            "parameters": self._parameters(),
        }


@cache
def _versions() -> dict[str, str]:
    versions = {
        "lightning-gradlog": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    with suppress(metadata.PackageNotFoundError):
        versions["lightning"] = metadata.version("lightning")
    return versions
