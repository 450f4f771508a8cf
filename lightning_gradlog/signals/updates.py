"""The rows of the kind `update`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..model.inventory import Inventory
from ..step.parts import parameter_parts
from ..step.signal import Signal
from ..step.step import Step
from ..tensors import foreach, moments, sharding


class Updates(Signal):
    """The statistics of what an optimizer step does to the weights."""

    _before: "_WeightCopy | None" = None

    @property
    def is_wanted(self) -> bool:
        return self.options.tracks("update")

    def before_update(self, step: Step) -> None:
        if step.is_recorded and step.part.indices:
            self._before = _WeightCopy(step.inventory, step.trainable_indices)

    def after_update(self, step: Step) -> None:
        before, self._before = self._before, None
        if before is None or not before.indices:
            return
        indices, changes, ranks = before.indices, before.changes(), self.loop.ranks
        measurement = step.selection.measure(indices, changes, ranks, self.options.bin_unit)
        if self.options.functions and ranks.rank == 0:
            step.changes = dict(zip(indices, changes, strict=True))
        if step.is_due:
            step.tensor_parts += parameter_parts("update", step.selection, ranks, indices, changes).values()

        def finish() -> None:
            table = measurement.table
            step.add_parameter_statistics("update", indices, table)
            parts = {indices[row]: own for row, own in measurement.by_part().items()}
            step.add_parts("update", parts, self.options.stats)
            for index, size in zip(indices, moments.rms(table).tolist(), strict=True):
                if step.weight_rms[index]:
                    step.update_ratios[step.inventory.names[index]] = size / step.weight_rms[index]

        step.when_ready(finish, measurement)

    def close(self) -> None:
        self._before = None


class _WeightCopy:
    """A copy of this rank's part of some weights, in float32 or wider so that differences are exact."""

    def __init__(self, inventory: Inventory, indices: Sequence[int]) -> None:
        self.inventory = inventory
        weights = inventory.weights(indices)
        self.indices = [index for index, weight in zip(indices, weights, strict=True) if weight is not None]
        with torch.no_grad():
            self._copies: list[Any] = [
                torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
                for weight in weights
                if weight is not None
            ]
            if self._copies:
                foreach.copy_(sharding.local_parts(self._copies), self._weights())

    def changes(self) -> list[Tensor]:
        """The weights as they are now, less the copy. This uses the copy up."""
        copies, self._copies = self._copies, []
        with torch.no_grad():
            foreach.subtract_from_(sharding.local_parts(copies), self._weights())
        return copies

    def _weights(self) -> list[Tensor]:
        return sharding.local_parts(self.inventory.weights(self.indices))
