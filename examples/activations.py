"""What goes into and out of each ReLU, and what gradient comes back to it? Also keeps whole tensors."""

from digits import Classifier, digits, mlp
from lightning.pytorch import Trainer

from lightning_gradlog import GradientMonitor

monitor = GradientMonitor("type:ReLU", track=("input", "output", "output_grad"), save_tensors="net.2")
Trainer(max_epochs=2, log_every_n_steps=10, callbacks=[monitor]).fit(Classifier(mlp()), digits())

run = monitor.run
print("Share of silent outputs")
print(run.wide("zero_frac", "output"))
print("The last output gradient of net.2:", run.tensor("net.2", kind="output_grad").shape)
print(f"As a sheet: gradlog export {run.path} -o relu.xlsx --tensor net.2 --kind output_grad")
