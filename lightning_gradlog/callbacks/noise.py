"""The callback that adds noise to gradients. It is the only part of the library that changes training."""

import math
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..model.inventory import Inventory
from ..model.patterns import Matches, Patterns, as_plain, parse_patterns, select
from ..notices import warn
from ..options import check_choice
from ..tensors import noise, sharding
from ..tensors.hooks import UncopiedHook, untraced
from ..tensors.optimizer_hooks import held_by
from ..tensors.scaling import is_still_scaled, loss_scale
from .base import Callback, check_strategy, trained_model, trainer_ranks
from .monitor import GradientMonitor

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class GradientNoise(Callback):
    """A callback that adds Gaussian noise to gradients, as in Neelakantan et al. (2015).

    At step t the variance is `std**2 / (1 + t)**gamma`, so `std**2` is the paper's eta. That size holds for
    the gradient of the whole step, whatever the loss scale, the accumulation and the number of ranks.
    The noise comes before Lightning's clipping, and `GradientMonitor` sees a gradient before its noise.

    Args:
        include: Which layers, with the patterns of `GradientMonitor`.
        std: The standard deviation at step 0.
        exclude: Patterns to leave out.
        gamma: The decay. 0 keeps the noise constant; the paper has 0.55.
        target: `"grad"` for the gradients of parameters, `"output_grad"` for those of modules' outputs.
        seed: Of the noise's own generator. The global random state is left alone.

    Example:
        >>> Trainer(callbacks=[GradientNoise("encoder", std=0.1, gamma=0.55)])
    """

    def __init__(
        self,
        include: Patterns = "*",
        std: float = 0.01,
        *,
        exclude: Patterns = (),
        gamma: float = 0.0,
        target: str = "grad",
        seed: int = 0,
    ) -> None:
        self._include = parse_patterns("include", include, required=True)
        self._exclude = parse_patterns("exclude", exclude)
        self._std, self._gamma = _size("std", std), _size("gamma", gamma)
        self._on_outputs = check_choice("target", target, ("grad", "output_grad")) == "output_grad"
        if not isinstance(seed, Integral):
            raise TypeError(f"`seed` must be a whole number, not {seed!r}.")
        self._seed: int = int(seed)
        self._handles: list[RemovableHandle] = []
        self._batch_idx: int = 0
        self._backwards: int = 0
        self._in_backward: bool = False
        self._sources: dict[str, torch.Generator] = {}

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage == "fit":
            check_strategy(
                trainer, type(self).__name__, DeepSpeedStrategy="it keeps gradients in buffers of its own"
            )

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._ranks, self._has_added = trainer_ranks(trainer), False
        # A further callback with this seed needs its own label, or it would repeat the first one's noise.
        alike = [c for c in trainer.callbacks if isinstance(c, GradientNoise) and c._seed == self._seed]  # type: ignore[attr-defined]
        place = next((place for place, callback in enumerate(alike) if callback is self), 0)
        self._labels = (self._seed, f"callback {place}") if place else (self._seed,)
        matches = self._select(trainer)
        matches.require_any()
        for sentence in matches.idle if trainer.is_global_zero else ():
            warn(sentence)
        for entry in matches.modules:
            # First in line, so that a monitor's hook gets our output, whose gradient has no noise yet.
            hook = UncopiedHook(untraced(partial(self._reroute, trainer, entry.name)))
            self._handles.append(entry.module.register_forward_hook(hook, prepend=True))

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        self._batch_idx, self._backwards = batch_idx, 0

    @untraced
    def on_before_backward(self, trainer: "Trainer", pl_module: "LightningModule", loss: Tensor) -> None:
        self._backwards, self._in_backward, self._sources = self._backwards + 1, True, {}

    @untraced
    def on_after_backward(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._in_backward = False

    @untraced
    def on_before_optimizer_step(
        self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer
    ) -> None:
        if self._on_outputs:
            return
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, GradientMonitor):  # Wherever it stands in the list, it looks first.
                callback.on_before_optimizer_step(trainer, pl_module, optimizer)
        if not self._inventory.is_current(trainer.optimizers):
            self._select(trainer)
        std = self._std_now(trainer, is_scaled=is_still_scaled(trainer.scaler, [optimizer], usually=False))
        stepping = held_by(optimizer)
        for index, gradient in zip(self._indices, self._inventory.gradients(self._indices), strict=True):
            tensor = self._inventory.tensors[index]
            if gradient is not None and id(tensor) in stepping:
                labels = (
                    trainer.global_step,
                    self._inventory.names[index],
                    self._inventory.spread(index, gradient).number,
                )
                noisy = noise.add_noise(gradient, std, noise.generator(tensor.device, *self._labels, *labels))
                self._has_added = True
                if noisy is not gradient:
                    tensor.grad = noisy

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._unhook()
        if not self._has_added and trainer.is_global_zero:
            warn(
                "GradientNoise has added no noise: no selected gradient came its way. Under manual "
                "optimization, use self.manual_backward(loss) and step what self.optimizers() returns."
            )

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self._unhook()

    def __getstate__(self) -> dict[str, Any]:
        """The options as plain values, and no part in the run."""
        state = {k: v for k, v in vars(self).items() if k not in ("_inventory", "_ranks", "log", "log_dict")}
        patterns = {key: tuple(map(as_plain, state[key])) for key in ("_include", "_exclude")}
        return state | patterns | {"_handles": [], "_sources": {}}

    def _select(self, trainer: "Trainer") -> Matches:
        self._inventory = inventory = Inventory(trained_model(trainer), trainer.optimizers)
        matches = select(
            inventory.parameters,
            inventory.modules,
            self._include,
            self._exclude,
            with_modules=self._on_outputs,
            with_inner=False,
        )
        self._indices = inventory.indices_of(matches.parameters)
        return matches

    def _std_now(self, trainer: "Trainer", *, is_scaled: bool) -> Tensor | float:
        std: float = self._std / (1 + trainer.global_step) ** (self._gamma / 2)
        scale = loss_scale(trainer.scaler, lambda: trainer.strategy.root_device) if is_scaled else None
        return std if scale is None else std * scale

    def _reroute(self, trainer: "Trainer", name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        return (
            noise.on_the_way_back(output, partial(self._disturb, trainer, name)) if trainer.training else None
        )

    def _disturb(self, trainer: "Trainer", name: str, gradient: Tensor) -> Tensor:
        if not self._in_backward:  # The inner gradient of a penalty is part of the loss.
            return gradient
        if name not in self._sources:
            place = (
                trainer.global_step,
                self._batch_idx,
                self._backwards,
                self._ranks.rank // self._ranks.per_batch,
            )
            self._sources[name] = noise.generator(
                gradient.device, *self._labels, name, *place, sharding.spread_of(gradient).number
            )
        # Each rank's gradient is later divided by the number of ranks, and this noise with it.
        std = self._std_now(trainer, is_scaled=True) * self._ranks.batches
        self._has_added = True
        return noise.add_noise(gradient.clone(), std, self._sources[name])

    def _unhook(self) -> None:
        self._in_backward = False
        while self._handles:
            self._handles.pop().remove()


def _size(option: str, value: object) -> float:
    message = f"`{option}` must be a number, 0 or more, not {value!r}."
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(message)
    if not 0 <= float(value) < math.inf:
        raise ValueError(message)
    return float(value)
