"""The gradients as the optimizer gets them."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.hooks import RemovableHandle

from ...diagnosis.evidence import Applied
from ...options import Options
from ...step.loop import Loop
from ...step.signal import DelayedSignal
from ...step.step import Step
from ...tensors.hooks import untraced
from ...tensors.measure import measure
from ...tensors.moments import SQUARES


class AppliedNorm(DelayedSignal):
    """The total norm just after the optimizer's step, which shows whether something clipped or cleared it.

    It is taken at checked and remarkable steps, by a hook on the optimizer. A sharded model has none, since
    ranks need not agree on those steps.
    """

    purpose = "the gradients that the optimizer applies"

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._hook: RemovableHandle | None = None

    def before_update(self, step: Step) -> None:
        self.close()  # A hook cannot remove itself while torch is going through them.
        super().before_update(step)

    def check(self, step: Step) -> None:
        optimizers = self.loop.stepping(step.optimizer)
        if self._hook or len(optimizers) != 1 or step.inventory.is_wrapped_by_fsdp:
            return
        waiting = [step]

        @untraced
        def after_step(*_: Any) -> None:
            with suppress(Exception):  # This runs inside the user's step, which it must not harm.
                if waiting:
                    self._measure(waiting.pop())

        with suppress(AttributeError):  # Wrappers such as Lookahead need not have hooks.
            self._hook = optimizers[0].register_step_post_hook(after_step)

    def examine(self, step: Step) -> None:
        self.check(step)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None

    def _measure(self, step: Step) -> None:
        measurement = measure(step.inventory.gradients(step.part.indices))

        def deliver(later: Step) -> None:
            seen = step.gradients
            applied = float(np.sqrt(measurement.table[seen.applied, SQUARES].sum()))
            if not seen.skipped:
                later.evidence["last_update"] = Applied(step.number, seen.total_norm, applied)

        self.with_next_step(step, deliver, measurement)
