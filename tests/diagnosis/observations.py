"""Observations made of plain numbers, and the rules to show them to."""

import numpy as np

from lightning_gradlog.diagnosis.diagnosis import Diagnosis
from lightning_gradlog.diagnosis.evidence import Evidence, Layers, Observation
from lightning_gradlog.diagnosis.guard import Guard, Totals
from lightning_gradlog.diagnosis.old_checkpoints import diagnosis_state_in, guard_state_in
from lightning_gradlog.diagnosis.rule import Setup

HEALTHY = {"a.weight": 1, "a.bias": 1, "b.weight": 1, "c.weight": 1, "d.weight": 1}


def step(changes=None, *, only=None, frozen=(), left_out=(), loss=1.0, scale=None, skipped=False, **more):
    """A step, to be numbered later, from each name's gradient RMS or None. A tensor has one element."""
    rms = only or HEALTHY | (changes or {})

    def mask(test):
        return np.array([test(name) for name in rms], dtype=bool)

    layers = Layers(
        names=list(rms),
        is_matrix=mask(lambda name: name.endswith("weight")),
        is_lookup=mask(lambda name: name.startswith("embedding")),
        in_optimizer=mask(lambda name: name not in left_out),
    )
    values = np.array(list(rms.values()), dtype=float)
    has_grad = mask(lambda name: rms[name] is not None and name not in frozen)
    trainable = mask(lambda name: name not in frozen)
    return lambda number: Observation(
        number,
        layers,
        trainable,
        has_grad,
        values,
        values**2,
        loss,
        scale,
        skipped,
        Evidence(**more),
    )


def everywhere(rms, **more):
    return step(dict.fromkeys(HEALTHY, rms), **more)


def totals(seen):
    tensors = int((seen.trainable & seen.layers.in_optimizer).sum())
    return Totals(seen.total_norm, seen.has_nonfinite, seen.scale, seen.skipped, tensors)


class Guarded(Diagnosis):
    """The rules with the guard before them, as in a run."""

    def __init__(self, setup, state, start, ignore):
        super().__init__(setup, diagnosis_state_in(state), start, ignore)
        self.guard = Guard(setup.every_step, guard_state_in(state), start)

    def observe(self, optimizer, seen):
        seen.evidence.alarm = self.guard.take(optimizer, seen.step, totals(seen))
        return super().observe(optimizer, seen)

    def state(self):
        return {"diagnosis": super().state(), "guard": self.guard.state()}


def examined(steps, start=0, state=None, ignore=(), **setup):
    diagnosis = Guarded(Setup(**setup), state or {}, start, ignore)
    for number, make in enumerate(steps, start):
        diagnosis.observe(0, make(number))
    return diagnosis


def found(steps, finished=False, without=("loss_flat",)):
    """Each finding as its rule, severity, name and first step. Most of these steps have a constant loss."""
    findings = examined(steps).findings(finished=finished)
    return [finding[:4] for finding in findings if finding.rule not in without]


def message(steps):
    return next(finding.message for finding in examined(steps).findings() if finding.rule != "loss_flat")
