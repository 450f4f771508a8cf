"""The base class of everything that is measured."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from ..model.selection import Selection
from ..notices import warn
from ..options import Options
from ..tensors.pending import Pending
from .loop import Loop
from .reading import Reading
from .step import Step


class Signal:
    """One thing that is measured. The session calls these methods in the order in which they stand here.

    They may start work on live tensors, but only `examine` waits for it. What needs the numbers goes into a
    function for `Step.when_ready`, which in turn must not look at live tensors.

    Attributes:
        sleeps: It is not called for a step that is not due, checked or recorded, unless it `is_waiting`.
        allows_routine: Though it does not sleep, it can do without the steps that `Routine` takes.
        looks_ahead: It needs the gradients of the step before each sample, also without the guard.
        purpose: Makes it optional: if it fails, a warning says that this is lost, and the run goes on.
            Not for a signal with a collective, which every rank must run.
    """

    sleeps: ClassVar[bool] = False
    allows_routine: ClassVar[bool] = False
    looks_ahead: ClassVar[bool] = False
    purpose: ClassVar[str | None] = None
    has_failed = False

    def __init__(self, options: Options, loop: Loop) -> None:
        self.options, self.loop = options, loop

    @property
    def is_wanted(self) -> bool:
        """If not, it is never called."""
        return True

    @property
    def is_waiting(self) -> bool:
        """Whether it needs the next step, whatever kind that is."""
        return False

    def start_window(self) -> None:
        """The micro-batches so far belong to no coming step."""

    def before_forward(self, selection: Selection, may_be_due: bool) -> None:
        """A batch starts, or the next step within one."""

    def before_backward(self, loss: Tensor) -> None:
        """A plain loop reports neither this nor `after_backward`.

        Only a loss on the CPU can be looked at without waiting for the device.
        """

    def with_loss(self, loss: Tensor | float) -> None:
        """Just after `before_backward`. In a plain loop, its backward has run."""

    def after_backward(self) -> None:
        """Also after a backward that no step follows."""

    def with_gradients(self, reading: Reading, may_be_due: bool) -> None:
        """The gradients are complete and unclipped. If this is repeated before a step, the last counts."""

    def before_update(self, step: Step) -> None:
        """It is known which optimizer steps, and the weights are still the old ones."""

    def examine(self, step: Step) -> None:
        """A rule finds this step remarkable. Its numbers are there, and the model is still as it was."""

    def with_applied_gradients(self, step: Step, divisor: Tensor | float) -> None:
        """The optimizer is about to use the gradients, after any clipping. Not every step gets here."""

    def conclude(self, step: Step) -> None:
        """Nothing more will be known of this step, which may be over. No collective may run here."""

    def after_update(self, step: Step) -> None:
        """For recorded steps only. Set `step.awaits_update` if the weights must be the new ones by then."""

    def end_batch(self) -> None:
        """No forward belongs to training until the next `before_forward`. May be repeated."""

    def metadata(self) -> dict[str, Any]:
        """Fields for the log's `Metadata`."""
        return {}

    def state(self) -> Any:
        """Builtins for a checkpoint, if the signal remembers anything."""

    def restore(self, state: Any) -> None:
        """Go on from a checkpoint's `state()`."""

    def why_silent(self, samples: int) -> str | None:
        """A warning if something that was asked for has given nothing in so many samples."""
        return None

    def close(self) -> None:
        """Take all hooks off. No collective may run here."""
        self.end_batch()

    def fail(self, error: Exception) -> None:
        """Give up after an error, or pass it on if this signal is not optional."""
        if self.purpose is None or isinstance(error, Warning):
            raise error
        had_failed, self.has_failed = self.has_failed, True
        if self.loop.ranks.rank == 0 and not had_failed:
            warn(f"The rules can no longer see {self.purpose}. The log goes on. The cause: {error!r:.300}")

    def sparing(self, finish: Callable[[], None]) -> Callable[[], None]:
        """A function for `when_ready`, or for a hook, whose errors go to `fail`."""

        def spared() -> None:
            try:
                finish()
            except Exception as error:
                self.fail(error)

        return spared


class DelayedSignal(Signal):
    """A signal for checked steps, whose numbers come with the optimizer's next step and cost no transfer."""

    sleeps = True

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._waiting: dict[int, tuple[Step, Callable[[Step], None], tuple[Pending, ...]]] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def check(self, step: Step) -> None:
        """Start the work for a checked step, and hand it to `with_next_step`."""

    def with_next_step(self, step: Step, deliver: Callable[[Step], None], *results: Pending) -> None:
        """Have `deliver` called with that step once these have arrived, unless the selection has changed."""
        self._waiting[step.optimizer] = step, deliver, results

    def with_gradients(self, reading: Reading, may_be_due: bool) -> None:
        reading.pending += [each for *_, results in self._waiting.values() for each in results]

    def before_update(self, step: Step) -> None:
        earlier, deliver, results = self._waiting.pop(step.optimizer, (None, None, ()))
        if earlier and deliver and earlier.selection is step.selection:
            step.when_ready(self.sparing(partial(deliver, step)), *results)
        if step.is_checked:
            self.check(step)
