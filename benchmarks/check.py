"""Run `check` on the study's `transformers` architectures: healthy, and with a fault planted in each.

python -m benchmarks.check [--set tuning|held-out] [--only TEXT] [--fault NAME] [--messages]
"""

import argparse
import io
import time
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from copy import deepcopy
from statistics import median

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradlog import check

from .study.models import SETS


def healthy(net, batch):
    return True


def reshape_across_the_batch(net, batch):
    """The first embedding or convolution of the inputs is reshaped as if its examples came second."""
    rows = len(next(iter(batch.values())))

    def scramble(module, inputs, output):
        if output.ndim > 2 and len(output) == rows:
            swapped = output.reshape(-1, rows, output.shape[-1]).transpose(0, 1)
            return swapped.contiguous().view(output.shape)
        return None

    input_layers(net, batch)[0].register_forward_hook(scramble)
    return True


def dropout_left_on(net, batch):
    """F.dropout is called without `training`."""
    layer = input_layers(net, batch)[0]
    layer.register_forward_hook(lambda module, inputs, output: F.dropout(output, 0.1))
    return True


def inputs_lost(net, batch):
    """The data is multiplied by zero as it comes in."""
    for layer in input_layers(net, batch):
        layer.register_forward_hook(lambda module, inputs, output: 0 * output)
    return True


def first_layer_detached(net, batch):
    """Returns whether it has thus lost its gradient, which one that is shared with the head does not."""
    layer = input_layers(net, batch)[0]
    layer.register_forward_hook(lambda module, inputs, output: output.detach())
    return torch.autograd.grad(net(**batch).loss, layer.weight, allow_unused=True)[0] is None


def head_too_large(net, batch):
    """The last layer's output is a thousand times as large."""
    head = [module for module in net.modules() if isinstance(module, nn.Linear)][-1]
    head.register_forward_hook(lambda module, inputs, output: 1000 * output)
    return "labels" in batch


def input_layers(net, batch):
    """The embeddings and convolutions, in the order in which they run."""
    called = []
    with ExitStack() as hooks:
        for module in net.modules():
            if isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d):
                hooks.enter_context(module.register_forward_pre_hook(lambda layer, _: called.append(layer)))
        net(**batch)
    return list(dict.fromkeys(called))


def no_causal_mask(net, batch):
    """Returns whether the first logits now change with a late token, and did not before."""

    def unmask(module, args, kwargs):
        masks = [name for name in ("attention_mask", "mask") if kwargs.get(name) is not None]
        for name in masks:
            kwargs[name] = torch.full_like(kwargs[name], kwargs[name].dtype is torch.bool)
        return args, kwargs

    if batch.get("labels", torch.zeros(1)).ndim != 2 or sees_the_future(net, batch):
        return False
    for module in net.modules():
        if "Attention" in type(module).__name__:
            module.is_causal = False
            module.register_forward_pre_hook(unmask, with_kwargs=True)
    return sees_the_future(net, batch)


@torch.no_grad()
def sees_the_future(net, batch):
    name = "labels" if net.config.is_encoder_decoder else "input_ids"
    changed = batch[name].clone()
    changed[:, -2] += 1
    first, second = (net.eval()(**batch | {name: ids}).logits[:, 0] for ids in (batch[name], changed))
    net.train()
    return not torch.allclose(first, second, rtol=0, atol=1e-7)


PLANTS = {
    healthy: None,
    reshape_across_the_batch: "mixed_examples",
    no_causal_mask: "future_leak",
    dropout_left_on: "random_eval",
    inputs_lost: "ignored_input",
    first_layer_detached: "no_grad",
    head_too_large: "first_loss",
}


def examine(model, plant):
    """The checklist and the seconds that it took, or None if this fault cannot be planted."""
    torch.manual_seed(0)
    np.random.seed(0)  # wav2vec2 draws its masks from numpy.
    net, batch = model.make_net().train(), model.task()
    if not plant(net, batch):
        return None
    before = deepcopy((net.state_dict(), torch.get_rng_state()))
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        checklist = check(net, batch)
    seconds = time.perf_counter() - start
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    return checklist, seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check", description=__doc__.splitlines()[0])
    parser.add_argument("--set", choices=SETS, default="tuning")
    parser.add_argument("--only", default="", metavar="TEXT", help="run those with this in their name")
    parser.add_argument("--fault", choices=[plant.__name__ for plant in PLANTS], help="plant only this")
    parser.add_argument("--messages", action="store_true", help="print the checklists in full")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    models = [model for model in SETS[arguments.set] if model.make_net and arguments.only in model.name]
    plants = {plant: rule for plant, rule in PLANTS.items() if arguments.fault in (None, plant.__name__)}
    tried, right, ran, times = Counter(), Counter(), Counter(), []
    for model in models:
        for plant, rule in plants.items():
            result = examine(model, plant)
            if result is None:
                continue
            checklist, seconds = result
            is_note = checklist.findings["severity"] == "note"
            warnings, notes = (list(checklist.findings["rule"][mask]) for mask in (~is_note, is_note))
            tried[plant] += 1
            right[plant] += rule in warnings if rule else not warnings
            if plant is healthy:
                ran.update(checklist.checks.query("ran")["rule"])
                times.append(seconds)
            print(f"{model.name:44}{plant.__name__:26}{seconds:5.1f} s  warnings: {warnings}  notes: {notes}")
            if arguments.messages:
                print(checklist)
    for plant, rule in plants.items():
        print(f"{plant.__name__}: {right[plant]} of {tried[plant]} {'named' if rule else 'with no warning'}")
    if times:
        print(f"A healthy model took {median(times):.1f} s at the median, and {max(times):.1f} s at most.")
        print("How many healthy models each rule ran on:", dict(ran))


if __name__ == "__main__":
    main()
