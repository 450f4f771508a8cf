import pytest
import torch

from tests.reference import mse
from tests.training import Gan, Module, batches, fit, monitor


class Logging(Module):
    """Each metric tells the step at which it is logged."""

    def training_step(self, batch, batch_idx):
        step = float(self.global_step)
        self.log("each", step)
        self.log("both", step, on_step=True, on_epoch=True, batch_size=1)
        self.log("loss", -step)
        if step in (1, 2):
            self.log("rare", step)
        return mse(self.net, batch)

    def on_train_batch_end(self, *_):
        self.log("late", self.global_step - 1.0)

    def on_train_epoch_end(self):
        self.log("closing", float(self.global_step))

    def validation_step(self, batch, batch_idx):
        self.log("val", float(self.global_step), batch_size=1)


@pytest.mark.parametrize("guard", [True, False])
def test_logged_metrics_stand_at_the_step_at_which_they_were_logged_and_never_repeat(guard):
    watcher = monitor(every_n_steps=2, guard=guard)
    scalars = fit(Logging(), batches(3), watcher, validation=batches(2), max_epochs=2).scalars
    logged = {name: scalars[name].dropna().to_dict() for name in scalars.columns[3:]}
    sampled, ends = {0: 0, 2: 2, 4: 4}, {3: 3, 6: 6}
    assert logged == {
        "each": sampled,
        "both_step": sampled,
        "logged/loss": {0: 0, 2: -2, 4: -4},
        "late": sampled,
        "rare": {2: 2},
        "val": ends,
        "closing": ends,
        "both_epoch": {3: 1, 6: 4},
    }
    assert list(scalars.columns[:3]) == ["loss", "lr", "grad_norm"]


def test_metrics_logged_after_manual_steps_go_with_the_last_step_of_their_batch():
    class LoggingGan(Gan):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.log("batch", float(batch_idx))

    scalars = fit(LoggingGan(), batches(4), monitor(every_n_steps=2)).scalars
    assert scalars["batch"].dropna().to_dict() == {1: 0, 5: 2}


def test_the_learning_rate_is_the_one_that_the_step_uses_for_each_group():
    def decaying(net):
        groups = [{"params": net.fc1.parameters()}, {"params": net.fc2.parameters(), "lr": 0.02}]
        optimizer = torch.optim.SGD(groups, 0.1)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}
        ]

    scalars = fit(Module(optimizer=decaying), batches(3), monitor()).scalars
    assert scalars["lr"].tolist() == pytest.approx([0.1, 0.05, 0.025])
    assert scalars["lr_group1"].tolist() == pytest.approx([0.02, 0.01, 0.005])
