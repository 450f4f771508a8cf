"""Rules for the data that goes into the model."""

import math
from collections.abc import Sequence
from dataclasses import field

from ..evidence import Observation
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..structure import Structure
from ..summaries import Batch, BatchTensor, LayerInput
from ..words import Words

_NORMALIZE = (
    "Scale each input to a mean of about 0 and a spread of about 1, in the same way wherever it is used."
)
_USUAL_SIZES = (0.005, 20)
_FEWEST_ROWS = 8


class InputScale(Rule):
    """A first layer gets values that are far from unit scale. Many models learn all the same."""

    id = "input_scale"
    reads = "layer_inputs"
    needs = "needs a trained linear layer, convolution or LSTM that gets the data, outside of compiled code"
    settles_one_batch = True
    SATURATING = Cause(
        "The input of {name!r} has an RMS of {rms:.2g}, and {saturated:.0%} of the tanh or sigmoid behind it "
        "is saturated, where next to no gradient passes.",
        _NORMALIZE,
        patience=3,
        at_end=2,
    )
    OFF_SCALE = Cause(
        "The input of {name!r} has an RMS of {rms:.2g}, where layers are made for about 1.",
        _NORMALIZE,
        severity="note",
        patience=3,
        ending=WITHDRAWN,
        recovery=3,
    )
    NEARLY_CONSTANT = Cause(
        "The input of {name!r} is nearly constant: its values differ by only {share:.2g} of their size.",
        "Look for a normalization that is missing or applied twice, or a clipping to the wrong range.",
        severity="note",
        patience=3,
        ending=WITHDRAWN,
        recovery=3,
    )
    MOSTLY = 0.8
    LITTLE_SPREAD = 0.1

    def judge(self, seen: Observation, inputs: Sequence[LayerInput]) -> Reports:
        least, most = _USUAL_SIZES
        for layer, values, saturated in inputs:
            if values.is_constant or not values.rms:  # Such as the first state of a recurrent cell.
                continue
            facts = {"rms": values.rms, "saturated": saturated, "share": values.spread / values.rms}
            if values.rms > most and saturated > self.MOSTLY:
                return [Report(self.SATURATING, [layer], facts)]
            if not least < values.rms < most:
                return [Report(self.OFF_SCALE, [layer], facts)]
            if values.spread < self.LITTLE_SPREAD * values.rms:
                return [Report(self.NEARLY_CONSTANT, [layer], facts)]
        return []


class BatchRule(Rule):
    """A rule that looks at the batch of a checked step."""

    reads = "batch"
    needs = "needs a batch of tensors, alone or in tuples, lists, dicts or dataclasses"
    is_per_optimizer = False


class InputDrift(BatchRule):
    """A tensor of the batch grows or shrinks, and never comes back."""

    id = "input_drift"
    DRIFTED = Cause(
        "The scale of the data drifts: {tensor} had an RMS of {first:.3g} at first, and has one of {rms:.3g} "
        "at step {step}.",
        "Look for a data set or a transform that changes its stored tensors in place, so that each epoch "
        "normalizes them once more.",
        patience=2,
    )
    FAR = 10
    VERY_FAR = 100
    NOISE = 3
    FEWEST_ELEMENTS = 16

    first: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    erratic: set[str] = field(default_factory=set)

    def judge(self, seen: Observation, batch: Batch) -> Reports:
        if seen.evidence.alarm.spike:  # One odd batch is no trend.
            return None
        factors = {tensor: self._follow(tensor) for tensor in batch.tensors}
        for tensor in (batch.inputs, *batch.tensors):
            if factors[tensor] >= self.FAR:
                rms = tensor.values.rms
                is_off_scale = not _USUAL_SIZES[0] < rms < _USUAL_SIZES[1]
                is_grave = tensor is batch.inputs and is_off_scale and factors[tensor] >= self.VERY_FAR
                facts = {"tensor": tensor.name, "first": self.first[tensor.name], "rms": rms}
                remarks = [] if tensor is batch.inputs else ["A critic's targets do that by design."]
                severity = "warning" if is_grave else "note"
                return [Report(self.DRIFTED, facts=facts, remarks=remarks, severity=severity)]
        return []

    def _follow(self, tensor: BatchTensor) -> float:
        """By what factor it has moved away from its first size, or 1 if that means nothing."""
        name, rms = tensor.name, tensor.values.rms
        if not (tensor.is_float and rms and math.prod(tensor.values.shape) >= self.FEWEST_ELEMENTS):
            return 1
        first = self.first.setdefault(name, rms)
        before, self.latest[name] = self.latest.get(name, rms), rms
        way_back = before / rms if before > first else rms / before
        if max(before / first, first / before) > self.NOISE and way_back > self.NOISE:
            self.erratic.add(name)
        return 1 if name in self.erratic else max(rms / first, first / rms)


