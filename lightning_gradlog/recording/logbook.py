"""The half of a run that needs only numbers: it has each step judged, written and told of."""

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NoReturn

import torch

from ..diagnosis.diagnosis import Diagnosis
from ..diagnosis.evidence import EmptyStep
from ..diagnosis.old_checkpoints import diagnosis_state_in
from ..diagnosis.rule import Setup
from ..notices import NonFiniteError
from ..options import Options
from ..schema import STEPS, Finding, Records
from ..step.loop import Loop
from ..step.step import Step
from ..storage.contents import LogContents
from ..storage.metadata import Metadata
from ..version import __version__
from .measurer import Measurer
from .messages import Messages
from .step_queue import StepQueue
from .step_table import StepTable
from .writer import Start, Writer, open_writer


class Logbook:
    """It takes each step from the queue to the writer and the rules, and their findings to the user.

    Attributes:
        writer: Does nothing until `open`.
        close_listener: After `close`, tells the listener of the end. It takes the last workbook.
    """

    def __init__(self, options: Options, loop: Loop, start: Start, measurer: Measurer) -> None:
        self._options, self._loop, self._start, self._measurer = options, loop, start, measurer
        self.queue = StepQueue()
        self.diagnosis = Diagnosis(self._setup(), diagnosis_state_in(start.state), start.step, options.ignore)
        as_of_release_0_2 = start.state.get("signals", {}).get("Steps", [])
        tallies = start.state.get("tallies") or as_of_release_0_2
        self._step_table = StepTable(loop.max_norm if loop.clips_as_told else None, tallies)
        self.messages = Messages(options, measurer.selection, is_rank_zero=loop.ranks.rank == 0)
        self.writer = Writer()
        self.is_open = False
        self.close_listener: Callable[[str | None], None] | None = None
        self._news: list[Finding] = []  # Each warning as it was when it came up, until the user is told.
        self._trouble: str | None = None  # A description of the last step, if it had NaN.

    def open(self) -> None:
        """A collective, which raises on all ranks."""
        self.writer = open_writer(self._options, self._loop.ranks, self._start, self._metadata())
        self.is_open = True
        for step, epoch, *row in self._start.state.get("waiting_steps", ()):
            if step < self._start.step:
                self.writer.add(step, epoch, [Records(STEPS, [row])])
        self.messages.greet(self._loop.every_n_steps, self.writer.paths)

    def write(self, step: Step) -> None:
        """The rows that the step has gained since it was last here."""
        rows = step.take_rows()
        self.writer.add(step.number, step.epoch, rows)
        if step.is_recorded:
            self._loop.listener.take_rows(step.number, rows)
        if self.writer.is_full:
            self.flush(workbook=False)

    def judge(self, *, may_wait: bool = True) -> None:
        """The steps that have waited, in their order. This runs no collective."""
        for step in iter(partial(self.queue.first, may_wait=may_wait), None):
            try:
                step.collect()
                step.rows.append(self._step_table.add(step))
                self.write(step)
            finally:
                self.queue.steps.popleft()
            if not step.is_empty:
                if not step.had_backward and step.observation.applied.any():
                    self._loop.on_step_without_backward()
                self._trouble = self.diagnosis.observe(step.optimizer, step.observation)
            elif not self._loop.is_manual:
                self.diagnosis.observe_event(step.optimizer, EmptyStep(step.number))
            self._news += self.diagnosis.news()

    def judge_after_failure(self) -> None:
        """A second failure must not keep the findings so far from the log."""
        with suppress(Exception):
            self.judge(may_wait=False)
            self.queue.drop_newest_unless_it_arrives()
            self.judge()

    def catch_up(self, *, may_wait: bool = True) -> None:
        """Judge, and warn of what is new."""
        self.judge(may_wait=may_wait)
        news = self._take_news()
        if news:
            self.flush(workbook=False)
            self._loop.listener.take_findings(self._measurer.schedule.step, self.diagnosis.findings())
            self.messages.warn_of(news)

    def refuse_last_step(self) -> NoReturn:
        """It has NaN. The log is brought up to date first."""
        self.judge()
        news = self._take_news()
        self.flush()
        self.messages.warn_of(finding for finding in news if finding.rule != "nonfinite")
        raise NonFiniteError(self._trouble)

    def flush(self, *, workbook: bool | None = None) -> None:
        self.writer.flush(self._metadata(), workbook=workbook)

    def contents(self) -> LogContents:
        return self.writer.contents(self._metadata())

    def state(self) -> dict[str, Any]:
        """A signal handler may ask while steps wait. Their rows then go into the checkpoint."""
        table = self._step_table.copy()
        waiting = [[step.number, step.epoch, *table.add(step).values[0]] for step in list(self.queue.steps)]
        own = {"diagnosis": self.diagnosis.state(), "tallies": table.state(), "waiting_steps": waiting}
        return own | self.writer.state()

    def close(self, *, failed: bool, stopped_by: str | None) -> None:
        """The rows are written whatever else fails."""
        metadata = None
        try:
            if failed:
                self.judge_after_failure()
            else:
                self.judge()
            self._measurer.stop()
            metadata = replace(self._metadata(finished=not failed), stopped_by=stopped_by)
            if not failed:
                self.messages.report_silence(self._measurer.signals)
        finally:
            self.writer.close("failed" if failed else "finished", metadata)
        self.close_listener = partial(
            self._loop.listener.close, self._measurer.schedule.step, metadata.findings
        )
        if self.is_open:
            self.messages.warn_of(self._take_news(finished=not failed))
            self.messages.sum_up(self._measurer.selection, metadata, failed, self.writer.paths)

    def _take_news(self, *, finished: bool = False) -> list[Finding]:
        news, self._news = self._news + self.diagnosis.news(finished=finished), []
        return news

    def _setup(self) -> Setup:
        options, loop, selection = self._options, self._loop, self._measurer.selection
        return Setup(
            front_end=loop.front_end,
            every_step=self._measurer.sees_every_step,
            optimizers=bool(loop.optimizers()),
            several_ranks=loop.ranks.size > 1,
            has_rivals=len(selection.by_optimizer) > 1,
            is_clipped=loop.is_clipped,
            could_replay=loop.replay is not None and options.on_nonfinite == "warn",
            could_capture=not (options.capture or selection.inventory.is_under_sharding),
            skips_nonfinite=options.on_nonfinite == "skip",
        )

    def _metadata(self, *, finished: bool = False) -> Metadata:
        loop, measurer, diagnosis = self._loop, self._measurer, self.diagnosis
        in_effect = {
            "every_n_steps": loop.every_n_steps,
            "flush_every_n_steps": self._options.flush_interval,
            "world_size": loop.ranks.size,
        }
        from_signals: dict[str, Any] = {}
        for signal in measurer.signals:
            from_signals |= signal.metadata()
        return Metadata(
            state="running",
            settings=self._options.as_json() | in_effect | loop.identity,
            versions=_versions(),
            steps=measurer.schedule.step - loop.first_step,
            findings=diagnosis.findings(finished=finished),
            ignored=diagnosis.findings(finished=finished, ignored=True),
            selected=measurer.selection.count(),
            checks=diagnosis.checks(),
            tallies=self._step_table.copy().tallies,
            **from_signals,
        )


@cache
def _versions() -> dict[str, str]:
    versions = {
        "lightning-gradlog": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    with suppress(PackageNotFoundError):
        versions["lightning"] = version("lightning")
    return versions
