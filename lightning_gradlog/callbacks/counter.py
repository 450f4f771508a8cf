"""Where a Trainer is within its steps, for the things that its hooks do not say."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..notices import warn
from .base import deepspeed_engine

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

NO_BACKWARD = (
    "An optimizer stepped with gradients that no backward has made, as when they are assigned to .grad. They "
    "are logged as they are at the step, which is after any clipping, and without a loss."
)
LATE_BACKWARD = (
    "A backward has run in on_before_optimizer_step, after the gradients were logged. If it adds to them, "
    "the log lacks that part. Run it in on_after_backward."
)
NO_STEP = (
    "GradientMonitor saw backward passes but no optimizer step, so the log is empty. Return your optimizers "
    "from configure_optimizers(), and step the ones that self.optimizers() returns."
)
RAW_CLOSURE = (
    "A raw optimizer was stepped with a closure, which hides the step from GradientMonitor. Step the "
    "optimizers that self.optimizers() returns."
)
_MOVED = "This version of Lightning lacks a private name:"


class StepCounter:
    """A count of steps that includes those that `trainer.global_step` leaves out, such as a raw optimizer's.

    Attributes:
        had_backward: Whether there has been any backward.
        is_in_backward: Lightning is running one.
        refused: The optimizer whose step a `NonFiniteError` has just kept from happening.
        ended_epoch: The epoch that is over, until the next one starts.
    """

    def __init__(self, trainer: "Trainer", raw_steps: int) -> None:
        self.trainer, self.raw_steps = trainer, raw_steps
        self.batch: object = None
        self.batch_idx = 0
        self.had_backward = self.is_in_backward = self._is_in_batch = self._has_batch_gradients = False
        self.is_automatic = bool(trainer.lightning_module.automatic_optimization)
        self._loss: Tensor | None = None
        self.ended_epoch: int | None = None
        self.refused: int | None = None
        self._begun_at = -1
        self._uncounted: Optimizer | None = None
        self._open_steps_before: int | None = 0
        self._handles: list[RemovableHandle] = []
        self._said: set[str] = set()

    @property
    def step(self) -> int:
        return self.trainer.global_step + self.raw_steps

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
        return self.step != self._begun_at

    @property
    def may_add_to_step(self) -> bool:
        """Whether a backward of the module's own counts. One before Lightning's is in that one's gradient."""
        return self._is_in_batch and self.is_live() and (self._has_batch_gradients or not self.is_automatic)

    @property
    def is_about_to_step(self) -> bool:
        return self._is_in_batch and not self.is_live()

    def start_batch(self, batch: object, batch_idx: int) -> None:
        self.batch, self.batch_idx = batch, batch_idx
        self._is_in_batch, self._has_batch_gradients, self.is_in_backward = True, False, False
        self._open_steps_before = self._open_steps()

    def end_batch(self) -> None:
        self.batch, self._is_in_batch = None, False

    def start_backward(self, loss: Tensor) -> bool:
        """Whether it belongs to a coming step."""
        self.is_in_backward = True
        self._loss = loss if self.is_live() else None
        return self._loss is not None

    def end_backward(self) -> Tensor | None:
        """Its loss, if it belongs to a coming step."""
        loss, self._loss, self.is_in_backward = self._loss, None, False
        if loss is not None:
            self.note_backward()
        return loss

    def is_in_step(self) -> bool:
        """False also for a forward in another hook, such as one that logs images."""
        try:
            hook = self.trainer.lightning_module._current_fx_name
        except AttributeError as error:
            self.warn_once(
                f"Inputs and outputs now also cover forwards outside training_step. {_MOVED} {error!r}"
            )
            return self.is_live()
        return self.is_live() and hook in ("training_step", "backward")

    def note_backward(self) -> None:
        self.had_backward, self._has_batch_gradients, self._uncounted = True, True, None

    def index_of(self, optimizer: Optimizer) -> int | None:
        """None if it is not one of the Trainer's, or if this step of it has been counted."""
        for index, each in enumerate(self.trainer.optimizers):
            if each is optimizer and each is not self._uncounted:
                return index
        return None

    def begin_step(self) -> None:
        self._begun_at, self._has_batch_gradients = self.step, False

    def count_step(self, optimizer: Optimizer) -> None:
        if not (self.is_automatic or self._is_counted()):
            self.raw_steps, self._uncounted = self.raw_steps + 1, optimizer

    def take_refused(self) -> int | None:
        """If training goes on after that, the step counts as one that Lightning does not know of."""
        refused, self.refused = self.refused, None
        if refused is not None:
            self.raw_steps, self._open_steps_before = self.raw_steps + 1, self._open_steps()
        return refused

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
        self.batch = self._loss = None

    def _is_counted(self) -> bool:
        return self._open_steps_before is None or (self._open_steps() or 0) > self._open_steps_before

    def _open_steps(self) -> int | None:
        """The manual steps that Lightning has begun and not completed."""
        if self.is_automatic:
            return 0
        try:
            total = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
            return total.ready - total.completed
        except AttributeError as error:
            self.warn_once(f"The steps of raw optimizers are not logged. {_MOVED} {error!r}")
            return None


class EngineCounter(StepCounter):
    """The steps of a DeepSpeed engine, which accumulates by its own count of batches, also across epochs.

    Lightning calls the optimizer's hooks for every batch, and its count falls behind after an odd epoch.
    """

    def __init__(self, trainer: "Trainer", raw_steps: int, engine: Any) -> None:
        super().__init__(trainer, raw_steps)
        self._engine, self._steps_before = engine, trainer.global_step - engine.global_steps

    @property
    def step(self) -> int:
        return int(self._steps_before + self._engine.global_steps + self.raw_steps)

    @property
    def starts_window(self) -> bool:
        return self.is_automatic and not self._engine.micro_steps % self._engine.gradient_accumulation_steps()

    @property
    def may_step(self) -> bool:
        return bool(self._engine.is_gradient_accumulation_boundary())

    def index_of(self, optimizer: Optimizer) -> int | None:
        return super().index_of(optimizer) if self.may_step else None


def counter_for(trainer: "Trainer", raw_steps: int) -> StepCounter:
    """`raw_steps` is how far the count is ahead of the Trainer's."""
    engine = deepspeed_engine(trainer)
    return StepCounter(trainer, raw_steps) if engine is None else EngineCounter(trainer, raw_steps, engine)
