"""Three chained sub-models, with a stray .detach() after the first. Which get a gradient?"""

import torch
from torch import nn

from lightning_gradlog import parameter_table

model = nn.ModuleDict({"encoder": nn.Linear(64, 32), "mixer": nn.Linear(32, 32), "head": nn.Linear(32, 10)})
optimizer = torch.optim.Adam(model.parameters())

features = model["encoder"](torch.randn(8, 64)).detach()
model["head"](model["mixer"](features)).square().mean().backward()

print(parameter_table(model, optimizer).to_string(index=False), end="\n\n")
print(parameter_table(model, totals=True).to_string(index=False))
