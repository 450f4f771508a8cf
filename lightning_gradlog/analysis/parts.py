"""Inside tensors: their experts, heads or other parts."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..notices import closest, counted, listed
from ..schema import MANY_PARTS, NOT_SPLIT, PARAMETER_KINDS, PARTS, Floats, Integers
from ..storage.contents import LogContents
from ..storage.thinning import spaced_samples
from .heat import Heat, heat_of_values
from .labels import role_labels, short_labels
from .layers import SUBJECTS
from .samples import Samples

_MOST_SAMPLES = 20


class PartHistory(NamedTuple):
    """One statistic of one tensor, with a row per step and a column per part."""

    noun: str
    steps: Integers
    values: Floats


class PartMap(NamedTuple):
    """The tensors of one role, with a row for each and a column for each part.

    A cell is the mean RMS over some samples from the second half of the run. So it is zero for an expert
    that has died, and not for one that is idle at times.
    """

    subject: str
    noun: str
    role: str
    names: list[str]
    blocks: list[str]
    heat: Heat
    steps: Integers

    @property
    def title(self) -> str:
        return f"{self.subject} RMS of the {self.noun} in {self.role}"

    @property
    def period(self) -> str:
        if len(self.steps) == 1:
            return f"step {self.steps[0]:,}"
        return f"{len(self.steps)} samples from step {self.steps[0]:,} to {self.steps[-1]:,}"

    @property
    def zeros(self) -> Integers:
        """How many parts of each tensor are zero."""
        return np.asarray(self.heat.zero.sum(axis=1))


def part_frame(log: LogContents, name: str, stat: str, kind: str) -> pd.DataFrame:
    """For `Run.parts`."""
    rows = log.table(PARTS)
    rows = rows[rows["parts"] != NOT_SPLIT]
    own = rows[rows["name"] == name]
    if own.empty:
        advice = closest(name, rows["name"].unique()) or " To record them, add it to `split`."
        raise ValueError(f"This log has no parts of {name!r}.{advice}")
    if kind not in set(own["kind"]):
        advice = f"Add {kind!r} to `track`." if kind in PARAMETER_KINDS else "Only parameters are split."
        raise ValueError(f"This log has no {kind!r} parts of {name!r}. {advice}")
    own = own[own["kind"] == kind]
    recorded = "rms" if stat == "norm" else stat
    known = [*own["stat"].unique(), "norm"]
    if stat not in known:
        raise ValueError(
            f"The parts of {name!r} have {listed(known, len(known))}, and no {stat!r}. "
            f"To record another statistic, name it in `stats`. With over {MANY_PARTS:,} parts, the default "
            "gives only 'rms' and 'norm'."
        )
    _, steps, values = history_of(log, own[own["stat"] == recorded])
    if stat == "norm":
        numel = log.rows.loc[log.rows["name"] == name, "numel"].max()
        values = values * math.sqrt(numel / values.shape[1])
    return pd.DataFrame(values, pd.Index(steps, name="global_step"))


def history_of(log: LogContents, rows: pd.DataFrame) -> PartHistory:
    """From the rows of one tensor's statistic. Of duplicates, the last wins."""
    steps, places = np.unique(rows["global_step"].to_numpy(), return_inverse=True)
    lines = [text.split() for text in rows["parts"].tolist()]
    firsts = rows["first_part"].tolist()
    width = max(first + len(words) - 1 for first, words in zip(firsts, lines, strict=True))
    values = np.full((len(steps), width), np.nan)
    for place, first, words in zip(places, firsts, lines, strict=True):
        try:
            values[place, first : first + len(words) - 1] = list(map(float, words[1:]))
        except ValueError:
            raise log.damage(PARTS, "parts", rows["name"].iloc[0], steps[place]) from None
    return PartHistory(lines[-1][0], steps, values)


def rms_histories(samples: Samples, kind: str, most_steps: int, start: int = 0) -> dict[str, PartHistory]:
    """Of each split tensor, at evenly spaced samples from step `start` on, with its last."""
    rows = samples.part_rows(kind, "rms")
    rows = rows[rows["global_step"] >= start]
    rows = rows[spaced_samples(rows, most_steps)]
    by_name = rows.groupby("name").indices
    names = [name for name in samples.grids[kind].names if name in by_name]
    return {name: history_of(samples.log, rows.iloc[by_name[name]]) for name in names}


def part_maps(samples: Samples, kind: str) -> list[PartMap]:
    grid, layout = samples.grids[kind], samples.layout
    members: dict[tuple[str, str, int], dict[str, PartHistory]] = defaultdict(dict)
    halfway = grid.steps[len(grid.steps) // 2]
    for name, history in rms_histories(samples, kind, _MOST_SAMPLES, halfway).items():
        members[layout.role_of(name), history.noun, history.values.shape[1]][name] = history
    maps = []
    for (role, noun, _), histories in members.items():
        names = list(histories)
        values = np.array([history.values.mean(axis=0) for history in histories.values()])
        is_finite = np.isfinite(values)
        heat = heat_of_values(np.where(is_finite, values, np.nan))._replace(nonfinite=~is_finite)
        blocks = short_labels([layout.place(name).block for name in names], 16)
        if len(set(blocks)) < len(blocks):
            blocks = short_labels(names, 40)
        steps = max((history.steps for history in histories.values()), key=len)
        label = role_labels([role if len(names) > 1 else names[0]])[0]
        maps.append(PartMap(SUBJECTS[kind], noun, label, names, blocks, heat, steps))
    return maps


def about_parts(maps: list[PartMap]) -> Iterator[tuple[str, str]]:
    """An answer for each noun, from its role with the most zeros."""
    for noun, worst in leading_maps(maps).items():
        zeros, values = worst.zeros, worst.heat.values
        text = f"In {worst.role}, "
        if zeros.any():
            text += f"{zeros.sum():,} of {values.size:,} are zero throughout {worst.period}"
            if len(zeros) > 1:
                text += f", in {counted(int(np.count_nonzero(zeros)), 'block')} of {len(zeros):,}"
        elif worst.heat.nonfinite.any():
            text += f"{worst.heat.nonfinite.sum():,} of {values.size:,} have NaN or inf in {worst.period}"
        else:
            spread = (values.max(axis=1) / values.min(axis=1)).max()
            text += f"the {worst.subject.lower()} RMS within a tensor differs by a factor of up to "
            text += f"{spread:.3g}, over {worst.period}"
        yield noun.capitalize(), f"{text}."


def leading_maps(maps: list[PartMap]) -> dict[str, PartMap]:
    """For each noun, the map with the most zeros. The roles of one expert mostly say the same."""
    by_noun = defaultdict(list)
    for each in maps:
        by_noun[each.noun].append(each)
    return {noun: max(own, key=lambda each: each.zeros.sum()) for noun, own in by_noun.items()}
