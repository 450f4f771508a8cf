"""How many steps the optimizer and its scheduler believe that there have been."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...diagnosis.summaries import Counts
from ...step.signal import Signal
from ...step.step import Step
from ...tensors.optimizer_hooks import unwrapped
from ...tensors.pending import Numbers

_MOST_COUNTERS = 64


class Counters(Signal):
    """The counts at each checked step. A fused optimizer keeps its own on the device."""

    purpose = "the counts of steps"
    _first_step: int | None = None  # The first that an optimizer takes here is always checked.

    def before_update(self, step: Step) -> None:
        if not (step.is_checked and self.loop.optimizers()):
            return
        if self._first_step is None:
            self._first_step = step.number
        is_resumed = self.loop.restores_optimizers and self._first_step > self.loop.first_step
        optimizer = unwrapped(self.loop.stepping(step.optimizer)[0])
        counters = Numbers(_counters_of(optimizer))
        scheduler = _leading(self.loop.schedulers(), optimizer)
        counts = Counts(
            loop=step.number - self.loop.first_step,
            optimizer=None,
            scheduler=int(scheduler.last_epoch) if scheduler else None,
            planned=_planned_steps(scheduler) if scheduler else None,
            ranks=self.loop.ranks.size,
            since_resume=step.number - self._first_step if is_resumed else None,
            is_alone=len(self.loop.optimizers()) == 1,
            predecessors=0 if self.loop.steps_as_one else _predecessors(step),
        )

        def finish() -> None:
            highest = max(map(int, counters.values()), default=None)
            step.evidence.counts = counts._replace(optimizer=highest, rate=step.lr)

        step.when_ready(self.contained(finish), counters)


def _counters_of(optimizer: Optimizer) -> list[Tensor | float]:
    """Each parameter has its own, and an expert's may lag. Those that got theirs first have the highest."""
    found: list[Tensor | float] = []
    for state in getattr(optimizer, "state", {}).values():
        counter = state.get("step") if isinstance(state, dict) else None
        if isinstance(counter, int | float) or (type(counter) is Tensor and counter.numel() == 1):
            found.append(counter)
        if len(found) == _MOST_COUNTERS:
            break
    return found


def _predecessors(step: Step) -> int:
    """How many earlier optimizers hold this one's first parameter."""
    for holders in step.inventory.homes:
        if step.optimizer in holders:
            return sum(number < step.optimizer for number in holders)
    return 0


def _leading(schedulers: Sequence[Any], optimizer: Optimizer) -> Any:
    """This optimizer's scheduler with the highest count, as a `SequentialLR` has among its parts."""
    own = []
    for scheduler in schedulers:
        has_count = isinstance(getattr(scheduler, "last_epoch", None), int | float)
        if has_count and unwrapped(scheduler.optimizer) is optimizer:
            own.append(scheduler)
    return max(own, key=lambda scheduler: scheduler.last_epoch, default=None)


def _planned_steps(scheduler: Any) -> int | None:
    """Of `CosineAnnealingLR`, `OneCycleLR` and the schedules from Hugging Face."""
    settings = dict(vars(scheduler))
    for function in settings.get("lr_lambdas", ()):
        settings |= getattr(function, "keywords", {})
    for name in ("T_max", "total_steps", "num_training_steps"):
        if isinstance(settings.get(name), int):
            return int(settings[name])
    return None
