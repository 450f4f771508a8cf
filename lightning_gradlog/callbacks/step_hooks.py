"""The monitor's hooks within and between steps: which hook is which event."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import Optimizer

from ..diagnosis.evidence import Batches
from ..notices import NonFiniteError
from ..recording.frontend import FrontEnd, with_session
from ..recording.routine import Routine
from ..recording.session import Session
from .base import Callback
from .counter import StepCounter
from .metrics import LoggedMetrics

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class StepHooks(FrontEnd, Callback):
    """The part of `GradientMonitor` that follows the training loop."""

    _counter: StepCounter
    _metrics: LoggedMetrics
    _routine: Routine | None = None  # While a step takes the short way.
    _is_noted = False

    # A step. It takes the short way of `Routine` as long as it can, and else the long way from its start.

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if (session := self._session) and session.routine.room and trainer.accumulate_grad_batches == 1:
            self._routine, self._is_noted = session.routine, False
            self._routine.forget_step()
            self._counter.start_batch(batch, batch_idx)
            self._metrics.of_steps("on_train_batch_end")  # Or they would seem new in a later step.
        else:
            self._routine = None
            self._start_batch(batch, batch_idx)

    def on_before_backward(self, trainer: "Trainer", pl_module: "LightningModule", loss: Tensor) -> None:
        if not (self._routine and (self._is_noted or (not is_compiling() and self._routine.with_loss(loss)))):
            self._before_backward(loss)

    def on_after_backward(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not (self._routine and (self._is_noted or self._routine.with_gradients())):
            self._after_backward()

    def on_before_optimizer_step(
        self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer
    ) -> None:
        if self._routine and not self._is_noted:
            epoch = trainer.current_epoch
            self._is_noted = self._routine.note(epoch, Batches(epoch, self._counter.batch_idx))
        if not (self._routine and self._is_noted):
            self._before_step(optimizer)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._routine and self._is_noted and not self._routine.is_due:
            self._counter.batch = None
            self._metrics.of_steps()
        else:
            self._end_batch()

    @with_session
    def _start_batch(self, session: Session, batch: Any, batch_idx: int) -> None:
        session.leave_routine()
        session.log_after_step(self._metrics.of_steps("on_train_batch_end"))
        self._pass_over_refused_step(session)
        self._counter.start_batch(batch, batch_idx)
        if self._counter.starts_window:
            session.start_window()
        session.start_batch(self._counter.step, Batches(self._counter.trainer.current_epoch, batch_idx))

    def _take_long_way(self) -> None:
        """Make up for what a step has skipped."""
        routine, self._routine = self._routine, None
        if routine:
            loss = routine.loss
            self._start_batch(self._counter.batch, self._counter.batch_idx)
            if isinstance(loss, Tensor):
                self._before_backward(loss)

    @with_session
    def _before_backward(self, session: Session, loss: Tensor) -> None:
        self._take_long_way()
        self._pass_over_refused_step(session)
        if self._counter.is_live():
            self._counter.note_backward()
            session.before_backward(loss)

    @with_session
    def _after_backward(self, session: Session) -> None:
        self._take_long_way()
        session.after_backward(may_step=self._counter.is_live() and self._counter.may_step)

    @with_session
    def _before_step(self, session: Session, optimizer: Optimizer) -> None:
        self._take_long_way()
        counter = self._counter
        if not counter.is_live() or (index := counter.index_of(optimizer)) is None:
            return
        session.log(self._metrics.of_steps())
        counter.begin_step()
        try:
            session.before_step(index, counter.trainer.current_epoch)
        except NonFiniteError:
            counter.refused = index
            raise
        counter.count_step(optimizer)

    @with_session
    def _end_batch(self, session: Session) -> None:
        self._counter.batch = self._routine = None
        session.after_step()
        session.log_after_step(self._metrics.of_steps())
        session.end_batch()

    # Between steps. A batch that is cut short has no `on_train_batch_end`, so it ends here too.

    @with_session
    def on_validation_start(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        session.log_after_step(self._metrics.of_steps("on_train_batch_end"))
        session.end_batch()

    @with_session
    def on_validation_end(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        session.log_between_steps(self._counter.step, trainer.current_epoch, self._metrics.of_epoch())

    @with_session
    def on_train_epoch_end(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        session.log_after_step(self._metrics.of_steps("on_train_batch_end"))
        session.end_batch()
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
        if (epoch := self._counter.ended_epoch) is not None:
            session.log_between_steps(self._counter.step, epoch, self._metrics.of_epoch())

    def _pass_over_refused_step(self, session: Session) -> None:
        if (optimizer := self._counter.take_refused()) is not None:
            session.pass_over_step(optimizer)
