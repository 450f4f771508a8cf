"""A NaN that begins in the batch, the forward, the backward or the optimizer's step."""

import math

import torch

from ..survey import FAULTY_STEP, matrices
from .base import Fault, LayerFault, OutputFault, map_floats


class NonFinite(Fault):
    rule, steps, may_crash = "nonfinite", 10, True

    def took_effect(self, probe):
        """Some models raise an exception at the NaN, before any gradient has it."""
        ended_there = len(probe.losses) == FAULTY_STEP
        return ended_there or probe.first_nonfinite_gradient() == FAULTY_STEP


class InForward(NonFinite, OutputFault):
    name, word = "NaN in forward", "forward"

    def change(self, output):
        return torch.log(-1 - output.abs()) if self.trainer.global_step == FAULTY_STEP else output


class InBackward(NonFinite, OutputFault):
    name, word = "NaN in backward", "backward"

    def change(self, output):
        return output + torch.sqrt(output * 0) if self.trainer.global_step == FAULTY_STEP else output

    def took_effect(self, probe):
        had_finite_loss = all(map(math.isfinite, probe.losses[: FAULTY_STEP + 1]))
        return had_finite_loss and probe.first_nonfinite_gradient() == FAULTY_STEP


class InBatch(NonFinite):
    """Spoils the first column of the batch's first floating-point table, if it has one."""

    name, word = "NaN in batch", "batch"

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == FAULTY_STEP:
            inputs = []
            map_floats(inputs.append, batch)
            if tables := [tensor for tensor in inputs if tensor.dim() >= 2 and tensor.numel()]:
                tables[0][:, 0] = math.nan


class InOptimizer(NonFinite, LayerFault):
    name, word = "NaN in optimizer", "optimizer"

    def on_fit_start(self, trainer, module):
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self.spoil)

    def spoil(self, optimizer, args, kwargs):
        if self.trainer.global_step == FAULTY_STEP - 1:
            for matrix in matrices(self.layer).values():
                matrix.detach().fill_(math.nan)
