"""The gradients as the optimizer gets them."""

import numpy as np
from torch import Tensor

from ...diagnosis.evidence import Applied
from ...step.signal import DelayedSignal
from ...step.step import Step
from ...tensors.measure import measure_norms
from ...tensors.pending import Numbers


class AppliedNorm(DelayedSignal):
    """The norm of the selected gradients once more, which shows whether something clipped or cleared them.

    It is taken at checked and remarkable steps. A sharded model has none, since ranks need not agree on
    those.
    """

    purpose = "the gradients that the optimizer applies"
    _wanted: Step | None = None

    def check(self, step: Step) -> None:
        self._wanted = None if step.inventory.is_under_sharding else step

    def examine(self, step: Step) -> None:
        self.check(step)

    def with_applied_gradients(self, step: Step, divisor: Tensor | float) -> None:
        wanted, self._wanted = self._wanted, None
        if wanted is not step:
            return
        measurement, scale = measure_norms(step.inventory.gradients(step.part.indices)), Numbers([divisor])

        def deliver(later: Step) -> None:
            seen = step.gradients
            if not seen.skipped:
                applied = np.sqrt(measurement.squares()[seen.applied].sum()) / scale.values()[0]
                later.evidence["last_update"] = Applied(step.number, seen.total_norm, float(applied))

        self.with_next_step(step, deliver, measurement, scale)
