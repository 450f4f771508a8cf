"""Running part of a training step once more, without leaving a trace."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

_CONTAINERS = (dict, defaultdict, list, deque, set)


class RandomState(NamedTuple):
    """Of Python, numpy, and torch on the CPU and on one device."""

    python: Any
    numpy: Any
    host: Tensor
    device: torch.device
    on_device: Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        on_device = None
        if device.type != "cpu":
            on_device = torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), device, on_device)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.on_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.on_device, self.device)


@contextmanager
def sandbox(
    model: nn.Module, device: torch.device, start: RandomState | None = None, *, weights: bool = False
) -> Iterator[None]:
    """Afterwards the random state is as before, and so is what the model's modules hold.

    That covers buffers, modes, counters, and lists that a step appends to, whether they were changed in
    place or assigned anew. `.grad` is not kept: take gradients with `torch.autograd.grad`.

    Args:
        start: The random state to run from, such as that of a step's first forward.
        weights: Also put back the weights and which of them are frozen, from a copy in the host's memory.
    """
    containers = list(_containers(model))
    held = {id(value): value for container in containers for value in values_of(container)}.values()
    with ExitStack() as undo:  # It undoes the last first.
        for tensor in filter(_is_writable, held):
            undo.callback(_refill_tensor, tensor, tensor.clone())
        for container in containers:
            undo.callback(refill, container, container.copy())
        for weight in model.parameters() if weights else ():
            undo.callback(setattr, weight, "requires_grad", weight.requires_grad)
            is_plain = type(weight.data) is Tensor and not nn.parameter.is_lazy(weight)  # Nor quantized.
            if is_plain and not weight.is_inference():
                undo.callback(_refill_weight, weight, weight.data, weight.data.to("cpu", copy=True))
        for rewind in filter(None, map(_rewind_of, held)):
            undo.callback(rewind)
        undo.callback(RandomState.now(device).restore)
        if start:
            start.restore()
        yield


def _containers(model: nn.Module) -> Iterator[Any]:
    """Each module's attributes, and the containers among them, one of which holds its buffers."""
    for module in model.modules():
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its first call cannot be undone.
            continue
        yield vars(module)
        for value in vars(module).values():
            if type(value) in _CONTAINERS:
                yield value
            if type(value) in (dict, defaultdict):
                yield from (inner for inner in value.values() if type(inner) in _CONTAINERS)
            elif isinstance(value, torch.optim.Optimizer):  # A new scheduler sets its rates.
                yield from value.param_groups
            elif isinstance(value, LRScheduler):
                yield vars(value)
                yield from value.optimizer.param_groups


def _rewind_of(value: object) -> Callable[[], object] | None:
    """For a generator of random numbers, a function that puts it back to where it is now."""
    if type(value) is torch.Generator:
        return partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if type(value) is np.random.RandomState:
        return partial(value.set_state, value.get_state(legacy=False))
    if type(value) is np.random.Generator:
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _is_writable(value: Any) -> bool:
    """An expanded tensor takes no writes, and nor does one that was made in inference mode."""
    is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return is_plain and not (value.requires_grad or value.is_inference() or 0 in value.stride())


def _refill_tensor(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        tensor.data.copy_(values)  # By `.data`, a graph that has saved it does not notice.


def _refill_weight(weight: nn.Parameter, data: Tensor, values: Tensor) -> None:
    weight.data = data.copy_(values)


def refill(container: Any, contents: Any) -> None:
    if len(container) == len(contents) and all(map(is_, values_of(container), values_of(contents))):
        return
    if not isinstance(container, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
        return
    for key in container.keys() - contents.keys():
        del container[key]
    container.update(contents)


def values_of(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
