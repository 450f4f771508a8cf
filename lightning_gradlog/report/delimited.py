"""Wide CSV and TSV files, in the separator and decimal mark of the reader's spreadsheet."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..schema import Mask, escape_name
from .workbook.write import Progress

_CELLS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Delimiters:
    """The signs between the cells and before the decimals of an exported file."""

    separator: str = ","
    decimal: str = "."

    def __post_init__(self) -> None:
        if len(self.separator) != 1 or self.separator.isalnum() or self.separator in '"\r\n+-':
            raise ValueError(f"{self.separator!r} cannot separate cells. Use one sign such as ';', or 'tab'.")
        if self.separator == self.decimal:
            raise ValueError(
                f"{self.decimal!r} cannot be both separator and decimal mark. Separate with ';'."
            )

    def text(self, name: str) -> str:
        cell = escape_name(name)
        special = any(sign in cell for sign in f'",;{self.separator}')
        return '"' + cell.replace('"', '""') + '"' if special else cell


def write_delimited(
    file: BinaryIO,
    header: Sequence[str],
    labels: Sequence[int],
    values: NDArray[Any],
    *,
    missing: Mask | None = None,
    digits: str,
    delimiters: Delimiters,
    progress: Progress | None = None,
) -> None:
    """A line per label. The byte order mark is what makes Excel read the file as UTF-8."""
    file.write(codecs.BOM_UTF8 + (delimiters.separator.join(map(delimiters.text, header)) + "\n").encode())
    present = np.ones(values.shape, dtype=bool) if missing is None else ~missing
    templates = np.array([",", f",{digits}"], dtype=object)
    signs = str.maketrans({",": delimiters.separator, ".": delimiters.decimal})
    stride = max(1, _CELLS_AT_ONCE // max(values.shape[1], 1))
    for start in range(0, len(values), stride):
        part = slice(start, start + stride)
        rows = zip(labels[part], templates[present[part].view(np.int8)].tolist(), strict=True)
        template = "".join(f"{label}{''.join(cells)}\n" for label, cells in rows)
        file.write((template % tuple(values[part][present[part]].tolist())).translate(signs).encode())
        if progress:
            progress(values[: start + stride].size, values.size)
