"""The monitor's hooks within and between steps: which hook is which event."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from ..diagnosis.evidence import Batches
from ..notices import NonFiniteError
from ..recording.frontend import FrontEnd, Handle, with_session
from ..recording.session import Session
from ..tensors.optimizer_hooks import call_before_use
from ..tensors.wrapping import Wrapper, on_backward
from .base import Callback, without_logging
from .counter import LATE_BACKWARD, StepCounter
from .metrics import LoggedMetrics

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class StepHooks(FrontEnd, Callback):
    """The part of `GradientMonitor` that follows the training loop."""

    _counter: StepCounter
    _metrics: LoggedMetrics

    def _hook(self, session: Session) -> list[Handle]:
        handles: list[Handle] = [
            *call_before_use(session.loop.optimizers(), partial(self._tell, Session.before_apply)),
            on_backward(self._before_any_backward, self._after_any_backward),
        ]
        if session.options.capture:
            handles.append(Wrapper(self._counter.trainer.strategy, "training_step", self._around_step))
        return handles

    # A step

    @with_session
    def on_train_batch_start(
        self, session: Session, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        counter = self._counter
        session.log_after_step(self._metrics.of_steps("on_train_batch_end"))
        self._pass_over_refused_step(session)
        counter.start_batch(batch, batch_idx)
        if counter.starts_window:
            session.start_window()
        session.start_batch(counter.step, Batches(trainer.current_epoch, batch_idx))

    def _around_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        counter = self._counter
        if not (counter.is_live() and args):
            return step(*args, **kwargs)

        def rerun(batch: Any) -> Any:
            with without_logging(counter.trainer):
                return step(batch, *args[1:], **kwargs)

        self._tell(Session.start_call, args[0], rerun if counter.is_automatic else None)
        result = step(*args, **kwargs)
        self._tell(Session.end_call, result)
        return result

    @with_session
    def on_before_backward(
        self, session: Session, trainer: "Trainer", pl_module: "LightningModule", loss: Tensor
    ) -> None:
        self._pass_over_refused_step(session)
        if self._counter.start_backward(loss):
            session.before_backward(loss, is_announced=True)

    @with_session
    def on_after_backward(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        loss = self._counter.end_backward()
        if loss is not None:
            session.after_backward(loss, is_the_steps_loss=True, may_step=self._counter.may_step)

    @with_session
    def on_before_optimizer_step(
        self, session: Session, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer
    ) -> None:
        counter = self._counter
        index = counter.index_of(optimizer)
        if index is None or not counter.is_live():
            return
        session.log(self._metrics.of_steps())
        counter.begin_step()
        try:
            session.before_step(index, trainer.current_epoch)
        except NonFiniteError:
            counter.refused = index
            raise
        counter.count_step(optimizer)

    @with_session
    def on_train_batch_end(
        self,
        session: Session,
        trainer: "Trainer",
        pl_module: "LightningModule",
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._counter.end_batch()
        session.after_step()
        session.log_after_step(self._metrics.of_steps())
        session.end_batch()

    # A backward that the module runs itself, such as the second one of adversarial training

    def _before_any_backward(self, loss: Tensor) -> None:
        if not self._counter.is_in_backward:
            self._before_own_backward(loss)

    def _after_any_backward(self, loss: Tensor) -> None:
        if not self._counter.is_in_backward:
            self._after_own_backward(loss)

    @with_session
    def _before_own_backward(self, session: Session, loss: Tensor) -> None:
        if self._counter.may_add_to_step:
            session.before_backward(loss, is_announced=False)

    @with_session
    def _after_own_backward(self, session: Session, loss: Tensor) -> None:
        counter = self._counter
        if counter.may_add_to_step:
            counter.note_backward()
            session.after_backward(
                loss, is_the_steps_loss=not counter.is_automatic, may_step=counter.may_step
            )
        elif counter.is_about_to_step and session.awaiting_optimizer:
            counter.warn_once(LATE_BACKWARD)

    # Between steps. A batch that is cut short has no `on_train_batch_end`, so it ends here too.

    @with_session
    def on_validation_start(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._end_any_batch(session)

    @with_session
    def on_validation_end(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        session.log_between_steps(self._counter.step, trainer.current_epoch, self._metrics.of_epoch())

    @with_session
    def on_train_epoch_end(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._end_any_batch(session)
        self._counter.ended_epoch = trainer.current_epoch

    @with_session
    def on_train_epoch_start(
        self, session: Session, trainer: "Trainer", pl_module: "LightningModule"
    ) -> None:
        self._take_epoch_metrics()
        self._counter.ended_epoch = None

    @with_session
    def _take_epoch_metrics(self, session: Session) -> None:
        """Lightning reduces these after the last hook of their epoch."""
        epoch = self._counter.ended_epoch
        if epoch is not None:
            session.log_between_steps(self._counter.step, epoch, self._metrics.of_epoch())

    def _end_any_batch(self, session: Session) -> None:
        self._counter.end_batch()
        session.log_after_step(self._metrics.of_steps("on_train_batch_end"))
        session.end_batch()

    def _pass_over_refused_step(self, session: Session) -> None:
        optimizer = self._counter.take_refused()
        if optimizer is not None:
            session.pass_over_step(optimizer)
