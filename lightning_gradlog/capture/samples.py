"""Turning what was measured at a recorded step into rows and saved tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..diagnosis.evidence import Observation
from ..options import Options
from ..storage.schema import Floats, Rows
from . import moments
from .activations import Collected
from .gradients import Reading
from .moments import COUNT, SEEN
from .ranks import Ranks
from .saving import Piece, parameter_pieces
from .targets import Targets
from .updates import Snapshot


@dataclass
class Sample:
    """One recorded step. Its `update` rows follow once the optimizer has stepped.

    Attributes:
        skipped: The loss scaler skips this step.
        saves: Whole tensors are saved at this step.
    """

    targets: Targets
    ranks: Ranks
    step: int
    epoch: int
    skipped: bool
    saves: bool
    rows: list[Rows] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    _snapshot: Snapshot | None = None
    _weight_rms: dict[int, float] = field(default_factory=dict)

    @property
    def awaits_update(self) -> bool:
        return self._snapshot is not None

    def add_parameters(self, reading: Reading, optimizer: int, seen: Observation, options: Options) -> None:
        inventory, group = self.targets.inventory, self.targets.groups[optimizer]
        trainable = [index for index, is_on in zip(group.indices, seen.trainable, strict=True) if is_on]
        if options.tracks("grad"):
            self._add_parameter_rows("grad", trainable, reading.table[group.rows[seen.trainable]])
            self.pieces += [reading.pieces[index] for index in trainable if index in reading.pieces]
        if not (options.tracks("weight", "update") and group.indices):
            return
        if reading.weights is None:
            weights = inventory.moments_of(group.indices, inventory.weights(group.indices), self.ranks)
        else:
            weights = reading.weights[group.rows]
        if options.tracks("weight"):
            exist = weights[:, SEEN] > 0  # A lazy layer has no weights before its first call.
            indices = [index for index, is_there in zip(group.indices, exist, strict=True) if is_there]
            self._add_parameter_rows("weight", indices, weights[exist])
            self._save("weight", indices, inventory.weights(indices))
        if options.tracks("update"):
            self._snapshot = Snapshot(inventory, trainable)
            self._weight_rms = dict(zip(group.indices, moments.rms(weights).tolist(), strict=True))

    def add_activations(self, collected: Collected, divisor: float) -> None:
        """`divisor` takes the loss scale and the number of ranks out of the output gradients."""
        for kind in dict.fromkeys(key.kind for key in collected.keys):
            rows = [row for row, key in enumerate(collected.keys) if key.kind == kind]
            table = moments.divided(collected.table[rows], divisor if kind == "output_grad" else 1)
            self._add_rows(kind, [collected.keys[row].name for row in rows], table)

    def add_updates(self) -> dict[str, float]:
        """Replace `rows` with the updates. Returns each one's RMS over that of its weight."""
        snapshot, self._snapshot, self.rows = self._snapshot, None, []
        if snapshot is None or not snapshot.indices:
            return {}
        inventory, changes = snapshot.inventory, snapshot.changes()
        table = inventory.moments_of(snapshot.indices, changes, self.ranks)
        self._add_parameter_rows("update", snapshot.indices, table)
        self._save("update", snapshot.indices, changes)
        sizes = zip(snapshot.indices, moments.rms(table).tolist(), strict=True)
        return {inventory.names[i]: size / self._weight_rms[i] for i, size in sizes if self._weight_rms[i]}

    def _add_parameter_rows(self, kind: str, indices: Sequence[int], table: Floats) -> None:
        table = table.copy()
        for row in np.flatnonzero(table[:, SEEN] == 0).tolist():
            table[row, COUNT] = self.targets.inventory.numel(indices[row])
        self._add_rows(kind, [self.targets.inventory.names[index] for index in indices], table)

    def _add_rows(self, kind: str, names: list[str], table: Floats) -> None:
        if names:
            status = moments.status(table, skipped=self.skipped and kind in ("grad", "update", "output_grad"))
            numel = np.rint(table[:, COUNT]).astype(np.int64).tolist()
            self.rows.append(Rows(kind, names, status.tolist(), numel, moments.statistics(table)))

    def _save(self, kind: str, indices: Sequence[int], tensors: Sequence[object]) -> None:
        if self.saves:
            self.pieces += parameter_pieces(kind, self.targets, self.ranks, indices, tensors).values()
