"""Observations made of plain numbers, and a diagnosis to show them to."""

import numpy as np

from lightning_gradlog.diagnosis.diagnosis import Diagnosis
from lightning_gradlog.diagnosis.evidence import Layers, Observation, Sight

HEALTHY = {"a.weight": 1, "a.bias": 1, "b.weight": 1, "c.weight": 1, "d.weight": 1}


def step(changes=None, *, only=None, frozen=(), left_out=(), loss=1.0, **more):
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
    trainable, nonfinite = mask(lambda name: name not in frozen), has_grad & ~np.isfinite(values)
    return lambda number: Observation(
        number, layers, trainable, has_grad, nonfinite, values, values**2, loss=loss, **more
    )


def everywhere(rms, **more):
    return step(dict.fromkeys(HEALTHY, rms), **more)


def examined(steps, start=0, state=None, **sight):
    diagnosis = Diagnosis(Sight(**sight), state, start)
    for number, make in enumerate(steps, start):
        diagnosis.observe(0, make(number))
    return diagnosis


def found(steps, finished=False):
    """Each finding as its rule, severity, name and first step."""
    return [finding[:4] for finding in examined(steps).findings(finished=finished)]


def message(steps):
    return examined(steps).findings()[0].message
