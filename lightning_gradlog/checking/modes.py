"""Eval mode, against itself and against train mode."""

from typing import Any

import torch
from torch import Tensor, nn

from ..notices import listed
from ..tensors.sandbox import RandomState
from .trial import Fault, NotChecked, Trial

_ROUNDING = 1e-3  # Of the predictions' spread. Some kernels add up in no fixed order.
_MASKED = 1e4  # A score of this size is a mask.
_SMALLEST_GAP = 0.5  # Of the predictions' spread too.
_TIMES_THE_NOISE = 2  # Of two passes in train mode.

DRAWS_NOISE = Fault(
    "In eval mode, the same batch gets other predictions each time. That is right if the step draws noise, "
    "masks or augmentations, as for a VAE or diffusion.",
    "note",
)


def updating_norms(model: nn.Module) -> list[Any]:
    """BatchNorm and its like, where they are in train mode."""
    return [each for each in model.modules() if each.training and getattr(each, "track_running_stats", False)]


def random_eval(trial: Trial) -> Fault | None:
    """The predictions are random in eval mode."""
    with trial.sandbox():
        trial.model.eval()
        first, dropouts = _predict(trial)
        later = RandomState.now(trial.device)
        if any(module.training for module in trial.model.modules()):
            raise NotChecked("needs a step that leaves all modules in eval mode")
    with trial.sandbox(later):
        trial.model.eval()
        second, _ = _predict(trial)
    tolerance = 0 if dropouts else _ROUNDING
    if first.shape == second.shape and not _distance(first, second) > tolerance:
        return None
    if not dropouts:
        return DRAWS_NOISE
    return Fault(
        f"Dropout stays on in eval mode, in {listed(dict.fromkeys(dropouts))}, so the same batch gets other "
        "predictions each time. Pass training=self.training to F.dropout, set an attention's dropout_p to 0 "
        "in eval mode, and make nn.Dropout in __init__.",
        name=dropouts[0],
    )


def eval_gap(trial: Trial) -> Fault | None:
    """Eval mode computes something else than what is trained.

    Running statistics are given those of this batch first, as a long run would give them its data's.
    """
    with trial.sandbox():
        norms = updating_norms(trial.model)
        unchanging = [module for module in norms if module.momentum == 0]
        for module in norms:
            module.momentum = 0.0 if module.momentum == 0 else 1.0
        trained, _ = _predict(trial)
        later = RandomState.now(trial.device)
        trial.start.restore()
        trial.model.eval()
        evaluated, _ = _predict(trial)
    with trial.sandbox(later):
        again, _ = _predict(trial)
    if not trained.shape == evaluated.shape == again.shape:
        raise NotChecked("needs predictions of the same shape in each pass")
    gap = _distance(trained, evaluated)
    if gap <= max(_SMALLEST_GAP, _TIMES_THE_NOISE * _distance(trained, again)):
        return None
    far = f"The predictions in eval mode differ from those in train mode by {gap:.2g} times their own spread."
    stale = [entry.name for entry in trial.modules if entry.module in unchanging]
    if not stale:
        return Fault(
            f"{far} Unless that is meant, look for code that tests self.training, or one BatchNorm that is "
            "called on unlike inputs.",
            "note",
        )
    return Fault(
        f"{far} Training does not update the running statistics of {listed(stale)}, which eval mode uses. "
        "Give these layers a momentum above 0. In torch it is the weight of the new batch, 0.1 by default.",
        name=stale[0],
    )


def _predict(trial: Trial) -> tuple[Tensor, list[str]]:
    seen = trial.watch()
    return seen.prediction.detach().float(), seen.dropouts


def _distance(one: Tensor, other: Tensor) -> float:
    """The RMS of the difference, over the spread of the first."""
    is_score = torch.isfinite(one) & ((one != other) | (one.abs() < _MASKED))
    one, other = one[is_score], other[is_score]
    difference, spread = float((one - other).square().mean().sqrt()), float(one.std(correction=0))
    if difference and not spread > 0:
        raise NotChecked("needs predictions that differ from each other")
    return difference / spread if difference else 0.0
