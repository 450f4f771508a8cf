"""What a front end tells of its training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..schema import Finding, Rows
from ..tensors.ranks import Ranks


class Listener:
    """Someone who follows a run on rank 0, such as the user's loggers."""

    def take_rows(self, step: int, rows: Sequence[Rows]) -> None:
        """Of a recorded step, in several parts."""

    def take_findings(self, step: int, findings: Sequence[Finding]) -> None:
        """All of them, whenever there is a new warning."""

    def close(self, step: int, findings: Sequence[Finding], workbook: str | None) -> None:
        """After the user's own last checkpoint, as this may be slow."""


@dataclass(frozen=True)
class Loop:
    """The training loop that is being recorded. What can change during a run is a function.

    Attributes:
        device: Where the loss scale is.
        scaler: The gradient scaler, if there is one.
        scales_loss: The losses that the loop reports have the loss scale in them.
        is_plain: A hand-written loop. Its optimizers step as one, and it reports no backward or validation.
        is_manual: The user's code runs between the backward and the step.
        accumulation: What the loop divides each loss by, if that is known.
        is_in_step: Whether a tensor that is computed now belongs to the coming step.
        may_be_compiled: Whether the model's forward may run in compiled code.
        is_clipped: The loop clips the gradients.
        max_norm: The value at which it clips their total norm, if it says that it does.
        clips_as_told: Nothing is known to change the gradients otherwise, so their norm can be worked out.
        batch: The batch that is being trained on, if the loop tells.
        replay: Computes that batch's loss once more, if the loop can.
        on_bare_step: Is called for a step with gradients that came from no reported backward.
        identity: What else the log should say of the run, such as its name in the user's logger.
        hyperparameters: What tells this run from the others of a sweep, as JSON values.
        listener: Is told of the samples, the findings and the workbook.
    """

    model: nn.Module
    optimizers: Callable[[], Sequence[Optimizer]]
    ranks: Ranks
    every_n_steps: int
    device: Callable[[], torch.device]
    scaler: Any = None
    scales_loss: bool = False
    is_plain: bool = False
    is_manual: bool = False
    accumulation: Callable[[], int | None] = lambda: None
    is_in_step: Callable[[], bool] = lambda: True
    may_be_compiled: bool = True
    is_clipped: bool = False
    max_norm: float | None = None
    clips_as_told: bool = False
    batch: Callable[[], object] = lambda: None
    replay: Callable[[], torch.Tensor] | None = None
    on_bare_step: Callable[[], None] = lambda: None
    identity: dict[str, str] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    listener: Listener = field(default_factory=Listener)

    def learning_rate(self, optimizer: int) -> Any:
        """Of the first group that takes this optimizer's step, as it is given there."""
        for each in self.stepping(optimizer):
            for group in each.param_groups:
                return group.get("lr")
        return None

    def stepping(self, optimizer: int) -> Sequence[Optimizer]:
        """The optimizers that take the step of this one."""
        return self.optimizers() if self.is_plain else [self.optimizers()[optimizer]]
