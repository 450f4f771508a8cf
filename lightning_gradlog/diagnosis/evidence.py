"""What the rules are shown."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..schema import Floats, Integers, Mask
from .guard import Alarm
from .structure import Structure
from .summaries import Batch, Counts, LayerInput, Modes, Softmax, Term


def any_of(mask: Mask) -> bool:
    """For what runs on every step: `mask.any()` takes ten times as long on a small array."""
    return b"\1" in mask.tobytes()


def all_of(mask: Mask) -> bool:
    return b"\0" not in mask.tobytes()


def no_layers() -> Mask:
    return np.zeros(0, bool)


def so_far(before: Mask, now: Mask) -> Mask:
    """The layers that have ever been in a mask. It starts anew if they are other layers than before."""
    return before | now if len(before) == len(now) else now


@dataclass(frozen=True, eq=False)
class Layers:
    """The selected parameters of one optimizer, in model order.

    Attributes:
        is_matrix: Has two dimensions or more.
        is_lookup: Is an embedding, whose gradient is mostly zeros by design.
    """

    names: Sequence[str]
    is_matrix: Mask
    is_lookup: Mask
    in_optimizer: Mask

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def as_chain(self) -> Structure:
        return Structure.chain(self.names)

    def indices(self, names: Iterable[str]) -> Integers:
        """Of those that are among these layers."""
        return np.array([self.index[name] for name in names if name in self.index], dtype=np.int64)

    def named(self, mask: Mask) -> list[str]:
        return [self.names[index] for index in mask.nonzero()[0].tolist()]


class Units(NamedTuple):
    """Which units of a ReLU gave anything but zero, as the bits of `active`.

    `is_from_gradient` says that this was read off the gradient of the layer before it.
    """

    size: int
    active: int
    examples: int
    is_from_gradient: bool = False

    @staticmethod
    def bits(is_active: Mask) -> int:
        return int.from_bytes(np.packbits(is_active).tobytes(), "big")


class Parts(NamedTuple):
    """Which parts of a tensor have no gradient now, and which of them had one since the last sample."""

    noun: str
    is_zero: Mask
    was_woken: Mask


class ParameterGroup(NamedTuple):
    """One of an optimizer's groups. `lr` is NaN if it is not known, and `eps` is None unless it has one."""

    label: str
    lr: float
    eps: float | None = None


class Movement(NamedTuple):
    """How the weights changed from step `since` to step `until`, with an entry for each of the layers.

    Attributes:
        has_moved: Whether the tensor changed at all.
        probed: How many elements were followed. Each had a gradient at `since`.
        was_dropped: Its gradient at `since` was removed between the backward and the step.
        changed: The share of those that changed.
        drift: Their change relative to their size, without what weight decay would explain.
        spacing: About how far apart the numbers of the tensor's type lie, at the size of its values.
        is_narrow: The type has fewer than 32 bits.
        group: An index into `groups`, or -1.
        earlier_groups: The same groups at `since`.
    """

    since: int
    until: int
    has_moved: Mask
    probed: Floats
    was_dropped: Mask
    changed: Floats
    drift: Floats
    spacing: Floats
    is_narrow: Mask
    group: Integers
    groups: Sequence[ParameterGroup]
    earlier_groups: Sequence[ParameterGroup]

    @property
    def speed(self) -> Floats:
        """The drift in a step."""
        return self.drift / max(self.until - self.since, 1)

    def rates(self, groups: Sequence[ParameterGroup]) -> Floats:
        """Each layer's learning rate, or NaN if it is in no group."""
        return np.array([*(group.lr for group in groups), np.nan])[self.group]


class Applied(NamedTuple):
    """The norm of the selected gradients: after the backward, and as the optimizer got them."""

    measured: float
    applied: float

    @property
    def was_clipped(self) -> bool:
        return 0 < self.applied < 0.9 * self.measured


class Origin(NamedTuple):
    """Where NaN or inf began.

    Attributes:
        phase: `batch`, `weights`, `forward` or `backward`. Or `late`: not the batch, and too late to look on.
        name: The parameter or module, if it is known.
        detail: The place in words, such as `in Log, after 'fc.weight'`.
        advice: What to try, if the place says more than the phase does.
    """

    phase: str
    name: str = ""
    detail: str = ""
    advice: str = ""


class Blame(NamedTuple):
    """What `capture` has made of a step.

    Attributes:
        reason: `nonfinite` or `spike`.
        norm: The total norm of the step when it was run again, without any loss scale.
        examples: A sentence on each guilty example, under a name that it keeps from step to step.
        remark: Why there are none, and what could not be saved.
    """

    reason: str
    epoch: int
    norm: float | None
    examples: Mapping[str, str]
    remark: str


