"""What the rules are shown, and what they answer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..globs import common_prefix
from ..schema import Finding, Floats, Mask


class Layers(NamedTuple):
    """The selected parameters of one optimizer, in model order.

    Attributes:
        is_matrix: Has two dimensions or more.
        is_lookup: Is an embedding, whose gradient is mostly zeros by design.
    """

    names: Sequence[str]
    is_matrix: Mask
    is_lookup: Mask
    in_optimizer: Mask

    def named(self, mask: Mask) -> list[str]:
        return [self.names[index] for index in np.flatnonzero(mask).tolist()]


class Units(NamedTuple):
    """Which units of a ReLU gave anything but zero, as the bits of `active`."""

    size: int
    active: int
    examples: int


@dataclass(frozen=True)
class Observation:
    """The gradients of one optimizer step, with an entry in each array for each of `layers`.

    Attributes:
        has_grad: Is trainable and has a gradient.
        scale: The loss scale, if there is a scaler.
        skipped: The scaler skips this step.
        leftover: The gradients were never cleared since the last step. None if that is unknown.
        units: By module name, the units along each axis that might be the one for channels.
    """

    step: int
    layers: Layers
    trainable: Mask
    has_grad: Mask
    nonfinite: Mask
    rms: Floats
    squares: Floats
    loss: float | None = None
    scale: float | None = None
    skipped: bool = False
    leftover: bool | None = None
    units: Mapping[str, Sequence[Units]] = field(default_factory=dict)

    @cached_property
    def applied(self) -> Mask:
        """Gradients that the optimizer uses. Nothing clears the others, so their size means nothing."""
        return self.has_grad & self.layers.in_optimizer

    @cached_property
    def total_norm(self) -> float:
        return float(np.sqrt(self.squares[self.applied].sum()))

    @cached_property
    def is_spoiled(self) -> bool:
        """NaN or inf that no scaler catches."""
        return self.scale is None and bool((self.nonfinite & self.has_grad).any())


class Sight(NamedTuple):
    """What a run lets the rules see: steps between samples, outputs, and what the optimizers hold."""

    every_step: bool = True
    outputs: bool = True
    optimizers: bool = True

    def lacks(self, field: str | None) -> str:
        """What the user would have to turn on for a field to be true, or nothing if it is."""
        remedies = {
            "every_step": "guard=True",
            "outputs": 'track="output"',
            "optimizers": "the recorder's `optimizer`",
        }
        return "" if field is None or getattr(self, field) else f"needs {remedies[field]}"


class Rule:
    """A check with bounded memory, all of it in `state`, which holds only builtins.

    Attributes:
        requires: The field of `Sight` without which it cannot run at all.
        needs: Why it has not run, as long as it has counted fewer steps than `steps_needed`.
        hides: The rules whose findings are symptoms of its own.
        is_per_optimizer: Whether the same finding for two optimizers is two findings.
    """

    id: ClassVar[str]
    steps_needed: ClassVar[int] = 1
    requires: ClassVar[str | None] = None
    needs: ClassVar[str] = "needs a step with finite gradients"
    hides: ClassVar[tuple[str, ...]] = ()
    is_per_optimizer: ClassVar[bool] = True

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self.state: dict[str, Any] = {"steps": 0, "found": []} | self.initial_state() | dict(state or {})

    def initial_state(self) -> dict[str, Any]:
        return {}

    @property
    def severity(self) -> str | None:
        """Of what has been reported, if anything."""
        return self.state["found"][0][0] if self.state["found"] else None

    def wants_rows(self, seen: Observation) -> bool:
        """Whether to record this step though it is no sample. Go by gradients alone, so that ranks agree."""
        return False

    def observe(self, seen: Observation) -> None:
        raise NotImplementedError

    def findings(self, *, finished: bool) -> list[Finding]:
        return [Finding(self.id, *found) for found in self.state["found"]]

    def report(self, severity: str, name: str, first_step: int, message: str) -> None:
        self.state["found"] = [[severity, name, first_step, message]]


def extended_streaks(
    streaks: Mapping[str, Sequence[int]], names: Iterable[str], step: int
) -> dict[str, list[int]]:
    """Streaks as `[first step, length]`: those of `names` start or go on, and the others end."""
    before = ((name, streaks.get(name, (step, 0))) for name in names)
    return {name: [since, length + 1] for name, (since, length) in before}


def as_modules(affected: Sequence[str], everything: Sequence[str]) -> list[str]:
    """The fewest names that cover `affected`: a module stands for its parameters if it has no others."""
    sizes, hits = (
        Counter(head for name in names for head in _heads(name)) for names in (everything, affected)
    )
    groups = defaultdict(list)
    for name in affected:
        groups[next((head for head in _heads(name) if hits[head] == sizes[head]), name)].append(name)
    return [common_prefix(group)[:-1] if len(group) > 1 else group[0] for group in groups.values()]


def _heads(name: str) -> list[str]:
    segments = name.split(".")
    return [".".join(segments[:end]) for end in range(1, len(segments) + 1)]
