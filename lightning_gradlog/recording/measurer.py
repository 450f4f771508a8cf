"""The half of a run that touches the live model."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..diagnosis.evidence import Observation
from ..model.inventory import Inventory
from ..options import Options
from ..signals import SIGNALS
from ..signals.parameter_status import ParameterStatus
from ..step.loop import Loop
from ..step.reading import Reading
from ..step.signal import Signal
from ..step.step import Step
from ..step.window import Window
from ..tensors.scaling import is_still_scaled
from .schedule import Schedule

# Whether a rule asks for the rows of this optimizer's step, though it is no sample.
WantsRows = Callable[[int, Observation], bool]


class Measurer:
    """The signals of a run, with what they measure and when. It turns a window of batches into a `Step`."""

    def __init__(self, options: Options, loop: Loop, step: int, schedule: Mapping[str, Any]) -> None:
        self._options, self._loop = options, loop
        self._registered = [signal for kind in SIGNALS if (signal := kind(options, loop)).is_wanted]
        self._select()
        self.selection.require_any()
        optimizers = len(self.selection.by_optimizer)
        self.schedule = Schedule(loop.every_n_steps, options.flush_every_n_steps, step, optimizers, schedule)
        self.sees_every_step = options.guard or loop.every_n_steps == 1
        self._window = Window()
        self._reading: Reading | None = None
        self._had_backward = False

    def tell(self, event: Callable[[Signal], None]) -> None:
        """Call each signal. An optional one that fails costs only itself."""
        for signal in self.signals:
            try:
                if not signal.has_failed:
                    event(signal)
            except Exception as error:
                signal.fail(error)

    def start_window(self) -> None:
        self._window = Window()
        self.tell(lambda signal: signal.start_window())

    def before_forward(self) -> None:
        self._refresh_selection()
        if self._were_gradients_dropped():
            self.start_window()
        may_be_due = self.schedule.is_any_due
        self.tell(lambda signal: signal.before_forward(self.selection, may_be_due))

    def before_backward(self, loss: Tensor) -> None:
        self._reading, self._had_backward = None, True
        if self._were_gradients_dropped():
            self._window.forget_losses()
        self.tell(lambda signal: signal.before_backward(loss))

    def add_loss(self, loss: Tensor | float) -> None:
        if self.is_watching:
            self._window.add_loss(loss)
            self.tell(lambda signal: signal.with_loss(loss))

    def add_scalars(self, scalars: Mapping[str, Tensor | float]) -> None:
        if self.is_watching:
            self._window.add_scalars(scalars)

    def read_gradients(self, wants_rows: WantsRows, *, is_scaled: bool) -> Reading:
        """In full for a sample. Otherwise the norms, and then in full if a rule asks for this step's rows."""
        self._refresh_selection()
        may_be_due, optimizers = self.schedule.is_any_due, range(len(self.selection.by_optimizer))

        def read(is_full: bool) -> Reading:
            reading = Reading(self._loop, self.selection, self._window, is_full=is_full, is_scaled=is_scaled)
            self.tell(lambda signal: signal.with_gradients(reading, may_be_due))
            return reading

        self._reading = reading = read(is_full=may_be_due)
        if not may_be_due and any(wants_rows(each, self._seen(reading, each)) for each in optimizers):
            self._reading = reading = read(is_full=True)
        return reading

    def measure(self, optimizer: int, epoch: int, wants_rows: WantsRows) -> Step | None:
        """Start all the work of the step that this optimizer is about to take, and end its window."""
        self._refresh_selection()
        is_due, reading, step = self.schedule.is_due(optimizer), self._reading, None
        if is_due or self._options.guard:
            had_backward = True
            if not (reading and reading.serves(optimizer)):
                is_scaled = is_still_scaled(
                    self._loop.scaler, self._loop.stepping(optimizer), usually=not self._loop.is_manual
                )
                reading = self.read_gradients(wants_rows, is_scaled=is_scaled)
                had_backward = self._had_backward or self._loop.is_plain
            step = new = Step(
                self.schedule.step,
                epoch,
                optimizer,
                self._window,
                reading,
                reading.trainable(optimizer),
                is_due=is_due,
                is_checked=self.schedule.take_check(optimizer) or not self.sees_every_step,
                is_recorded=is_due
                or (reading.is_full and wants_rows(optimizer, self._seen(reading, optimizer))),
                had_backward=had_backward,
            )
            self.tell(lambda signal: signal.before_update(new))
        if reading:
            reading.used_by.add(optimizer)
        self._had_backward = False
        self.start_window()
        return step

    def close(self) -> None:
        self._reading = None
        for signal in self.signals:
            signal.close()
        self.start_window()

    @property
    def is_watching(self) -> bool:
        """Whether the coming step needs any tensor work."""
        return self._options.guard or self.schedule.is_any_due

    def _select(self) -> None:
        inventory = Inventory(self._loop.model, self._loop.optimizers())
        self.selection = self._options.select(inventory, as_one=self._loop.is_plain)
        self.status = ParameterStatus(self._options, self._loop, self.selection)
        self.signals = [*self._registered, self.status]

    def _refresh_selection(self) -> None:
        if not self.selection.inventory.is_current(self._loop.optimizers()):
            earlier = self.status
            self._select()
            self.status.continue_from(earlier)
            self.schedule.set_optimizers(len(self.selection.by_optimizer))

    def _were_gradients_dropped(self) -> bool:
        """Whether the user has cleared all gradients since the last backward, as for a bad batch."""
        return self._loop.is_manual and self._window.loss_count > 0 and self.selection.inventory.is_cleared()

    def _seen(self, reading: Reading, optimizer: int) -> Observation:
        return reading.observation(optimizer, self.schedule.step, reading.trainable(optimizer))
