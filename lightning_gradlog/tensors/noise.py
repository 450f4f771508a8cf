"""Gaussian noise for gradients, from generators that depend on nothing but their labels."""

import hashlib
from collections.abc import Callable
from typing import Any, cast

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from . import sharding


def generator(device: torch.device, *labels: object) -> torch.Generator:
    """Equal labels give equal noise: on each replica, and again after a resume, with no state to save."""
    digest = hashlib.blake2b(repr(labels).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest, "big") >> 1)


@torch.no_grad()
def add_noise(gradient: Any, std: Tensor | float, source: torch.Generator) -> Tensor:
    """Add noise to this rank's part, in place. A sparse gradient gets it on its stored values, in a copy."""
    if gradient.is_sparse:
        gradient = gradient.coalesce()
    values = gradient.values() if gradient.is_sparse else sharding.own_part(gradient)
    values = torch.view_as_real(values) if values.is_complex() else values
    dtype = torch.promote_types(values.dtype, torch.float32)
    noise = torch.randn(values.shape, generator=source, dtype=dtype, device=source.device)
    std = std.to(values.device) if isinstance(std, Tensor) else std
    values.add_(noise.to(values.device).mul_(std * sharding.weight_of_term(gradient)))
    return gradient  # type: ignore[no-any-return]


def on_the_way_back(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same output, with `change` applied to the gradient of each tensor in it."""

    def reroute(tensor: Tensor) -> Any:
        return cast(Any, _Detour).apply(tensor, change) if tensor.requires_grad else tensor

    try:  # Only torch's own, private walk knows the containers that libraries have registered with it.
        from torch.utils._pytree import tree_map_only
    except ImportError:
        return apply_to_collection(output, Tensor, reroute)
    return tree_map_only(Tensor, reroute, output)


class _Detour(torch.autograd.Function):
    """An identity that changes the gradient. It copies, as a view changed in place loses its hooks."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        context.change = change
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.change(gradient), None
