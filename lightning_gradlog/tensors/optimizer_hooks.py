"""Catching the moment between any clipping and the optimizer's use of the gradients."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .hooks import untraced


def call_before_use(
    optimizers: Iterable[Optimizer], action: Callable[[Optimizer], None]
) -> list[RemovableHandle]:
    """A step that has a closure gets its gradients from it, so then `action` follows each call of that."""

    def after(closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        loss = closure()
        action(optimizer)
        return loss

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(after, kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(after, args[1], optimizer), *args[2:]), kwargs
        return action(optimizer)

    handles = []
    for optimizer in optimizers:
        with suppress(AttributeError):  # Wrappers such as Lookahead need not have hooks.
            handles.append(optimizer.register_step_pre_hook(untraced(before_step)))
    return handles
