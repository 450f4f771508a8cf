"""The loss at the start, and how far it falls when the model learns the one batch by heart."""

import math
import time
from collections.abc import Iterator

import torch
from torch import nn

from .trial import Fault, NotChecked, Trial, copy_of

RATES = (3e-3, 3e-4, 3e-2)
MOST_STEPS, MOST_SECONDS = 1000, 10.0
MOST_BYTES = 2**31
_BYTES_PER_WEIGHT = 16  # For its copy, its gradient and Adam's two moments.

_FITTED, _STUCK = 0.5, 0.95  # Shares of the loss of a constant prediction.
_LEAST_GAIN, _PATIENCE = 0.01, 50  # A rate is given up once the loss gains less in so many steps.
_WEIGHTS_PER_TARGET = 4

# A first loss of so many times that of a guess. An untrained model cannot know the mean of a regression.
_NOTE_FROM, _WARNING_FROM, _REGRESSION_FROM = 3, 8, 100


def first_loss(trial: Trial) -> Fault | None:
    """The model starts far worse than a guess."""
    with trial.sandbox():
        losses = [each.against_chance() for each in trial.watch().terms if each.is_plain]
    losses = [loss for loss in losses if loss.chance > 0]
    if not losses:
        raise NotChecked("needs one of torch's losses, to know what a guess would get")
    worst = max(losses, key=lambda loss: (not loss.may_be_meant, loss.value / loss.chance))
    if worst.value < (_REGRESSION_FROM if worst.is_regression else _NOTE_FROM) * worst.chance:
        return None
    is_sure = worst.value >= _WARNING_FROM * worst.chance and not worst.may_be_meant
    return Fault(
        f"The first {worst.function} is {worst.value:.3g} on average, where a guess would get "
        f"{worst.chance:.3g}. Look at the scale of the inputs and targets, and at how the last layer is "
        "initialized.",
        "warning" if is_sure else "note",
    )


def cannot_fit(trial: Trial, ignores_input: bool) -> Fault | None:
    """Only a loss with a known floor can fail. Any other may be as low as it can get."""
    weights = [weight for weight in trial.model.parameters() if weight.requires_grad]
    if ignores_input:
        raise NotChecked("needs predictions that depend on the batch")
    if trial.is_manual:
        raise NotChecked("needs one loss to minimize, and this step runs its own optimizers")
    size = sum(weight.numel() for weight in weights)
    if _BYTES_PER_WEIGHT * size > MOST_BYTES:
        raise NotChecked(f"would take more than {MOST_BYTES / 2**30:g} GiB of memory")
    deadline = time.monotonic() + MOST_SECONDS
    first, constant, targets = _start(trial)
    goal = _FITTED * constant if constant else first - _FITTED * abs(first)
    best, steps = first, 0
    for rate in RATES:
        with trial.with_other_values(weights):
            for loss in _descend(trial, weights, rate):
                best, steps = min(best, loss), steps + 1
                if best < goal:
                    return None
                if steps == MOST_STEPS or time.monotonic() > deadline:
                    budget = f"{MOST_STEPS} steps or {MOST_SECONDS:g} seconds"
                    raise NotChecked(f"ran out of its {budget}, {_progress(first, best)}")
    has_room = size >= _WEIGHTS_PER_TARGET * targets
    if not (constant and has_room and best > _STUCK * constant):
        raise NotChecked(f"cannot tell after {steps} steps, {_progress(first, best)}")
    has_frozen = any(not weight.requires_grad for weight in trial.model.parameters())
    return Fault(
        f"The model cannot fit this one batch. In {steps} steps of Adam at several learning rates, the loss "
        f"went from {first:.3g} to {best:.3g} at best, and one constant prediction for all examples would "
        f"get {constant:.3g}. Look for inputs that are all alike, a last activation that cannot reach the "
        "targets, weights that all start at zero, or a layer that blocks the gradient.",
        "note" if has_frozen else "warning",  # An adapter alone may be too weak.
    )


def _progress(first: float, best: float) -> str:
    return f"with the loss down from {first:.3g} to {best:.3g}"


def _start(trial: Trial) -> tuple[float, float | None, int]:
    """The loss. If that is just one of torch's, also that of a constant, and the number of targets."""
    with trial.sandbox():
        seen = trial.watch()
    first = seen.loss.item()
    for term in seen.terms:
        if math.isclose(term.value(), first, rel_tol=1e-2) and term.constant() > 0:
            return first, term.constant(), int(term.counts.sum())
    return first, None, 0


def _descend(trial: Trial, weights: list[nn.Parameter], rate: float) -> Iterator[float]:
    """The losses, until they stop falling.

    Each step draws the same random numbers, so that noise and dropout can be learned by heart too.
    """
    # Adam fails in half precision.
    copies = [each.data.to(torch.promote_types(each.dtype, torch.float32), copy=True) for each in weights]
    optimizer = torch.optim.Adam(copies, rate, betas=(0.9, 0.95))
    losses: list[float] = []
    while not _has_stalled(losses):
        for weight, copy in zip(weights, copies, strict=True):
            weight.data = copy.to(weight.dtype)
        trial.start.restore()
        loss = trial.loss(copy_of(trial.batch))
        losses.append(loss.item())
        if not loss.isfinite():
            raise NotChecked(f"met a loss of {losses[-1]} at a learning rate of {rate:g}")
        yield losses[-1]
        for copy, gradient in zip(copies, torch.autograd.grad(loss, weights, allow_unused=True), strict=True):
            copy.grad = None if gradient is None else gradient.to_dense().to(copy.dtype)
        optimizer.step()


def _has_stalled(losses: list[float]) -> bool:
    if len(losses) < 2 * _PATIENCE:
        return False
    earlier = min(losses[:-_PATIENCE])
    return earlier - min(losses) <= _LEAST_GAIN * abs(earlier)
