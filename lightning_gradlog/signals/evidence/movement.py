"""Whether the weights move."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...diagnosis.evidence import Movement, ParameterGroup
from ...options import Options
from ...schema import Floats, Integers, Mask
from ...step.loop import Loop
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import moments, sharding
from ...tensors.measure import measure
from ...tensors.measurement import Measurement
from ...tensors.moments import SQUARES, SUM
from ...tensors.pending import Elements

_PROBED_ELEMENTS = 32


class _Snapshot(NamedTuple):
    """The weights at one checked step: this rank's moments, and a few elements with their gradients."""

    step: Step
    whole: Measurement
    weights: Elements
    gradients: Elements
    groups: list[ParameterGroup]
    is_absent: Mask
    precision: Floats


class WeightMovement(Signal):
    """A comparison of the weights from one checked step to the next, which needs no copy of them."""

    purpose = "whether weights move"

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._last: dict[int, _Snapshot] = {}

    def before_update(self, step: Step) -> None:
        if not step.is_checked:
            return
        inventory, indices = step.inventory, step.part.indices
        with torch.no_grad():
            given = zip(inventory.weights(indices), step.trainable.flags, strict=True)
            weights = [sharding.own_part(weight) if is_on else None for weight, is_on in given]
            gradients = inventory.gradients(indices)
            pairs = list(map(_probes, weights, map(sharding.own_part, gradients)))
        is_absent = np.array([each is None and not inventory.is_sharded for each in gradients], bool)
        of_weights = Elements([weight for weight, _ in pairs])
        of_gradients = Elements([gradient for _, gradient in pairs])
        precision = np.array([_precision(weight) for weight in weights])
        groups = self._groups(step)
        now = _Snapshot(step, measure(weights), of_weights, of_gradients, groups, is_absent, precision)
        last, self._last[step.optimizer] = self._last.get(step.optimizer), now

        def finish() -> None:
            if last and last.step.selection is step.selection and not last.step.totals.skipped:
                step.evidence.movement = self._movement(last, now)

        step.when_ready(self.contained(finish), now.whole, now.weights, now.gradients)

    def _groups(self, step: Step) -> list[ParameterGroup]:
        groups = [group for each in self.loop.stepping(step.optimizer) for group in each.param_groups]
        described = []
        for number, group in enumerate(groups):
            label = f"group {group.get('name', number)!r}" if len(groups) > 1 else "their optimizer"
            eps = group["eps"] if isinstance(group.get("eps"), float) else None
            described.append(ParameterGroup(label, _number(group.get("lr")), eps))
        return described

    def _group_of_each(self, step: Step) -> Integers:
        """An index into `_groups`, or -1."""
        inventory, found, first = step.inventory, np.full(len(step.part.indices), -1), 0
        for number in range(len(inventory.optimizers)) if self.loop.steps_as_one else [step.optimizer]:
            places = np.array([inventory.homes[index].get(number, -1) for index in step.part.indices], int)
            found = np.where(places < 0, found, first + places)
            first += inventory.group_counts[number]
        return found

    @np.errstate(all="ignore")
    def _movement(self, old: _Snapshot, new: _Snapshot) -> Movement:
        step, count = new.step, len(new.step.part.indices)
        # A layer that was frozen or thawed in between, or is lazy, has nothing to compare.
        is_alike = old.weights.sizes == new.weights.sizes
        before, after, gradients = (
            each.values[np.repeat(is_alike, each.sizes)] for each in (old.weights, new.weights, old.gradients)
        )
        owners = np.repeat(np.flatnonzero(is_alike), new.weights.sizes[is_alike])

        # Only an element with a gradient has a reason to move. If a layer has none, all stand in.
        probed = np.bincount(owners, gradients != 0, count).astype(float)
        counts = (gradients != 0) | (probed[owners] == 0)

        def total(values: Any) -> Any:
            return np.bincount(owners, np.where(counts, values, 0), count)

        change, squares = after - before, total(before**2)
        decay = np.where((total(1.0) >= 8) & (squares > 0), total(change * before) / squares, 0)
        drift = np.sqrt(total((change - decay[owners] * before) ** 2) / np.maximum(squares, total(after**2)))
        differs = (old.whole.table[:, [SUM, SQUARES]] != new.whole.table[:, [SUM, SQUARES]]).any(axis=1)
        return Movement(
            since=old.step.number,
            until=step.number,
            has_moved=differs & old.step.trainable.mask & step.trainable.mask,
            probed=probed,
            was_dropped=old.is_absent & old.step.observation.applied,
            changed=total(change != 0) / np.maximum(total(1.0), 1),
            drift=np.nan_to_num(drift),
            spacing=new.precision * moments.rms(new.whole.table),
            is_narrow=new.precision > torch.finfo(torch.float32).eps,
            group=self._group_of_each(step),
            groups=new.groups,
            earlier_groups=old.groups if len(old.groups) == len(new.groups) else new.groups,
        )


_NOTHING = torch.empty(0, device="cpu")


def _probes(weight: Tensor | None, gradient: Tensor | None) -> tuple[Tensor, Tensor]:
    """Views of the same few elements of both, spread over their memory."""
    if weight is None or gradient is None or not (_is_plain(weight) and _is_plain(gradient)):
        return _NOTHING, _NOTHING
    if weight.shape != gradient.shape:
        return _NOTHING, _NOTHING
    if not weight.is_contiguous():
        order = sorted(range(weight.dim()), key=weight.stride().__getitem__, reverse=True)
        weight, gradient = weight.permute(order), gradient.permute(order)
    stride = weight.numel() // _PROBED_ELEMENTS | 1  # An odd one does not stay in one column.
    return weight.reshape(-1)[::stride], gradient.reshape(-1)[::stride]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense and tensor.is_floating_point()


def _precision(weight: Tensor | None) -> float:
    return torch.finfo(weight.dtype).eps if weight is not None and weight.is_floating_point() else 0


def _number(value: object) -> float:
    """NaN for what is no number, or is on a device and would have to be waited for."""
    is_known = isinstance(value, int | float) or (isinstance(value, Tensor) and value.is_cpu)
    return float(value) if is_known else math.nan  # type: ignore[arg-type]
