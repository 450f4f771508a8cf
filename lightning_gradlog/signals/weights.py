"""The rows of the kind `weight`."""

from ..notices import listed
from ..step.parts import parameter_parts
from ..step.signal import Signal
from ..step.step import Step
from ..tensors import moments
from ..tensors.moments import SEEN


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
