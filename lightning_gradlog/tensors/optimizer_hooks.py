"""An optimizer's parameters, and the moment between any clipping and its use of their gradients."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .hooks import untraced

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Closure = Callable[[], Any]


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [tensor for each in optimizers for group in each.param_groups for tensor in group["params"]]


def held_by(*optimizers: Optimizer) -> set[int]:
    """The `id`s of their parameters."""
    return set(map(id, parameters_of(*optimizers)))


def call_before_use(
    optimizers: Iterable[Optimizer], action: Callable[[Optimizer], None]
) -> list[RemovableHandle]:
    """A step that has a closure gets its gradients from it, so then `action` follows each call of that."""

    def after(optimizer: Optimizer, closure: Closure) -> Any:
        loss = closure()
        action(optimizer)
        return loss

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        arguments = around_closure(args, kwargs, partial(after, optimizer))
        if arguments is None:
            action(optimizer)
        return arguments

    handles = []
    for optimizer in optimizers:
        with suppress(AttributeError):  # Wrappers such as Lookahead need not have hooks.
            handles.append(optimizer.register_step_pre_hook(untraced(before_step)))
    return handles


def around_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], hook: Callable[[Closure], Any]
) -> Arguments | None:
    """The arguments of an optimizer's step, with `hook(closure)` for its closure. None if it has none."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": partial(hook, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(hook, args[1]), *args[2:]), kwargs
    return None


def unwrapped(optimizer: Any) -> Optimizer:
    """Fabric and Accelerate wrap the optimizer that takes the step."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]
