"""The scalars of a recorded step."""

from ..step.signal import Signal
from ..step.step import Step
from ..tensors.measure import Numbers


class Losses(Signal):
    """The loss, and what the loop has logged with it.

    Lightning has its own rule for metrics on many ranks: those of rank 0, unless the module syncs them.
    A plain loop's scalars are averaged as the loss is.
    """

    def before_update(self, step: Step) -> None:
        if not step.is_recorded:
            return
        logged = Numbers(step.window.scalars)

        def finish() -> None:
            if (loss := step.reading.result.loss) is not None:
                step.rank_means["loss"] = loss
            (step.rank_means if self.loop.is_plain else step.scalars).update(logged.values())

        step.when_ready(finish, logged.start())


class Scalars(Signal):
    """The learning rates, the total norm and the loss scale, put together with the other scalars."""

    def before_update(self, step: Step) -> None:
        if not step.is_recorded:
            return
        given = [
            group.get("lr") for each in self.loop.stepping(step.optimizer) for group in each.param_groups
        ]
        rates = Numbers({f"lr_group{n}" if n else "lr": lr for n, lr in enumerate(given) if lr is not None})

        def finish() -> None:
            own, seen = rates.values(), step.gradients
            if seen.has_grad.any():
                own["grad_norm"] = float(seen.squares[seen.has_grad].sum() ** 0.5)
            if seen.scale is not None:
                own["loss_scale"] = seen.scale
            # Averaging needs a collective, and ranks need not agree to record between samples.
            means = step.rank_means if step.is_due or self.loop.ranks.size == 1 else {}
            step.scalars = means | {name: own[name] for name in own if name not in means} | step.scalars

        step.when_ready(finish, rates.start())
