"""One launch for many tensors. torch has only private names for that, so each has a plain loop behind it."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor


def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def subtract_from_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Each target becomes its source less itself."""
    if hasattr(torch, "_foreach_neg_") and hasattr(torch, "_foreach_add_"):
        torch._foreach_neg_(list(targets))
        torch._foreach_add_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.neg_().add_(source)


def norms(tensors: Sequence[Tensor], dtype: torch.dtype | None = None, order: float = 2) -> list[Tensor]:
    if hasattr(torch, "_foreach_norm"):
        return list(torch._foreach_norm(list(tensors), order, dtype=dtype))
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """All their values in one dimension. For a single tensor, that may be a view."""
    if hasattr(torch._utils, "_flatten_dense_tensors"):
        return cast(Tensor, torch._utils._flatten_dense_tensors(list(tensors)))
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
