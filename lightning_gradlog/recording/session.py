"""One training run being recorded. Every front end reports its loop's events to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..diagnosis.evidence import Batches, Crash
from ..incidents.bad_steps import BadSteps
from ..options import Options
from ..schema import SCALARS, Records
from ..signals.evidence.nan_origin import NanOrigin, is_about_nan
from ..signals.saved_tensors import SavedTensors
from ..step.loop import Loop
from ..step.step import Step
from ..step.window import StepLoss, Window
from ..tensors.pending import NamedNumbers
from .faults import Faults
from .gaps import GapWatch
from .logbook import Logbook
from .measurer import Measurer
from .writer import Start


class Session:
    """The order of a step's work. Each step goes from the measurer to the logbook.

    Attributes:
        awaiting_optimizer: The step that has been measured, until its optimizer has the gradients.
    """

    def __init__(self, options: Options, loop: Loop, start: Start) -> None:
        self.options, self.loop, self._start = options, loop, start
        self._measurer = Measurer(options, loop, start.step, start.state)
        self._schedule = self._measurer.schedule
        self.faults = Faults(loop.ranks, self._measurer)
        self.logbook = Logbook(options, loop, start, self._measurer)
        self._gaps = GapWatch()
        self._bad_steps = BadSteps(
            options, loop, start.state.get("incidents", {}), is_sharded=self.is_sharded
        )

        self.awaiting_optimizer: Step | None = None
        self._awaiting_update: Step | None = None
        self._will_gather_tensors = False
        self._last_recorded: Step | None = None  # In this batch.
        self._has_stepped = False

    def open(self) -> None:
        """Open the log, at the latest before the first step. A collective, which raises on all ranks."""
        self._measurer.follow_optimizers()
        self._bad_steps.refuse_what_cannot_work()
        # A plain loop has only now shown its optimizers, which decide what the rules can see.
        self.logbook = Logbook(self.options, self.loop, self._start, self._measurer)
        self.logbook.open()

    @property
    def is_sharded(self) -> bool:
        return self._measurer.selection.inventory.is_under_sharding

    # The events of a step, in their order

    def start_window(self) -> None:
        """The micro-batches so far belong to no coming step."""
        self._measurer.start_window()

    def start_batch(self, steps_done: int | None = None, batch: Batches | None = None) -> None:
        """A loop that can take steps past us says how many there have been."""
        if steps_done is not None:
            self._schedule.step = steps_done
        self._has_stepped = False
        self._measurer.batch = batch
        if self.loop.reports_batches:
            self._last_recorded = None
            if self.loop.is_manual:  # Otherwise no step gets past us.
                self.look_for_gaps()
        self._before_forward()

    def start_call(self, batch: Any, rerun: Callable[[Any], Any] | None) -> None:
        """The forward pass begins. `rerun` makes it again for another batch, if that does no harm."""
        self._bad_steps.start_call(self._measurer.window, batch, rerun)

    def end_call(self, result: Any) -> None:
        """With the loss, or else with what the model has made of the batch."""
        self._bad_steps.end_call(result)

    def before_backward(self, loss: Tensor, *, is_announced: bool) -> None:
        self._measurer.before_backward(loss, is_announced=is_announced)

    def after_backward(self, loss: Tensor, *, is_the_steps_loss: bool, may_step: bool) -> bool:
        """Returns whether it was a backward of this model."""
        return self._measurer.after_backward(loss, is_the_steps_loss=is_the_steps_loss, may_step=may_step)

    def before_clipping(self, gradients: Sequence[Tensor] | None = None) -> None:
        """Or before unscaling, which comes first. Give the `gradients` if they may be another model's."""
        self._measurer.before_clipping(gradients)

    def read_again(self) -> None:
        """The gradients have proved to be scaled, and were read as if they were not."""
        self._measurer.read_again()

    def before_step(self, optimizer: int, epoch: int) -> None:
        step = self._measure(optimizer, epoch)
        self.awaiting_optimizer = step
        self._has_stepped = True
        if step and step.is_recorded:
            self._record(step)
        if self.options.capture:
            self._capture(step)
        if step and step.evidence.alarm.is_nonfinite:
            self._judge_at_once(step)
        elif not self.loop.optimizers():  # No `before_apply` will come.
            self._enqueue()
        self._schedule.advance(optimizer)
        if self.loop.is_manual:
            self._gaps.note_step(optimizer)
            if self.loop.reports_batches:  # This batch may hold another step.
                self._before_forward()

    def before_apply(self, optimizer: Optimizer) -> None:
        """This optimizer has its final gradients, and has yet to use them."""
        self._bad_steps.skipper.before_apply(optimizer, self._measurer.selection.inventory)
        step = self.awaiting_optimizer
        if step and not step.is_quiet and list(self.loop.stepping(step.optimizer)) == [optimizer]:
            # A fused optimizer divides the loss scale out by itself.
            scale = getattr(optimizer, "grad_scale", None)
            self._measurer.measure_applied(step, 1.0 if scale is None else scale)
        self._enqueue()

    def pass_over_step(self, optimizer: int) -> None:
        """The user has caught a `NonFiniteError` and goes on. That step has rows, and keeps its number."""
        self._schedule.advance(optimizer)

    def after_step(self) -> None:
        """The optimizer has changed the weights, or will not do so."""
        self._bad_steps.skipper.release()
        self._enqueue()
        if self._awaiting_update or self._will_gather_tensors:
            self._finish_update()

    def end_batch(self) -> None:
        """Also for a batch that was cut short, before whatever follows it."""
        self._measurer.end_batch()
        must_flush = self._schedule.take_flush()
        if must_flush or self.logbook.queue.is_due:
            self.logbook.catch_up(may_wait=False)
        if must_flush:
            self.logbook.flush()

    def look_for_gaps(self) -> None:
        """Once for each batch, in a loop that might change its weights in a way that we do not see."""
        for optimizer, gap in self._gaps.before_batch(self._measurer.selection, self._schedule.step):
            if gap.moved and not self.logbook.is_open:
                self.open()
            self.logbook.judge()
            self.logbook.diagnosis.observe_event(optimizer, gap)
            self.logbook.catch_up()

    # What the loop logs

    def log_step(self, loss: Tensor | float | None, batches: Batches | None) -> None:
        """For a loop that tells only at the step what went into it, and vouches for its gradients."""
        self._measurer.mark_complete(loss, batches)

    def log(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Keep scalars for the coming step, in case it is recorded."""
        self._measurer.window.add_scalars(scalars)

    def log_after_step(self, scalars: Mapping[str, Tensor | float]) -> None:
        """What is logged late in a batch belongs to that batch's step, if it had one."""
        step = self._last_recorded
        if scalars and step:
            rows = Records(SCALARS, list(NamedNumbers(scalars).by_name().items()))
            self.logbook.writer.add(step.number, step.epoch, [rows])
        elif scalars and not self._has_stepped:
            self.log(scalars)

    def log_between_steps(self, step: int, epoch: int, scalars: Mapping[str, Tensor | float]) -> None:
        self.logbook.writer.add_between_steps(step, epoch, NamedNumbers(scalars).by_name())

    # The run

    def catch_up(self) -> None:
        self.logbook.catch_up()

    def flush(self, *, workbook: bool | None = None) -> None:
        self.logbook.catch_up()
        self.logbook.flush(workbook=workbook)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. Builtins only, since anything else would stop it from loading."""
        if not self.logbook.is_open:
            return dict(self._start.state)
        return self._measurer.state() | self._bad_steps.state() | self.logbook.state()

    def explain_crash(self, error: BaseException) -> None:
        """Distributions and some libraries raise on NaN within the forward, before there is any gradient."""
        if self.loop.ranks.size > 1 or not is_about_nan(error):
            return
        self._enqueue()
        self.logbook.judge_after_failure()
        origin = self._measurer.find(NanOrigin).explain(error)
        if origin:
            crash = Crash(self._schedule.step, self._measurer.batch, origin)
            self.logbook.diagnosis.observe_event(0, crash)

    def close(self, *, failed: bool, stopped_by: str | None = None) -> None:
        """Runs no collective. After a failure, it is not known whether the last update happened."""
        self._awaiting_update = None
        try:
            self._bad_steps.close()
            self._enqueue()
        finally:
            self.logbook.close(failed=failed, stopped_by=stopped_by)

    # The parts of a step

    def _before_forward(self) -> None:
        self._measurer.before_forward()
        self._bad_steps.before_forward(self._measurer.window)

    def _measure(self, optimizer: int, epoch: int) -> Step | None:
        """After a fault there is no step, but this rank still runs the collectives that the others do."""
        if self.loop.is_manual:
            self._measurer.follow_optimizers()
        is_due = self._schedule.is_due(optimizer)
        step = None
        with self.faults:
            self.after_step()
            if is_due:  # The guard must see the steps in their order.
                self.logbook.judge()
            step = self._measurer.measure(optimizer, epoch)
        if is_due or self.options.guard:
            loss = StepLoss(step.reading.window if step else Window(), self.loop)
            if step:
                step.add_loss(loss)
        if is_due or self.options.handles_bad_steps:
            self.faults.agree()
            if step and self.options.handles_bad_steps:
                self._bad_steps.decide(step)
        self._will_gather_tensors = is_due and bool(self.options.save_tensors)
        return step

    def _record(self, step: Step) -> None:
        """Its rows do not wait in the queue: nothing that happens from here on can cost them."""
        with self.faults.among_collectives():
            step.collect()
        self.logbook.messages.announce(step, self._measurer.signals)
        self.logbook.write(step)
        self._awaiting_update = self._last_recorded = step
        alarm = step.evidence.alarm
        if alarm.is_nonfinite and (alarm.wants_rows or self.options.on_nonfinite == "raise"):
            self._measurer.examine(step)

    def _capture(self, step: Step | None) -> None:
        if step and self._bad_steps.wants_capture(step):
            self._measurer.end_batch()
            with self.faults.among_collectives():
                content = self._bad_steps.capture(step)
            if content:
                self.logbook.writer.save_incident(step.number, content)
            self.logbook.write(step)
            if step.evidence.blame:  # What follows a bad step is often a crash.
                self.logbook.messages.tell_blame(step.number, step.evidence.blame)
                self.logbook.flush(workbook=False)
        self._bad_steps.end_step()

    def _judge_at_once(self, step: Step) -> None:
        """A NaN is told of, or raised, before the optimizer can apply it."""
        self._enqueue()
        if self.options.on_nonfinite != "warn" and step.evidence.alarm.spoils_weights:
            self._awaiting_update, self._will_gather_tensors = None, False
            self.logbook.refuse_last_step()
        self.logbook.catch_up()

    def _enqueue(self) -> None:
        step, self.awaiting_optimizer = self.awaiting_optimizer, None
        if step:
            self.logbook.queue.add(step)

    def _finish_update(self) -> None:
        step, self._awaiting_update = self._awaiting_update, None
        will_gather, self._will_gather_tensors = self._will_gather_tensors, False
        if step:
            with self.faults:
                self._measurer.measure_update(step)
        if will_gather:
            self.faults.agree()
        if step is None or self.faults.cause:
            return
        step.collect()
        self.logbook.write(step)
        if will_gather:
            with self.faults.among_collectives():
                parts = self._measurer.find(SavedTensors).gather(step)
            if parts:
                self.logbook.writer.save_tensors(step.number, parts)
