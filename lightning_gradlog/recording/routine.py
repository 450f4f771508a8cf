"""The short way for steps in which nothing happens."""

import math
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..diagnosis.evidence import Batches, Observation, any_of
from ..schema import Floats
from ..signals.evidence.leftovers import Leftovers
from ..step.loop import Loop
from ..step.step import Step
from ..tensors.measure import RepeatedNorms
from ..tensors.moments import COUNT, SEEN

_LONGEST_WAIT_SECONDS = 0.25


class Note(NamedTuple):
    """All that is kept of a routine step. `squares` is of the gradients that are there."""

    epoch: int
    batches: Batches | None
    lr: float | None
    loss: float | None
    squares: Floats


class Routine:
    """Steps of one optimizer on a CPU that are only noted, and are shown to the rules many at a time.

    Code that runs between two steps finds the processor's caches emptied, and takes three times as long.
    So a small model cannot afford signals and rules in each step.

    A step is routine if it is like the last one that took the long way, with a finite loss, cleared gradients
    and a norm that no rule minds. A method that returns False has found otherwise, and has changed nothing.
    The step must then take the long way from its start, which also meets any error once more.

    Attributes:
        room: How many more steps may be noted.
        loss: Of the step that is under way.
    """

    room = 0
    loss: Tensor | float | None = None

    def __init__(self, loop: Loop, leftovers: Leftovers) -> None:
        self._loop, self._leftovers = loop, leftovers
        self._notes: deque[Note] = deque()
        self._norms = RepeatedNorms()
        self._value: float | None = None
        self._squares: Floats | None = None

    def open(self, like: Step, steps: int, calm_below: float) -> None:
        """For so many steps, unless that one was no routine itself."""
        seen, table = like.gradients, like.reading.result.table
        is_calm = 0 < (seen.selected_norm or 0) < calm_below and not any_of(seen.nonfinite)
        has_rate = isinstance(self._loop.learning_rate(0), float | int | None)
        self.room = steps if is_calm and has_rate and math.isfinite(seen.loss or 0) else 0
        self._like, self._most_squares = like, calm_below * calm_below
        self._is_present, self._counts = table[:, SEEN] > 0, np.maximum(table[:, COUNT], 1)
        self._present, self._absent = (
            list(compress(like.selection.indices, mask.tolist()))
            for mask in (self._is_present, ~self._is_present)
        )
        self._deadline = time.monotonic() + _LONGEST_WAIT_SECONDS

    @property
    def is_due(self) -> bool:
        """Whether the notes should be taken now."""
        return not self.room or time.monotonic() >= self._deadline

    def with_loss(self, loss: Tensor | float | None) -> bool:
        """Before the backward, or in a plain loop after it."""
        try:
            value = loss.item() if isinstance(loss, Tensor) else loss
            if self.loss is not None or not (math.isfinite(value or 0) and self._leftovers.is_cleared()):
                return False
        except Exception:
            return False
        self.loss, self._value = loss, value
        return True

    def with_gradients(self) -> bool:
        like = self._like
        try:
            if not (
                like.inventory.is_current(self._loop.optimizers())
                and like.selection.trainable(0) is like.trainable
                and not (
                    self._absent and any(each is not None for each in like.inventory.gradients(self._absent))
                )
            ):
                return False
            # A gradient that has gone missing raises.
            squares = self._norms.squares(like.inventory.gradients(self._present))  # type: ignore[arg-type]
        except Exception:
            return False
        self._squares = squares if sum(squares.tolist()) < self._most_squares else None
        return self._squares is not None

    def note(self, epoch: int, batches: Batches | None) -> bool:
        """The optimizer is about to step."""
        rate = self._loop.learning_rate(0)
        if self._squares is None or not isinstance(rate, float | int | None):
            return False
        self._leftovers.forget_looks()
        self._notes.append(
            Note(epoch, batches, rate if rate is None else float(rate), self._value, self._squares)
        )
        self.room -= 1
        self.forget_step()
        return True

    def forget_step(self) -> None:
        self.loss = self._squares = None

    def take(self, first: int) -> Iterator[tuple[Note, Observation]]:
        """The noted steps, numbered from `first` on."""
        if not self._notes:
            return
        like = self._like.gradients
        table = np.zeros((len(self._notes), len(self._counts)))
        table[:, self._is_present] = [note.squares for note in self._notes]
        fixed = like.layers, like.trainable, like.has_grad, like.nonfinite
        alike = partial(Observation, leftover=False, graph=like.graph)
        for step, (rms, squares) in enumerate(zip(np.sqrt(table / self._counts), table, strict=True), first):
            note = self._notes.popleft()
            yield note, alike(step, *fixed, rms, squares, note.loss, batches=note.batches)
