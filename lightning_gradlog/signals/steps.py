"""The table that has a row for every step."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..diagnosis.evidence import Observation
from ..options import Options
from ..schema import STEPS, Records
from ..step.loop import Loop
from ..step.signal import Signal
from ..step.step import Step
from ..storage.tally import Tally
from ..tensors.measure import measure_norms
from ..tensors.pending import Numbers

# In bfloat16, a clipped norm is this far from the clip value.
_ROUNDING = 0.02


class Steps(Signal):
    """Each step's batches, loss and total norm, before and after clipping."""

    allows_routine = True

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._tallies: list[Tally] = []
        self._max_norm = loop.max_norm if loop.clips_as_told else None

    def before_update(self, step: Step) -> None:
        rate = self.loop.learning_rate(step.optimizer)
        if isinstance(rate, Tensor):
            number = Numbers([rate])
            step.when_ready(lambda: setattr(step, "lr", number.values()[0]), number)
        elif rate is not None:
            step.lr = float(rate)

    def with_applied_gradients(self, step: Step, divisor: Tensor | float) -> None:
        if not step.is_due or step.gradients.skipped:
            return
        inventory, part = step.inventory, step.part
        indices = [i for i, is_held in zip(part.indices, part.layers.in_optimizer, strict=True) if is_held]
        indices += part.others
        norms = inventory.measure(indices, inventory.gradients(indices), self.loop.ranks, measure_norms)
        scale = Numbers([divisor])

        def finish() -> None:
            step.applied_norm = float(np.sqrt(norms.squares().sum()) / scale.values()[0])

        step.when_ready(finish, norms, scale)

    def conclude(self, step: Step) -> None:
        loss = step.rank_means.get("loss", step.reading.result.loss)
        total = None if step.is_empty and not step.total_norm else step.total_norm
        step.rows.append(
            self.row(step.optimizer, step.observation(), step.lr, loss, total, step.applied_norm)
        )

    def row(
        self,
        optimizer: int,
        seen: Observation,
        lr: float | None,
        loss: float | None,
        total: float | None,
        measured: float | None = None,
    ) -> Records:
        """A step's row, which is also counted. `measured` is its total norm after any clipping."""
        applied = None if seen.skipped or total is None else self._applied(total, measured)
        while len(self._tallies) <= optimizer:
            self._tallies.append(Tally())
        self._tallies[optimizer].set_max_norm(self._max_norm, seen.step)
        self._tallies[optimizer].add(seen.step, seen.when, loss, total, applied)
        first, number = (seen.batches.first, seen.batches.number) if seen.batches else (None, None)
        norms = seen.selected_norm, total, applied
        return Records(
            STEPS, [(first, number, optimizer, lr, loss, *norms, seen.skipped, seen.has_nonfinite)]
        )

    def metadata(self) -> dict[str, Any]:
        return {"tallies": [Tally.from_json(tally) for tally in self.state()]}

    def state(self) -> Any:
        return [tally.as_json() for tally in self._tallies]

    def restore(self, state: Any) -> None:
        self._tallies = [Tally.from_json(tally) for tally in state]

    def _applied(self, total: float, measured: float | None) -> float | None:
        """What `clip_grad_norm_` leaves, until a sample shows that something else changes the gradients."""
        if self._max_norm is None or not math.isfinite(total):
            return measured
        expected = total * min(self._max_norm / (total + 1e-6), 1)
        if measured is None or math.isclose(measured, expected, rel_tol=_ROUNDING):
            return expected
        self._max_norm = None
        return measured
