"""The base class of everything that is measured."""

from typing import ClassVar

from torch import Tensor

from ..model.selection import Selection
from ..options import Options
from ..schema import Table
from .loop import Loop
from .reading import Reading
from .step import Step


class Signal:
    """One thing that is measured. The session calls these methods in the order in which they stand here.

    They may start work on live tensors, but never wait for it. Whatever needs the numbers goes into a
    function for `Step.when_ready`, which in turn must not look at live tensors.

    Attributes:
        tables: The tables that it fills, besides the rows and the scalars.
    """

    tables: ClassVar[tuple[Table, ...]] = ()

    def __init__(self, options: Options, loop: Loop) -> None:
        self.options, self.loop = options, loop

    @property
    def is_wanted(self) -> bool:
        """If not, it is never called."""
        return True

    def start_window(self) -> None:
        """The micro-batches so far belong to no coming step."""

    def before_forward(self, selection: Selection, may_be_due: bool) -> None:
        """A batch starts, or the next step within one."""

    def before_backward(self, loss: Tensor) -> None:
        """A plain loop reports neither this nor `after_backward`."""

    def after_backward(self) -> None:
        """Also after a backward that no step follows."""

    def with_gradients(self, reading: Reading, may_be_due: bool) -> None:
        """The gradients are complete and unclipped. If this is repeated before a step, the last counts."""

    def before_update(self, step: Step) -> None:
        """It is known which optimizer steps, and the weights are still the old ones."""

    def after_update(self, step: Step) -> None:
        """For recorded steps only. Set `step.awaits_update` if the weights must be the new ones by then."""

    def end_batch(self) -> None:
        """No forward belongs to training until the next `before_forward`. May be repeated."""

    def why_silent(self, samples: int) -> str | None:
        """A warning if something that was asked for has given nothing in so many samples."""
        return None

    def close(self) -> None:
        """Take all hooks off. No collective may run here."""
        self.end_batch()
