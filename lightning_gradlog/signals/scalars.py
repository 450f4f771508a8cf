"""The scalars of a recorded step."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from torch import Tensor

from ..schema import Group
from ..step.signal import Signal
from ..step.step import Step
from ..tensors.pending import NamedNumbers
from ..tensors.sharding import as_number


class LoggedScalars(Signal):
    """What the loop has logged with the step."""

    def before_update(self, step: Step) -> None:
        if not step.is_recorded:
            return
        given = step.window.scalars.items()
        logged = NamedNumbers({name: as_number(v) if isinstance(v, Tensor) else v for name, v in given})

        def finish() -> None:
            (step.rank_means if self.loop.averages_scalars else step.scalars).update(logged.by_name())

        step.when_ready(finish, logged)


class Scalars(Signal):
    """The loss, the learning rates, the total norm and the loss scale, together with the other scalars."""

    def before_update(self, step: Step) -> None:
        if not step.is_recorded:
            return
        given = {group.scalar: options.get("lr") for group, options in self._groups(step.optimizer)}
        rates = NamedNumbers({name: lr for name, lr in given.items() if lr is not None})

        def finish() -> None:
            norms = {"grad_norm": step.observation.selected_norm, "loss_scale": step.totals.scale}
            own = {"loss": step.loss} | rates.by_name() | norms
            # Averaging needs a collective, and ranks need not agree to record between samples.
            means = step.rank_means if step.is_due or self.loop.ranks.size == 1 else {}
            known = {name: value for name, value in own.items() if value is not None}
            step.scalars = known | means | step.scalars

        step.when_ready(finish, rates)

    def metadata(self) -> dict[str, Any]:
        turns = range(1 if self.loop.steps_as_one else len(self.loop.optimizers()))
        return {"groups": [group for turn in turns for group, _ in self._groups(turn)]}

    def _groups(self, turn: int) -> Iterator[tuple[Group, dict[str, Any]]]:
        """Those of the optimizers that take this one's step, each with its options."""
        places = count()
        for number, optimizer in enumerate(self.loop.stepping(turn), turn):
            for index, options in enumerate(optimizer.param_groups):
                place = next(places)
                scalar = f"lr_group{place}" if place else "lr"
                yield Group(number, index, str(options.get("name", f"group {index}")), scalar), options
