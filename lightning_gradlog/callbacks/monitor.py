"""The Lightning callback: which hook does what."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from ..capture.driver import Driver, recording
from ..capture.patterns import Patterns
from ..capture.session import Session
from ..options import Options, check_flag
from ..storage.reader import open_log
from ..storage.run import Run
from ..storage.schema import DEFAULT_STATS
from . import opening
from .base import Callback, check_strategy, scale_of
from .handover import Handover
from .metrics import LoggedMetrics
from .progress import NO_STEP, Progress

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class GradientMonitor(Driver, Callback):
    """Logs statistics of gradients, layer by layer, to a CSV file and a workbook, and says what is wrong.

    A row holds the gradient of a whole optimizer step: accumulated, averaged over ranks, unscaled, and
    not yet clipped. Training is the same with and without this callback.

    Args:
        include: Which layers: one pattern or several. A pattern is a glob such as `"*.0.conv1.weight"`
            or `"layer1"`, `"re:..."`, a compiled regex, `"type:Conv2d"`, or an `nn.Module` class.
        exclude: Patterns to leave out.
        track: Any of `grad`, `weight`, `update`, `input`, `output` and `output_grad`.
        stats: Which statistics get a sheet, a console figure and a logger key. The CSV has all of `mean`,
            `std`, `rms`, `norm`, `abs_mean`, `abs_max`, `min`, `max`, `zero_frac` and `nonfinite`.
        every_n_steps: How often to sample. None takes the Trainer's `log_every_n_steps`, or 50 if that is 0.
        flush_every_n_steps: How often to write. Checkpoints, the end and any exception write too.
        dirpath: The folder or fsspec URL for the files. None is `<trainer.log_dir>/gradlog`.
        name: The stem of the files. Two monitors need two names.
        excel: Whether to write the workbook.
        guard: Take a cheap norm on every step, to catch what falls between samples.
        on_nonfinite: `"warn"`, or `"raise"` a `NonFiniteError` before the optimizer applies the step.
        save_tensors: Patterns, among the recorded names, whose whole tensors are saved at each sample.
        log_to_logger: Also send `stats` to the Trainer's loggers.
        verbose: Print a line for each sample.

    Example:
        >>> monitor = GradientMonitor("*.0.conv1.weight")
        >>> Trainer(callbacks=[monitor]).fit(model, loader)
        >>> monitor.run.wide("rms")
    """

    _LIVE = (*Driver._LIVE, "_progress", "_metrics", "log", "log_dict")
    _progress: Progress
    _metrics: LoggedMetrics

    def __init__(
        self,
        include: Patterns = "*",
        *,
        exclude: Patterns = (),
        track: str | Sequence[str] = ("grad",),
        stats: str | Sequence[str] = DEFAULT_STATS,
        every_n_steps: int | None = None,
        flush_every_n_steps: int = 100,
        dirpath: str | os.PathLike[str] | None = None,
        name: str = "gradients",
        excel: bool = True,
        guard: bool = True,
        on_nonfinite: str = "warn",
        save_tensors: Patterns = (),
        log_to_logger: bool = False,
        verbose: bool = False,
    ) -> None:
        self._options = Options.checked(locals())
        self._log_to_logger = check_flag("log_to_logger", log_to_logger)
        self._handover = Handover()
        self._state: dict[str, Any] = {}
        self._loaded: dict[str, Any] = {}

    @property
    def run(self) -> Run:
        """The log so far, flushed or not. It is read anew each time, and is empty on all ranks but 0."""
        spawned = None if self._session else self._handover.collect()
        return open_log(spawned) if spawned else super().run

    # The start and the end

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage == "fit":
            check_strategy(trainer, type(self).__name__)
            self._loaded = {}
            if self._state.get("trainer_step") != trainer.global_step:
                self._state = {}  # Only a second `fit` that goes on from the first continues its log.

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._end(failed=True)
        self._handover.clear()
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            opening.rehearse(trainer, self._options)
            return
        state, self._loaded = self._loaded if trainer.ckpt_path else self._state, {}
        self._progress = Progress(trainer, state.get("raw_steps", 0))
        self._metrics = LoggedMetrics(self._progress)
        session = opening.open_session(self._progress, self._options, state, self._log_to_logger)
        self._begin(session)
        self._progress.follow_raw_steps(self._on_step)
        self._leave_word()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._take_epoch_metrics()
        self._finish()

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self._abandon()

    # A step

    @recording
    def on_train_batch_start(
        self, session: Session, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        self._metrics.take_late(session, hook="on_train_batch_end")
        self._progress.start_batch(batch_idx)
        session.schedule.step = self._progress.step
        if self._progress.starts_window:
            session.begin_window()
        session.arm()

    @recording
    def on_before_backward(
        self, session: Session, trainer: "Trainer", pl_module: "LightningModule", loss: Tensor
    ) -> None:
        if self._progress.is_live():
            session.before_backward()
            session.add_loss(loss, is_scaled=True)
            session.taps.in_backward = True

    @recording
    def on_after_backward(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        session.taps.in_backward = False
        if self._progress.is_live():
            self._progress.note_backward()
            if self._progress.may_step and session.is_watching:
                self._metrics.take_early(session)
                session.read(scale_of(trainer))

    def on_before_optimizer_step(
        self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer
    ) -> None:
        self._on_step(optimizer)

    @recording
    def on_train_batch_end(
        self,
        session: Session,
        trainer: "Trainer",
        pl_module: "LightningModule",
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        session.taps.disarm()
        session.settle()
        self._metrics.take_late(session)
        session.end_batch()

    # Between steps. A batch that is cut short has no `on_train_batch_end`, so the taps come off here too.

    @recording
    def on_validation_start(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        session.taps.disarm()
        self._metrics.take_late(session, hook="on_train_batch_end")

    @recording
    def on_validation_end(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._metrics.take_reduced(session, trainer.current_epoch)

    @recording
    def on_train_epoch_end(self, session: Session, trainer: "Trainer", pl_module: "LightningModule") -> None:
        session.taps.disarm()
        self._metrics.take_late(session, hook="on_train_batch_end")
        self._progress.ended_epoch = trainer.current_epoch

    @recording
    def on_train_epoch_start(
        self, session: Session, trainer: "Trainer", pl_module: "LightningModule"
    ) -> None:
        self._take_epoch_metrics()
        self._progress.ended_epoch = None

    # Checkpoints

    @property
    def state_key(self) -> str:
        return f"GradientMonitor{ {'name': self._options.name} }"

    def state_dict(self) -> dict[str, Any]:
        self._take_epoch_metrics()
        if self._session:
            self._session.outlet.flush()
            self._keep_state(self._session)
        return self._loaded or self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Only kept for `on_train_start`: the `Tuner` loads state too, without going on to train."""
        self._loaded = state_dict

    @recording
    def _on_step(self, session: Session, optimizer: Optimizer) -> None:
        if self._progress.is_live():
            self._metrics.take_early(session)
            self._progress.commit(session, optimizer)

    @recording
    def _take_epoch_metrics(self, session: Session) -> None:
        """Lightning reduces these after the last hook of their epoch."""
        if (epoch := self._progress.ended_epoch) is not None:
            self._metrics.take_reduced(session, epoch)

    def _keep_state(self, session: Session) -> None:
        steps = {"trainer_step": self._progress.trainer.global_step, "raw_steps": self._progress.raw_steps}
        self._state = session.state() | steps

    def _leave_word(self) -> None:
        if self._outlet and self._outlet.journal:
            self._handover.leave(self._outlet.journal.log.location)

    def _end(self, *, failed: bool) -> None:
        if session := self._session:
            self._progress.close()
            try:
                super()._end(failed=failed)
            finally:
                self._keep_state(session)
                self._leave_word()
            if not failed and self._progress.had_backward and self._progress.step == 0:
                self._progress.warn_once(NO_STEP)
