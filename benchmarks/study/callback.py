"""The base of the study's callbacks, and the two that shape a run."""

import lightning.pytorch
import pytorch_lightning


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
    """Suits the Trainers of both of Lightning's packages."""

    def __deepcopy__(self, memo):
        """neuralforecast trains with copies of its callbacks, and we need what ours have seen."""
        return self


class StopAfter(Callback):
    """Ends a training early, so that a short run is the start of the long one, schedules included."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.should_stop = trainer.global_step >= self.steps


class Freeze(Callback):
    def __init__(self, names):
        self.names = names

    def setup(self, trainer, module, stage):
        for name in self.names:
            module.get_parameter(name).requires_grad_(False)
