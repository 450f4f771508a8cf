"""Draw the autograd graph of a small model, in which one layer is frozen and one is cut off by mistake."""

import shutil

import torch
from torch import nn

from lightning_gradlog import draw_graph


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16).requires_grad_(False)
        self.hidden = nn.Linear(16, 16)
        self.gate = nn.Linear(16, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        x = self.embed(x)
        gate = self.gate(x).sigmoid().detach()  # The mistake: `gate` will never learn.
        return self.head(self.hidden(x).tanh() * gate)


torch.manual_seed(0)
model = Model()
loss = nn.functional.mse_loss(model(torch.randn(32, 8)), torch.randn(32, 1))
loss.backward()

path = "graph.svg" if shutil.which("dot") else "graph.dot"  # Only DOT works without Graphviz's program.
draw_graph(loss, model, path)
print(f"Wrote {path}")
