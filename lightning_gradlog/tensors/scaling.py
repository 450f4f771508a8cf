"""What a gradient scaler has done to the gradients."""

from collections.abc import Callable, Iterable
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..notices import warn
from .zero import EngineScaler

_warned_of: WeakSet[Any] = WeakSet()


def is_still_scaled(scaler: Any, optimizers: Iterable[Optimizer], *, usually: bool) -> bool:
    """Whether the scaler has yet to unscale these optimizers' gradients. It has no public way to tell.

    `usually` is the answer in an ordinary step, which is taken if its private state has moved.
    """
    if isinstance(scaler, EngineScaler):
        return True
    try:
        states = scaler._per_optimizer_states if scaler is not None and scaler.is_enabled() else {}
        return all(id(each) not in states or states[id(each)]["stage"].name == "READY" for each in optimizers)
    except (AttributeError, KeyError) as error:
        if scaler not in _warned_of:
            _warned_of.add(scaler)
            taken = "still scaled" if usually else "unscaled"
            warn(
                f"This gradient scaler does not tell if it has unscaled, so gradients are taken as {taken}: "
                f"{error!r}"
            )
        return usually


def loss_scale(scaler: Any, device: Callable[[], torch.device]) -> Tensor | None:
    """The scale of a gradient scaler, read without waiting for the device.

    It is on the scaler's own device, which the gradients need not share. `device` serves before its first
    use.
    """
    if scaler is None or not scaler.is_enabled():
        return None
    scale = getattr(scaler, "_scale", None)
    if isinstance(scale, Tensor):
        return scale.detach().clone()
    return cast(Tensor, scaler.scale(torch.ones((), dtype=torch.float32, device=device())))
