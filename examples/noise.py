"""Train with decaying gradient noise. Under plain SGD, it is what the update has beyond the gradient."""

import torch
from digits import Classifier, digits, mlp
from lightning.pytorch import Trainer

from lightning_gradlog import GradientMonitor, GradientNoise


class WithSgd(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


monitor = GradientMonitor("net.1.weight", track=("grad", "update"), every_n_steps=10)
noise = GradientNoise("net.1", std=0.1, gamma=0.55)
Trainer(max_epochs=2, callbacks=[monitor, noise]).fit(model := WithSgd(mlp(), lr=0.1), digits())

run = monitor.run
print("Size of the noise")
print(((run.wide("rms", "update") / model.lr) ** 2 - run.wide("rms") ** 2) ** 0.5)
