"""The inputs, outputs and output gradients of one step, merged over calls and micro-batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...diagnosis.evidence import Units
from ...schema import Floats
from ...tensors import moments, sharding
from ...tensors.measure import measure
from ...tensors.measurement import Measurement
from ...tensors.pending import Elements, Pending


class Key(NamedTuple):
    """What a row is about. `suffix` tells apart the tensors of a module that has several."""

    kind: str
    module: str
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.module + self.suffix


@dataclass
class _Tensors:
    """The tensors that one key has been given."""

    measurements: list[Measurement] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    unit_peaks: list[tuple[int, int, Elements]] = field(default_factory=list)


class Calls:
    """What has passed through modules in one window. Each tensor is reduced as it comes.

    Only those that `is_saved` names are kept, as copies. Doubtful tensors, which may not belong to the
    training step, count only if their kind has no others.
    """

    def __init__(
        self, is_saved: Callable[[str], bool], bin_unit: Callable[[str], Tensor | float | None]
    ) -> None:
        self._is_saved, self._bin_unit = is_saved, bin_unit
        self._calls: defaultdict[tuple[Key, bool], _Tensors] = defaultdict(_Tensors)
        self._expected: defaultdict[tuple[Key, bool], int] = defaultdict(int)
        self._open_gradients: dict[tuple[object, bool], tuple[Key, Tensor]] = {}
        self._left_out: set[Key] = set()
        self._arrivals: dict[str, int] = {}

    def add(self, key: Key, tensor: Tensor, doubtful: bool, is_relu: bool = False) -> None:
        self._arrivals.setdefault(key.name, len(self._arrivals))
        calls = self._calls[key, doubtful]
        [local] = sharding.local_parts([tensor])
        calls.measurements.append(measure([local], bin_unit=self._bin_unit(key.kind)))
        if self._is_saved(key.module):
            calls.tensors.append(local.detach().to("cpu", copy=True))
        is_dense = local.layout is torch.strided and not local.is_nested
        if is_relu and is_dense and local.dim() > 1 and local.numel():
            # In three dimensions, channels come second after a convolution and last after a linear layer.
            for axis in (1, 2) if local.dim() == 3 else (1,):
                peaks = local.amax([dim for dim in range(local.dim()) if dim != axis])
                calls.unit_peaks.append((axis, len(local), Elements([peaks])))

    def expect(self, key: Key, tensor: Tensor, doubtful: bool) -> None:
        self._arrivals.setdefault(key.name, len(self._arrivals))
        self._expected[key, doubtful] += sharding.local_numel(tensor)

    def add_gradient(self, key: Key, gradient: Tensor, doubtful: bool, token: object, again: bool) -> None:
        """With `again`, the graph is kept, and another backward may add to this very gradient."""
        earlier = self._open_gradients.pop((token, doubtful), None)
        if earlier:
            gradient = earlier[1] + gradient
        if again:
            self._open_gradients[token, doubtful] = key, gradient.to(_summable(gradient.dtype), copy=True)
        else:
            self.add(key, gradient, doubtful)

    def leave_out(self, key: Key) -> None:
        self._left_out.add(key)

    def close(self) -> list[Pending]:
        """Take no more tensors. Returns what has to be fetched before the methods below."""
        for (_, doubtful), (key, gradient) in self._open_gradients.items():
            self.add(key, gradient, doubtful)
        sure = {key.kind for key, doubtful in self._calls if not doubtful}
        self._kept = {
            key: calls
            for (key, doubtful), calls in self._calls.items()
            if doubtful != (key.kind in sure) and key not in self._left_out
        }
        peaks = [peak for calls in self._kept.values() for *_, peak in calls.unit_peaks]
        return [*(each for calls in self._kept.values() for each in calls.measurements), *peaks]

    def records(self) -> dict[Key, Floats]:
        return {key: _merged(calls.measurements) for key, calls in self._kept.items()} | self._unreached()

    def tensors(self) -> list[tuple[Key, Tensor]]:
        return [(key, tensor) for key, calls in self._kept.items() for tensor in calls.tensors]

    def units(self) -> dict[str, list[Units]]:
        return {key.name: _units(calls.unit_peaks) for key, calls in self._kept.items() if calls.unit_peaks}

    def in_order(self, keys: Iterable[Key], modules: Sequence[str]) -> list[Key]:
        """By the order of modules, and then as they came."""
        places, arrivals = {name: place for place, name in enumerate(modules)}, self._arrivals
        return sorted(
            keys, key=lambda key: (places.get(key.module, len(places)), arrivals.get(key.name, len(arrivals)))
        )

    def _unreached(self) -> dict[Key, Floats]:
        """The size of each output that awaited a gradient, as a kind of its own until ranks are merged."""
        only_doubtful = all(doubtful for _, doubtful in self._expected)
        return {
            key._replace(kind="unreached"): moments.counting(count)
            for (key, doubtful), count in self._expected.items()
            if doubtful == only_doubtful and key not in self._left_out
        }


def _summable(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _merged(measurements: list[Measurement]) -> Floats:
    table = measurements[0].table.copy()
    for later in measurements[1:]:
        moments.merge_into(table, [0], later.table)
    return table.reshape(-1)


def _units(peaks: list[tuple[int, int, Elements]]) -> list[Units]:
    """One entry for each axis and width: a ReLU module may serve several layers."""
    found: dict[tuple[int, int], Units] = {}
    for axis, examples, measurement in peaks:
        is_active = measurement.values != 0
        before = found.get((axis, len(is_active)), Units(0, 0, 0))
        found[axis, len(is_active)] = Units(
            len(is_active), before.active | Units.bits(is_active), before.examples + examples
        )
    return list(found.values())
