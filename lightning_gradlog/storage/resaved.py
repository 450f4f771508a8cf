"""Reading a log's CSV file after a spreadsheet or an editor has saved it."""

from typing import BinaryIO

import pandas as pd

from ..notices import LogError
from .schema import Table


def parse_resaved(file: BinaryIO, table: Table, path: str) -> pd.DataFrame:
    raise LogError(f"{path} is not a log as this library writes it.")


def has_log_header(start: bytes) -> bool:
    """Whether a file that starts with these bytes holds the rows of a log."""
    return start.startswith(b"global_step,epoch,kind,")
