"""Small trainings that really learn, for the tests of what the rules find in them."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradlog import GradlogWarning
from tests.training import Module, fit, monitor


class Net(nn.Module):
    """`forward(net, x)` runs the layers, which are registered from the last to the first."""

    def __init__(self, forward=None):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.c, self.b, self.a = (
            nn.Linear(16, 3),
            nn.Linear(16, 16),
            nn.Linear(16, 16),
            nn.Linear(4, 16),
        )
        self.run = forward or with_change(lambda x: x)

    def forward(self, x):
        return self.run(self, x)


def with_change(change):
    """`change` is applied to the output of `b`."""
    return lambda net, x: net.head(net.c(change(net.b(net.a(x).tanh())).tanh()).tanh())


def examples(count, size=32):
    source = torch.Generator().manual_seed(1)
    return [(x, x[:, :3].argmax(1)) for x in torch.randn(count, size, 4, generator=source)]


def entropy(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def adam(lr=1e-2, **options):
    return lambda net: torch.optim.Adam(net.parameters(), lr, **options)


def learner(net=None, loss=entropy, optimizer=None, kind=Module):
    return kind(Net() if net is None else net, loss, optimizer or adam())


def findings(module, data=30, *callbacks, watch=None, **options):
    """The findings of a run. Its warnings must be exactly its findings that are no notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watcher = monitor(**{"every_n_steps": 50} | (watch or {}))
        run = fit(module, examples(data) if isinstance(data, int) else data, watcher, *callbacks, **options)
    told = sorted(str(warning.message).split()[0] for warning in caught if warning.category is GradlogWarning)
    assert told == sorted(f"[{rule}]" for rule in run.findings.query("severity != 'note'")["rule"])
    return list(run.findings.itertuples())


def alarms(*arguments, **options):
    return [finding for finding in findings(*arguments, **options) if finding.severity != "note"]


def assert_only(found, rule, name, *words):
    assert [(finding.rule, finding.name) for finding in found] == [(rule, name)], found
    for text in words:
        assert text in found[0].message, found[0].message
