"""The gradients as the optimizer gets them."""

import numpy as np
from torch import Tensor

from ...diagnosis.evidence import Applied
from ...step.signal import DelayedSignal
from ...step.step import Step
from ...tensors.measure import measure, measure_numbers
from ...tensors.moments import SQUARES, SUM


class AppliedNorm(DelayedSignal):
    """The norm of the selected gradients once more, which shows whether something clipped or cleared them.

    It is taken at checked and remarkable steps. A sharded model has none, since ranks need not agree on
    those.
    """

    purpose = "the gradients that the optimizer applies"
    _wanted: Step | None = None

    def check(self, step: Step) -> None:
        self._wanted = None if step.inventory.is_wrapped_by_fsdp else step

    def examine(self, step: Step) -> None:
        self.check(step)

    def with_applied_gradients(self, step: Step, divisor: Tensor | float) -> None:
        wanted, self._wanted = self._wanted, None
        if wanted is not step:
            return
        measurement, scale = measure(step.inventory.gradients(step.part.indices)), measure_numbers([divisor])

        def deliver(later: Step) -> None:
            seen = step.gradients
            if not seen.skipped:
                applied = np.sqrt(measurement.table[seen.applied, SQUARES].sum()) / scale.table[0, SUM]
                later.evidence["last_update"] = Applied(step.number, seen.total_norm, float(applied))

        self.with_next_step(step, deliver, measurement, scale)
