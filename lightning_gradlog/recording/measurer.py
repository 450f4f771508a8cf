"""The half of a run that touches the live model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..diagnosis.evidence import Batches
from ..diagnosis.guard import Guard
from ..diagnosis.old_checkpoints import guard_state_in
from ..model.inventory import Inventory
from ..options import Options
from ..signals import SIGNALS
from ..step.loop import Loop
from ..step.reading import Reading
from ..step.signal import Signal, Subscribers
from ..step.step import Step
from ..step.window import Window
from ..tensors import devices
from ..tensors.hooks import gradient_marks
from ..tensors.scaling import is_still_scaled
from .schedule import Schedule

S = TypeVar("S", bound=Signal)


class Measurer:
    """The signals of a run, with what they measure and when. It turns a window of batches into a `Step`.

    Attributes:
        window: What has gathered for the coming step.
        batch: The batch that is under way, if the loop tells.
    """

    def __init__(self, options: Options, loop: Loop, step: int, state: Mapping[str, Any]) -> None:
        self._options, self._loop = options, loop
        made = (kind(options, loop) for kind in SIGNALS)
        self.signals = [signal for signal in made if signal.is_wanted]
        for signal in self.signals:
            saved = state.get("signals", {}).get(type(signal).__name__)
            if saved is not None:
                signal.restore(saved)
        self._all = Subscribers(self.signals)
        self._at_every_step = Subscribers(signal for signal in self.signals if signal.every_step)
        self._looking_ahead = Subscribers(signal for signal in self.signals if signal.looks_ahead)
        self._in_this_batch = self._at_every_step

        self._select()
        self.selection.require_any()
        optimizers = len(self.selection.by_optimizer)
        self.schedule = Schedule(
            loop.every_n_steps,
            options.flush_interval,
            loop.first_step,
            step,
            optimizers,
            state.get("schedule", {}),
        )
        self.sees_every_step = options.guard or loop.every_n_steps == 1
        self._guard = Guard(
            self.sees_every_step,
            guard_state_in(state),
            step,
            skips_nonfinite=options.on_nonfinite == "skip",
            skips_spikes=options.on_spike == "skip",
        )
        # All ranks agree on this, as they must: only a step that is read at once can ask for rows.
        self._reads_late = not options.waits and devices.is_cuda(loop.device())

        self.window = Window()
        self.batch: Batches | None = None
        self._reading: Reading | None = None
        self._marks: list[object] | None = None  # Of the gradients before a backward that was not announced.
        self._marks_after_backward: list[object] = []
        self._is_stopped = False

    # Before a step

    def start_window(self) -> None:
        self.window = Window()
        self._in_this_batch.tell(Signal.start_window)

    def before_forward(self) -> None:
        may_be_due = self.schedule.is_any_due and not self._is_stopped
        if may_be_due:
            self._refresh_selection()
            self._in_this_batch = self._all
        if not self._loop.is_manual:  # There, a batch counts only if it has a backward.
            self.window.add_batch(self.batch)
        elif self._were_gradients_dropped():
            self.start_window()
        self._in_this_batch.tell(Signal.before_forward, may_be_due)
        if not may_be_due:
            self._in_this_batch = self._at_every_step

    def before_backward(self, loss: Tensor, *, is_announced: bool) -> None:
        """A backward that the loop has not announced may be for another model."""
        self._marks = None if is_announced else gradient_marks(self.selection.inventory.tensors)
        if self._loop.is_manual and self._were_gradients_dropped():
            self.window.forget_losses()
        self._in_this_batch.tell(Signal.before_backward, loss)
        if self.schedule.is_check_near if self.sees_every_step else self.schedule.is_any_due:
            self._all.tell(Signal.before_checked_backward, loss, self.window)

    def after_backward(self, loss: Tensor, *, is_the_steps_loss: bool, may_step: bool) -> bool:
        """Returns whether it was a backward of this model."""
        self._in_this_batch.tell(Signal.after_backward)
        if self._loop.is_manual or self._marks is not None:
            marks = gradient_marks(self.selection.inventory.tensors)
            if marks == self._marks:
                return False
            self._marks_after_backward = marks
        self._reading, self.window.had_backward, self.window.is_read_for_good = None, True, False
        self.window.backwards += 1
        self.window.add_batch(self.batch)
        if self.is_watching:
            self._in_this_batch.tell(Signal.with_loss, loss)
            if is_the_steps_loss:
                self.window.add_loss(loss)
        if may_step and self._needs_gradients:
            self._read_gradients(is_scaled=True)
        return True

    def before_clipping(self, gradients: Sequence[Tensor] | None) -> None:
        if gradients is not None:
            own = {id(tensor.grad) for tensor in self.selection.inventory.tensors}
            if own.isdisjoint(map(id, gradients)):
                return
        reading, optimizers = self._reading, range(len(self.selection.by_optimizer))
        is_current = reading is not None and any(map(reading.serves, optimizers))
        if self._needs_gradients and not is_current and not self.window.is_read_for_good:
            self._read_gradients(is_scaled=True)
        self.window.is_read_for_good = True

    def read_again(self) -> None:
        if self._reading:
            self._read_gradients(is_scaled=True)

    def mark_complete(self, loss: Tensor | float | None, batch: Batches | None) -> None:
        """The loop itself says that the gradients are complete, and what went into them."""
        window, self.batch = self.window, batch
        if not window.is_read_for_good:
            self._reading = None
        if loss is not None and self.is_watching:
            window.forget_losses()
            window.add_loss(loss)
            window.has_given_loss = True
            if isinstance(loss, Tensor) and not window.had_backward:
                self._in_this_batch.tell(Signal.with_loss, loss)
        window.had_backward = True

    def follow_optimizers(self) -> None:
        """Under manual optimization, they may have changed since the backward."""
        reading = self._reading
        if self._refresh_selection(may_be_due=reading is not None and reading.is_full) and reading:
            reading.follow(self.selection)

    # The step

    def measure(self, optimizer: int, epoch: int) -> Step | None:
        """Start the work of the step that this optimizer is about to take, unless nobody looks at it."""
        step = None
        if not self._is_stopped and (self._options.guard or self.schedule.is_due(optimizer)):
            step = self._new_step(optimizer, epoch)
            self._classify(step)
            signals = self._at_every_step if step.is_quiet else self._all
            signals.tell(Signal.before_update, step)
        elif optimizer in self._ahead:
            self._looking_ahead.tell(Signal.before_update, self._new_step(optimizer, epoch))
        if self._reading:
            self._reading.used_by.add(optimizer)
        self.start_window()
        return step

    def examine(self, step: Step) -> None:
        self._all.tell(Signal.examine, step)

    def measure_applied(self, step: Step, divisor: Tensor | float) -> None:
        self._all.tell(Signal.with_applied_gradients, step, divisor)

    def measure_update(self, step: Step) -> None:
        self._all.tell(Signal.after_update, step)

    def end_batch(self) -> None:
        self._in_this_batch.tell(Signal.end_batch)

    # The run

    def state(self) -> dict[str, Any]:
        states = {type(signal).__name__: signal.state() for signal in self.signals}
        return {
            "schedule": self.schedule.state(),
            "guard": self._guard.state(),
            "signals": {name: state for name, state in states.items() if state is not None},
        }

    def stop(self) -> None:
        """Take all hooks off. From now on, steps are only counted."""
        self._is_stopped, self._reading, self.window = True, None, Window()
        self._in_this_batch = self._at_every_step = self._looking_ahead = self._all = Subscribers([])
        for signal in self.signals:
            signal.close()

    def find(self, kind: type[S]) -> S:
        return next(signal for signal in self.signals if isinstance(signal, kind))

    @property
    def is_watching(self) -> bool:
        """Whether the coming step may be shown to the rules."""
        return (self._options.guard or self.schedule.is_any_due) and not self._is_stopped

    @property
    def _needs_gradients(self) -> bool:
        return self.is_watching or bool(self._ahead)

    @property
    def _ahead(self) -> list[int]:
        return self.schedule.ahead if self._looking_ahead.signals else []

    def _new_step(self, optimizer: int, epoch: int) -> Step:
        reading, loop = self._reading, self._loop
        if not (reading and reading.serves(optimizer)):
            usually = not loop.unscales_before_step
            reading = self._read_gradients(
                is_scaled=is_still_scaled(loop.scaler, loop.stepping(optimizer), usually=usually)
            )
            reading.is_from_the_step = True
        if not self.window.batches:
            self.window.add_batch(self.batch)
        return Step(self.schedule.step, epoch, optimizer, loop, self.window, reading)

    def _classify(self, step: Step) -> None:
        step.is_due = step.is_recorded = self.schedule.is_due(step.optimizer)
        step.is_checked = self.schedule.take_check(step.optimizer) or not self.sees_every_step
        step.is_late = self._reads_late and not step.is_due
        if step.is_late or (step.is_due and not self._options.handles_bad_steps):
            step.when_ready(partial(self._show_to_guard, step))
        else:
            self._show_to_guard(step)
            step.is_recorded |= step.evidence.alarm.wants_rows and step.reading.is_full

    def _show_to_guard(self, step: Step) -> None:
        if not step.is_empty:
            step.evidence.alarm = self._guard.take(step.optimizer, step.number, step.totals)

    def _read_gradients(self, *, is_scaled: bool) -> Reading:
        """In full for a sample. Otherwise the norms, and then in full if the guard wants this step's rows."""
        self._refresh_selection()
        may_be_due = self.schedule.is_any_due
        reading = self._read(is_full=may_be_due, is_scaled=is_scaled)
        if self._options.guard and not (may_be_due or self._reads_late) and self._is_alarming(reading):
            reading = self._read(is_full=True, is_scaled=is_scaled)
        signals = self._all if reading.is_full else self._at_every_step
        if not self.is_watching:
            signals = self._looking_ahead
        signals.tell(Signal.with_gradients, reading, may_be_due)
        self._reading = reading
        return reading

    def _read(self, *, is_full: bool, is_scaled: bool) -> Reading:
        with_bins = is_full and "histogram" in self._options.stats and self._options.tracks("grad")
        return Reading(
            self._loop,
            self.selection,
            self.window,
            is_full=is_full,
            is_scaled=is_scaled,
            with_bins=with_bins,
            is_strict=self._options.on_nonfinite == "skip",
            ahead=self._ahead,
        )

    def _is_alarming(self, reading: Reading) -> bool:
        """For any optimizer, as it is not yet known which one will step."""
        for optimizer, part in enumerate(self.selection.by_optimizer):
            totals = reading.totals(part, self.selection.trainable(optimizer))
            if self._guard.preview(optimizer, self.schedule.step, totals).wants_rows:
                return True
        return False

    def _select(self) -> None:
        inventory = Inventory(self._loop.model, self._loop.optimizers())
        self.selection = self._options.select(inventory, as_one=self._loop.steps_as_one)
        for signal in self.signals:
            signal.select(self.selection)

    def _refresh_selection(self, *, may_be_due: bool = True) -> bool:
        """Returns whether it has changed. A new optimizer's first step is a sample if it `may_be_due`."""
        if self.selection.inventory.is_current(self._loop.optimizers()):
            return False
        self._select()
        self.schedule.set_optimizers(len(self.selection.by_optimizer), may_be_due=may_be_due)
        return True

    def _were_gradients_dropped(self) -> bool:
        """Whether the user has cleared all gradients since the last backward, as for a bad batch."""
        inventory = self.selection.inventory
        if not self.window.loss_count:
            return False
        has_changed = gradient_marks(inventory.tensors) != self._marks_after_backward
        # A change through `.data` leaves no mark, and only on the host can we look without waiting.
        return (has_changed or devices.is_host(self._loop.device())) and inventory.is_cleared()
