"""Healthy networks whose gradients look odd in one way or another. Each maps 64 pixels to 10 classes."""

import torch
from torch import nn

from .parts import Apply, mlp


class Residual(nn.Module):
    """With `scale`, the branch is weighted by a LayerScale that starts there."""

    def __init__(self, *branch, scale=None):
        super().__init__()
        self.branch = nn.Sequential(*branch)
        self.scale = 1 if scale is None else nn.Parameter(torch.full((64,), scale))

    def forward(self, x):
        return x + self.scale * self.branch(x)


def layer_scale(stem=True):
    blocks = [Residual(nn.LayerNorm(64), *mlp(1, nn.GELU, (64, 64)), scale=1e-5) for _ in range(3)]
    return nn.Sequential(nn.Linear(64, 64) if stem else nn.Identity(), *blocks, nn.Linear(64, 10))


def batch_norm():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


def resnet():
    def convolution(inputs=8):
        return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    blocks = [nn.Sequential(Residual(*convolution(), nn.ReLU(), *convolution()), nn.ReLU()) for _ in range(3)]
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *convolution(1), nn.ReLU(), *blocks, *head)


def embeddings():
    """A token for each pixel and shade, in a table most of whose rows are never used."""
    tokens = Apply(lambda x: (x * 16).long() + 17 * torch.arange(64))
    return nn.Sequential(tokens, nn.Embedding(20_000, 4), nn.Flatten(), *mlp(1, sizes=(256, 10)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, 32))
        self.positions = nn.Parameter(torch.randn(1, 9, 32) * 0.02)
        self.rows = nn.Linear(8, 32)
        layers = [nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(2)]
        self.encoder, self.head = nn.Sequential(*layers), nn.Linear(32, 10)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), 1, 32), self.rows(x.view(-1, 8, 8))], 1)
        return self.head(self.encoder(tokens + self.positions)[:, 0])


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, num_layers=2, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 8, 8))[0][:, -1])


class Experts(nn.Module):
    """Each example goes to the one expert that a noisy router picks.

    An expert without examples has no gradient, or one of zeros if `calls_all`.
    """

    def __init__(self, calls_all=False):
        super().__init__()
        self.calls_all = calls_all
        self.stem, self.router = nn.Linear(64, 32), nn.Linear(32, 16)
        self.experts = nn.ModuleList(nn.Linear(32, 10) for _ in range(16))

    def forward(self, x):
        x = self.stem(x).relu()
        scores = self.router(x)
        weights, choices = (scores + 0.3 * torch.randn_like(scores)).softmax(1).max(1)
        logits = x.new_zeros(len(x), 10)
        for choice in range(len(self.experts)) if self.calls_all else choices.unique():
            logits[choices == choice] = self.experts[choice](x[choices == choice])
        return logits * weights[:, None] * len(self.experts)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a, self.b = nn.Linear(base.in_features, 4, False), nn.Linear(4, base.out_features, False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def lora():
    return nn.Sequential(*(Lora(layer) if isinstance(layer, nn.Linear) else layer for layer in mlp()))


class Heads(nn.Module):
    """Gives the digit, its parity and the image again."""

    def __init__(self):
        super().__init__()
        self.trunk = mlp()[:-1]
        self.digit, self.parity, self.image = nn.Linear(64, 10), nn.Linear(64, 2), nn.Linear(64, 64)

    def forward(self, x):
        features = self.trunk(x)
        return self.digit(features), self.parity(features), self.image(features) - x


class Pretrained(nn.Module):
    """A pretrained text encoder that reads a word for the ink in each pair of rows and of columns."""

    NAME = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self):
        from transformers import AutoModel, AutoTokenizer

        super().__init__()
        self.encoder = AutoModel.from_pretrained(self.NAME).train()
        self.head = nn.Linear(self.encoder.config.hidden_size, 10)
        vocabulary = AutoTokenizer.from_pretrained(self.NAME).vocab
        self.start = vocabulary["[CLS]"]
        self.words = torch.tensor([vocabulary[str(ink)] for ink in range(17)])

    def forward(self, x):
        ink = torch.cat([x.view(-1, 4, 16).sum(2), x.view(-1, 8, 4, 2).sum((1, 3))], 1)
        tokens = nn.functional.pad(self.words[ink.long()], (1, 0), value=self.start)
        return self.head(self.encoder(tokens).pooler_output)
