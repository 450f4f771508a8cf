"""Expected values, from plain PyTorch loops and numpy in float64. Nothing here uses the library."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn import functional as F


def values_of(tensors):
    parts = []
    for tensor in tensors if isinstance(tensors, list) else [tensors]:
        tensor = tensor.detach().cpu().to_dense()
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        parts.append(tensor.double().reshape(-1).numpy())
    return np.concatenate(parts)


@np.errstate(all="ignore")
def statistics(tensors):
    x = values_of(tensors)
    return {
        "numel": x.size,
        "mean": x.mean(),
        "std": x.std(),
        "rms": np.sqrt((x**2).mean()),
        "norm": np.sqrt((x**2).sum()),
        "abs_mean": np.abs(x).mean(),
        "abs_max": np.abs(x).max(),
        "min": x.min(),
        "max": x.max(),
        "zero_frac": (x == 0).mean(),
        "nonfinite": (~np.isfinite(x)).sum(),
    }


def assert_statistics(row, tensors, rel=1e-5, label=""):
    """`rel` is the promised accuracy; `mean` is held to a tenth of it times `rms`, `std` to ten times it."""
    expected = statistics(tensors)
    size = expected["rms"] if np.isfinite(expected["rms"]) else 0
    assert row["numel"] == expected.pop("numel"), label
    for stat, value in expected.items():
        tolerance = {"mean": {"abs": rel / 10 * size}, "std": {"rel": 10 * rel, "abs": 1e-7 * size}}
        close = pytest.approx(value, nan_ok=True, **tolerance.get(stat, {"rel": rel, "abs": 0}))
        assert row[stat] == close, f"{label} {stat}"


def assert_rows(frame, expected, kind="grad", rel=1e-5):
    """The frame has these rows of this kind, in this order, and no others: `{step: {name: tensors}}`."""
    rows = frame[frame["kind"] == kind]
    wanted = [(step, name) for step, named in expected.items() for name in named]
    assert wanted
    assert list(zip(rows["global_step"], rows["name"], strict=True)) == wanted
    for row in rows.to_dict("records"):
        tensors = expected[row["global_step"]][row["name"]]
        if tensors is None:
            assert row["status"] == "no_grad"
            assert np.isnan([row["rms"], row["mean"], row["max"]]).all()
        else:
            assert_statistics(row, tensors, rel, f"{kind} of {row['name']} at step {row['global_step']}:")


def gradients(net, prefix="net.", divisor=1):
    return {
        prefix + name: None
        if p.grad is None
        else p.grad.to(torch.promote_types(p.dtype, torch.float64)) / divisor
        for name, p in net.named_parameters()
        if p.requires_grad
    }


def mse(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


def plain_loop(net, windows, optimizer=None, loss=mse, divisor=None, before_update=None, prefix="net."):
    """Train on windows of micro-batches. Returns `{kind: {step: {name: tensor}}}`, and the losses."""
    optimizer = optimizer or torch.optim.SGD(net.parameters(), 0.1)
    log = defaultdict(dict)
    for step, window in enumerate(windows):
        optimizer.zero_grad()
        losses = []
        for batch in window:
            if (value := loss(net, batch)) is not None:
                (value / (divisor or len(window))).backward()
                losses.append(value.item())
        log["loss"][step] = np.mean(losses) if losses else np.nan
        log["grad"][step] = {k: g if g is None else g.clone() for k, g in gradients(net, prefix).items()}
        log["weight"][step] = before = {prefix + n: p.detach().clone() for n, p in net.named_parameters()}
        if before_update:
            before_update(net)
        optimizer.step()
        log["update"][step] = {
            prefix + name: (
                p.detach() - before[prefix + name]
                if p.is_complex()
                else p.detach().double() - before[prefix + name].double()
            )
            for name, p in net.named_parameters()
            if p.requires_grad
        }
    return log


def by_hand(net, windows, forward, scale=1):
    """`forward(net, batch, call)` runs each layer as `call(name, x)`, and changes nothing in place."""
    log, optimizer = (
        defaultdict(lambda: defaultdict(lambda: defaultdict(list))),
        torch.optim.SGD(net.parameters(), 0.1),
    )
    for step, window in enumerate(windows):
        optimizer.zero_grad()
        outputs = []

        def call(name, x, step=step, outputs=outputs):
            y = net.get_submodule(name)(x)
            y.retain_grad()
            outputs.append((f"net.{name}", y))
            log["input"][step][f"net.{name}"].append(x)
            log["output"][step][f"net.{name}"].append(y)
            return y

        for batch in window:
            (forward(net, batch, call) / len(window) * scale).backward()
        for name, y in outputs:
            log["output_grad"][step][name].append(y.grad.double() / scale)
        for parameter in net.parameters():
            parameter.grad /= scale
        optimizer.step()
    return log


def singly(batches):
    return [[batch] for batch in batches]


def in_windows(batches, size):
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def every(n, by_step):
    return {step: value for step, value in by_step.items() if step % n == 0}
