"""Saving a bad step, and naming the examples behind it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from ..diagnosis.evidence import Blame
from ..schema import INCIDENTS, Records
from ..step.loop import Loop
from ..step.step import Step
from ..tensors.sandbox import RandomState
from . import saved
from .batches import short_fields, what_stands_out
from .buffers import Buffers
from .calls import Call
from .loaders import Delivery, Loaders
from .search import TOLERANCE, CannotRepeat, Place, Repetition, find_guilty

# These hold for the NaNs of a run, and again for its spikes.
_MOST_SEARCHED = 50
_MOST_SAVED = 10
_MOST_BYTES = 1 << 30

_NOBODY = (
    "No example is to blame: leaving out a few does not make the step ordinary. The cause is the batch as a "
    "whole, or lies in the weights."
)


class _Culprit(NamedTuple):
    """A guilty row. `batch` counts the rank's own micro-batches, and `example` is its index, if known.

    `in_whole` is the same past any `Subset`.
    """

    batch: int
    row: int
    example: int | None
    in_whole: int | None
    trouble: str
    fields: str
    symptom: str


class _Verdict(NamedTuple):
    """The guilty rows, or else a sentence on why there are none. `norm` is that of the step run again."""

    guilty: Mapping[Place, float] = {}
    remark: str = ""
    norm: float | None = None


class Capture:
    """It looks into the bad steps of a run, up to its limits. Every rank takes part in each."""

    def __init__(self, loop: Loop, state: Mapping[str, Any]) -> None:
        self._loop = loop
        self._searched: Counter[str] = Counter(state.get("searched", {}))
        self._bytes: Counter[str] = Counter(state.get("bytes", {}))
        self._is_spoiled = False

    def state(self) -> dict[str, Any]:
        return {"searched": dict(self._searched), "bytes": dict(self._bytes)}

    def wants(self, step: Step) -> bool:
        """Once NaN has reached the weights, every step has it. An overflow may be either kind, or neither."""
        alarm = step.evidence.alarm
        reasons = ["spike"] * bool(alarm.spike or alarm.overflows)
        reasons += ["nonfinite"] * bool(alarm.is_nonfinite or alarm.overflows)
        return not self._is_spoiled and any(self._searched[reason] < _MOST_SEARCHED for reason in reasons)

    def take(self, step: Step, calls: Sequence[Call], buffers: Buffers) -> dict[str, Any] | None:
        """Give the step its blame and its row. On rank 0, returns the content of its file, if any."""
        self._is_spoiled = step.evidence.alarm.spoils_weights
        sources: list[Delivery | None] = [None] * len(calls)
        sizes = [0] * len(calls)
        with suppress(Exception):  # A batch may hold anything, and the other ranks are waiting.
            sources = [Loaders.source_of(call.batch) for call in calls]
            sizes = [call.count_rows(source) for call, source in zip(calls, sources, strict=True)]
        verdict = self._search(step, calls, sizes, buffers)
        reason = _reason(step, verdict.norm, is_exact=self._on_all(all(call.gives_loss for call in calls)))
        if reason is None or self._searched[reason] >= _MOST_SEARCHED:
            return None
        self._searched[reason] += 1

        batches, numbers = _micro_batches(calls, sources)
        own = self._culprits(verdict.guilty, calls, batches, numbers, sources, sizes)
        rows, indices, sentences = self._name(step, own, len(batches))
        remarks, content = [verdict.remark], None
        if self._searched[reason] <= _MOST_SAVED:
            packed, weights, lack = self._pack(reason, batches, buffers)
            remarks.append(lack)
            message = " ".join(filter(None, [*sentences.values(), *remarks]))
            row = reason, " ".join(map(str, indices)), message, step.totals.skipped
            step.rows.append(Records(INCIDENTS, [row]))
            if self._loop.ranks.rank == 0:
                random = calls[0].random if calls else RandomState.now(self._loop.device())
                content = saved.content(packed, rows, indices, weights, random)
        step.evidence.blame = Blame(
            reason, step.epoch, verdict.norm, sentences, " ".join(filter(None, remarks))
        )
        return content

    def _search(self, step: Step, calls: Sequence[Call], sizes: list[int], buffers: Buffers) -> _Verdict:
        if not self._on_all(bool(calls)):
            return _cannot_name("no call of the model itself was seen to lead to this step")
        if not self._on_all(all(call.rerun for call in calls)):
            return _cannot_name("under manual optimization, a step cannot be run again without harm")
        all_sizes = self._loop.ranks.from_all(sizes)
        again, whole = Repetition(self._loop, step, calls, all_sizes, buffers), None
        try:
            with again.sandbox():
                whole = again.norm(again.micro_batches)
                return _verdict(step, again, whole, has_rows=all(all(own) for own in all_sizes))
        except CannotRepeat as error:
            return _cannot_name(str(error))._replace(norm=whole)

    def _culprits(
        self,
        guilty: Mapping[Place, float],
        calls: Sequence[Call],
        batches: Sequence[Any],
        numbers: Sequence[int],
        sources: Sequence[Delivery | None],
        sizes: Sequence[int],
    ) -> list[_Culprit]:
        """Those of this rank."""
        own = {place: norm for place, norm in guilty.items() if place.rank == self._loop.ranks.rank}
        culprits = []
        for (_, call, row), norm in own.items():
            batch, size, source = batches[numbers[call]], sizes[call], sources[call]
            others = sorted(set(range(size)) - {place.row for place in own if place.call == call})
            index = source.index_of(row) if source else None
            words = "", ""
            with suppress(RuntimeError):  # Not every kind of tensor can be read.
                words = short_fields(batch, size, row), what_stands_out(batch, size, row, others)
            # A loss that we do not see may have spread one example's target over several rows.
            if not calls[call].gives_loss and len(others) < size - 1 and not words[1]:
                index = None
            in_whole = source.index_in_whole(index) if source and index is not None else None
            trouble = "NaN" if math.isnan(norm) else "spike"
            culprits.append(_Culprit(numbers[call], row, index, in_whole, trouble, *words))
        return list(dict.fromkeys(culprits))

    def _name(
        self, step: Step, own: list[_Culprit], count: int
    ) -> tuple[list[tuple[int, int]], list[int], dict[str, str]]:
        """The rows and the indices of all ranks' culprits, and a sentence under the name of each."""
        rows, indices, sentences, first = [], [], {}, 0
        for culprits, batches in self._loop.ranks.from_all((own, count)):
            for batch, row, index, in_whole, trouble, fields, symptom in culprits:
                rows.append((first + batch, row))
                subject = key = f"Example {index} of the data set"
                if index is None:
                    subject = f"Row {row} of micro-batch {first + batch}" + (f" ({fields})" if fields else "")
                    key = f"{subject} {step.number}"
                else:
                    indices.append(index)
                if in_whole != index:
                    subject += f" ({in_whole} of the set that it was split from)"
                ending = f": {symptom}." if symptom else "."
                sentences[key] = f"{subject} causes the {trouble} at step {step.number}{ending}"
            first += batches
        return rows, indices if len(indices) == len(rows) else [], sentences

    def _pack(
        self, reason: str, batches: Sequence[Any], buffers: Buffers
    ) -> tuple[list[Tensor] | None, dict[str, Tensor] | None, str]:
        """The batches of all ranks and the weights, as far as there is room, and a word on what is not."""
        ranks, own, problem = self._loop.ranks, [], ""
        try:
            own = [saved.packed(batch) for batch in batches]
        except Exception as error:  # Pickling runs the user's code.
            problem = f"Its batches could not be saved: {error!r:.200}."
        reports = ranks.from_all((sum(map(len, own)), problem))
        size, lacks = sum(size for size, _ in reports), [problem for _, problem in reports if problem][:1]
        if not lacks and not self._has_room(reason, size):
            lacks.append("There was no room to save its batches.")
        packed = None if lacks else [each for of_a_rank in ranks.to_first(own) for each in of_a_rank]
        weights = saved.weights_of(self._loop.model, buffers)
        if self._has_room(reason, ranks.from_first(sum(each.nbytes for each in weights.values()))):
            return packed, weights, " ".join(lacks)
        return packed, None, " ".join([*lacks, "There was no room to save its weights."])

    def _has_room(self, reason: str, size: int) -> bool:
        """If so, it is taken."""
        has_room = self._bytes[reason] + size <= _MOST_BYTES
        self._bytes[reason] += size * has_room
        return has_room

    def _on_all(self, is_true: bool) -> bool:
        return all(self._loop.ranks.from_all(is_true))


