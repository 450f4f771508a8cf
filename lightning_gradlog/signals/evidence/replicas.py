"""Whether the ranks that should hold the same weights do."""

import numpy as np
import torch.distributed as dist

from ...step.signal import Signal
from ...step.step import Step
from ...tensors import sharding
from ...tensors.measure import measure
from ...tensors.moments import SQUARES, SUM

# Far above what the order of a float64 sum can change, and below one step's effect on the weights.
_TOLERANCE = 1e-8


class Replicas(Signal):
    """A fingerprint of the weights at each sample, of which the ranks exchange a single number.

    Each rank weights its own so that those of equal copies add up to zero. Only if the total is not zero do
    they exchange one for each tensor.
    """

    @property
    def is_wanted(self) -> bool:
        return self.loop.ranks.size > 1 and sharding.keeps_replicas_equal(self.loop.model)

    def before_update(self, step: Step) -> None:
        if not step.is_due:
            return
        inventory, indices, ranks = step.inventory, step.part.indices, self.loop.ranks
        copies = [inventory.copies(index, ranks) for index in indices]
        if all(count == 1 for count, _ in copies):
            return
        given = zip(inventory.weights(indices), copies, strict=True)
        shared = [sharding.own_part(weight) if count > 1 else None for weight, (count, _) in given]
        measurement = measure(shared)
        factors = np.array([1 - 1 / count if is_first else -1 / count for count, is_first in copies])

        @np.errstate(all="ignore")
        def finish() -> None:
            squares = measurement.table[:, SQUARES]
            fingerprints = measurement.table[:, SUM] / np.sqrt(squares) + np.log(squares)
            terms = factors * np.nan_to_num(fingerprints, posinf=0, neginf=0)
            diverged = np.zeros(len(terms), dtype=bool)
            if abs(ranks.reduce(terms.sum(keepdims=True), dist.ReduceOp.SUM)[0]) > _TOLERANCE:
                diverged = np.abs(ranks.reduce(terms, dist.ReduceOp.SUM)) > _TOLERANCE
            step.evidence.diverged = diverged

        step.when_ready(finish, measurement)
