"""Moments with torch alone, on any device, in a number of launches that follows the bytes.

Tensors are cut into pieces, and pieces of like size are copied side by side into the rows of one
float64 buffer. Each reduction over the rows then serves many tensors at once.
"""

from collections.abc import Iterator, Sequence
from math import inf

import torch
from torch import Tensor

from .moments import ABS_SUM, MAX, NEG_MIN, NONFINITE, SQUARES, SUM, ZEROS

COLUMNS = (MAX, NEG_MIN, SUM, SQUARES, ABS_SUM, ZEROS, NONFINITE)

# Elements in each of the two buffers: they fit a CPU's cache, and take 128 MiB on an accelerator.
CPU_BUFFER = 1 << 16
ACCELERATOR_BUFFER = 1 << 23


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


def reduce(tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    """Reduce real, strided, non-empty tensors of one device and dtype, without waiting for the device.

    Returns the index of the tensor that each record belongs to, and the records, with `COLUMNS`.
    """
    device = float64_device(tensors[0].device)
    capacity = CPU_BUFFER if device.type == "cpu" else ACCELERATOR_BUFFER
    pieces = [(piece.numel(), i, piece) for i, whole in enumerate(tensors) for piece in _cut(whole, capacity)]
    pieces.sort(key=lambda entry: -entry[0])
    sizes = [size for size, _, _ in pieces]
    buffers = torch.empty(2, min(capacity, 2 * sum(sizes)), dtype=torch.float64, device=device)
    records = torch.empty(len(COLUMNS), len(pieces), dtype=torch.float64, device=device)
    for batch in _batches(sizes, capacity):
        _reduce_batch([piece for _, _, piece in pieces[batch]], sizes[batch], buffers, records[:, batch])
    return [owner for _, owner, _ in pieces], records.T


def _cut(tensor: Tensor, capacity: int) -> Iterator[Tensor]:
    """Views that cover the tensor, none larger than the buffer."""
    if tensor.numel() <= capacity:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(capacity)
    elif rows := capacity // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _cut(row, capacity)


def _batches(sizes: list[int], capacity: int) -> Iterator[slice]:
    """Runs of falling sizes that fit the buffer, with each row at least half full."""
    start = 0
    for end, size in enumerate(sizes):
        if (end - start + 1) * sizes[start] > capacity or 2 * size < sizes[start]:
            yield slice(start, end)
            start = end
    yield slice(start, len(sizes))


def _reduce_batch(pieces: list[Tensor], sizes: list[int], buffers: Tensor, out: Tensor) -> None:
    width = sizes[0]
    values, scratch = buffers[:, : len(pieces) * width].view(2, len(pieces), width)
    high, neg_low, total, squares, abs_sum, zeros, nonfinite = out
    slots = [row[:size].view(piece.shape) for row, size, piece in zip(values, sizes, pieces, strict=True)]
    torch._foreach_copy_(slots, pieces)

    # Short rows are padded: with their first element for the extremes, then with zeros for the sums.
    filled = values
    if ragged := sizes[-1] < width:
        lengths = torch.tensor(sizes, device="cpu").to(values.device, non_blocking=True)
        padding = torch.arange(width, device=values.device) >= lengths[:, None]
        filled = torch.where(padding, values[:, :1], values, out=scratch)
        values.masked_fill_(padding, 0)
    torch.amax(filled, 1, out=high)
    torch.amin(filled, 1, out=neg_low).neg_()

    torch.sum(values, 1, out=total)
    torch.sum(torch.mul(values, values, out=scratch), 1, out=squares)
    torch.sum(values.abs_(), 1, out=abs_sum)
    torch.sum(torch.eq(values, 0, out=scratch), 1, out=zeros)
    torch.sum(torch.lt(values, inf, out=scratch), 1, out=nonfinite).neg_().add_(width)
    if ragged:
        zeros.add_(lengths).sub_(width)
