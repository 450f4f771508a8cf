"""The base class of everything that is measured, and how an event reaches many signals."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Concatenate, ParamSpec

from torch import Tensor

from ..model.selection import Selection
from ..notices import warn
from ..options import Options
from .loop import Loop
from .reading import Reading
from .step import Step
from .window import Window

P = ParamSpec("P")


class Signal:
    """One thing that is measured. The measurer calls these methods in the order in which they stand here.

    They may start work on live tensors, but only `examine` waits for it. What needs the numbers goes into a
    function for `Step.when_ready`, which in turn must not look at live tensors.

    Attributes:
        every_step: It is called for quiet steps too. Otherwise it hears only of the batches that may lead
            to a sample, and of the steps that are recorded or checked.
        looks_ahead: It needs the gradients of the step before each sample, also without the guard.
        purpose: Makes it optional: if it fails, a warning says that this is lost, and the run goes on.
            Not for a signal with a collective, which every rank must run.
    """

    every_step: ClassVar[bool] = False
    looks_ahead: ClassVar[bool] = False
    purpose: ClassVar[str | None] = None
    has_failed = False
    selection: Selection

    def __init__(self, options: Options, loop: Loop) -> None:
        self.options, self.loop = options, loop

    @property
    def is_wanted(self) -> bool:
        """If not, it is never called."""
        return True

    def select(self, selection: Selection) -> None:
        """At the start, and whenever the model or its optimizers have changed."""
        self.selection = selection

    def start_window(self) -> None:
        """The micro-batches so far belong to no coming step."""

    def before_forward(self, may_be_due: bool) -> None:
        """A batch starts, or the next step within one."""

    def before_backward(self, loss: Tensor) -> None:
        """This may be another model's loss. Only one on the CPU can be read without waiting."""

    def before_checked_backward(self, loss: Tensor, window: Window) -> None:
        """Any signal hears this if the window's step may be checked. The graph still holds its tensors."""

    def after_backward(self) -> None:
        """Also after a backward that no step follows."""

    def with_loss(self, loss: Tensor) -> None:
        """This loss has added to the model's gradients."""

    def with_gradients(self, reading: Reading, may_be_due: bool) -> None:
        """The gradients are complete and unclipped. If this is repeated before a step, the last counts."""

    def before_update(self, step: Step) -> None:
        """It is known which optimizer steps, and the weights are still the old ones."""

    def examine(self, step: Step) -> None:
        """The guard has found NaN in this step. Its numbers are there, and the model is still as it was."""

    def with_applied_gradients(self, step: Step, divisor: Tensor | float) -> None:
        """The optimizer is about to use the gradients, after any clipping. Not for quiet steps."""

    def after_update(self, step: Step) -> None:
        """For recorded steps only. The weights are the new ones."""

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

    def contained(self, finish: Callable[[], None]) -> Callable[[], None]:
        """A function for `when_ready`, or for a hook, whose errors go to `fail`."""

        def call() -> None:
            try:
                finish()
            except Exception as error:
                self.fail(error)

        return call


class Subscribers:
    """Some signals. An event reaches only those that have a method of their own for it."""

    def __init__(self, signals: Iterable[Signal]) -> None:
        self.signals = list(signals)
        self._methods: dict[object, list[tuple[Signal, Any]]] = {}

    def tell(self, event: Callable[Concatenate[Signal, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Call this method of `Signal` on each. An optional one that fails costs only itself."""
        if event not in self._methods:
            name = event.__name__
            having = [signal for signal in self.signals if getattr(type(signal), name) is not event]
            self._methods[event] = [(signal, getattr(signal, name)) for signal in having]
        for signal, method in self._methods[event]:
            try:
                if not signal.has_failed:
                    method(*args, **kwargs)
            except Exception as error:
                signal.fail(error)
