"""Reading the gradients after a backward, and holding the result until an optimizer steps."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..diagnosis.evidence import Observation
from ..storage.schema import Floats
from . import moments, sharding
from .measure import Measurement, fetch, measure, measure_numbers
from .moments import NONFINITE, SEEN, SQUARES, SUM
from .ranks import Ranks
from .saving import Piece, parameter_pieces
from .targets import Group, Targets


@dataclass
class Reading:
    """The selected gradients at one moment, unscaled and merged over shards.

    Attributes:
        table: A row for each of `targets.indices`. It has only norms, unless `is_full`.
        overflowed: Unselected parameters with NaN or inf, which make a loss scaler skip the step too.
        weights: The moments of the selected weights, if they came in the same transfer.
        used_by: The optimizers that have stepped since.
        may_be_stale: The user's code can have replaced gradients or changed weights since.
    """

    targets: Targets
    table: Floats
    is_full: bool
    scale: float | None
    loss: float | None
    overflowed: set[int]
    weights: Floats | None
    pieces: dict[int, Piece]
    gradients: list[Callable[[], Tensor | None]]
    used_by: set[int] = field(default_factory=set)
    may_be_stale: bool = False

    def serves(self, optimizer: int) -> bool:
        """Whether these are the gradients that the optimizer is about to apply, give or take clipping."""
        if optimizer in self.used_by or optimizer >= len(self.targets.groups):
            return False
        inventory, group = self.targets.inventory, self.targets.groups[optimizer]
        if not self.may_be_stale or inventory.is_sharded:  # Ranks that hold shards must all decide alike.
            return True
        now = inventory.gradients(group.indices)
        return all(self.gradients[row]() is gradient for row, gradient in zip(group.rows, now, strict=True))

    def observation(self, optimizer: int, step: int) -> Observation:
        group = self.targets.groups[optimizer]
        table, tensors = self.table[group.rows], self.targets.inventory.tensors
        trainable = np.array([tensors[index].requires_grad for index in group.indices], dtype=bool)
        nonfinite = table[:, NONFINITE] > 0
        skipped = self.scale is not None and (
            bool((nonfinite & group.layers.in_optimizer).any())
            or not self.overflowed.isdisjoint(group.others)
        )
        return Observation(
            step=step,
            layers=group.layers,
            trainable=trainable,
            has_grad=trainable & (table[:, SEEN] > 0),
            nonfinite=nonfinite,
            rms=moments.rms(table),
            squares=table[:, SQUARES],
            loss=self.loss,
            scale=self.scale,
            skipped=skipped,
        )


class Losses:
    """The sum of the losses that have gone backward since the last step, unscaled."""

    def __init__(self) -> None:
        self.waiting: list[Tensor | float] = []
        self.count = 0
        self.total = 0.0
        self.are_scaled = True

    def add(self, loss: Tensor | float, is_scaled: bool) -> None:
        if not isinstance(loss, Tensor) or loss.numel() == 1:
            self.waiting.append(sharding.as_number(loss))
            self.count, self.are_scaled = self.count + 1, is_scaled

    @np.errstate(all="ignore")  # A scale that halves for ever ends at zero.
    def take_in(self, waiting: Floats, scale: np.float64) -> None:
        self.total, self.waiting = self.total + float(waiting.sum() / (scale if self.are_scaled else 1)), []


def read_gradients(
    targets: Targets,
    ranks: Ranks,
    losses: Losses,
    *,
    scale: Tensor | None,
    is_scaled: bool,
    is_sample: bool,
    with_weights: bool,
    with_pieces: bool,
    along: Iterable[Measurement],
) -> Reading:
    """Measure in full for a sample, else take norms. Everything, `along` included, comes in one transfer."""
    inventory, indices = targets.inventory, targets.indices
    gradients = inventory.gradients(indices)
    others = (
        sorted({i for group in targets.groups for i in group.others})
        if is_sample and scale is not None
        else []
    )
    selected = inventory.measure(indices, gradients, norms_only=not is_sample)
    rest = inventory.measure(others, inventory.gradients(others), norms_only=True) if others else None
    weights = inventory.measure(indices, inventory.weights(indices)) if is_sample and with_weights else None
    numbers = measure_numbers([1.0 if scale is None else scale, *losses.waiting])
    fetch([selected, numbers, *filter(None, (rest, weights)), *along])

    factor = numbers.table[0, SUM]
    losses.take_in(numbers.table[1:, SUM], factor)
    divisor = factor if is_scaled else 1.0
    table = inventory.merged(selected, ranks, extremes=is_sample)
    bad = inventory.merged(rest, ranks, extremes=False)[:, NONFINITE] if rest else np.empty(0)
    whole_weights = inventory.merged(weights, ranks) if weights else None
    pieces = (
        parameter_pieces("grad", targets, ranks, indices, gradients, float(divisor)) if with_pieces else {}
    )
    return Reading(
        targets=targets,
        table=table if divisor == 1 else moments.divided(table, divisor),
        is_full=is_sample,
        scale=None if scale is None else float(factor),
        loss=losses.total if losses.count else None,
        overflowed={index for index, count in zip(others, bad, strict=True) if count},
        weights=whole_weights,
        pieces=pieces,
        gradients=[_nothing if gradient is None else weakref.ref(gradient) for gradient in gradients],
    )


def _nothing() -> None:
    return None


class LeftoverProbe:
    """Tells whether an optimizer's gradients get cleared between its steps, by looking at a small one.

    One look that finds it cleared is enough: in a GAN, the other network's backward may come first.
    """

    def __init__(self) -> None:
        self.parameter: Tensor | None = None
        self.looks: list[Measurement] = []
        self._row = -1
        self._group: Group | None = None
        self._is_cleared = False

    def look(self) -> None:
        if self.parameter is None or self._is_cleared:
            return
        if self.parameter.grad is None:
            self._is_cleared = True
        elif len(self.looks) < 64:
            self.looks.append(measure([sharding.own_part(self.parameter.grad)]))
        else:
            self.parameter, self.looks = None, []

    def verdict(self) -> bool | None:
        """Whether the gradient was left over at every look; None if there was no look."""
        looks, is_cleared, self.looks, self._is_cleared = self.looks, self._is_cleared, [], False
        if is_cleared or not looks:
            return False if is_cleared else None
        fetch(looks)
        return all(look.table[0, SQUARES] != 0 for look in looks)

    def aim(self, targets: Targets, optimizer: int, seen: Observation) -> None:
        """Choose a parameter whose gradient is not zero now."""
        inventory, group = targets.inventory, targets.groups[optimizer]
        usable = seen.applied & (seen.squares != 0)
        if self.parameter is not None and group is self._group and usable[self._row]:
            return
        # Between steps, FSDP's flat shards keep their gradients where `.grad` does not show them.
        rows = [] if inventory.is_flattened else np.flatnonzero(usable).tolist()
        self._row = min(rows, key=lambda row: inventory.numel(group.indices[row]), default=-1)
        self._group, self.parameter = group, inventory.tensors[group.indices[self._row]] if rows else None
