"""Keeping an optimizer from taking a step, which torch has no way to call off."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..model.inventory import Inventory
from ..tensors import sharding
from ..tensors.hooks import untraced
from ..tensors.measure import measure_norms
from ..tensors.optimizer_hooks import parameters_of
from ..tensors.sandbox import refill, values_of


class Skipper:
    """An optimizer that is told to skip still runs, and leaves the weights and its state as they were.

    Those of `torch.optim` pass over a parameter without a gradient, so the gradients are hidden from them.
    Others may count the step or move by their momentum, so their step is undone from a copy.
    """

    def __init__(self) -> None:
        self._waiting: list[Optimizer] = []
        self._handles: list[RemovableHandle] = []

    def expect(self, optimizers: Sequence[Optimizer]) -> None:
        """The next step of each of these is skipped, and no other."""
        self.release()
        self._waiting = list(optimizers)

    def before_apply(self, optimizer: Optimizer, inventory: Inventory) -> None:
        if optimizer not in self._waiting:
            return
        self._waiting.remove(optimizer)
        parameters = parameters_of(optimizer)
        _clear_gradients(parameters, inventory)
        undo: list[Callable[[], object]] = []
        undo += [partial(refill, container, container.copy()) for container in _containers(optimizer)]
        if type(optimizer).__module__.startswith("torch.optim."):
            undo += [partial(setattr, each, "grad", each.grad) for each in parameters]
            for each in parameters:
                each.grad = None
        else:
            held = (value for container in _containers(optimizer) for value in values_of(container))
            undo += [_keep(value) for value in held if isinstance(value, Tensor)]

        def after_step(*_: Any) -> None:
            for action in undo:
                action()

        self._handles.append(optimizer.register_step_post_hook(untraced(after_step)))

    def release(self) -> None:
        """The optimizers have stepped."""
        while self._handles:
            self._handles.pop().remove()


def why_unable(optimizer: Optimizer) -> str | None:
    """Why this optimizer's steps cannot be skipped."""
    try:
        optimizer.register_step_post_hook(lambda *_: None).remove()
    except AttributeError:
        name = type(optimizer).__name__
        return f"{name} takes no step hooks, as it does not call torch.optim.Optimizer.__init__"
    return None


@torch.no_grad()
def _clear_gradients(parameters: Sequence[Tensor], inventory: Inventory) -> None:
    """Also each other gradient with NaN. If nothing cleared it, all later steps would be skipped too."""
    others = [each.grad for each in inventory.tensors if each.grad is not None]
    squares = measure_norms([sharding.own_part(each) for each in others]).squares()
    spoiled = [each for each, square in zip(others, squares, strict=True) if not square < torch.inf]
    for gradient in [*spoiled, *(each.grad for each in parameters)]:
        if gradient is not None:
            gradient.zero_()


def _containers(optimizer: Optimizer) -> Iterator[Any]:
    """The dicts and lists that hold its settings, weights and state, and those of optimizers within it."""
    seen: set[int] = set()
    todo: list[Any] = [optimizer]
    while todo:
        value = todo.pop()
        if isinstance(value, Optimizer):
            value = vars(value)
        # torch keeps the hooks in OrderedDicts, and is going through them.
        if isinstance(value, dict | list) and id(value) not in seen and not isinstance(value, OrderedDict):
            seen.add(id(value))
            todo += values_of(value)
            yield value


def _keep(tensor: Tensor) -> Callable[[], object]:
    """A function that gives the tensor its present values back, from the host's memory."""
    values = sharding.own_part(tensor).detach().to("cpu", copy=True)
    return lambda: sharding.own_part(tensor).data.copy_(values)
