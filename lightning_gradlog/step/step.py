"""One optimizer step: the work that was started for it, and the rows and evidence that come of it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from ..diagnosis.evidence import Observation
from ..schema import SCALARS, Floats, Histograms, Mask, Records, Rows, Statistics
from ..tensors import moments
from ..tensors.devices import Download
from ..tensors.moments import BINS, COUNT, SEEN, SQUARES
from ..tensors.pending import Pending, fetch
from .parts import TensorPart
from .reading import Reading
from .window import Window


@dataclass(eq=False)
class Step:
    """An optimizer step that is being measured. It holds all that it takes to judge it, now or later.

    Attributes:
        number: The optimizer steps before this one.
        trainable: Which of the optimizer's selected parameters required a gradient.
        is_due: The schedule samples this step. All ranks agree on that.
        is_checked: The rules get their costlier evidence from it: often at first, and rarely later.
        is_recorded: It gets rows, because it is due or because a rule has asked for them.
        is_late: It is judged during the next step, so that nothing waits for the device.
        had_backward: The loop has reported the backward that led to it.
        awaits_update: A signal has more to measure once the optimizer has stepped.
        rank_means: Scalars that are averaged over ranks in a due step.
        rank_flags: Those of all ranks come together in a due step, so that they can agree on a collective.
        lr: The learning rate of the optimizer's first group.
        applied_norm: The total norm of the gradients as the optimizer got them, if that was measured.
        evidence: Fields for the rules' `Observation`, besides those of the gradients.
        first_nan_output: The first module whose tracked output held NaN.
        weight_rms: By index in the inventory, if the weights were measured.
        update_ratios: By name, the RMS of the update over that of the weight.
    """

    number: int
    epoch: int
    optimizer: int
    window: Window
    reading: Reading
    trainable: Mask
    is_due: bool
    is_checked: bool
    is_recorded: bool
    is_late: bool
    had_backward: bool
    awaits_update: bool = False

    rows: list[Rows] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    rank_means: dict[str, float] = field(default_factory=dict)
    rank_flags: set[str] = field(default_factory=set)
    lr: float | None = None
    applied_norm: float | None = None
    tensor_parts: list[TensorPart] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    first_nan_output: str | None = None
    weight_rms: dict[int, float] = field(default_factory=dict)
    update_ratios: dict[str, float] = field(default_factory=dict)
    _finishers: list[Callable[[], None]] = field(default_factory=list)
    _pending: list[Pending] = field(default_factory=list)
    _downloads: list[Download] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.selection = self.reading.selection
        self.inventory = self.selection.inventory
        self.part = self.selection.by_optimizer[self.optimizer]

    @property
    def trainable_indices(self) -> list[int]:
        return list(compress(self.part.indices, self.trainable.tolist()))

    def when_ready(self, finish: Callable[[], None], *results: Pending) -> None:
        """Have `finish` called once these have arrived. By then, the model may be a step further."""
        self._finishers.append(finish)
        self._pending += results

    def start_transfer(self) -> None:
        """Have all that was started come to the host once it is done."""
        self._downloads = fetch([*self.reading.pending, *self._pending], wait=False)

    def arrives_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not all(download.has_arrived for download in self._downloads):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def finish(self) -> None:
        """Wait for all that was started, in one transfer, and let each signal turn its part into results."""
        fetch([*self.reading.pending, *self._pending])
        finishers, self._finishers, self._pending = self._finishers, [], []
        for finish in finishers:
            finish()

    # What follows is for finishers and after them.

    @cached_property
    def gradients(self) -> Observation:
        return self.reading.observation(self.optimizer, self.number, self.trainable)

    @property
    def is_empty(self) -> bool:
        """Whether no backward has led to this step, so that it says nothing about the model."""
        return not (self.had_backward or (self.reading.is_manual and self.gradients.has_grad.any()))

    @cached_property
    def total_norm(self) -> float | None:
        """Of all the optimizer's gradients, whatever the patterns. None if only the selected are measured."""
        others = self.reading.result.others
        if self.part.others and others is None:
            return None
        rest = 0 if others is None else others[self.part.others, SQUARES].sum()
        return math.hypot(self.gradients.total_norm, math.sqrt(rest))

    def observation(self) -> Observation:
        seen = self.gradients
        vars(seen).update(self.evidence, batches=self.window.batches)
        return seen

    def add_statistics(self, kind: str, names: list[str], table: Floats) -> None:
        """A row for each name, from its moments."""
        if names:
            skipped = self.gradients.skipped and kind in ("grad", "update", "output_grad")
            status = moments.status(table, skipped=skipped).tolist()
            numel = np.rint(table[:, COUNT]).astype(np.int64).tolist()
            self.rows.append(Statistics(kind, names, status, numel, moments.statistics(table)))
            if table[:, BINS].size and (seen := np.flatnonzero(table[:, SEEN])).size:
                counts = table[:, BINS] if len(seen) == len(table) else table[seen, BINS]
                self.rows.append(
                    Histograms(kind, [names[row] for row in seen], (counts + 0.5).astype(np.int64))
                )

    def add_parameter_statistics(self, kind: str, indices: Sequence[int], table: Floats) -> None:
        unseen = np.flatnonzero(table[:, SEEN] == 0).tolist()
        table = table.copy() if unseen else table
        for row in unseen:
            table[row, COUNT] = self.inventory.numel(indices[row])
        self.add_statistics(kind, [self.inventory.names[index] for index in indices], table)

    def take_rows(self) -> list[Rows]:
        """The rows and scalars that have not been taken before."""
        rows, scalars, self.rows, self.scalars = self.rows, self.scalars, [], {}
        return [*rows, Records(SCALARS, list(scalars.items()))] if scalars else rows
