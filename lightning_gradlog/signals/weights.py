"""The rows of the kind `weight`."""

from functools import partial

from ..step.parts import parameter_parts
from ..step.signal import Signal
from ..step.step import Step
from ..tensors import moments
from ..tensors.measure import measure
from ..tensors.moments import SEEN


class Weights(Signal):
    """The statistics of the weights before a step. The size of an update is given relative to them."""

    sleeps = True

    @property
    def is_wanted(self) -> bool:
        return self.options.tracks("weight", "update")

    def before_update(self, step: Step) -> None:
        if not (step.is_recorded and step.part.indices):
            return
        indices, ranks, is_tracked = step.part.indices, self.loop.ranks, self.options.tracks("weight")
        weights = step.inventory.weights(indices)
        how = partial(measure, bin_unit=self.options.bin_unit if is_tracked else None)
        measurement = step.inventory.measure(indices, weights, ranks, how)
        if is_tracked and step.is_due:
            step.tensor_parts += parameter_parts("weight", step.selection, ranks, indices, weights).values()

        def finish() -> None:
            table = measurement.table
            step.weight_rms = dict(zip(indices, moments.rms(table).tolist(), strict=True))
            if is_tracked:
                exist = table[:, SEEN] > 0  # A lazy layer has no weights before its first call.
                existing = [index for index, is_there in zip(indices, exist, strict=True) if is_there]
                step.add_parameter_statistics("weight", existing, table[exist])

        step.when_ready(finish, measurement)
