"""The state of the whole model at a glance, for the parameter table of a log."""

from typing import Any

import numpy as np

from ..model.selection import Selection
from ..options import Options
from ..step.loop import Loop
from ..step.signal import Signal
from ..step.step import Step
from ..tensors import moments


class ParameterStatus(Signal):
    """The last recorded gradient of each selected parameter, and whether the others have one at all."""

    sleeps = True

    def __init__(self, options: Options, loop: Loop, selection: Selection) -> None:
        super().__init__(options, loop)
        self._selection = selection
        self._table = moments.empty(len(selection.inventory.tensors))
        self._measured: set[int] = set()
        self._overflowed: set[int] = set()
        self._unreached: set[int] = set()
        self._sampled: set[int] = set()
        self._update_ratios: dict[str, float] = {}

    @property
    def is_waiting(self) -> bool:
        return len(self._sampled) < len(self._selection.by_optimizer)

    def continue_from(self, earlier: "ParameterStatus") -> None:
        """Keep what is known of the parameters that were there before the model or an optimizer changed."""
        for old in earlier._measured:
            if (
                new := self._selection.inventory.index_of(earlier._selection.inventory.tensors[old])
            ) is not None:
                self._table[new] = earlier._table[old]
                self._measured.add(new)
        self._update_ratios = earlier._update_ratios

    def before_update(self, step: Step) -> None:
        if step.selection is not self._selection or self._is_superfluous(step):
            return
        # With flat shards, a rank that holds no part of a parameter has no gradient for it.
        others = step.part.others if step.is_recorded and not step.inventory.is_flattened else []
        unreached = [
            i for i, grad in zip(others, step.inventory.gradients(others), strict=True) if grad is None
        ]

        def finish() -> None:
            if step.gradients.skipped:
                self._overflowed.update(step.part.indices)
            elif not (step.is_empty or self._is_superfluous(step)):
                self._table[step.part.indices] = step.reading.result.table[step.part.rows, : moments.WIDTH]
                self._measured.update(step.part.indices)
                self._unreached = self._unreached.difference(others).union(unreached)
                if step.is_recorded:
                    self._sampled.add(step.optimizer)

        step.when_ready(finish)

    def after_update(self, step: Step) -> None:
        step.when_ready(
            lambda: self._update_ratios.update({} if step.gradients.skipped else step.update_ratios)
        )

    def metadata(self) -> dict[str, Any]:
        known = self._unreached | self._measured
        status = [
            s if i in known else "overflow" if i in self._overflowed else "unmonitored"
            for i, s in enumerate(moments.status(self._table).tolist())
        ]
        inventory, ratios = self._selection.inventory, self._update_ratios
        more = (
            {"update_ratio": np.array([ratios.get(name, np.nan) for name in inventory.names])}
            if ratios
            else {}
        )
        return {"parameters": inventory.records(status, moments.rms(self._table), **more)}

    def _is_superfluous(self, step: Step) -> bool:
        """The guard's norms stand in only until there is a sample, so that the table agrees with the rows."""
        return step.optimizer in self._sampled and not step.is_recorded
