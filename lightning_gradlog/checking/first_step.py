"""One training step without an update, measured as a run's first step is."""

from collections.abc import Sequence
from functools import partial
from inspect import signature

from torch import Tensor
from torch.optim import Optimizer

from ..diagnosis.evidence import Observation
from ..options import Options
from ..recorder import GradientRecorder
from ..recording.measurer import Measurer
from ..step.loop import Loop
from ..step.step import Step
from ..step.window import StepLoss
from ..tensors.ranks import Ranks
from ..tensors.wrapping import on_backward
from .trial import Trial, copy_of


def first_step(trial: Trial, optimizers: Sequence[Optimizer]) -> Observation:
    defaults = {name: each.default for name, each in signature(GradientRecorder).parameters.items()}
    # With "raise" the measurer runs a step with NaN again, to find the line. It is a session that raises.
    options = Options.checked(defaults | {"on_nonfinite": "raise"})
    loop = Loop(
        trial.model,
        lambda: optimizers,
        Ranks(False, trial.device),
        every_n_steps=1,
        device=lambda: trial.device,
        front_end="check",
        steps_as_one=True,
        may_be_compiled=False,
        batch=lambda: trial.batch,
        replay=None if trial.is_manual else lambda: trial.loss(copy_of(trial.batch)),
    )
    measurer = Measurer(options, loop, 0, {})
    try:
        seen = _measure(trial, measurer, loop).observation
        if (seen.trainable & ~seen.has_grad).any():  # How those layers run is watched in the step after.
            seen.evidence.forwards = _measure(trial, measurer, loop).evidence.forwards
    finally:
        measurer.stop()
    return seen


def _measure(trial: Trial, measurer: Measurer, loop: Loop) -> Step:
    before = partial(measurer.before_backward, is_announced=True)

    def after(loss: Tensor) -> None:
        measurer.after_backward(loss, is_the_steps_loss=True, may_step=False)

    with trial.sandbox():
        measurer.before_forward()
        hook = on_backward(before, after)
        try:
            loss = trial.loss(copy_of(trial.batch))
            if not (trial.is_manual and measurer.window.had_backward):
                loss.backward()
        finally:
            hook.remove()
        step = measurer.measure(0, 0)
        assert step is not None  # Every step is due.
        step.add_loss(StepLoss(step.reading.window, loop))
        step.collect()
        if step.evidence.alarm.is_nonfinite:
            measurer.examine(step)
        measurer.end_batch()
    return step
