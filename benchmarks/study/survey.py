"""The places in a model where a fault can be planted, found by watching one healthy step."""

from functools import partial

from torch import nn

from .callback import Callback

FAULTY_STEP = 7


class Survey(Callback):
    """Lists the modules that ran, in the order in which they first returned.

    It watches the step that gets the NaNs, since models with layer drop skip other layers on each step.
    """

    def __init__(self):
        self.ran, self._hooks = {}, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == FAULTY_STEP:
            self._hooks = [m.register_forward_hook(partial(self._note, n)) for n, m in module.named_modules()]
            self._module = module

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, name, module, inputs, output):
        self.ran.setdefault(name, module)

    def weight_layers(self):
        """The leaf modules with a weight matrix, frozen or not."""
        return [name for name, module in self.ran.items() if is_leaf(module) and matrices(module)]

    def learning_layers(self, probe):
        """Those of them whose matrix is trainable and gets gradient."""
        learning = probe.parameters.keys() - probe.without_signal()
        return [
            layer
            for layer in self.weight_layers()
            if any(probe.under(f"{layer}.{matrix}") & learning for matrix in matrices(self.ran[layer]))
        ]

    def late_blocks(self):
        """The members of a stack that hold several weight layers and end in the model's later half."""
        layers = self.weight_layers()
        return [
            name
            for name in self.ran
            if isinstance(self._module.get_submodule(name.rpartition(".")[0]), nn.ModuleList | nn.Sequential)
            and sum(layer.startswith(f"{name}.") for layer in layers) > 1
            and len(layers) / 2 < len(self.before(name, layers)) < len(layers)
        ]

    def before(self, name, layers):
        """Those of `layers` that returned before the named module did."""
        order = list(self.ran)
        earlier = set(order[: order.index(name)])
        return [layer for layer in layers if layer in earlier]


def matrices(module):
    return {name: p for name, p in module.named_parameters() if p.dim() >= 2}


def is_leaf(module):
    return not list(module.children())
