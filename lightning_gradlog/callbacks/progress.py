"""Where a Trainer is within its steps, for the things that its hooks do not say."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..capture.driver import is_still_scaled
from ..capture.session import Session
from ..notices import warn
from .base import scale_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

BARE_BACKWARD = (
    "An optimizer stepped with gradients that did not come from self.manual_backward(). They are logged as "
    "they are at the step, which is after any clipping, and without a loss. Use self.manual_backward(loss)."
)
NO_STEP = (
    "GradientMonitor saw backward passes but no optimizer step, so the log is empty. Return your optimizers "
    "from configure_optimizers(), and step the ones that self.optimizers() returns."
)
RAW_CLOSURE = (
    "A raw optimizer was stepped with a closure, which hides the step from GradientMonitor. Step the "
    "optimizers that self.optimizers() returns."
)


class Progress:
    """Counts steps, also those that `trainer.global_step` leaves out, such as a raw optimizer's.

    Attributes:
        had_backward: Whether Lightning has run a backward since the last step.
        has_stepped: Whether an optimizer has stepped in this batch.
        recorded: The step and epoch of this batch's last step with rows.
        ended_epoch: The epoch that is over, until the next one starts.
    """

    def __init__(self, trainer: "Trainer", raw_steps: int) -> None:
        self.trainer, self.raw_steps = trainer, raw_steps
        self.batch_idx = 0
        self.had_backward = self.has_stepped = False
        self.recorded: tuple[int, int] | None = None
        self.ended_epoch: int | None = None
        self._committed_at = -1
        self._uncounted: Optimizer | None = None
        self._open_steps_before = 0
        self._handles: list[RemovableHandle] = []
        self._said: set[str] = set()

    @property
    def step(self) -> int:
        return self.trainer.global_step + self.raw_steps

    @property
    def is_automatic(self) -> bool:
        return bool(self.trainer.lightning_module.automatic_optimization)

    @property
    def starts_window(self) -> bool:
        """Whether Lightning clears the gradients in this batch."""
        return self.is_automatic and self.batch_idx % self.trainer.accumulate_grad_batches == 0

    @property
    def may_step(self) -> bool:
        """Whether a step may follow this backward. Under manual optimization, there is no telling."""
        done, trainer = self.batch_idx + 1, self.trainer
        is_last = trainer.is_last_batch or done == trainer.num_training_batches
        return not self.is_automatic or done % trainer.accumulate_grad_batches == 0 or is_last

    def is_live(self) -> bool:
        """False while LBFGS evaluates a step again. Its first evaluation is the one at the step's weights."""
        return self.step != self._committed_at

    def start_batch(self, batch_idx: int) -> None:
        self.batch_idx, self.recorded = batch_idx, None
        self.has_stepped = False
        self._open_steps_before = self._open_steps()

    def is_in_step(self) -> bool:
        """False also for a forward in another hook, such as one that logs images."""
        return self.is_live() and self.trainer.lightning_module._current_fx_name in (
            "training_step",
            "backward",
        )

    def note_backward(self) -> None:
        self.had_backward, self._uncounted = True, None

    def commit(self, session: Session, optimizer: Optimizer) -> None:
        """Record the step that this optimizer is about to take. Call it only while `is_live`."""
        trainer, is_manual = self.trainer, not self.is_automatic
        index = next((index for index, known in enumerate(trainer.optimizers) if known is optimizer), None)
        if index is None or optimizer is self._uncounted:
            return
        is_empty = not (is_manual or self.had_backward)
        if session.needs_reading(index):
            reading = session.read(scale_of(trainer), is_scaled=is_still_scaled(trainer.scaler, [optimizer]))
            if is_manual and not self.had_backward:
                is_empty = not reading.observation(index, self.step).has_grad.any()
                if not is_empty:
                    self.warn_once(BARE_BACKWARD)
        self._committed_at, self.has_stepped, self.had_backward = self.step, True, False
        accumulation = None if is_manual else trainer.accumulate_grad_batches
        if session.commit(index, trainer.current_epoch, accumulation=accumulation, is_empty=is_empty):
            self.recorded = self.step, trainer.current_epoch
        if is_manual:
            if not self._is_counted():
                self.raw_steps, self._uncounted = self.raw_steps + 1, optimizer
            session.arm()  # This batch may hold another step.

    def follow_raw_steps(self, on_step: Callable[[Optimizer], None]) -> None:
        """`self.optimizers(use_pl_optimizer=False)` steps past Lightning's hooks, but not past torch's."""

        def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            is_lightnings = getattr(getattr(closure, "func", None), "__name__", "") == "_wrap_closure"
            if self._is_counted() or is_lightnings:
                return
            if closure is None:
                on_step(optimizer)
                self._uncounted = None
            else:
                self.warn_once(RAW_CLOSURE)

        for optimizer in () if self.is_automatic else self.trainer.optimizers:
            with suppress(AttributeError):  # Wrappers such as Lookahead need not have hooks.
                self._handles.append(optimizer.register_step_pre_hook(before_step))

    def warn_once(self, message: str) -> None:
        if message not in self._said and self.trainer.is_global_zero:
            self._said.add(message)
            warn(message)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _is_counted(self) -> bool:
        return self._open_steps() > self._open_steps_before

    def _open_steps(self) -> int:
        """The manual steps that Lightning has begun and not completed."""
        total = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
        return total.ready - total.completed
