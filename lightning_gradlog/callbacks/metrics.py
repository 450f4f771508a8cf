"""The scalars that a module logs, each taken once, when it is new.

`trainer.callback_metrics` keeps old values for ever and does not tell a step's metrics from an epoch's.
Only the Trainer's private collection of results does, and this is the one place that reads it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from ..schema import OWN_SCALARS

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoggedMetrics:
    """A reader of the module's metrics, which gives each value once.

    Lightning stores each logged value in a new tensor. The previous one is kept alive here, so an equal
    `data_ptr` means a stale value.
    """

    def __init__(self, trainer: "Trainer", reserved: Sequence[str], warn_once: Callable[[str], None]) -> None:
        self._trainer, self._warn_once = trainer, warn_once
        self._has_failed = False
        self._reserved = {*OWN_SCALARS, "global_step", *reserved}
        self._last: dict[tuple[bool, str], Tensor] = {}

    def of_steps(self, hook: str | None = None) -> dict[str, Tensor]:
        """What has been logged for training steps, in any hook or in this one."""
        try:
            results = cast(Any, self._trainer.fit_loop.epoch_loop)._results
            if not results:
                return {}
            logged = [m for m in results.values() if m.meta.on_step and hook in (None, m.meta.fx)]
            return self._new({m.meta.forked_name(True): m._forward_cache for m in logged}, on_step=True)
        except AttributeError as error:
            return self._give_up(error)

    def of_epoch(self) -> dict[str, Tensor]:
        """What the running loop has reduced over an epoch that is over. Call it on all ranks."""
        try:
            results: Any = self._trainer._results
            names = [results._forked_name(m, False)[1] for m in (results or {}).values() if m.meta.on_epoch]
            values = self._trainer.callback_metrics if names else {}
            return self._new({name: values.get(name) for name in names}, on_step=False)
        except AttributeError as error:
            return self._give_up(error)

    def _give_up(self, error: AttributeError) -> dict[str, Tensor]:
        if not self._has_failed:
            self._has_failed = True
            self._warn_once(
                f"Metrics from self.log are missing from the log, as Lightning has changed: {error!r}"
            )
        return {}

    def _new(self, values: dict[str, Any], *, on_step: bool) -> dict[str, Tensor]:
        new = {}
        for name, value in values.items():
            last = self._last.get((on_step, name))
            if isinstance(value, Tensor) and value.numel() == 1 and not _is_same(value, last):
                self._last[on_step, name] = value
                new[f"logged/{name}" if name in self._reserved else name] = value
        return new


def _is_same(value: Tensor, last: Tensor | None) -> bool:
    return last is not None and (value is last or 0 != value.data_ptr() == last.data_ptr())
