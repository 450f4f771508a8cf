"""What histograms show: the distribution over time, and what narrow number formats would lose."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from .. import bins
from ..notices import closest
from ..schema import HISTOGRAMS, Floats, Integers, Mask
from ..storage.contents import LogContents
from ..storage.thinning import histogram_steps, spaced_samples
from .curves import edge_marks
from .filters import why_absent

# Each format's smallest positive number, as a power of two.
FORMATS = {"float16": -24, "float8_e5m2": -16, "float8_e4m3": -9}
_OCTAVE_STARTS = np.arange(0, bins.PER_SIGN, 2)
_FEWEST_OCTAVES, _MOST_OCTAVES = 12, 48


class Distribution(NamedTuple):
    """The magnitudes of some tensors over time, with both signs together.

    Attributes:
        shares: Of the nonzero values, with a row per step and a column per octave. NaN if there are none.
        lowest: The first octave starts at this power of two. It takes all that is smaller too.
        zeros: The share of zeros at each step.
        nonfinite: At which steps there was NaN or inf too.
    """

    steps: Integers
    shares: Floats
    lowest: int
    zeros: Floats
    nonfinite: Mask

    @property
    def marks(self) -> dict[str, Integers]:
        """As those of a curve."""
        is_silent = np.isnan(self.shares[:, 0]) & ~self.nonfinite
        return edge_marks(self.steps[self.nonfinite], self.steps[is_silent])


def one_histogram(log: LogContents, name: str, step: int | None, kind: str) -> pd.DataFrame:
    """From the most negative bin that has values to the most positive one, with that for zero."""
    rows = _rows(log, kind)
    own = rows[rows["name"] == name]
    if own.empty:
        raise ValueError(f"There is no {kind!r} histogram of {name!r}.{closest(name, rows['name'].unique())}")
    steps = own["global_step"].to_numpy()
    if step is not None and step not in steps:
        nearest = steps[np.abs(steps - step).argmin()]
        raise ValueError(f"{name!r} has no histogram at step {step}. The nearest step with one is {nearest}.")
    *_, counts = _counts(log, own[steps == (steps[-1] if step is None else step)])
    negative, positive = (_filled(counts[side]) for side in (bins.NEGATIVE, bins.POSITIVE))
    negative = negative[::-1]
    return pd.DataFrame(
        {
            "low": [*-bins.EDGES[negative + 1], 0.0, *bins.EDGES[positive]],
            "high": [*-bins.EDGES[negative], 0.0, *bins.EDGES[positive + 1]],
            "count": [*counts[bins.NEGATIVE][negative], counts[bins.ZERO], *counts[bins.POSITIVE][positive]],
        }
    )


class Magnitudes:
    """The histograms of one kind at some evenly spaced steps, as counts of magnitudes.

    Only tensors that have rows count, so a filter on names holds here too. Steps that overflowed are left
    out.
    """

    def __init__(self, log: LogContents, kind: str) -> None:
        rows, logged = _rows(log, kind), log.rows
        skipped = logged.loc[logged["status"] == "overflow", "global_step"].unique()
        rows = rows[rows["name"].isin(logged["name"].unique())]
        rows = _with_status(rows[~rows["global_step"].isin(skipped)], logged, kind)
        is_kept = spaced_samples(rows, histogram_steps(rows["name"].nunique()))
        self.is_thinned, rows = not is_kept.all(), rows[is_kept]
        self.kind, self.steps, self.names = kind, rows["global_step"].to_numpy(), rows["name"].to_numpy()
        self._nonfinite = (rows["status"] == "nonfinite").to_numpy()
        self.zeros = np.zeros(len(rows))
        self._octaves = np.zeros((len(rows), len(_OCTAVE_STARTS)))
        for row, counts in enumerate(_counts(log, rows)):
            self.zeros[row] = counts[bins.ZERO]
            magnitudes = counts[bins.POSITIVE] + counts[bins.NEGATIVE]
            self._octaves[row] = np.add.reduceat(magnitudes, _OCTAVE_STARTS)

    def __bool__(self) -> bool:
        return bool(self._octaves.any())

    def underflow(self) -> pd.DataFrame:
        """For each name, its nonzero `values`, and the share of them below each format's smallest."""
        counts = {"values": self._octaves.sum(axis=1)}
        for name, power in FORMATS.items():
            counts[name] = self._octaves[:, : power - bins.LOWEST // 2].sum(axis=1)
        sums = pd.DataFrame(counts).groupby(self.names, sort=False).sum()
        return sums.assign(**{name: sums[name] / sums["values"] for name in FORMATS}).rename_axis("name")

    def distribution(self, rows: Integers | slice = slice(None)) -> Distribution:
        """Of these histograms together, by default all."""
        steps, places = np.unique(self.steps[rows], return_inverse=True)
        octaves = pd.DataFrame(self._octaves[rows]).groupby(places).sum().to_numpy()
        zeros = np.bincount(places, self.zeros[rows])
        totals = octaves.sum(axis=1)
        shares = octaves / np.maximum(totals, 1)[:, None]
        high = int(np.flatnonzero(shares.any(axis=0)).max(initial=_FEWEST_OCTAVES)) + 1
        low = int((shares.cumsum(axis=1) > 1e-3).any(axis=0).argmax())
        low = max(min(low, high - _FEWEST_OCTAVES), high - _MOST_OCTAVES)
        shares[:, low] = shares[:, : low + 1].sum(axis=1)
        shares[totals == 0] = np.nan
        share_of_zeros = zeros / np.where(zeros + totals, zeros + totals, np.nan)
        nonfinite = np.bincount(places, self._nonfinite[rows]) > 0
        return Distribution(steps, shares[:, low:high], low + bins.LOWEST // 2, share_of_zeros, nonfinite)


def _with_status(histograms: pd.DataFrame, logged: pd.DataFrame, kind: str) -> pd.DataFrame:
    """With the status of a row in trouble, and an empty histogram where a tensor had no gradient."""
    keys = ["global_step", "name"]
    troubled = logged.loc[(logged["kind"] == kind) & logged["status"].isin(["nonfinite", "no_grad"])]
    troubled = troubled[[*keys, "status"]].astype({"name": histograms["name"].dtype}).drop_duplicates(keys)
    for key in keys:
        troubled = troubled[troubled[key].isin(histograms[key])]
    rows = histograms.merge(troubled, on=keys, how="left")
    lacking = troubled[troubled["status"] == "no_grad"].assign(counts="z 0")
    return pd.concat([rows, lacking]).sort_values("global_step", kind="stable") if len(lacking) else rows


def _rows(log: LogContents, kind: str) -> pd.DataFrame:
    rows = log.table(HISTOGRAMS)
    if rows.empty and "histogram" in log.metadata.settings.get("stats", ()):
        raise ValueError("This log has no histograms. No sample has had a tensor to count.")
    if rows.empty:
        raise ValueError("This log has no histograms. To record them, add 'histogram' to `stats`.")
    own = rows[rows["kind"] == kind]
    if own.empty:
        raise ValueError(why_absent(kind, list(rows["kind"].unique())))
    return own


def _counts(log: LogContents, rows: pd.DataFrame) -> Iterator[Integers]:
    for step, name, text in zip(rows["global_step"], rows["name"], rows["counts"], strict=True):
        counts = bins.from_text(text)
        if counts is None:
            raise log.damage(HISTOGRAMS, "counts", name, step)
        yield counts


def _filled(counts: Integers) -> Integers:
    """The bins from the first that has values to the last."""
    filled = np.flatnonzero(counts)
    return np.arange(filled[0], filled[-1] + 1) if filled.size else filled
