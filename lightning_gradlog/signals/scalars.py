"""The scalars of a recorded step."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from ..schema import Group
from ..step.signal import Signal
from ..step.step import Step
from ..tensors.pending import NamedNumbers


class Losses(Signal):
    """The loss, and what the loop has logged with it.

    Lightning has its own rule for metrics on many ranks: those of rank 0, unless the module syncs them.
    A plain loop's scalars are averaged as the loss is.
    """

    sleeps = True

    def before_update(self, step: Step) -> None:
        if not step.is_recorded:
            return
        logged = NamedNumbers(step.window.scalars)

        def finish() -> None:
            if (loss := step.reading.result.loss) is not None:
                step.rank_means["loss"] = loss
            (step.rank_means if self.loop.is_plain else step.scalars).update(logged.by_name())

        step.when_ready(finish, logged)


class Scalars(Signal):
    """The learning rates, the total norm and the loss scale, put together with the other scalars."""

    sleeps = True

    def before_update(self, step: Step) -> None:
        if not step.is_recorded:
            return
        given = {group.scalar: options.get("lr") for group, options in self._groups(step.optimizer)}
        rates = NamedNumbers({name: lr for name, lr in given.items() if lr is not None})

        def finish() -> None:
            own, seen = rates.by_name(), step.gradients
            if (norm := seen.selected_norm) is not None:
                own["grad_norm"] = norm
            if seen.scale is not None:
                own["loss_scale"] = seen.scale
            # Averaging needs a collective, and ranks need not agree to record between samples.
            means = step.rank_means if step.is_due or self.loop.ranks.size == 1 else {}
            step.scalars = means | {name: own[name] for name in own if name not in means} | step.scalars

        step.when_ready(finish, rates)

    def metadata(self) -> dict[str, Any]:
        turns = range(1 if self.loop.is_plain else len(self.loop.optimizers()))
        return {"groups": [group for turn in turns for group, _ in self._groups(turn)]}

    def _groups(self, turn: int) -> Iterator[tuple[Group, dict[str, Any]]]:
        """Those of the optimizers that take this one's step, each with its options."""
        places = count()
        for number, optimizer in enumerate(self.loop.stepping(turn), turn):
            for index, options in enumerate(optimizer.param_groups):
                scalar = f"lr_group{place}" if (place := next(places)) else "lr"
                yield Group(number, index, str(options.get("name", f"group {index}")), scalar), options
