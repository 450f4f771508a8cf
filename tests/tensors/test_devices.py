"""What differs on devices that the tests do not have. Fake and meta tensors stand in for theirs."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_gradlog.tensors import devices, kernel_torch
from lightning_gradlog.tensors.ranks import Ranks
from lightning_gradlog.tensors.scaling import loss_scale


class Copies(TorchDispatchMode):
    """The types that each operation between two devices touches."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves([args, result]) if torch.is_tensor(leaf)]
        if "copy" in function.name() and len({tensor.device for tensor in tensors}) > 1:
            self.dtypes.append({tensor.dtype for tensor in tensors})
        return result


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
def test_no_copy_both_leaves_its_device_and_casts_as_that_gives_garbage_on_mps(dtype, monkeypatch):
    monkeypatch.setattr(devices, "is_host", lambda device: False)
    monkeypatch.setattr(devices, "float64_device", lambda device: torch.device("cpu"))
    with FakeTensorMode(), Copies() as copies:
        view = torch.empty(9, dtype=dtype, device="meta")[2:]
        kernel_torch.reduce([view, view])
        kernel_torch.count_bins([view], 1.0)
        kernel_torch.product(view, view)
    assert copies.dtypes == [{dtype}] * 5


def test_the_loss_scale_is_read_where_the_scaler_keeps_it_and_does_not_follow_its_changes():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    scale = loss_scale(scaler, lambda: torch.device("meta"))
    scaler.update(2.0)
    assert scale.item() == 8


def test_under_nccl_objects_are_sent_from_our_own_gpu_and_rank_0_sends_itself_nothing(monkeypatch):
    current, sent = [], []

    @contextmanager
    def on_device(device):
        current.append(device)
        yield
        current.pop()

    answers = {
        "get_world_size": 2,
        "get_rank": 0,
        "get_backend": "undefined",
        "get_backend_config": "cuda:nccl",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    for name in ("all_gather_object", "gather_object", "broadcast_object_list"):
        monkeypatch.setattr(dist, name, lambda first, *_, **__: sent.append((first, *current)))
    monkeypatch.setattr(torch.cuda, "device", on_device)
    ranks = Ranks(True, ours := torch.device("cuda", 1))
    assert (ranks.from_first("a"), ranks.from_all("b")[0], ranks.to_first("large")[0]) == ("a", "b", "large")
    assert sent == [(["a"], ours), (["b", "b"], ours), (None, ours)]
