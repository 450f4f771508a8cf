"""The models of the speed benchmark, written out so that it needs no other package."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *_conv(inputs, outputs, 3, stride), nn.ReLU(), *_conv(outputs, outputs, 3, 1)
        )
        self.skip = nn.Sequential(*(_conv(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def _conv(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18():
    """11.7M elements in 62 tensors."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = *_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


class Transformer(nn.Module):
    def __init__(self, words, positions, width, heads, depth):
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(positions, width)
        layer = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, 4 * width, **layer) for _ in range(depth))
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        x = self.words(ids) + self.positions.weight[: ids.shape[1]]
        return (self.norm(self.layers(x)) @ self.words.weight.T).transpose(1, 2)


def gpt2():
    """The tensors of GPT-2: 124M elements in 148."""
    return Transformer(50257, 1024, 768, 12, 12)


def tiny_transformer():
    """0.2M elements in 52 tensors."""
    return Transformer(100, 16, 64, 4, 4)


def small_tensors():
    """0.5M elements in 1,000 tensors."""
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(500)))


def many_tensors():
    """1.8M elements in 50,000 tensors."""
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(25_000)))


def mlp():
    """85,000 elements in 3 layers."""
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def with_gradients(net):
    for parameter in net.parameters():
        parameter.grad = torch.randn_like(parameter) * 1e-3
    return net
