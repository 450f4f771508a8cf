"""Rules for gradients and units that fade to nothing."""

from statistics import median
from typing import Any

import numpy as np

from ..notices import listed
from .evidence import Observation, Rule, Units, extended_streaks


class Vanishing(Rule):
    """The front of the model gets far less gradient than its last matrix. Model order stands in for depth.

    The front reaches from the first matrix up to the third. One matrix is not enough: behind a gate that
    starts near zero, as in LoRA or LayerScale, it gets next to nothing while the gate gets plenty.
    """

    id = "vanishing"
    needs = "needs 20 steps with gradients for two weight matrices"
    hides = ("zero_grad",)
    steps_needed = 20
    RATIO = 1e-3

    def initial_state(self) -> dict[str, Any]:
        return {"recent": []}

    def observe(self, seen: Observation) -> None:
        if self.state["found"]:
            return
        # Exact zeros have a rule of their own. If they are an underflow, the layers after them show it.
        rms = np.where(seen.applied, seen.rms, 0)
        matrices = np.flatnonzero((rms > 0) & seen.layers.is_matrix & ~seen.layers.is_lookup)
        if len(matrices) < 2:
            return
        first, third, last = matrices[0], matrices[:3][-1], matrices[-1]
        self.state["steps"] += 1
        ratios = [float(value / rms[last]) for value in (rms[first], rms[first:third].max())]
        self.state["recent"] = [*self.state["recent"][1 - self.steps_needed :], [seen.step, *ratios]]
        steps, of_first, of_front = zip(*self.state["recent"], strict=True)
        if len(steps) == self.steps_needed and median(of_front) < self.RATIO:
            name = seen.layers.names[first]
            since = next(step for step, ratio in zip(steps, of_front, strict=True) if ratio < self.RATIO)
            message = (
                f"The gradient vanishes on its way back: {name!r} gets {median(of_first):.1e} times the "
                f"gradient RMS of {seen.layers.names[last]!r} (median of steps {steps[0]} to {seen.step}; "
                f"healthy is above {self.RATIO:.0e}). Try ReLU or GELU in place of sigmoid or tanh, an "
                "initialization that suits them, normalization layers or residual connections."
            )
            self.report("warning", name, since, message)


class ZeroGrad(Rule):
    """A matrix's gradient stays exactly zero while there is still something to learn.

    If gradient still reaches the first matrix, the zeros are on a side branch. That may be a routed expert
    with no examples of late, so it is given longer, and is only a note if it has had a gradient before.
    """

    id = "zero_grad"
    needs = "needs 20 steps with a loss and a weight matrix"
    steps_needed = 20
    PATIENCE_ON_A_BRANCH = 100

    def initial_state(self) -> dict[str, Any]:
        return {"streaks": {}}

    def observe(self, seen: Observation) -> None:
        matrices = seen.applied & seen.layers.is_matrix
        if self.severity == "warning" or seen.loss is None or not matrices.any():
            return
        self.state["steps"] += 1
        zero = seen.layers.named(matrices & (seen.rms == 0)) if seen.loss else []
        self.state["streaks"] = streaks = extended_streaks(self.state["streaks"], zero, seen.step)
        if self._stuck(self.steps_needed)[:1] == [seen.layers.names[int(matrices.argmax())]]:
            self._report("warning", self._stuck(self.steps_needed), seen)
        elif idle := self._stuck(self.PATIENCE_ON_A_BRANCH):
            if always := [name for name in idle if streaks[name][1] == self.state["steps"]]:
                self._report("warning", always, seen)
            elif not self.severity:
                self._report("note", idle, seen)

    def _stuck(self, steps: int) -> list[str]:
        return [name for name, (_, length) in self.state["streaks"].items() if length >= steps]

    def _report(self, severity: str, names: list[str], seen: Observation) -> None:
        *earlier, name = names
        since = self.state["streaks"][name][0]
        others = f" The same holds for {listed(reversed(earlier), 2)} before it." if earlier else ""
        advice = (
            "That is normal for an expert that no example is routed to; otherwise look there for dead ReLUs."
            if severity == "note"
            else "Look on either side of it for dead ReLUs (track=('grad', 'output') finds them), weights "
            "that all start at zero, or a round, sign or clamp."
        )
        message = (
            f"The gradient of {name!r} has been exactly zero from step {since} to step {seen.step}, "
            f"while the loss is {seen.loss:.3g}.{others} {advice}"
        )
        self.report(severity, name, since, message)


class DeadUnits(Rule):
    """Nearly all units of a ReLU are silent.

    Outputs are seen on sampled steps only. So a window closes after 20 batches, or sooner if its
    batches lie 20 steps apart and hold enough examples.
    """

    id = "dead_units"
    needs = "needs a selected nn.ReLU module, sampled over 20 steps or more"
    hides = ("zero_grad", "vanishing")
    is_per_optimizer = False
    SHARE, BATCHES, EXAMPLES = 0.9, 20, 64
    requires = "outputs"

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
