"""The gradients of some losses, taken on the side so that the training does not notice."""

import gc
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..tensors.sandbox import sandbox
from .walk import functions_behind, why_backward_only_once


class NoExtraBackward(Exception):
    """The message says what in the model forbids it."""


class ExtraBackward:
    """Backward passes through one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._may_retain = model, True

    def gradients(
        self, losses: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Iterator[Sequence[Tensor | None]]:
        """For each loss in turn, its gradient for each weight that it reaches."""
        for module in self._model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel) and module.static_graph:
                raise NoExtraBackward("DDP with static_graph=True counts on one backward in each step")
        obstacle = why_backward_only_once(functions_behind(loss.grad_fn for loss in losses))
        if obstacle:
            raise NoExtraBackward(obstacle)
        # The graph does not tell who has called `retain_grad`. The search is slow, so it ends if nobody has.
        retaining = []
        if self._may_retain:
            retaining = [each for each in gc.get_objects() if type(each) is Tensor and each.retains_grad]
        self._may_retain = bool(retaining)
        for loss in losses:
            retained = [tensor.grad for tensor in retaining]
            try:
                # A checkpointed forward runs again, and may draw random numbers or update running statistics.
                with sandbox(self._model, loss.device), torch.autocast(loss.device.type, enabled=False):
                    gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
            finally:
                for tensor, gradient in zip(retaining, retained, strict=True):
                    tensor.grad = gradient
            yield gradients
