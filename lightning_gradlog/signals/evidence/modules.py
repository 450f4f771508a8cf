"""The modules' state, against what is trained."""

import math

import numpy as np
from torch import Tensor, nn

from ...diagnosis.summaries import Modes
from ...model.inventory import Inventory
from ...model.names import NamedModule
from ...schema import Floats
from ...step.signal import Signal
from ...step.step import Step
from ...tensors.excerpts import is_readable
from ...tensors.pending import Elements

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout
_UNIFORM_AT_FIRST = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_PROBED_ELEMENTS = 512
_FEWEST_ELEMENTS = 64  # To tell a distribution by.
_ROUNDING = 1.01  # Of bfloat16.


class ModuleModes(Signal):
    """Which dropouts and running statistics are on. This reads no tensor."""

    purpose = "the modules' modes"

    def before_update(self, step: Step) -> None:
        if not step.is_checked:
            return
        modes = Modes([], [], [], {})
        for entry in step.inventory.modules:
            module = entry.module
            has_statistics = vars(module).get("track_running_stats", False)
            if not (has_statistics or _drops_out(module)):
                continue
            modes.modules.append(entry.name)
            momentum = vars(module).get("momentum")
            if not module.training:
                if _is_trained(entry, step.inventory):
                    modes.trained_in_eval.append(entry.name)
            elif has_statistics and _is_frozen(module):
                if momentum != 0:
                    modes.frozen_in_train.append(entry.name)
            elif isinstance(momentum, int | float):
                modes.momenta[entry.name] = momentum
        step.evidence.modes = modes


def _drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout > 0
    return isinstance(module, _DROPOUTS) and module.p > 0


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _is_trained(entry: NamedModule, inventory: Inventory) -> bool:
    """A module without parameters goes by the nearest around it that has some."""
    while next(entry.module.parameters(), None) is None and entry.holders:
        entry = entry.holders[0]
    for parameter in entry.module.parameters():
        if parameter.requires_grad and (parameter.grad is not None or inventory.is_under_sharding):
            return True
    return False


class FrozenWeights(Signal):
    """Whether frozen layers hold what an initialization gives, going by a few hundred elements of each."""

    purpose = "the frozen weights"

    def before_update(self, step: Step) -> None:
        inventory = step.inventory
        if not step.is_checked or inventory.is_under_sharding:
            return
        frozen = [index for index, tensor in enumerate(inventory.tensors) if not tensor.requires_grad]
        layers: list[tuple[NamedModule, int]] = []
        probes: list[Tensor] = []
        for index, weight in zip(frozen, inventory.weights(frozen), strict=True):
            entry = inventory.parameters[index]
            if entry.name.rpartition(".")[2] == "weight" and weight is not None and _can_probe(weight):
                bias = getattr(entry.holders[0].module, "bias", None)
                if not (isinstance(bias, nn.Parameter) and not bias.requires_grad and _can_probe(bias)):
                    bias = weight.new_empty(0)
                layers.append((entry.holders[0], math.prod(weight.shape[1:])))
                probes += [_probe(weight), _probe(bias)]
        elements = Elements(probes)

        def finish() -> None:
            pieces = elements.vectors()
            step.evidence.untrained = [
                layer.name
                for (layer, fan_in), weight, bias in zip(layers, pieces[::2], pieces[1::2], strict=True)
                if _is_initial(layer.module, fan_in, weight, bias)
            ]

        step.when_ready(self.contained(finish), elements)


def _can_probe(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_readable(tensor) and tensor.is_contiguous()


def _probe(tensor: Tensor) -> Tensor:
    stride = tensor.numel() // _PROBED_ELEMENTS | 1  # An odd one does not stay in one column.
    return tensor.detach().view(-1)[::stride]


def _is_initial(module: nn.Module, fan_in: int, weight: Floats, bias: Floats) -> bool:
    """Training leaves no gain at exactly 1, no bias at exactly 0, and no matrix within its first bounds."""
    if fan_in == 1:
        return len(weight) > 1 and bool((weight == 1).all()) and not bias.any()
    if len(bias) > 1 and not bias.any():
        return True
    if len(weight) < _FEWEST_ELEMENTS or not isinstance(module, _UNIFORM_AT_FIRST):
        return False
    rms, largest = math.sqrt(np.mean(weight**2)), np.abs(weight).max()
    bound = 1 / math.sqrt(fan_in)
    return math.isclose(rms, bound / math.sqrt(3), rel_tol=0.2) and largest <= _ROUNDING * bound
