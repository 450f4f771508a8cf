"""The inputs, outputs and output gradients of one step, merged over calls, micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..diagnosis.evidence import Units
from ..storage.schema import MODULE_KINDS, Floats
from . import moments, sharding
from .measure import Measurement, fetch, measure, measure_elements
from .moments import COUNT, SEEN, SUM
from .ranks import Ranks, SharedKeys


class Key(NamedTuple):
    """`suffix` tells apart the tensors of a module that has several."""

    kind: str
    module: str
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.module + self.suffix


@dataclass
class _Calls:
    """What one key has been given."""

    measurements: list[Measurement] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    unit_peaks: list[tuple[int, int, Measurement]] = field(default_factory=list)


class Collected(NamedTuple):
    """A step's records in the order of rows. A gradient that never came has a `COUNT`, but is not `SEEN`."""

    keys: list[Key]
    table: Floats
    tensors: dict[Key, list[Tensor]]
    units: dict[str, list[Units]]


class Activations:
    """Reduces each tensor as it comes. Only those that `is_saved` names are kept, as copies.

    Doubtful tensors, which may not belong to the training step, count only if their kind has no others.

    Attributes:
        fired: The modules that have been called in any sampled step.
    """

    def __init__(self, ranks: Ranks, is_saved: Callable[[Key], bool]) -> None:
        self._ranks, self._is_saved = ranks, is_saved
        self._shared: SharedKeys[Key] = SharedKeys(ranks)
        self._split: set[tuple[bool, str]] = set()
        self.fired: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self._calls: defaultdict[tuple[Key, bool], _Calls] = defaultdict(_Calls)
        self._expected: defaultdict[tuple[Key, bool], int] = defaultdict(int)
        self._open_gradients: dict[tuple[object, bool], tuple[Key, Tensor]] = {}
        self._spoiled: set[Key] = set()
        self._arrivals: dict[str, int] = {}

    def add(self, key: Key, tensor: Tensor, doubtful: bool, is_relu: bool = False) -> None:
        self._arrivals.setdefault(key.name, len(self._arrivals))
        calls = self._calls[key, doubtful]
        [local] = sharding.local_parts([tensor])
        calls.measurements.append(measure([local]))
        if self._is_saved(key):
            calls.tensors.append(local.detach().to("cpu", copy=True))
        if (
            is_relu
            and local.dim() > 1
            and local.numel()
            and local.layout is torch.strided
            and not local.is_nested
        ):
            # In three dimensions, channels come second after a convolution and last after a linear layer.
            for axis in (1, 2) if local.dim() == 3 else (1,):
                peaks = local.amax([dim for dim in range(local.dim()) if dim != axis])
                calls.unit_peaks.append((axis, len(local), measure_elements(peaks)))

    def expect(self, key: Key, tensor: Tensor, doubtful: bool) -> None:
        self._arrivals.setdefault(key.name, len(self._arrivals))
        self._expected[key, doubtful] += sharding.local_numel(tensor)

    def add_gradient(self, key: Key, gradient: Tensor, doubtful: bool, token: object, again: bool) -> None:
        """With `again`, the graph is kept, and another backward may add to this very gradient."""
        if earlier := self._open_gradients.pop((token, doubtful), None):
            gradient = earlier[1] + gradient
        if again:
            self._open_gradients[token, doubtful] = key, gradient.to(_summable(gradient.dtype), copy=True)
        else:
            self.add(key, gradient, doubtful)

    def spoil(self, key: Key) -> None:
        self._spoiled.add(key)

    def measurements(self) -> Iterator[Measurement]:
        for calls in self._calls.values():
            yield from calls.measurements
            yield from (peaks for *_, peaks in calls.unit_peaks)

    def collect(self, order: Sequence[str], numbers: dict[str, float]) -> tuple[Collected, dict[str, float]]:
        """End the step: merge its records over ranks, and with them average `numbers`. A collective."""
        for (_, doubtful), (key, gradient) in self._open_gradients.items():
            self.add(key, gradient, doubtful)
        fetch(self.measurements())
        sure = {key.kind for key, doubtful in self._calls if not doubtful}
        kept = {
            key: calls
            for (key, doubtful), calls in self._calls.items()
            if doubtful != (key.kind in sure) and key not in self._spoiled
        }
        records = {key: _merged(calls.measurements) for key, calls in kept.items()}
        records |= self._unreached()
        if self._ranks.size > 1:
            records, numbers = self._merge_ranks(records, numbers)
        for key in [key for key in records if key.kind == "unreached"]:
            records.setdefault(key._replace(kind="output_grad"), records.pop(key))
        places = {name: place for place, name in enumerate(order)}
        keys = sorted(
            records,
            key=lambda key: (
                MODULE_KINDS.index(key.kind),
                places.get(key.module, len(places)),
                self._arrivals.get(key.name, len(self._arrivals)),
            ),
        )
        self.fired.update(key.module for key in keys)
        self.clear()
        tensors = {key: calls.tensors for key, calls in kept.items() if calls.tensors}
        units = {key.name: _units(calls.unit_peaks) for key, calls in kept.items() if calls.unit_peaks}
        table = np.array([records[key] for key in keys]).reshape(-1, moments.WIDTH)
        return Collected(keys, table, tensors, units), numbers

    def is_split(self, key: Key) -> bool:
        """Whether tensor-parallel ranks hold different parts of this tensor."""
        return (key.kind == "input", key.name) in self._split

    def _unreached(self) -> dict[Key, Floats]:
        """The size of each output that awaited a gradient, as a kind of its own until ranks are merged."""
        only_doubtful = all(doubtful for _, doubtful in self._expected)
        return {
            key._replace(kind="unreached"): _counting(count)
            for (key, doubtful), count in self._expected.items()
            if doubtful == only_doubtful and key not in self._spoiled
        }

    def _merge_ranks(
        self, records: dict[Key, Floats], numbers: dict[str, float]
    ) -> tuple[dict[Key, Floats], dict[str, float]]:
        for name, value in numbers.items():
            records[Key("number", name)] = record = _counting(1)
            record[SUM] = value
        keys, table = self._shared.table(records)
        copies = np.ones(len(keys))
        if self._ranks.per_batch > 1:
            # A plain tensor does not say whether it is split over these ranks. Copies have equal moments.
            alike = self._ranks.alike_in_batch(table)
            self._split.update(
                (k.kind == "input", k.name) for k, same in zip(keys, alike, strict=True) if not same
            )
            copies[[k.kind != "number" and not self.is_split(k) for k in keys]] = self._ranks.per_batch
        merged = dict(zip(keys, self._ranks.merge(table, copies), strict=True))
        present = {key: record for key, record in merged.items() if record[SEEN] or record[COUNT]}
        numbers = {k.module: float(r[SUM] / r[COUNT]) for k, r in present.items() if k.kind == "number"}
        return {key: record for key, record in present.items() if key.kind != "number"}, numbers


def _summable(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _merged(measurements: list[Measurement]) -> Floats:
    table = moments.empty(1)
    moments.merge_into(table, [0] * len(measurements), np.concatenate([m.table for m in measurements]))
    return table.reshape(-1)


def _counting(count: int) -> Floats:
    record: Floats = moments.empty(1)[0]
    record[COUNT] = count
    return record


def _units(peaks: list[tuple[int, int, Measurement]]) -> list[Units]:
    """One entry for each axis and width: a ReLU module may serve several layers."""
    found: dict[tuple[int, int], Units] = {}
    for axis, examples, measurement in peaks:
        is_active = measurement.table[:, SUM] != 0
        active = int.from_bytes(np.packbits(is_active).tobytes(), "big")
        before = found.get((axis, len(is_active)), Units(0, 0, 0))
        found[axis, len(is_active)] = Units(
            len(is_active), before.active | active, before.examples + examples
        )
    return list(found.values())
