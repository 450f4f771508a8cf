"""The scalars that a module logs, each taken once, when it is new.

`trainer.callback_metrics` keeps old values for ever and does not tell a step's metrics from an epoch's.
Only the Trainer's private collection of results does, and this is the one place that reads it.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..storage.run import OWN_SCALARS

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoggedMetrics:
    """Lightning stores each logged value in a new tensor. Holding the last one keeps its address taken."""

    def __init__(self) -> None:
        self._last: dict[tuple[bool, str], Tensor] = {}

    def of_steps(self, trainer: "Trainer", hook: str | None = None) -> dict[str, Tensor]:
        """What has been logged `on_step` in training since the last call, optionally in one hook only."""
        results: Any = trainer.fit_loop.epoch_loop._results
        return self._new(
            {
                metric.meta.forked_name(True): metric._forward_cache
                for metric in results.values()
                if metric.meta.on_step and hook in (None, metric.meta.fx)
            },
            on_step=True,
        )

    def of_epochs(self, trainer: "Trainer") -> dict[str, Tensor]:
        """What the running loop has reduced over an epoch since the last call. Call it on all ranks."""
        results: Any = trainer._results
        names = [results._forked_name(m, False)[1] for m in (results or {}).values() if m.meta.on_epoch]
        values = trainer.callback_metrics if names else {}
        return self._new({name: values.get(name) for name in names}, on_step=False)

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
