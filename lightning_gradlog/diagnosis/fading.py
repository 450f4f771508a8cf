"""Rules for gradients and units that fade to nothing."""

from statistics import median
from typing import Any

import numpy as np

from ..notices import listed
from .evidence import Observation, Rule, Units


class Vanishing(Rule):
    """The first weight matrix gets far less gradient than the last. Model order stands in for depth."""

    id = "vanishing"
    steps_needed = 20
    RATIO = 1e-3

    def initial_state(self) -> dict[str, Any]:
        return {"recent": []}

    def observe(self, seen: Observation) -> None:
        if self.state["found"]:
            return
        matrices = np.flatnonzero(seen.applied & seen.layers.is_matrix & ~seen.layers.is_lookup)
        # Exact zeros have other causes, and a rule of their own.
        if len(matrices) < 2 or not (seen.rms[matrices[0]] and seen.rms[matrices[-1]]):
            return
        first, last = matrices[0], matrices[-1]
        self.state["steps"] += 1
        recent = [
            *self.state["recent"][1 - self.steps_needed :],
            [seen.step, float(seen.rms[first] / seen.rms[last])],
        ]
        self.state["recent"] = recent
        if len(recent) == self.steps_needed and (ratio := median(r for _, r in recent)) < self.RATIO:
            name = seen.layers.names[first]
            since = next(int(step) for step, value in recent if value < self.RATIO)
            message = (
                f"The gradient vanishes on its way back: {name!r} gets {ratio:.1e} times the gradient RMS of "
                f"{seen.layers.names[last]!r} (median of steps {recent[0][0]} to {seen.step}; healthy is "
                f"above {self.RATIO:.0e}). Try ReLU or GELU in place of sigmoid or tanh, an initialization "
                "that suits them, normalization layers or residual connections."
            )
            self.report("warning", name, since, message)


class ZeroGrad(Rule):
    """A matrix's gradient stays exactly zero while there is still something to learn."""

    id = "zero_grad"
    steps_needed = 20

    def initial_state(self) -> dict[str, Any]:
        return {"streaks": {}}

    def observe(self, seen: Observation) -> None:
        if self.state["found"] or seen.loss is None or not seen.layers.is_matrix.any():
            return
        self.state["steps"] += 1
        before = self.state["streaks"]
        zero = seen.layers.named(seen.applied & seen.layers.is_matrix & (seen.rms == 0)) if seen.loss else []
        streaks = {name: [before.get(name, [seen.step])[0], before.get(name, [0, 0])[1] + 1] for name in zero}
        self.state["streaks"] = streaks
        if stuck := [name for name, (_, steps) in streaks.items() if steps >= self.steps_needed]:
            name, since = stuck[-1], streaks[stuck[-1]][0]
            others = f" The same holds for {listed(reversed(stuck[:-1]), 2)} before it." if stuck[:-1] else ""
            message = (
                f"The gradient of {name!r} has been exactly zero from step {since} to step {seen.step}, "
                f"while the loss is {seen.loss:.3g}.{others} Look there for dead ReLUs (track=('grad', "
                "'output') finds them), weights that all start at zero, or a round, sign or clamp."
            )
            self.report("warning", name, since, message)


class DeadUnits(Rule):
    """Nearly all units of a ReLU are silent.

    Outputs are seen on sampled steps only. So a window closes after 20 batches, or sooner if its
    batches lie 20 steps apart and hold enough examples.
    """

    id = "dead_units"
    SHARE, BATCHES, EXAMPLES = 0.9, 20, 64

    def initial_state(self) -> dict[str, Any]:
        return {"windows": {}}

    def observe(self, seen: Observation) -> None:
        for name, axes in seen.units.items():
            for axis, units in enumerate(axes):
                if not self.state["found"]:
                    self._add(name, f"{axis} {name}", units, seen.step)

    def _add(self, name: str, key: str, units: Units, step: int) -> None:
        since, size, active, examples, batches = self.state["windows"].pop(key, None) or (step, 0, "0", 0, 0)
        if size != units.size:  # Sequence lengths vary; channels do not.
            since, active, examples, batches = step, "0", 0, 0
        bits, examples, batches = int(active, 16) | units.active, examples + units.examples, batches + 1
        if batches < self.BATCHES and (step - since < self.BATCHES or examples < self.EXAMPLES):
            self.state["windows"][key] = [since, units.size, f"{bits:x}", examples, batches]
            return
        self.state["steps"] += 1
        if (silent := units.size - bits.bit_count()) > self.SHARE * units.size:
            message = (
                f"{silent} of the {units.size} units of {name!r} gave nothing but zero for {examples:,} "
                f"examples from step {since} to step {step}, so little or no gradient passes it. Try a lower "
                "learning rate, a look at the biases before it, or LeakyReLU or GELU."
            )
            self.report("warning", name, since, message)
