"""Running a step again must leave no trace."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradlog import NonFiniteError
from lightning_gradlog.tensors.sandbox import RandomState, sandbox
from tests.reference import mse
from tests.training import Module, batches, fit, monitor

CPU = torch.device("cpu")


class Restless(nn.Module):
    """Each call changes all that a module can hold."""

    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.outputs, self.total = nn.BatchNorm1d(3), 0, [], torch.zeros(())
        self.register_buffer("reassigned", torch.tensor(0))
        self.register_buffer("expanded", torch.arange(3.0).expand(4, -1))
        self.register_buffer("cache", None)

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.reassigned = self.reassigned + 1
        self.cache = self.last = x.detach()
        self.outputs.append(self.calls)
        return self.norm(x) + self.expanded[0]


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_a_module_is_as_before_also_after_an_exception():
    net = Restless()
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}

    def run_and_fail():
        with sandbox(net, CPU):
            net(torch.randn(5, 3))
            net.eval()
            raise KeyError

    with pytest.raises(KeyError):
        run_and_fail()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert (net.calls, net.outputs, net.total, net.cache) == (0, [], 0, None)
    assert net.norm.training
    assert not hasattr(net, "last")


def test_it_runs_from_an_earlier_random_state_and_goes_on_from_the_present_one():
    start = RandomState.now(CPU)
    first, second = draws(), draws()
    start.restore()
    draws()
    with sandbox(nn.Identity(), CPU, start):
        assert draws() == first
    assert draws() == second


def test_a_lazy_layer_that_has_not_run_does_not_keep_the_other_weights_from_being_put_back():
    net = nn.ModuleList([nn.LazyLinear(3), nn.Linear(2, 2)])
    before = net[1].weight.tolist()
    with sandbox(net, CPU, weights=True):
        net[1].weight.data.zero_()
    assert net[1].weight.tolist() == before
    assert net[0].has_uninitialized_params()


def test_a_graph_from_before_can_still_go_backward():
    net = Restless().eval()
    loss = net(torch.randn(5, 3)).sum()
    with sandbox(net, CPU):
        net.train()(torch.randn(5, 3))
    loss.backward()
    assert net.norm.bias.grad.tolist() == [5, 5, 5]


def test_the_search_for_a_nan_names_its_line_and_counts_no_step_twice():
    def loss(net, batch):
        return mse(net, batch) * torch.tensor(-1.0 if module.global_step == 2 else math.e).log()

    module = Module(nn.Sequential(nn.Linear(4, 3), Restless()), loss)
    with pytest.raises(NonFiniteError, match=r"in log\(\).*test_sandbox\.py"):
        fit(module, batches(4), monitor(on_nonfinite="raise"))
    restless = module.net[1]
    assert (restless.reassigned, restless.norm.num_batches_tracked, restless.outputs) == (3, 3, [1, 2, 3])
