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
from ..diagnosis.rule import CALM_STEPS, Sight
from ..notices import NonFiniteError
from ..options import Options
from ..schema import SCALARS, Finding, Records
from ..signals.evidence.leftovers import Leftovers
from ..signals.evidence.nan_origin import NanOrigin, is_about_nan
from ..signals.steps import Steps
from ..step.loop import Loop
from ..step.signal import Signal
from ..step.step import Step
from ..storage.contents import LogContents
from ..storage.metadata import Metadata
from ..tensors.pending import NamedNumbers
from ..version import __version__
from .gaps import GapWatch
from .measurer import Measurer
from .messages import Messages
from .routine import Routine
from .writer import Start, open_writer

_PATIENCE_SECONDS = 5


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
        self.routine, self._steps = Routine(loop, measurer.find(Leftovers)), measurer.find(Steps)
        self._last: Step | None = None  # Of those that were not routine.
        self._late: Step | None = None  # Until it is judged.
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

    def leave_routine(self) -> None:
        """The step that is under way takes the long way."""
        self.routine.room = 0
        self.routine.forget_step()
        self._judge_routine()

    def before_backward(self, loss: Tensor) -> None:
        self._measurer.before_backward(loss)
        self.log_loss(loss)

    def after_backward(self, *, may_step: bool) -> None:
        self._measurer.awake.tell(Signal.after_backward)
        if may_step and self._measurer.needs_gradients:
            self._measurer.read_gradients(self._diagnosis.wants_rows, is_scaled=True)

    def before_step(self, optimizer: int, epoch: int) -> None:
        self._conclude()
        self.after_step()
        self._has_stepped = True
        step = self._last = self._measurer.measure(optimizer, epoch, self._diagnosis.wants_rows)
        if step and step.is_late:
            step.start_transfer()
        try:
            self._judge_late()
        finally:
            self._late = step if step and step.is_late else None
        if step and not step.is_late:
            self._judge(step)
        self._awaiting_optimizer = step
        if not self.loop.optimizers():
            self._conclude()
        self._schedule.advance(optimizer)
        self._gaps.note_step(optimizer)
        self._warn_of_findings()
        if step and step.is_recorded:
            self._awaiting_update, self._last_recorded = step, (step.number, step.epoch)
            if not step.awaits_update:
                self.after_step()
        if self.loop.is_manual:  # This batch may hold another step.
            self._measurer.before_forward()

    @property
    def awaits_optimizer(self) -> bool:
        return self._awaiting_optimizer is not None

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
        self._judge_routine()
        self._measurer.end_batch()
        if self._schedule.take_flush():
            self._write_log()
        # What is logged after a recorded step is collected at the start of the next batch.
        if self._last and self._has_stepped and not self._last_recorded and self._measurer.allows_routine:
            self.routine.open(
                self._last, self._schedule.quiet_steps(CALM_STEPS), self._diagnosis.calm_below(0)
            )

    # Judging a step

    def catch_up(self) -> None:
        """Judge the steps that have waited. This runs no collective."""
        self._judge_routine()
        self._judge_late()
        self._warn_of_findings()

    def _judge_late(self) -> None:
        step, self._late = self._late, None
        if step:
            self._judge(step)
            self._write_judged()

    def _judge_routine(self, *, quietly: bool = False) -> None:
        for note, seen in self.routine.take(self._schedule.step):
            self._conclude()
            self._has_stepped = True
            self._schedule.take_check(0)
            self._schedule.advance(0)
            total = None if self._measurer.selection.others else seen.total_norm
            self.writer.add(seen.step, note.epoch, [self._steps.row(0, seen, note.lr, note.loss, total)])
            self._diagnosis.observe(0, seen)
            if not quietly:
                self._warn_of_findings()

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
            self._judge_the_rest(failed=True)
            if origin := self._measurer.find(NanOrigin).explain(error):
                self._diagnosis.observe_crash(self._schedule.step, self._measurer.batch, origin)

    def close(self, *, failed: bool, stopped_by: str | None = None) -> None:
        """Runs no collective. After a failure, it is not known whether the last update happened."""
        metadata = self._awaiting_update = None
        try:
            self._conclude()
            self.routine.room = 0
            self._judge_the_rest(failed=failed)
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

    def _judge_the_rest(self, *, failed: bool) -> None:
        """After a failure, the device may have failed too, or wait for a rank that has left."""
        self._judge_routine(quietly=True)
        with suppress(Exception) if failed else nullcontext():
            if self._late and (not failed or self._late.arrives_within(_PATIENCE_SECONDS)):
                self._judge_late()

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
