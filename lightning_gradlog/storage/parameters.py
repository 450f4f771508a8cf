"""The parameter table of a running model, which is written whole at every flush."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

Record = dict[str, Any]


class Descriptions:
    """What rarely changes of each parameter, such as its name and shape. It is encoded only once."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records

    @cached_property
    def open_objects(self) -> list[str]:
        """Each record as JSON, without its closing brace."""
        return [json.dumps(record)[:-1] for record in self.records]


class ParameterRecords(Sequence[Record]):
    """A record for each parameter: its description, and its entry in each of `columns`.

    The columns hold single words, finite numbers and None. Making and encoding a dict for each of 50,000
    parameters would hold up the training for most of a second.
    """

    def __init__(self, descriptions: Descriptions, columns: Mapping[str, Sequence[Any]]) -> None:
        self._descriptions, self._columns = descriptions, columns

    def __len__(self) -> int:
        return len(self._descriptions.records)

    def __getitem__(self, place: Any) -> Any:
        return self._records[place]

    def as_json_text(self) -> str:
        template = "%s" + "".join(f', "{name}": %s' for name in self._columns) + "}"
        cells = (json.dumps(column, allow_nan=False)[1:-1].split(", ") for column in self._columns.values())
        rows = zip(self._descriptions.open_objects, *cells, strict=False)
        return f"[{', '.join(template % row for row in rows)}]"

    @cached_property
    def _records(self) -> list[Record]:
        rows = zip(self._descriptions.records, *self._columns.values(), strict=True)
        return [record | dict(zip(self._columns, values, strict=True)) for record, *values in rows]
