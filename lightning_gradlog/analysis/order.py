"""The order in which every view lists names."""

import pandas as pd

from ..schema import OWN_SCALARS, PARAMETER_KINDS
from ..storage.contents import LogContents


def in_model_order(log: LogContents, rows: pd.DataFrame, kind: str) -> list[str]:
    """The names in some rows of one kind."""
    names = _order_of_rows(rows)
    places = {entry["name"]: place for place, entry in enumerate(log.metadata.parameters)}
    if kind in PARAMETER_KINDS and all(name in places for name in names):
        names.sort(key=places.__getitem__)
    return names


def in_scalar_order(names: list[str]) -> list[str]:
    """Our own scalars, then the module's."""
    return [name for name in OWN_SCALARS if name in names] + [n for n in names if n not in OWN_SCALARS]


def _order_of_rows(rows: pd.DataFrame) -> list[str]:
    """Each step lists its names in model order; fit the names that join later between the others."""
    joining = rows.drop_duplicates("name")["global_step"].unique()
    order: list[str] = []
    for _, step in rows[rows["global_step"].isin(joining)].groupby("global_step"):
        known = set(order)
        before: dict[str, list[str]] = {}
        new: list[str] = []
        for name in step["name"].unique():
            if name in known:
                before[name], new = new, []
            else:
                new.append(name)
        order = [name for old in order for name in (*before.get(old, ()), old)] + new
    return order