class OddBatch(BatchRule):
    """The batch is not what a loader should give."""

    id = "odd_batch"
    settles_one_batch = True
    REPEATED = Cause(
        "The batch is the very same at each check from step {since} to step {step}.",
        "Unless you train on one batch, look for a next(iter(loader)) within the loop, or a random seed that "
        "is set again and again.",
        severity="note",
        patience=3,
        ending=WITHDRAWN,
    )
    EQUAL_ROWS = Cause(
        "All {rows} rows of {tensor} are equal{when_so}.",
        "Look for a __getitem__ that ignores its index or fills one buffer again, and for a cast or a "
        "division that loses the values.",
        severity="note",
        patience=3,
        ending=WITHDRAWN,
    )
    WILD_ROW = Cause(
        "At {when}, row {row} of {tensor} was {excess:.3g} times the size of most others.",
        "Look for a code for missing values, or another unit.",
        severity="note",
        repeats=True,
    )
    WILD = 100

    first: float | None = None
    has_changed: bool = False

    def judge(self, seen: Observation, batch: Batch) -> Reports:
        reports = []
        inputs = batch.inputs
        holds_examples = len(inputs.values.shape) > 1  # And is no mere index for a step that makes its own.
        if self._is_repeated(seen, batch) and holds_examples:
            reports.append(Report(self.REPEATED))
        if inputs.has_equal_rows and holds_examples and inputs.values.rows >= _FEWEST_ROWS:
            when_so = Words(", at each check from step {since} to step {step}", check="")
            facts = {"tensor": inputs.name, "rows": inputs.values.rows, "when_so": when_so}
            reports.append(Report(self.EQUAL_ROWS, facts=facts))
        measured = [each for each in batch.tensors if each.is_float and each.values.rows >= _FEWEST_ROWS]
        wildest = max(measured, key=lambda each: each.excess, default=None)
        if wildest and wildest.excess > self.WILD:
            facts = {"tensor": wildest.name, "row": wildest.largest_row, "excess": wildest.excess}
            reports.append(Report(self.WILD_ROW, facts=facts, size=wildest.excess))
        return reports

    def _is_repeated(self, seen: Observation, batch: Batch) -> bool:
        if self.first is None:
            self.first = batch.fingerprint
            return False
        self.has_changed |= batch.fingerprint != self.first
        batches = seen.evidence.batches
        is_whole_epoch = batches is not None and batches.epoch >= seen.step
        return not (self.has_changed or is_whole_epoch)


class SameData(BatchRule):
    """All ranks get the same batches."""

    id = "same_data"
    requires = "several_ranks"
    needs = "needs ranks that should each have their own batch of tensors, which changes from step to step"
    SHARED = Cause(
        "All ranks got the very same batch at each check from step {since} to step {step}.",
        "Unless the step takes its own share of it, they all do the work of one: use a DistributedSampler, "
        "split a stream by rank, or give each rank its own seed for the data.",
        patience=3,
        ending="By step {step} they differed.",
    )

    last: float | None = None

    def judge(self, seen: Observation, batch: Batch) -> Reports:
        if batch.is_shared is None:
            return None
        last, self.last = self.last, batch.fingerprint
        if not batch.is_shared:
            return []
        if last == batch.fingerprint or len(batch.inputs.values.shape) < 2:  # It may only drive the loop.
            return None
        is_used_whole = _has_layer_for(batch.inputs.values.rows, seen.structure)
        return [Report(self.SHARED, severity="warning" if is_used_whole else "note")]


def _has_layer_for(rows: int, graph: Structure) -> bool:
    """Whether a layer gives so many rows. A linear one flattens its input, and a view restores the shape."""
    for place in graph.nodes_of(graph.uses):
        views = [user for user in graph.users[place] if graph.nodes[user].operation in ("View", "UnsafeView")]
        shape = graph.nodes[views[0] if views else place].shape
        if shape and len(shape) > 1 and shape[0] == rows:
            return True
    return False
