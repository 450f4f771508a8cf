"""Train a small ResNet on the digits, and log the gradients of each stage's first convolution."""

from collections import OrderedDict

from digits import Classifier, digits
from lightning.pytorch import Trainer, seed_everything
from torch import nn

from lightning_gradlog import GradientMonitor


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.shortcut(x)).relu()


def resnet():
    stages = {
        f"layer{n}": nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
        for n, (inputs, outputs) in enumerate([(8, 8), (8, 16), (16, 16), (16, 32)], start=1)
    }
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return nn.Sequential(OrderedDict(stem=nn.Conv2d(1, 8, 3, padding=1), **stages, head=head))


if __name__ == "__main__":
    seed_everything(0)
    monitor = GradientMonitor("*.0.conv1.weight", every_n_steps=10)
    trainer = Trainer(max_epochs=7, accelerator="cpu", log_every_n_steps=10, callbacks=[monitor])
    trainer.fit(Classifier(resnet()), digits())
    print(monitor.run.wide("rms").iloc[::5].to_string(float_format="%.2e"))
