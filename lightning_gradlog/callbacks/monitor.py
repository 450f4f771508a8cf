"""The Lightning callback: its options, its start and end, and its copies and checkpoints."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any
from weakref import ref

from ..incidents.loaders import Loaders
from ..model.patterns import Patterns
from ..model.splits import Splits
from ..options import Options, Stats, check_flag
from ..recording.frontend import LIVE
from ..recording.session import Session
from ..recording.writer import Writer
from ..run import Run, run_of
from ..schema import DEFAULT_STATS
from ..storage.reader import open_log
from . import start
from .base import RunLast, check_strategy
from .counter import NO_STEP, counter_for
from .handover import Handover
from .metrics import LoggedMetrics
from .step_hooks import StepHooks

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_LIVE = (
    *LIVE,
    "_counter",
    "_metrics",
    "_loaders",
    "_originals",
    "_writer_of_copy",
    "_handovers_of_copies",
    "log",
    "log_dict",
)


class GradientMonitor(StepHooks):
    """A callback that logs gradients, layer by layer, to a CSV file and a workbook, and says what is wrong.

    A row holds the gradient of a whole optimizer step: accumulated, averaged over ranks, unscaled, and
    not yet clipped. Training is the same with and without this callback.

    Args:
        include: Which layers: one pattern or several. A pattern is a glob such as `"*.0.conv1.weight"`
            or `"layer1"`, `"re:..."`, a compiled regex, `"type:Conv2d"`, or an `nn.Module` class.
        exclude: Patterns to leave out.
        track: Any of `grad`, `weight`, `update`, `input`, `output` and `output_grad`.
        stats: Which statistics get a sheet, a console figure and a logger key. The CSV has all of `mean`,
            `std`, `rms`, `norm`, `abs_mean`, `abs_max`, `min`, `max`, `zero_frac` and `nonfinite`.
            `histogram`, `cosine` and `noise_scale` cost extra, and are measured only if they are named here.
            A function from a tensor to a number is a statistic of your own, under its `__name__`.
        split: Tensors to measure part by part, for `Run.parts`: `{"q_proj": "heads", "codebook": 0}` by
            attention head and by each index of a dimension, and `(0, 3)` in three equal parts of
            dimension 0. Fused experts are split without this.
        every_n_steps: How often to sample. None takes the Trainer's `log_every_n_steps`, or 50 if that is 0,
            or `flush_every_n_steps` if that is shorter.
        flush_every_n_steps: How often to write the CSV file and the workbook. None writes the CSV file every
            100 steps, and the workbook with it unless that is under 10 seconds old. Checkpoints, the end and
            any exception write too.
        dirpath: The folder or fsspec URL for the files. None is `<trainer.log_dir>/gradlog`.
        name: The stem of the files. Two monitors need two names.
        excel: Whether to write the workbook.
        guard: Take a cheap norm on every step, to catch what falls between samples.
        on_nonfinite: `"warn"`, `"skip"` the step, or `"raise"` a `NonFiniteError` before it is applied.
        on_spike: `"note"`, or `"skip"` a step whose total norm leaps above those before.
        capture: Save a step with NaN or a spike, and name the examples behind it. This writes training data
            to disk, and runs the step again.
        ignore: Findings to accept: a rule such as `"spike"`, or a rule and a pattern, `"no_grad:pooler"`.
        save_tensors: Patterns, among the recorded names, whose whole tensors are saved at each sample.
        log_to_logger: Also send `stats`, the total norm, the findings and the workbook to the Trainer's
            loggers.
        verbose: Print a line for each sample.

    Example:
        >>> monitor = GradientMonitor("*.0.conv1.weight")
        >>> Trainer(callbacks=[monitor]).fit(model, loader)
        >>> monitor.run.wide("rms")
    """

    # Some libraries train a deep copy of their callbacks. The original then gives that copy's log.
    _originals: "tuple[ref[GradientMonitor], ...]" = ()
    _writer_of_copy: Writer | None = None
    _handovers_of_copies: tuple[Handover, ...] = ()
    _loaders: Loaders | None = None

    def __init__(
        self,
        include: Patterns = "*",
        *,
        exclude: Patterns = (),
        track: str | Sequence[str] = ("grad",),
        stats: Stats = DEFAULT_STATS,
        split: Splits | None = None,
        every_n_steps: int | None = None,
        flush_every_n_steps: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        name: str = "gradients",
        excel: bool = True,
        guard: bool = True,
        on_nonfinite: str = "warn",
        on_spike: str = "note",
        capture: bool = False,
        ignore: str | Sequence[str] = (),
        save_tensors: Patterns = (),
        log_to_logger: bool = False,
        verbose: bool = False,
    ) -> None:
        self._options = Options.checked(locals())
        self._log_to_logger = check_flag("log_to_logger", log_to_logger)
        self._handover = Handover()
        self._state, self._loaded = {}, {}

    @property
    def run(self) -> Run:
        """The log so far, flushed or not. It is read anew each time, and is empty on all ranks but 0."""
        spawned = None if self._session else self._handover.collect()
        if not (spawned or self._writer.location):
            if self._writer_of_copy:
                return run_of(self._writer_of_copy.contents())
            spawned = next(filter(None, (each.collect() for each in self._handovers_of_copies[::-1])), None)
        return run_of(open_log(spawned)) if spawned else super().run

    # The start and the end

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Only Hugging Face's Trainer calls this."""
        raise TypeError(
            "GradientMonitor is for Lightning's Trainer. For Hugging Face's, use GradientCallback, which has "
            "the same options: from lightning_gradlog.huggingface import GradientCallback"
        )

    on_init_end = on_train_begin

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage == "fit":
            check_strategy(trainer, type(self).__name__)
            self._loaded = {}
            # Workers are asked for their first batches before the training starts.
            if self._options.capture and not self._loaders:
                self._loaders = Loaders()
            if self._state.get("trainer_step") != trainer.global_step:
                self._state = {}  # Only a second `fit` that goes on from the first continues its log.

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        loaders, self._loaders = self._loaders, None
        if loaders:
            loaders.remove()

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._end(failed=True)
        self._handover.clear()
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            start.check_patterns(trainer, self._options)
            return
        state = self._loaded if trainer.ckpt_path else self._state
        self._counter = counter_for(trainer, state.get("raw_steps", 0))
        self._metrics = LoggedMetrics(trainer, self._options.extra_scalars, self._counter.warn_once)
        try:
            session = start.open_session(self._counter, self._options, state, self._log_to_logger)
        except AttributeError as error:  # A private name of torch or Lightning has moved, on all ranks alike.
            self._counter.warn_once(
                f"Gradient logging cannot start, and training goes on. The cause: {error!r}"
            )
            return
        finally:
            self._loaded = {}
        self._counter.follow_raw_steps(partial(self.on_before_optimizer_step, trainer, pl_module))
        self._begin(session)
        for original in self._living_originals():
            original._writer_of_copy = self._writer
        self._tell_parent_process()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._take_epoch_metrics()
        self._finish()
        self._leave_workbook_for_last(trainer)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")
        self._end_by(exception)
        self._leave_workbook_for_last(trainer)

    def _leave_workbook_for_last(self, trainer: "Trainer") -> None:
        """Checkpoint callbacks come last, and this comes after them."""
        if self._writer.owes_workbook or (self._log_to_logger and self._close_listener):
            trainer.callbacks.append(RunLast(self._write_last_workbook))  # type: ignore[attr-defined]

    # Copies and checkpoints. A copy has the options, and no part in the run.

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, which load with `weights_only=True`. Only a spawned worker gets more."""
        state = {key: value for key, value in vars(self).items() if key not in _LIVE}
        if get_spawning_popen() is None:
            state["_options"] = self._options.as_plain()
            del state["_handover"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_handover": Handover()} | state)
        if isinstance(self._options, dict):
            self._options = Options(**self._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientMonitor":
        memo[id(self)] = copy = type(self).__new__(type(self))
        kept = {key: value for key, value in vars(self).items() if key not in (*_LIVE, "_handover")}
        copy.__setstate__(deepcopy(kept, memo) | {"_originals": (*self._originals, ref(self))})
        for original in copy._living_originals():
            original._handovers_of_copies += (copy._handover,)
        return copy

    def _living_originals(self) -> "Iterator[GradientMonitor]":
        return filter(None, (link() for link in self._originals))

    @property
    def state_key(self) -> str:
        return f"GradientMonitor{{'name': {self._options.name!r}}}"

    def state_dict(self) -> dict[str, Any]:
        if not self._depth:
            self._take_epoch_metrics()
        return super().state_dict()

    def _keep_state(self, session: Session) -> None:
        step = self._counter.trainer.global_step
        self._state = session.state() | {"trainer_step": step, "raw_steps": self._counter.step - step}

    def _tell_parent_process(self) -> None:
        if self._writer.location:
            self._handover.leave(self._writer.location)

    def _end(self, *, failed: bool, stopped_by: str | None = None) -> None:
        session = self._session
        if session is None:
            self._unhook()
            return
        self._counter.close()
        try:
            super()._end(failed=failed, stopped_by=stopped_by)
        finally:
            self._tell_parent_process()
        diagnosis = session.logbook.diagnosis
        findings = diagnosis.findings() + diagnosis.findings(ignored=True)
        is_explained = any(finding.rule == "unobserved" for finding in findings)
        if not (failed or is_explained) and self._counter.had_backward and self._counter.step == 0:
            self._counter.warn_once(NO_STEP)
