"""One training run being recorded. The callback and the plain recorder both report their events to it."""

import platform
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..diagnosis.diagnosis import Diagnosis
from ..diagnosis.evidence import Batches
from ..diagnosis.rule import Sight
from ..notices import NonFiniteError
from ..options import Options
from ..schema import SCALARS, Finding, Records
from ..signals.evidence.nan_origin import NanOrigin, is_about_nan
from ..step.loop import Loop
from ..step.reading import Reading
from ..step.signal import Signal
from ..step.step import Step
from ..storage.contents import LogContents
from ..storage.metadata import Metadata
from ..tensors.pending import NamedNumbers
from ..version import __version__
from .backlog import Backlog
from .gaps import GapWatch
from .measurer import Measurer
from .messages import Messages
from .writer import Start, open_writer


class Session:
    """A run that is being recorded. For each step it has the work measured, judged and written."""

    def __init__(self, options: Options, loop: Loop, start: Start) -> None:
        self._options, self.loop, self.ranks = options, loop, loop.ranks
        self._measurer = measurer = Measurer(options, loop, start.step, start.state)
        self._schedule = measurer.schedule
        sight = Sight(
            every_step=measurer.sees_every_step,
            optimizers=bool(loop.optimizers()),
            several_ranks=self.ranks.size > 1,
            has_rivals=len(measurer.selection.by_optimizer) > 1,
            is_clipped=loop.is_clipped,
            could_replay=loop.replay is not None and options.on_nonfinite != "raise",
        )
        self._diagnosis = Diagnosis(sight, start.state.get("doctor"), start.step, options.ignore)
        self._gaps = GapWatch()
        # With several ranks, a row that waits is lost if another rank fails.
        self._backlog = Backlog(self._diagnosis.calm_below, in_batches=self.ranks.size == 1)
        self._judged: Step | None = None  # Until its last rows are written.
        self._awaiting_optimizer: Step | None = None
        self._awaiting_update: Step | None = None
        self._last_recorded: tuple[int, int] | None = None  # In this batch, with its epoch.
        self._has_stepped = False
        self.farewell: Callable[[str | None], None] | None = None  # For the listener, with the last workbook.
        self._messages = Messages(options, measurer.selection, is_rank_zero=self.ranks.rank == 0)
        self.writer = open_writer(options, self.ranks, start, self._metadata())
        self._messages.greet(loop.every_n_steps, self.writer.paths)

    # The events of a step, in their order

    def start_window(self) -> None:
        """The micro-batches so far belong to no coming step."""
        self._measurer.start_window()

    def start_batch(self, steps_done: int | None = None, batch: Batches | None = None) -> None:
        """A loop that can take steps past us says how many there have been."""
        if steps_done is not None:
            self._schedule.step = steps_done
        self._last_recorded, self._has_stepped, self._measurer.batch = None, False, batch
        if self.loop.is_manual:  # Otherwise no step gets past us.
            self._look_for_gaps()
        self._measurer.before_forward()

    def before_backward(self, loss: Tensor) -> None:
        self._measurer.before_backward(loss)
        self.log_loss(loss)

    def after_backward(self, *, may_step: bool) -> None:
        self._measurer.awake.tell(Signal.after_backward)
        if may_step and self._measurer.needs_gradients:
            self._measurer.read_gradients(self._wants_rows, is_scaled=True)

    def before_step(self, optimizer: int, epoch: int) -> None:
        self._conclude()
        self.after_step()
        self._has_stepped = True
        step = self._measurer.measure(optimizer, epoch, self._wants_rows)
        is_waiting = step is None or self._backlog.keep(step)
        if step and not is_waiting:
            self.catch_up()
            self._judge(step)
        self._awaiting_optimizer = step if step and (step.is_checked or not is_waiting) else None
        if not self.loop.optimizers():
            self._conclude()
        self._schedule.advance(optimizer)
        self._gaps.note_step(optimizer)
        if not is_waiting:
            self._warn_of_findings()
        elif step and step.is_late:
            self.catch_up(without_waiting=True)
        if step and step.is_recorded:
            self._awaiting_update, self._last_recorded = step, (step.number, step.epoch)
            if not step.awaits_update:
                self.after_step()
        if self.loop.is_manual:  # This batch may hold another step.
            self._measurer.before_forward()

    def before_apply(self, optimizer: Optimizer) -> None:
        """This optimizer has its final gradients, and has yet to use them."""
        if (step := self._awaiting_optimizer) and list(self.loop.stepping(step.optimizer)) == [optimizer]:
            # A fused optimizer divides the loss scale out by itself.
            scale = getattr(optimizer, "grad_scale", None)
            self._measurer.everyone.tell(Signal.with_applied_gradients, step, 1.0 if scale is None else scale)
            if step is self._judged:
                step.finish()
        self._conclude()

    def pass_over_step(self, optimizer: int) -> None:
        """The user has caught a `NonFiniteError` and goes on. That step has rows, and keeps its number."""
        self._schedule.advance(optimizer)

    def after_step(self) -> None:
        step, self._awaiting_update = self._awaiting_update, None
        if step:
            self._measurer.everyone.tell(Signal.after_update, step)
            step.finish()
            self._write(step)
            if step.tensor_parts:
                self.writer.save_tensors(step.number, step.tensor_parts)
                step.tensor_parts = []

    def end_batch(self) -> None:
        """Also for a batch that was cut short, before whatever follows it."""
        if not self.loop.is_plain:  # There, the optimizer is yet to come.
            self._conclude()
        self._measurer.end_batch()
        if self._schedule.take_flush():
            self.catch_up(without_waiting=True)
            self._write_log()

    # Judging a step

    def catch_up(self, *, without_waiting: bool = False, quietly: bool = False) -> None:
        """Judge the steps that have waited. This runs no collective."""
        for step in self._backlog.take(without_waiting=without_waiting):
            self._judge(step)
            self._write_judged()
            if not quietly:
                self._warn_of_findings()

    def _wants_rows(self, reading: Reading, optimizer: int) -> bool:
        if self._backlog.is_calm(reading, optimizer):
            return False
        self.catch_up()
        seen = reading.observation(optimizer, self._schedule.step, reading.selection.trainable(optimizer))
        return self._diagnosis.wants_rows(optimizer, seen)

    def _judge(self, step: Step) -> None:
        """Wait for a step's numbers, write its rows and show it to the rules. This needs only the step."""
        step.finish()
        self._judged = step
        if not (step.had_backward or step.is_empty) and step.gradients.applied.any():
            self.loop.on_bare_step()
        if step.is_recorded:
            self._messages.announce(step, self._measurer.everyone.signals)
            self._write(step)
            is_fatal = self._options.on_nonfinite == "raise" and step.gradients.is_spoiled
            if is_fatal or self._diagnosis.wants_rows(step.optimizer, step.gradients):
                self._measurer.everyone.tell(Signal.examine, step)
        if step.is_empty and not self.loop.is_manual:
            self._diagnosis.observe_empty(step.optimizer, step.number)
        trouble = None if step.is_empty else self._diagnosis.observe(step.optimizer, step.observation())
        if trouble and self._options.on_nonfinite == "raise":
            self._diagnosis.news()
            self._conclude()
            self._write_log()
            raise NonFiniteError(trouble)

    def _conclude(self) -> None:
        self._awaiting_optimizer = None
        if self._judged:
            self._write_judged()

    def _write_judged(self) -> None:
        step, self._judged = self._judged, None
        if step:
            self._measurer.everyone.tell(Signal.conclude, step)
            self._write(step)

    # What the loop logs

    def log_batches(self, batches: Batches) -> None:
        """For a loop that tells only at the step which batches it had."""
        self._measurer.batch = batches

    def log_loss(self, loss: Tensor | float) -> None:
        self._measurer.add_loss(loss)

    def log(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Keep scalars for the coming step, in case it is recorded."""
        self._measurer.add_scalars(scalars)

    def log_after_step(self, scalars: Mapping[str, Tensor | float]) -> None:
        """What is logged late in a batch belongs to that batch's step, if it had one."""
        if scalars and self._last_recorded:
            self.writer.add(
                *self._last_recorded, [Records(SCALARS, list(NamedNumbers(scalars).by_name().items()))]
            )
        elif not self._has_stepped:
            self.log(scalars)

    def log_between_steps(self, step: int, epoch: int, scalars: Mapping[str, Tensor | float]) -> None:
        self.writer.add_between_steps(step, epoch, NamedNumbers(scalars).by_name())

    # The log

    def flush(self, *, workbook: bool | None = None) -> None:
        self.catch_up()
        self._write_log(workbook=workbook)

    def contents(self) -> LogContents:
        return self.writer.contents(self._metadata())

    def findings(self) -> list[Finding]:
        """The ignored ones too."""
        return self._diagnosis.findings() + self._diagnosis.findings(ignored=True)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. Builtins only, since anything else would stop it from loading."""
        return self._measurer.state() | {"doctor": self._diagnosis.state()} | self.writer.state()

    def explain_crash(self, error: BaseException) -> None:
        """Distributions and some libraries raise on NaN within the forward, before there is any gradient."""
        if self.ranks.size == 1 and is_about_nan(error):
            self.catch_up(quietly=True)
            signal = next(each for each in self._measurer.everyone.signals if isinstance(each, NanOrigin))
            if origin := signal.explain(error):
                self._diagnosis.observe_crash(self._schedule.step, self._measurer.batch, origin)

    def close(self, *, failed: bool, stopped_by: str | None = None) -> None:
        """Runs no collective. After a failure, it is not known whether the last update happened."""
        metadata = self._awaiting_update = None
        try:
            self._conclude()
            with suppress(Exception) if failed else nullcontext():  # The device may have failed.
                if failed:
                    self._backlog.drop_if_stuck()
                self.catch_up(quietly=True)
            self._measurer.close()
            metadata = replace(self._metadata(finished=not failed), stopped_by=stopped_by)
            if not failed:
                self._messages.report_silence(self._measurer.everyone.signals)
        finally:
            self.writer.close("failed" if failed else "finished", metadata)
        self.farewell = partial(self.loop.listener.close, self._schedule.step, metadata.findings)
        self._messages.warn_of(self._diagnosis.news(finished=not failed))
        self._messages.sum_up(self._measurer.selection, metadata, failed, self.writer.paths)

    # Small parts

    def _look_for_gaps(self) -> None:
        for optimizer, gap in self._gaps.before_batch(self._measurer.selection, self._schedule.step):
            self.catch_up()
            self._diagnosis.observe_gap(optimizer, gap)
            self._warn_of_findings()

    def _write(self, step: Step) -> None:
        rows = step.take_rows()
        self.writer.add(step.number, step.epoch, rows)
        if self.writer.is_full:
            self._write_log(workbook=False)
        if step.is_recorded:
            self.loop.listener.take_rows(step.number, rows)

    def _write_log(self, *, workbook: bool | None = None) -> None:
        self.writer.flush(self._metadata(), workbook=workbook)

    def _warn_of_findings(self) -> None:
        if news := self._diagnosis.news():
            self._write_log(workbook=False)
            self.loop.listener.take_findings(self._schedule.step, self._diagnosis.findings())
            self._messages.warn_of(news)

    def _metadata(self, *, finished: bool = False) -> Metadata:
        given = {"every_n_steps": self.loop.every_n_steps, "world_size": self.ranks.size}
        return Metadata(
            state="running",
            settings=self._options.as_json() | given | self.loop.identity,
            versions=_versions(),
            hyperparameters=self.loop.hyperparameters,
            steps=self._schedule.step,
            findings=self._diagnosis.findings(finished=finished),
            ignored=self._diagnosis.findings(finished=finished, ignored=True),
            selected=self._measurer.selection.count(),
            checks=self._diagnosis.checks(),
            **{
                key: value
                for signal in self._measurer.everyone.signals
                for key, value in signal.metadata().items()
            },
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
