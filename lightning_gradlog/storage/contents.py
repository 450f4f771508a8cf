"""A log in memory."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..notices import LogError, closest
from ..schema import ROWS, SCALARS, Table
from . import files
from .files import Location
from .metadata import Metadata


@dataclass(frozen=True)
class LogContents:
    """A log's tables and metadata, which every view draws from. `Run` is its public face.

    Attributes:
        steps_logged: If the tables hold only some of the log's steps, how many the log has.
        has_all_steps: False if the table of steps keeps only its extremes.
        is_excerpt: The tables hold a range of steps, while the metadata are of the whole run.
    """

    tables: Mapping[Table, pd.DataFrame] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=Metadata)
    location: Location | None = None
    steps_logged: int | None = None
    has_all_steps: bool = True
    is_excerpt: bool = False

    def table(self, table: Table) -> pd.DataFrame:
        """Empty if the log lacks it."""
        return self.tables[table] if table in self.tables else table.empty()

    @property
    def rows(self) -> pd.DataFrame:
        return self.table(ROWS)

    @property
    def scalars(self) -> pd.DataFrame:
        return self.table(SCALARS)

    @property
    def path(self) -> str | None:
        return self.location.path(ROWS.suffix) if self.location else None

    @property
    def finding_steps(self) -> list[int]:
        return [finding.first_step for finding in self.metadata.findings]

    def damage(self, table: Table, column: str, name: str, step: int) -> LogError:
        """For a cell of text that holds several numbers, and is parsed only when it is needed."""
        path = self.location.path(table.suffix) if self.location else "The log"
        return LogError(f"{path} has damaged {column} for {name!r} at step {step}. Delete that line.")

    def tensor(self, name: str, step: int | None, kind: str) -> Any:
        """Load a whole tensor that was saved beside the tables."""
        steps = self.location.tensor_steps() if self.location else []
        if self.location is None or not steps:
            raise ValueError(f"This log has no whole tensors. Train with save_tensors={name!r} to keep them.")
        if step is not None and step not in steps:
            nearest = min(steps, key=lambda saved: abs(saved - step))
            raise ValueError(f"No tensors were saved at step {step}. The nearest step with any is {nearest}.")
        import torch

        known: set[str] = set()
        for candidate in reversed(steps) if step is None else [step]:
            path = self.location.tensor_path(candidate)
            try:
                with files.open_binary(path) as file:
                    saved = torch.load(file, map_location="cpu", weights_only=True).get(kind, {})
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise LogError(f"{path} is damaged. Ask for another step.") from error
            if name in saved:
                return saved[name]
            known.update(saved)
        raise ValueError(f"No {kind!r} tensor named {name!r} was saved.{closest(name, known)}")
