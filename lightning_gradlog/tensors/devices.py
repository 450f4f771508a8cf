"""What differs between devices, and copies to and from one that do not wait for its queue."""

from functools import cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..schema import Floats


@cache  # torch builds the text of `type` anew each time.
def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def is_cuda(device: torch.device) -> bool:
    """There, a norm in float64 needs no copy of the tensor, and a result can be fetched without waiting."""
    return device.type == "cuda"


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


def as_float64(tensor: Tensor) -> Tensor:
    """A single copy that both leaves MPS and casts gives garbage, up to torch 2.13."""
    return tensor.to(float64_device(tensor.device)).to(torch.float64)


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From memory that is not pinned, CUDA may first wait for all earlier work."""
    host = torch.tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Download:
    """A copy of a tensor to the host. Unless it is to `wait`, it only joins the device's queue."""

    def __init__(self, tensor: Tensor, *, wait: bool) -> None:
        self._event = None
        if wait or not is_cuda(tensor.device):
            self._host = tensor.cpu()
            return
        backend = torch.get_device_module(tensor.device)
        self._host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._host.copy_(tensor, non_blocking=True)
        self._event = backend.Event()
        self._event.record(backend.current_stream(tensor.device))

    @property
    def has_arrived(self) -> bool:
        return self._event is None or bool(self._event.query())

    def result(self) -> Floats:
        """This waits for the copy alone, and not for the work that has been queued since."""
        if self._event:
            self._event.synchronize()
            self._event = None
        return self._host.numpy()
