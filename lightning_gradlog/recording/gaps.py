"""Noticing that weights change while no step is seen."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress

from ..diagnosis.evidence import Gap
from ..model.selection import Selection
from ..schema import Floats
from ..tensors import sharding
from ..tensors.measure import measure

_SHORTEST_GAP = 4


class GapWatch:
    """A count of the batches since each optimizer's last step, with a look at its weights if that grows long.

    Long accumulation and a discriminator that starts late leave such gaps too, but no weight changes in
    them. The looks come at doubling distances, so they cost next to nothing.
    """

    def __init__(self) -> None:
        self._batches: Counter[int] = Counter()
        self._stepped: set[int] = set()
        self._next_look: dict[int, int] = {}
        self._last_look: dict[int, tuple[int, list[int], Floats]] = {}

    def note_step(self, optimizer: int) -> None:
        self._batches[optimizer] = 0
        self._stepped.add(optimizer)
        self._last_look.pop(optimizer, None)

    def before_batch(self, selection: Selection, step: int) -> Iterator[tuple[int, Gap]]:
        inventory = selection.inventory
        for optimizer in range(max(len(selection.by_optimizer), 1)):
            self._batches[optimizer] += 1
            batches = self._batches[optimizer]
            if batches < self._next_look.get(optimizer, _SHORTEST_GAP):
                continue
            self._next_look[optimizer] = 2 * batches
            # What another optimizer holds, or is an averaged copy of that, has a reason to change.
            own = [optimizer] if inventory.optimizers else []
            indices = [
                i
                for i in selection.indices
                if list(inventory.homes[i]) == own and inventory.tensors[i].requires_grad
            ]
            table = measure([sharding.own_part(weight) for weight in inventory.weights(indices)]).table
            then, known, before = self._last_look.get(optimizer, (0, [], table))
            self._last_look[optimizer] = batches, indices, table
            if known != indices:
                continue
            names = [inventory.names[index] for index in indices]
            moved = list(compress(names, (before != table).any(axis=1)))
            if moved:
                yield optimizer, Gap(step, batches - then, moved, inventory.names)
            elif own and names and optimizer not in self._stepped:
                yield optimizer, Gap(step, batches, [], inventory.names, idle=names)
