"""The gradients of some losses, taken on the side so that the training does not notice."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .walk import functions_behind, why_backward_only_once


class NoExtraBackward(Exception):
    """The message says what in the model forbids it."""


def gradients_of(
    losses: Sequence[Tensor], weights: Sequence[Tensor], model: nn.Module
) -> Iterator[Sequence[Tensor | None]]:
    """For each loss in turn, its gradient for each weight that it reaches."""
    if any(
        getattr(m, "static_graph", False)
        for m in model.modules()
        if isinstance(m, nn.parallel.DistributedDataParallel)
    ):
        raise NoExtraBackward("DDP with static_graph=True counts on one backward in each step")
    if obstacle := why_backward_only_once(functions_behind([loss.grad_fn for loss in losses])):
        raise NoExtraBackward(obstacle)
    for loss in losses:
        with _leaving_no_trace(model, loss.device):
            gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
        yield gradients


@contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A checkpointed forward runs again, and may draw random numbers or update running statistics."""
    buffers = [
        (b, b.detach().clone())
        for b in model.buffers()
        if b.layout is torch.strided and not nn.parameter.is_lazy(b)
    ]
    with ExitStack() as stack:
        devices = [device] if device.type == "cuda" else []
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        try:
            yield
        finally:
            for buffer, before in buffers:
                if (
                    buffer.shape == before.shape and 0 not in buffer.stride()
                ):  # An expanded one takes no writes.
                    buffer.data.copy_(before)
