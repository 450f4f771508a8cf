"""Finding a program's optimizers and models, which torch keeps no list of."""

import gc
import traceback
from collections.abc import Sequence
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..tensors import sharding
from ..tensors.optimizer_hooks import held_by

T = TypeVar("T")


def _instances_of(kind: type[T]) -> list[T]:
    """All that are alive. This takes a tenth of a second or so."""
    # `isinstance` would ask each object for its class, and some lazy ones answer with an import.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


class OwnOptimizers:
    """The optimizers of one model: those that the user has given, or else those that are seen to step it.

    Attributes:
        known: The given ones, or those that have been adopted so far.
    """

    def __init__(self, model: nn.Module, given: Sequence[Optimizer]) -> None:
        self.known = list(given)
        self.are_given = bool(given)
        self._parameters = held_by(*given) or set(map(id, model.parameters()))
        self._schedulers: list[LRScheduler] | None = None

    def include(self, optimizer: Optimizer) -> bool:
        return optimizer in self.known or not self._parameters.isdisjoint(held_by(optimizer))

    def adopt(self, optimizer: Optimizer) -> None:
        """If the first holds only some parameters, the others are looked for, so that none seems left out."""
        if optimizer in self.known:
            return
        self.known.append(optimizer)
        taken = held_by(optimizer)
        if len(self.known) > 1 or self._parameters <= taken:
            return
        for other in _instances_of(Optimizer):
            if "param_groups" not in vars(other) or "optimizer" in vars(other):  # It wraps another.
                continue
            held = held_by(other)
            is_stale = not held.isdisjoint(taken)
            if not (is_stale or held.isdisjoint(self._parameters)):
                self.known.append(other)
                taken |= held

    def schedulers(self) -> list[LRScheduler]:
        """The search is slow, so it is made once, and only if a scheduler has left its mark."""
        groups = [group for optimizer in self.known for group in optimizer.param_groups]
        if self._schedulers is None and any("initial_lr" in group for group in groups):
            self._schedulers = _instances_of(LRScheduler)
        return self._schedulers or []


class _Several(nn.ModuleDict):
    """Modules that one optimizer trains, and that the program keeps apart."""


def model_holding(optimizer: Optimizer) -> nn.Module | None:
    """The fewest outermost modules with its parameters. Several go by the names of their variables."""
    modules = [each for each in _instances_of(nn.Module) if "_modules" in vars(each)]
    modules = [each for each in modules if not isinstance(each, _Several)]
    inner = {id(child) for module in modules for child in module.children()}
    left, chosen = held_by(optimizer), []
    holding = {each: left & set(map(id, each.parameters())) for each in modules if id(each) not in inner}
    for module in sorted(holding, key=lambda each: (-len(holding[each]), not sharding.is_parallel(each))):
        if holding[module] & left:
            chosen.append(module)
            left -= holding[module]
    if len(chosen) <= 1:
        return chosen[0] if chosen else None
    names = variable_names()
    named: dict[str, nn.Module] = {}
    for module in chosen:
        name = names.get(id(module), type(module).__name__)
        is_taken = name in named or hasattr(nn.ModuleDict, name)
        named[f"{name}_{len(named)}" if is_taken else name] = module
    return _Several(dict(sorted(named.items())))


def variable_names() -> dict[int, str]:
    """By their `id`, what the callers call their modules, also as attributes of `self`."""
    names: dict[int, str] = {}
    for frame, _ in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(("lightning_gradlog.", "torch.")):
            own = getattr(frame.f_locals.get("self"), "__dict__", {})
            for name, value in (frame.f_globals | own | dict(frame.f_locals)).items():
                if issubclass(type(value), nn.Module) and name != "self":
                    names.setdefault(id(value), name)
    return names
