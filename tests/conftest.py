import logging
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@pytest.fixture(params=["numba", "torch", "accelerator"])
def kernel(request, monkeypatch):
    """Runs a test with each way of measuring. The last is the code for accelerators, run on the CPU."""
    if request.param == "numba":
        pytest.importorskip("numba")
    else:
        monkeypatch.setenv("GRADLOG_KERNEL", "torch")
    if request.param == "accelerator":
        monkeypatch.setattr("lightning_gradlog.tensors.devices.is_host", lambda device: False)
        monkeypatch.setattr("lightning_gradlog.tensors.devices.is_cuda", lambda device: True)
    return request.param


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