class Batches(NamedTuple):
    """The batches of a step: the epoch and the index of the first, and their number."""

    epoch: int
    first: int
    number: int = 1

    def __str__(self) -> str:
        if self.number == 1:
            return f"epoch {self.epoch}, batch {self.first}"
        return f"epoch {self.epoch}, batches {self.first} to {self.first + self.number - 1}"


def step_in_words(step: int, batches: Batches | None) -> str:
    return f"step {step} ({batches})" if batches else f"step {step}"


class Gap(NamedTuple):
    """So many batches without a step, and the weights that `moved` in them all the same.

    If none did, and the optimizer has never stepped, its weights are `idle`.
    """

    step: int
    batches: int
    moved: Sequence[str]
    names: Sequence[str]
    idle: Sequence[str] = ()


class EmptyStep(NamedTuple):
    """The training step has returned no loss."""

    step: int


class Crash(NamedTuple):
    """An exception that speaks of NaN has ended the run."""

    step: int
    batches: Batches | None
    origin: Origin


Event = Gap | EmptyStep | Crash


@dataclass
class Evidence:
    """What is known of a step besides its gradients. Signals fill it in, and rules only read it.

    Attributes:
        examples: How many the last of its batches holds, going by the first dimension of the first tensor.
        alarm: What the guard has made of the step.
        leftover: The gradients were never cleared since the last step. None if that is unknown.
        graph: The latest autograd graph of this optimizer's loss, if there has been one to see.
        units: By module name, the units along each axis that might be the one for channels.
        forwards: For parameters without a gradient, how their layer ran, in the order of running:
            `called`, `no_grad` or `reentrant`; or `never`.
        diverged: Whether each parameter differs between ranks that should hold the same values.
        terms: Of the losses of a checked step's first few backwards, as are `softmaxes` and `layer_inputs`.
        factors: The shapes of the constants that those losses multiply or divide by.
        untrained: The frozen layers that seem to hold their initial values.
        idle_parts: At a sample of a model with split tensors, those in which some part has no gradient.
    """

    batches: Batches | None = None
    examples: int | None = None
    alarm: Alarm = field(default=Alarm())
    leftover: bool | None = None
    graph: Structure | None = None
    units: dict[str, list[Units]] = field(default_factory=dict)
    forwards: Mapping[str, str] | None = None
    movement: Movement | None = None
    applied: Applied | None = None
    origin: Origin | None = None
    blame: Blame | None = None
    diverged: Mask | None = None
    terms: Sequence[Term] | None = None
    softmaxes: Sequence[Softmax] | None = None
    layer_inputs: Sequence[LayerInput] | None = None
    factors: Collection[tuple[int, ...]] = ()
    batch: Batch | None = None
    modes: Modes | None = None
    untrained: Sequence[str] | None = None
    counts: Counts | None = None
    idle_parts: Mapping[str, Parts] | None = None


@dataclass
class Observation:
    """The gradients of one optimizer step, with an entry in each array for each of `layers`.

    Attributes:
        has_grad: Is trainable and has a gradient.
        scale: The loss scale, if there is a scaler.
        skipped: The optimizer does not take this step, because of the scaler or the user's options.
    """

    step: int
    layers: Layers
    trainable: Mask
    has_grad: Mask
    rms: Floats
    squares: Floats
    loss: float | None = None
    scale: float | None = None
    skipped: bool = False
    evidence: Evidence = field(default_factory=Evidence)

    def __post_init__(self) -> None:
        # Gradients that the optimizer uses. Nothing clears the others, so their size means nothing.
        self.applied: Mask = self.has_grad & self.layers.in_optimizer
        self.applied_rms: Floats = self.rms if all_of(self.applied) else np.where(self.applied, self.rms, 0)
        self.total_norm = math.sqrt(sum(self.squares[self.applied].tolist()))
        squares = self.squares[self.has_grad].tolist()
        self.selected_norm = math.sqrt(sum(squares)) if squares else None  # Of all gradients, applied or not.
        self.has_nonfinite = not math.isfinite(self.selected_norm or 0)

    @property
    def nonfinite(self) -> Mask:
        return self.has_grad & ~np.isfinite(self.squares)

    @property
    def when(self) -> str:
        return step_in_words(self.step, self.evidence.batches)

    @property
    def structure(self) -> Structure:
        """The graph if it shows these layers, and else model order in its place."""
        graph = self.evidence.graph
        if graph and not graph.uses.keys().isdisjoint(self.layers.names):
            return graph
        return self.layers.as_chain
