"""Whether the gradients are changed: between their reading and the optimizer, or before they are read."""

import math
from itertools import compress

from torch import Tensor

from ..diagnosis.evidence import Applied
from ..notices import warn
from ..step.signal import Signal
from ..step.step import Step
from ..tensors.measure import measure_norms
from ..tensors.measurement import Measurement
from ..tensors.pending import Numbers

_ROUNDING = 1e-2
_NOT_FROM_A_BACKWARD = (
    "At step {}, the optimizer got gradients that were assigned to .grad, or made in another thread than the "
    "recorder. They are logged as the optimizer got them, after any clipping by hand. To have them read "
    "earlier, call recorder.step() at that place. To say that they are right, call it just before the step."
)


class AppliedNorm(Signal):
    """Their norm once more, which shows whether something has clipped or cleared them.

    A sample takes that of all the optimizer's gradients. Other steps take only the selected ones, for the
    rules, and not on a sharded model, where it would be a collective.
    """

    def with_applied_gradients(self, step: Step, divisor: Tensor | float) -> None:
        inventory, part = step.inventory, step.part
        if inventory.is_under_sharding and not step.is_due:
            return
        selected = list(compress(part.indices, step.trainable.is_applied))
        indices = selected + part.others if step.is_due else selected
        norms = inventory.measure(indices, inventory.gradients(indices), self.loop.ranks, measure_norms)
        scale = Numbers([divisor])

        def finish() -> None:
            if step.totals.skipped:
                return
            squares, [unit] = norms.squares(), scale.values()
            step.evidence.applied = Applied(
                step.totals.norm, math.sqrt(squares[: len(selected)].sum()) / unit
            )
            if step.is_due:
                step.applied_norm = math.sqrt(squares.sum()) / unit

        step.when_ready(finish, norms, scale)


class EarlyClipping(Signal):
    """A warning for gradients that may have been clipped by the time that they could be read.

    If the loop calls the recorder's `step`, a sample's norms are compared with those after the backward.
    """

    purpose = "whether gradients are clipped before they are read"
    _after_backward: Measurement | None = None
    _has_warned = False
    _samples = 0

    @property
    def is_wanted(self) -> bool:
        return not self.loop.reports_batches

    def start_window(self) -> None:
        self._after_backward = None

    def with_loss(self, loss: Tensor) -> None:
        inventory = self.selection.inventory
        may_be_told = self.loop.says_when_to_read or not self._samples
        # This takes one more pass over the gradients, so it is done ever more rarely.
        is_compared = may_be_told and self._samples.bit_count() <= 1
        if is_compared and not (self._has_warned or inventory.is_under_sharding):
            self._after_backward = measure_norms(inventory.gradients(self.selection.indices))

    def before_update(self, step: Step) -> None:
        earlier = self._after_backward
        self._samples += step.is_due

        def finish() -> None:
            if earlier is None or not step.totals.norm or not math.isfinite(step.totals.norm):
                return
            before = math.sqrt(earlier.squares()[step.part.rows[step.observation.applied]].sum())
            factor = before / (step.totals.scale or 1) / step.totals.norm
            # Dividing by a whole number is a mean over micro-batches or ranks.
            if factor > 1 and abs(factor - round(factor)) > _ROUNDING and self.loop.ranks.rank == 0:
                self._has_warned = True
                warn(
                    f"At step {step.number}, the gradients shrank {factor:.3g} times between the backward "
                    "and recorder.step(), and are logged as they were at step(). If that is clipping, call "
                    "step() before it, or leave the call out."
                )

        def tell() -> None:
            if step.observation.applied.any() and self.loop.ranks.rank == 0 and not self._has_warned:
                self._has_warned = True
                warn(_NOT_FROM_A_BACKWARD.format(step.number))

        if not self.loop.says_when_to_read and step.reading.is_from_the_step:
            step.when_ready(self.contained(tell))
        elif earlier is not None and self.loop.says_when_to_read:
            step.when_ready(self.contained(finish), earlier)
