"""Train a network that barely learns, read why, apply the cure, and compare the two runs."""

from digits import Classifier, digits, mlp
from lightning.pytorch import Trainer, seed_everything
from matplotlib.figure import Figure
from torch import nn

from lightning_gradlog import GradientMonitor
from lightning_gradlog.cli import main as gradlog


def train(name, activation):
    seed_everything(0)
    monitor = GradientMonitor("weight", every_n_steps=10, dirpath=f"runs/{name}")
    trainer = Trainer(
        max_epochs=10,
        accelerator="cpu",
        callbacks=[monitor],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(mlp(depth=6, activation=activation)), digits())
    return monitor.run


def draw(runs, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    depth, loss = figure.subplots(1, 2)
    for (name, run), color in zip(runs.items(), ("tab:red", "tab:blue"), strict=True):
        rms = run.wide("rms").median()
        depth.semilogy(rms.index.str.removesuffix(".weight"), rms, "o-", color=color, label=name)
        loss.plot(run.scalars["loss"].dropna(), color=color)
    depth.set(title="Median gradient RMS of each weight", xlabel="layer, from input to output")
    loss.set(title="Loss", xlabel="step", ylim=0)
    depth.legend()
    figure.savefig(path)


if __name__ == "__main__":
    sick = train("sigmoid", nn.Sigmoid)  # Warns that the gradient vanishes, and says to try ReLU.
    cured = train("relu", nn.ReLU)
    gradlog(["compare", sick.path, cured.path])
    draw({"sigmoid": sick, "ReLU": cured}, "runs/cure.png")
