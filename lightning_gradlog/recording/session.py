"""One training run being recorded. The callback and the plain recorder both report their events to it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..diagnosis.evidence import Batches
from ..diagnosis.rule import CALM_STEPS
from ..options import Options
from ..schema import SCALARS, Finding, Records
from ..signals.evidence.nan_origin import NanOrigin, is_about_nan
from ..step.loop import Loop
from ..step.signal import Signal
from ..step.step import Step
from ..storage.contents import LogContents
from ..tensors.pending import NamedNumbers
from .gaps import GapWatch
from .judge import Judge
from .measurer import Measurer
from .writer import Start


class Session:
    """A run that is being recorded. For each step it has the work measured, judged and written."""

    def __init__(self, options: Options, loop: Loop, start: Start) -> None:
        self.loop, self.ranks = loop, loop.ranks
        self._measurer = Measurer(options, loop, start.step, start.state)
        self._judge = judge = Judge(options, loop, self._measurer, start)
        self._schedule, self._diagnosis = self._measurer.schedule, judge.diagnosis
        self.routine, self.writer = judge.routine, judge.writer
        self._gaps = GapWatch()
        self._last: Step | None = None  # Of those that were not routine.
        self.awaiting_optimizer: Step | None = None
        self._awaiting_update: Step | None = None
        self._last_recorded: tuple[int, int] | None = None  # In this batch, with its epoch.
        self._has_stepped = False
        self.farewell: Callable[[str | None], None] | None = None  # For the listener, with the last workbook.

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

    def end_routine_step(self) -> None:
        """For a plain loop, whose batch has ended and whose next one starts."""
        if self.routine.is_due:
            self._has_stepped = True
            self.end_batch()
            self.start_batch()

    def leave_routine(self) -> None:
        """The step that is under way takes the long way."""
        self.routine.room = 0
        self.routine.forget_step()
        self._judge.judge_routine()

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
        if step:
            self._judge.take(step)
        self.awaiting_optimizer = step
        if not self.loop.optimizers():
            self._conclude()
        self._schedule.advance(optimizer)
        self._gaps.note_step(optimizer)
        self._judge.tell_news()
        if step and step.is_recorded:
            self._awaiting_update, self._last_recorded = step, (step.number, step.epoch)
            if not step.awaits_update:
                self.after_step()
        if self.loop.is_manual:  # This batch may hold another step.
            self._measurer.before_forward()

    def before_apply(self, optimizer: Optimizer) -> None:
        """This optimizer has its final gradients, and has yet to use them."""
        if (step := self.awaiting_optimizer) and list(self.loop.stepping(step.optimizer)) == [optimizer]:
            # A fused optimizer divides the loss scale out by itself.
            scale = getattr(optimizer, "grad_scale", None)
            self._measurer.everyone.tell(Signal.with_applied_gradients, step, 1.0 if scale is None else scale)
            if step is self._judge.current:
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
            self._judge.write(step)
            if step.tensor_parts:
                self.writer.save_tensors(step.number, step.tensor_parts)
                step.tensor_parts = []

    def end_batch(self) -> None:
        """Also for a batch that was cut short, before whatever follows it."""
        if not self.loop.is_plain:  # There, the optimizer is yet to come.
            self._conclude()
        self._judge.judge_routine()
        self._measurer.end_batch()
        if self._schedule.take_flush():
            self._judge.flush()
        # What is logged after a recorded step is collected at the start of the next batch.
        if self._last and self._has_stepped and not self._last_recorded and self._measurer.allows_routine:
            self.routine.open(
                self._last, self._schedule.quiet_steps(CALM_STEPS), self._diagnosis.calm_below(0)
            )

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

    def catch_up(self) -> None:
        self._judge.catch_up()

    def flush(self, *, workbook: bool | None = None) -> None:
        self._judge.catch_up()
        self._judge.flush(workbook=workbook)

    def contents(self) -> LogContents:
        return self.writer.contents(self._judge.metadata())

    def findings(self) -> list[Finding]:
        """The ignored ones too."""
        return self._diagnosis.findings() + self._diagnosis.findings(ignored=True)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. Builtins only, since anything else would stop it from loading."""
        return self._measurer.state() | {"doctor": self._diagnosis.state()} | self.writer.state()

    def explain_crash(self, error: BaseException) -> None:
        """Distributions and some libraries raise on NaN within the forward, before there is any gradient."""
        if self.ranks.size == 1 and is_about_nan(error):
            self._judge.catch_up_quietly(failed=True)
            if origin := self._measurer.find(NanOrigin).explain(error):
                self._diagnosis.observe_crash(self._schedule.step, self._measurer.batch, origin)

    def close(self, *, failed: bool, stopped_by: str | None = None) -> None:
        """Runs no collective. After a failure, it is not known whether the last update happened."""
        metadata = self._awaiting_update = None
        try:
            self._conclude()
            self.routine.room = 0
            self._judge.catch_up_quietly(failed=failed)
            self._measurer.close()
            metadata = replace(self._judge.metadata(finished=not failed), stopped_by=stopped_by)
            if not failed:
                self._judge.messages.report_silence(self._measurer.everyone.signals)
        finally:
            self.writer.close("failed" if failed else "finished", metadata)
        self.farewell = partial(self.loop.listener.close, self._schedule.step, metadata.findings)
        self._judge.messages.warn_of(self._diagnosis.news(finished=not failed))
        self._judge.messages.sum_up(self._measurer.selection, metadata, failed, self.writer.paths)

    # Small parts

    def _conclude(self) -> None:
        self.awaiting_optimizer = None
        self._judge.conclude()

    def _look_for_gaps(self) -> None:
        for optimizer, gap in self._gaps.before_batch(self._measurer.selection, self._schedule.step):
            self._judge.catch_up()
            self._diagnosis.observe_gap(optimizer, gap)
            self._judge.tell_news()
