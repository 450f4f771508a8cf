"""What a gradient scaler has done to the gradients."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer


def is_still_scaled(scaler: Any, optimizers: Iterable[Optimizer]) -> bool:
    """Whether the scaler has yet to unscale these optimizers' gradients. It has no public way to tell."""
    states = scaler._per_optimizer_states if scaler is not None and scaler.is_enabled() else {}
    return all(id(each) not in states or states[id(each)]["stage"].name == "READY" for each in optimizers)


def loss_scale(scaler: Any, device: Callable[[], torch.device]) -> Tensor | None:
    """The scale of a gradient scaler, read without waiting for the device."""
    if scaler is None or not scaler.is_enabled():
        return None
    return cast(Tensor, scaler.scale(torch.ones((), dtype=torch.float32, device=device())))
