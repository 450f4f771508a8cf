"""The Triton kernel apart from its accuracy, which test_measure.py holds to that of the others."""

import numpy as np
import pytest
import torch

from lightning_gradlog import GradlogWarning
from lightning_gradlog.schema import KINDS
from lightning_gradlog.tensors import kernel_torch, kernels
from lightning_gradlog.tensors.measure import measure
from lightning_gradlog.tensors.moments import COUNT, SUM
from tests.recording.test_cost import Operations
from tests.reference import assert_parts, assert_rows, plain_loop, singly
from tests.training import Module, batches, finish, fit, mlp, monitor, python

COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from lightning_gradlog.tensors import kernel_triton as ours

for capability in (80, 90):
    for stored in ours.STORED_AS.values():
        constants = {"stored": stored, "block": ours.BLOCK, "width": ours.RECORD}
        signature = {"pieces": "*i64", "records": "*fp64"} | dict.fromkeys(constants, "constexpr")
        source = ASTSource(ours.reduce_pieces, signature, constants)
        built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": ours.WARPS})
        assert f".target sm_{capability}" in built.asm["ptx"] and ".ftz" not in built.asm["ptx"]
        print(built.asm["cubin"][1:4].decode())
"""


@pytest.fixture
def unchecked():
    kernels._checked.cache_clear()
    yield
    kernels._checked.cache_clear()


def test_it_compiles_for_each_type_on_sm_80_and_sm_90_and_flushes_no_subnormal_number(triton, tmp_path):
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert finish(python("-W", "ignore", "-c", COMPILING, env=env)).split() == ["ELF"] * 8


def test_the_environment_asks_for_a_kernel():
    script = "from lightning_gradlog.tensors import kernels; print(kernels.WANTED)"
    assert finish(python("-c", script, env={"GRADLOG_KERNEL": "triton"})).split() == ["triton"]


def test_it_is_used_only_if_it_is_asked_for(triton, device, monkeypatch):
    assert kernels.choose(torch.bfloat16, torch.device(device), False) is triton
    monkeypatch.setattr(kernels, "WANTED", None)
    assert kernels.choose(torch.bfloat16, torch.device(device), False) is kernel_torch


def test_any_number_of_tensors_takes_one_launch_and_no_copy(triton, device, monkeypatch):
    tensors, grids = [torch.ones(size, device=device) for size in (*range(1, 40), 50_000)], []
    measure(tensors)

    class Counted:
        def __getitem__(self, grid):
            return lambda *_, **__: grids.append(grid)

    monkeypatch.setattr(triton, "reduce_pieces", Counted())
    with Operations() as operations:
        measure(tensors)
    assert grids == [(39 + 4,)]
    assert operations.launches.total() <= 6
    assert operations.largest == 43 * 7 * 8


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_kernel_that_fails_its_own_check_gives_way_to_torch(triton, device, unchecked, monkeypatch, fault):
    def broken(tensors, reduce=triton.reduce):
        if fault == "raises":
            raise RuntimeError("no driver")
        owners, records = reduce(tensors)
        return owners[1:], records[1:]

    monkeypatch.setattr(triton, "reduce", broken)
    with pytest.warns(GradlogWarning, match="The triton kernel cannot be used") as caught:
        tables = [measure([torch.arange(5.0, device=device)]).table for _ in range(2)]
    assert sum(warning.category is GradlogWarning for warning in caught) == 1
    np.testing.assert_array_equal([table[0, [COUNT, SUM]] for table in tables], [[5, 10]] * 2)


def test_a_training_logs_the_right_numbers_with_it(triton, device):
    watcher = monitor(track=KINDS[:3], stats=("rms", "histogram"), split={"fc2.weight": 1})
    run, expected = (
        fit(Module(), batches(2), watcher, accelerator=device, devices=1),
        plain_loop(mlp(), singly(batches(2))),
    )
    for kind in KINDS[:3]:
        assert_rows(run.frame, expected[kind], kind, rel=1e-4)
        assert_parts(run, expected[kind], "net.fc2.weight", 1, 7, kind, ["rms"], rel=1e-4)
