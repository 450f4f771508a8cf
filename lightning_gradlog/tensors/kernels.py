"""Which kernel measures which tensors. A compiled one serves only once it has agreed with torch."""

import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from ..notices import warn
from ..schema import Floats
from . import devices, kernel_torch
from .measurement import ALL, Measurement, Rows
from .moments import BINS, SQUARES

# Read once: a look at the environment costs a small model more than measuring it.
WANTED = os.environ.get("GRADLOG_KERNEL")

_CPU = torch.device("cpu")
_FOR_TRITON = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Kernel(Protocol):
    """Reductions of real, strided, non-empty tensors of one device and dtype. The results are float64."""

    def reduce(self, tensors: Sequence[Tensor]) -> tuple[Rows, Tensor | Floats]:
        """The index of the tensor that each record belongs to, and the records, each `RECORD` wide."""

    def reduce_rows(self, tensors: Sequence[Tensor]) -> tuple[Rows, Tensor | Floats]:
        """The same for each index of the first axis of each contiguous tensor, counted through them all."""

    def squares(self, tensors: Sequence[Tensor]) -> Tensor | Floats:
        """Each tensor's sum of squares."""

    def count_bins(self, tensors: Sequence[Tensor], unit: Tensor | float) -> Tensor | Floats:
        """The histogram of each tensor divided by `unit`."""


def choose(dtype: torch.dtype, device: torch.device, with_bins: bool) -> Kernel:
    """For tensors whose values lie one after another."""
    if WANTED == "triton" and devices.is_cuda(device) and dtype in _FOR_TRITON:
        return _checked("triton", dtype, device, False)
    if WANTED != "torch" and dtype is torch.float32 and device == _CPU:
        return _checked("numba", dtype, device, with_bins)
    return kernel_torch


@cache
def _checked(name: str, dtype: torch.dtype, device: torch.device, with_bins: bool) -> Kernel:
    """That kernel, or torch's in its place. A compiler and its cache can fail in many ways.

    Compiling histograms takes time, so it waits until they are needed.
    """
    if with_bins and _checked(name, dtype, device, False) is kernel_torch:
        return kernel_torch
    try:
        if name == "numba" and find_spec(name) is None:
            return kernel_torch
        kernel = cast(Kernel, import_module(f".kernel_{name}", __package__))
        ours, torchs = (_trial(each, dtype, device, with_bins) for each in (kernel, kernel_torch))
        if not np.allclose(ours, torchs, rtol=1e-5, atol=0, equal_nan=True):
            raise ArithmeticError("its test gave other numbers than torch")
    except Exception as error:
        warn(
            f"The {name} kernel cannot be used, so torch alone measures, which is slower. The cause: "
            f"{error!r:.200}"
        )
        return kernel_torch
    return kernel


def _trial(kernel: Kernel, dtype: torch.dtype, device: torch.device, with_bins: bool) -> Floats:
    """Tensors of odd sizes and addresses, of which one takes several blocks and one holds an inf."""
    values = torch.arange(70_003, device=_CPU).remainder(19).sub(5).div(4).to(dtype)
    values[-1] = torch.inf
    values = values.to(device)
    tensors = [values[:-2], values[1:4], values[7:16], values[-3:]]
    result = Measurement([0] * len(tensors), with_bins=with_bins)
    result.add_records(*kernel.reduce(tensors))
    result.add_sums(ALL, SQUARES, kernel.squares(tensors))
    if with_bins:
        result.add_sums(ALL, BINS, kernel.count_bins(tensors, 1.0))
    return result.table
