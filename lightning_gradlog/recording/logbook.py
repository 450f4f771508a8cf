"""All that leaves a run: its rows and findings for the files, the console and the loop's listener."""

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from ..diagnosis.rule import Setup
from ..options import Options
from ..schema import STEPS, Records
from ..step.loop import Loop
from ..step.step import Step
from ..storage.contents import LogContents
from ..storage.metadata import Metadata
from ..version import __version__
from .judge import Judge
from .measurer import Measurer
from .messages import Messages
from .writer import Start, Writer, open_writer


class Logbook:
    """It takes what the judge has made of each step to the writer and the user.

    Attributes:
        writer: Does nothing until `open`.
        close_listener: After `close`, tells the listener of the end. It takes the last workbook.
    """

    def __init__(self, options: Options, loop: Loop, start: Start, measurer: Measurer) -> None:
        self._options, self._loop, self._start, self._measurer = options, loop, start, measurer
        self.judge = Judge(loop, self._setup(), options.ignore, start, self.write)
        self.messages = Messages(options, measurer.selection, is_rank_zero=loop.ranks.rank == 0)
        self.writer = Writer()
        self.is_open = False
        self.close_listener: Callable[[str | None], None] | None = None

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

    def catch_up(self, *, may_wait: bool = True) -> None:
        """Judge the steps that have waited, and warn of what is new. This runs no collective."""
        self.judge.drain(may_wait=may_wait)
        news = self.judge.take_news()
        if news:
            self.flush(workbook=False)
            self._loop.listener.take_findings(self._measurer.schedule.step, self.judge.diagnosis.findings())
            self.messages.warn_of(news)

    def flush(self, *, workbook: bool | None = None) -> None:
        self.writer.flush(self._metadata(), workbook=workbook)

    def contents(self) -> LogContents:
        return self.writer.contents(self._metadata())

    def state(self) -> dict[str, Any]:
        return self.judge.state() | self.writer.state()

    def close(self, *, failed: bool, stopped_by: str | None) -> None:
        """The rows are written whatever else fails."""
        metadata = None
        try:
            self.judge.finish(failed=failed)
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
            self.messages.warn_of(self.judge.take_news(finished=not failed))
            self.messages.sum_up(self._measurer.selection, metadata, failed, self.writer.paths)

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
        loop, measurer, diagnosis = self._loop, self._measurer, self.judge.diagnosis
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
            tallies=self.judge.step_table.copy().tallies,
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
