"""The rows of the kinds `grad`, `weight` and `update`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..model.inventory import Inventory
from ..notices import listed
from ..step.parts import TensorPart, parameter_parts
from ..step.reading import Reading
from ..step.signal import Signal
from ..step.step import Step
from ..tensors import foreach, moments, sharding
from ..tensors.moments import SEEN


class Gradients(Signal):
    """The statistics of the gradients, which the step's reading has measured already."""

    _copies: dict[int, TensorPart]

    @property
    def is_wanted(self) -> bool:
        return self.options.tracks("grad")

    def with_gradients(self, reading: Reading, may_be_due: bool) -> None:
        selection = reading.selection
        saved = sorted(selection.saved_indices) if may_be_due else []
        gradients = selection.inventory.gradients(saved)
        self._copies = parameter_parts("grad", selection, self.loop.ranks, saved, gradients)

    def before_update(self, step: Step) -> None:
        if not step.is_recorded:
            return
        indices, copies = step.trainable_indices, self._copies if step.is_due else {}

        def finish() -> None:
            reading = step.reading
            step.add_parameter_statistics("grad", indices, reading.table[step.part.rows[step.trainable.mask]])
            step.add_parts("grad", reading.by_part(indices), self.options.stats, reading.divisor)
            step.tensor_parts[:0] = [copies[i].divided(reading.divisor) for i in indices if i in copies]

        step.when_ready(finish)


class Weights(Signal):
    """The statistics of the weights before a step. The size of an update is given relative to them."""

    @property
    def is_wanted(self) -> bool:
        return self.options.tracks("weight", "update")

    def before_update(self, step: Step) -> None:
        if not (step.is_recorded and step.part.indices):
            return
        ranks, is_tracked = self.loop.ranks, self.options.tracks("weight")
        indices = step.part.indices if is_tracked else step.trainable_indices
        weights = step.inventory.weights(indices)
        if is_tracked:
            measurement = step.selection.measure(indices, weights, ranks, self.options.bin_unit)
        else:
            measurement = step.inventory.measure(indices, weights, ranks)
        if is_tracked and step.is_due:
            step.tensor_parts += parameter_parts("weight", step.selection, ranks, indices, weights).values()

        def finish() -> None:
            table = measurement.table
            step.weight_rms = dict(zip(indices, moments.rms(table).tolist(), strict=True))
            if is_tracked:
                # A quantized layer has no row, and nor has a lazy one before its call.
                exist = table[:, SEEN] > 0
                existing = [index for index, is_there in zip(indices, exist, strict=True) if is_there]
                step.add_parameter_statistics("weight", existing, table[exist])
                parts = {indices[row]: own for row, own in measurement.by_part().items()}
                step.add_parts("weight", parts, self.options.stats)

        step.when_ready(finish, measurement)

    def why_silent(self, samples: int) -> str | None:
        inventory, is_tracked = self.selection.inventory, self.options.tracks("weight")
        missing = [
            inventory.names[index]
            for index in self.selection.indices
            if index in inventory.quantized and (is_tracked or inventory.tensors[index].requires_grad)
        ]
        if not missing:
            return None
        return (
            f"There are no rows for the weights or updates of {listed(missing)}, which are quantized: what "
            "they store is not their values. To log only the other layers, add these to `exclude`."
        )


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
