"""One optimizer step: the work that was started for it, and the rows and evidence that come of it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
from torch import Tensor

from ..diagnosis.evidence import Evidence, Observation
from ..diagnosis.guard import Totals
from ..schema import (
    DEFAULT_STATS,
    MANY_PARTS,
    SCALARS,
    STATS,
    Floats,
    Histograms,
    PartRow,
    PartRows,
    Records,
    Rows,
    Statistics,
)
from ..tensors import moments
from ..tensors.devices import Download
from ..tensors.moments import BINS, COUNT, SEEN
from ..tensors.pending import Numbers, Pending, fetch
from .loop import Loop
from .parts import TensorPart
from .reading import Reading
from .window import StepLoss, Window


class Step:
    """An optimizer step that is being measured. It holds all that it takes to judge it, now or later.

    Attributes:
        number: The optimizer steps before this one.
        part: The parameters that go with its optimizer, of which some are `trainable`.
        is_due: The schedule samples this step. All ranks agree on that.
        is_checked: The rules get their costlier evidence from it: often at first, and rarely later.
        is_recorded: It gets rows, because it is due or because the guard has asked for them.
        is_late: Its numbers are not read before the next step is under way, so that nothing waits for them.
        rank_means: Scalars that are averaged over ranks in a due step.
        rank_flags: Those of all ranks come together in a due step, so that they can agree on a collective.
        applied_norm: The total norm of the gradients as the optimizer got them, if that was measured.
        first_nan_output: The first module whose tracked output held NaN.
        weight_rms: By index in the inventory, if the weights were measured.
        update_ratios: By name, the RMS of the update over that of the weight.
        changes, activations: Whole tensors for the user's own statistics, which take them away: updates
            by index in the inventory, and each call's by kind and name.
    """

    is_due = is_checked = is_recorded = is_late = False
    applied_norm: float | None = None
    first_nan_output: str | None = None
    _loss: StepLoss | None = None
    _downloads: Sequence[Download] = ()

    def __init__(
        self, number: int, epoch: int, optimizer: int, loop: Loop, window: Window, reading: Reading
    ) -> None:
        self.number, self.epoch, self.optimizer = number, epoch, optimizer
        self._loop, self.window, self.reading = loop, window, reading
        self.selection = reading.selection
        self.inventory = self.selection.inventory
        self.part = self.selection.by_optimizer[optimizer]
        self.trainable = self.selection.trainable(optimizer)
        self.had_backward = window.had_backward or reading.window.had_backward
        self.evidence = Evidence(window.batches)

        self.rows: list[Rows] = []
        self.scalars: dict[str, float] = {}
        self.tensor_parts: list[TensorPart] = []
        self.rank_means: dict[str, float] = {}
        self.rank_flags: set[str] = set()
        self.weight_rms: dict[int, float] = {}
        self.update_ratios: dict[str, float] = {}
        self.changes: dict[int, Tensor] = {}
        self.activations: dict[tuple[str, str], list[Tensor]] = {}

        rate = loop.learning_rate(optimizer)
        self._rate = Numbers([] if rate is None else [rate])
        self._finishers: list[Callable[[], None]] = []
        self._pending: list[Pending] = [*reading.pending, self._rate]

    def add_loss(self, loss: StepLoss) -> None:
        self._loss = loss
        self._pending.append(loss.numbers)

    @property
    def is_quiet(self) -> bool:
        """Whether it gets nothing but the guard's norms and its row in the table of steps."""
        return not (self.is_recorded or self.is_checked)

    @property
    def trainable_indices(self) -> list[int]:
        return list(compress(self.part.indices, self.trainable.flags))

    def when_ready(self, finish: Callable[[], None], *results: Pending) -> None:
        """Have `finish` called once these have arrived. By then, the model may be some steps further."""
        self._finishers.append(finish)
        self._pending += results

    def start_transfer(self) -> None:
        """Have all that was started come to the host once it is done."""
        self._downloads = fetch(self._pending, wait=False)

    def arrives_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not all(download.has_arrived for download in self._downloads):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def collect(self) -> None:
        """Wait for what was started since the last call, in one transfer, and let the signals finish it."""
        fetch(self._pending)
        finishers, self._finishers, self._pending = self._finishers, [], []
        for finish in finishers:
            finish()

    # What follows is for finishers and after them.

    @cached_property
    def totals(self) -> Totals:
        return self.reading.totals(self.part, self.trainable)

    @cached_property
    def observation(self) -> Observation:
        """What the rules are shown."""
        squares = self.reading.squares(self.part)
        counts, is_seen = self.reading.selected.sizes(self.part.rows)
        return Observation(
            step=self.number,
            layers=self.part.layers,
            trainable=self.trainable.mask,
            has_grad=self.trainable.mask & is_seen,
            rms=np.sqrt(squares / np.maximum(counts, 1)),
            squares=squares,
            loss=self.loss,
            scale=self.totals.scale,
            skipped=self.totals.skipped,
            evidence=self.evidence,
        )

    @property
    def lr(self) -> float | None:
        """The learning rate of the optimizer's first group."""
        return next(iter(self._rate.values()), None)

    @property
    def loss(self) -> float | None:
        """The mean over ranks, without the loss scale."""
        loss = self._loss.value() if self._loss else None
        scale = self.reading.scale
        is_scaled = self._loop.scales_loss and not self.window.has_given_loss
        if loss is not None and scale is not None and is_scaled:
            loss /= scale or math.nan  # A scale that halves for ever ends at zero.
        return loss

    @property
    def mean_fingerprint(self) -> float | None:
        """That of the ranks' batches, if there are several."""
        return self._loss.mean_fingerprint() if self._loss else None

    @property
    def is_empty(self) -> bool:
        """Whether no backward has led to this step, so that it says nothing about the model."""
        if self.had_backward:
            return False
        return not (self._loop.is_manual and self.reading.has_any(self.part, self.trainable))

    @property
    def total_norm(self) -> float | None:
        """Of all the optimizer's gradients, whatever the patterns. None if only the selected are measured."""
        rest = self.reading.squares_of_others(self.part)
        return None if rest is None else math.hypot(self.totals.norm, math.sqrt(rest))

    def is_overflow(self, kind: str) -> bool:
        """Whether the loss scaler skips this step, so that the tensors of this kind mean nothing."""
        return self.totals.skipped and kind in ("grad", "update", "output_grad")

    def add_statistics(self, kind: str, names: list[str], table: Floats) -> None:
        """A row for each name, from its moments."""
        if not names:
            return
        status = moments.status(table, skipped=self.is_overflow(kind)).tolist()
        numel = np.rint(table[:, COUNT]).astype(np.int64).tolist()
        self.rows.append(Statistics(kind, names, status, numel, moments.statistics(table)))
        seen = np.flatnonzero(table[:, SEEN])
        if table[:, BINS].size and seen.size:
            counts = table[:, BINS] if len(seen) == len(table) else table[seen, BINS]
            self.rows.append(Histograms(kind, [names[row] for row in seen], (counts + 0.5).astype(np.int64)))

    def add_parameter_statistics(self, kind: str, indices: Sequence[int], table: Floats) -> None:
        unseen = np.flatnonzero(table[:, SEEN] == 0).tolist()
        table = table.copy() if unseen else table
        for row in unseen:
            table[row, COUNT] = self.inventory.numel(indices[row])
        self.add_statistics(kind, [self.inventory.names[index] for index in indices], table)

    def add_parts(
        self, kind: str, tables: Mapping[int, Floats], stats: Sequence[str], divisor: float = 1
    ) -> None:
        """From the moments of the parts of some parameters. A part's norm follows from its RMS."""
        tables = {index: table for index, table in tables.items() if table[0, SEEN]}
        if not tables or self.is_overflow(kind):
            return
        splits = self.selection.splits
        is_crowded = sum(split.number for split in splits.values()) > MANY_PARTS
        named = () if is_crowded and tuple(stats) == DEFAULT_STATS else stats
        wanted = [stat for stat in dict.fromkeys(["rms", *named]) if stat in STATS and stat != "norm"]
        starts = np.cumsum([0, *map(len, tables.values())])
        table = np.concatenate(list(tables.values()))
        if divisor != 1:
            table = moments.divided(table, divisor)
        parts, wholes = moments.statistics(table), moments.statistics(moments.folded(table, starts[:-1]))
        rows = []
        for place, index in enumerate(tables):
            own = parts[starts[place] : starts[place + 1]]
            for stat in wanted:
                column, name = STATS.index(stat), self.inventory.names[index]
                rows.append(PartRow(name, stat, wholes[place, column], splits[index].noun, own[:, column]))
        self.rows.append(PartRows(kind, rows))

    def take_rows(self) -> list[Rows]:
        """The rows and scalars that have not been taken before."""
        rows, scalars, self.rows, self.scalars = self.rows, self.scalars, [], {}
        return [*rows, Records(SCALARS, list(scalars.items()))] if scalars else rows
