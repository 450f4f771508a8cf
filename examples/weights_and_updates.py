"""How far does each step move each layer? Logs weights and updates beside the gradients."""

from digits import Classifier, digits, mlp
from lightning.pytorch import Trainer

from lightning_gradlog import GradientMonitor

monitor = GradientMonitor("weight", track=("grad", "weight", "update"), every_n_steps=10)
Trainer(max_epochs=2, callbacks=[monitor]).fit(Classifier(mlp()), digits())

run = monitor.run
print("Update / weight")
print(run.wide("rms", "update") / run.wide("rms", "weight"))
