"""The scalars that a module logs, each taken once, when it is new.

`trainer.callback_metrics` keeps old values for ever and does not tell a step's metrics from an epoch's.
Only the Trainer's private collection of results does, and this is the one place that reads it.
"""

from typing import Any

from torch import Tensor

from ..capture.measure import Numbers
from ..capture.session import Session
from ..storage.run import OWN_SCALARS
from .progress import Progress


class LoggedMetrics:
    """Lightning stores each logged value in a new tensor. Holding the last one keeps its address taken."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._last: dict[tuple[bool, str], Tensor] = {}

    def take_early(self, session: Session) -> None:
        """What has been logged so far belongs to the coming step."""
        session.note(self._of_steps(None))

    def take_late(self, session: Session, hook: str | None = None) -> None:
        """What is logged after a batch's step, in any hook or in this one, still belongs to that step."""
        metrics = self._of_steps(hook)
        if metrics and self._progress.recorded:
            session.outlet.record(*self._progress.recorded, (), Numbers(metrics).values())
        elif not self._progress.has_stepped:
            session.note(metrics)

    def take_reduced(self, session: Session, epoch: int) -> None:
        """What the running loop has reduced over an epoch that is over. Call it on all ranks."""
        trainer = self._progress.trainer
        results: Any = trainer._results
        if names := [results._forked_name(m, False)[1] for m in (results or {}).values() if m.meta.on_epoch]:
            values = trainer.callback_metrics
            metrics = Numbers(self._new({name: values.get(name) for name in names}, on_step=False))
            session.outlet.record_between_steps(self._progress.step, epoch, metrics.values())

    def _of_steps(self, hook: str | None) -> dict[str, Tensor]:
        results: Any = self._progress.trainer.fit_loop.epoch_loop._results
        logged = [m for m in results.values() if m.meta.on_step and hook in (None, m.meta.fx)]
        return self._new({m.meta.forked_name(True): m._forward_cache for m in logged}, on_step=True)

    def _new(self, values: dict[str, Any], *, on_step: bool) -> dict[str, Tensor]:
        new = {}
        for name, value in values.items():
            last = self._last.get((on_step, name))
            if isinstance(value, Tensor) and value.numel() == 1 and not _is_same(value, last):
                self._last[on_step, name] = value
                new[f"logged/{name}" if name in (*OWN_SCALARS, "global_step") else name] = value
        return new


def _is_same(value: Tensor, last: Tensor | None) -> bool:
    return last is not None and (value is last or 0 != value.data_ptr() == last.data_ptr())
