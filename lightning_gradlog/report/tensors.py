"""A whole tensor as a table with labelled columns."""

import math
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.grid import Wide

_MOST_IMPLICIT_ZEROS = 200_000_000


def as_table(name: str, tensor: Any) -> tuple[str, Wide, str]:
    """A title, the table, and a %-format that is exact for its numbers.

    It has a row for each index of the first dimension. The other dimensions are flattened into columns.
    """
    array = _as_array(name, tensor)
    rows, *rest = array.shape or (1,)
    titles = ["value"]
    if rest:
        titles = [f"[:, {', '.join(map(str, index))}]" for index in product(*map(range, rest))]
    values = array.reshape(rows, len(titles))
    if np.iscomplexobj(values):
        titles = [f"{title} {part}" for title in titles for part in ("real", "imag")]
        values = np.stack([values.real, values.imag], axis=-1).reshape(rows, len(titles))
    digits = "%d"
    if values.dtype.kind == "f":
        digits = "%r" if values.dtype == np.float64 else "%.9g"
    nowhere = np.zeros(values.shape, dtype=bool)
    return f"{name} {tuple(array.shape)}", Wide(np.arange(rows), titles, values, nowhere, nowhere), digits


def _as_array(name: str, tensor: Any) -> NDArray[Any]:
    """Through the tensor's own methods, so that this module does not import torch."""
    if str(tensor.layout) != "torch.strided" and math.prod(tensor.shape) > _MOST_IMPLICIT_ZEROS:
        raise ValueError(
            f"{name!r} is sparse, and its shape {tuple(tensor.shape)} is too large with its zeros. "
            f"Open it in Python: read(path).tensor({name!r})."
        )
    tensor = tensor.detach().to_dense()
    # NumPy has no bfloat16, float8 or complex32. Single precision holds them all exactly.
    if tensor.is_complex() and tensor.element_size() < 8:
        tensor = tensor.cfloat()
    elif tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))