def _verdict(step: Step, again: Repetition, whole: float, *, has_rows: bool) -> _Verdict:
    alarm = step.evidence.alarm
    if alarm.is_nonfinite:
        comes_again = math.isnan(whole)
    elif alarm.overflows:
        comes_again = math.isnan(whole) or whole > alarm.limit > 0
    else:
        comes_again = math.isclose(whole, alarm.spike * alarm.usual, rel_tol=TOLERANCE)
    if not comes_again:
        return _cannot_name(f"run again, the step had a total norm of {whole:.2e}")._replace(norm=whole)
    guilty = find_guilty(again.rows, again.norm, whole, alarm) if has_rows else {}
    if guilty:
        return _Verdict(guilty, norm=whole)
    why = "leaving out a few of its rows does not help" if has_rows else "its rows cannot be taken apart"
    places = again.micro_batches
    guilty = find_guilty(places, again.norm, whole, alarm)
    if guilty:
        numbers = " and ".join(str(places.index(place)) for place in guilty)
        return _Verdict({}, f"Only the micro-batch can be named, which is number {numbers}: {why}.", whole)
    if has_rows:
        return _Verdict({}, _NOBODY, whole)
    return _Verdict({}, f"Only the batch can be named: {why}.", whole)


def _cannot_name(reason: str) -> _Verdict:
    return _Verdict(remark=f"No example can be named: {reason}.")


def _reason(step: Step, again: float | None, *, is_exact: bool) -> str | None:
    """None for an overflow that only the loss scale has caused, as far as that can be told."""
    alarm = step.evidence.alarm
    if alarm.spike:
        return "spike"
    if alarm.is_nonfinite or (step.loss is not None and not math.isfinite(step.loss)):
        return "nonfinite"
    if again is None:
        return None
    if math.isnan(again):  # The gradient at a prediction may have overflowed before we got it.
        return "nonfinite" if is_exact else None
    return "spike" if again > alarm.limit > 0 else None


def _micro_batches(calls: Sequence[Call], sources: Sequence[Delivery | None]) -> tuple[list[Any], list[int]]:
    """The batches to save, and each call's number among them. A plain loop's may be its loader's."""
    batches: dict[object, Any] = {}
    numbers = []
    for call, source in zip(calls, sources, strict=True):
        key: object = call
        batch = call.batch
        if source and source in call.delivered:
            key, batch = source, call.delivered[source]
        batches.setdefault(key, batch)
        numbers.append(list(batches).index(key))
    return list(batches.values()), numbers
