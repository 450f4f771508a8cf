import importlib
import logging
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the tests for GPUs run")


def pytest_configure(config):
    os.environ["GRADLOG_TEST_DEVICE"] = device = config.getoption("device")
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    elif not importlib.import_module("torch").cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and a build of torch for CUDA.")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@pytest.fixture
def as_on_cuda(monkeypatch):
    """CPU tensors take the branches that CUDA's take, so steps between samples are judged late."""
    monkeypatch.setattr("lightning_gradlog.tensors.kernels.WANTED", "torch")
    monkeypatch.setattr("lightning_gradlog.tensors.devices.is_host", lambda device: False)
    monkeypatch.setattr("lightning_gradlog.tensors.devices.is_cuda", lambda device: True)


@pytest.fixture
def device(request):
    """The GPU of `--device`, or else a CPU that is treated as one."""
    if (name := request.config.getoption("device")) == "cpu":
        request.getfixturevalue("as_on_cuda")
    return name


@pytest.fixture(params=["numba", "torch", "accelerator"])
def kernel(request, monkeypatch):
    """Runs a test with each way of measuring. The last is the code for CUDA, run on the CPU."""
    if request.param == "numba":
        pytest.importorskip("numba")
    elif request.param == "torch":
        monkeypatch.setattr("lightning_gradlog.tensors.kernels.WANTED", "torch")
    else:
        request.getfixturevalue("as_on_cuda")
    return request.param


@pytest.fixture
def triton(device, monkeypatch):
    """The Triton kernel, which must not fall back."""
    pytest.importorskip("triton")
    monkeypatch.setattr("lightning_gradlog.tensors.kernels.WANTED", "triton")
    return importlib.import_module("lightning_gradlog.tensors.kernel_triton")


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return pytest.importorskip("mlflow")


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(folder, str(tmp_path))
    module = pytest.importorskip("wandb")
    yield module
    module.finish()
    module.teardown()
