"""The callback for Hugging Face's Trainer. Only this module imports transformers."""

import os
import pickle
import traceback
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from .diagnosis.evidence import Batches
from .model.patterns import Patterns
from .model.splits import Splits
from .notices import warn
from .options import Options, Stats
from .recording.frontend import FrontEnd, Handle, with_session
from .recording.hyperparameters import flattened, of_optimizers
from .recording.session import Session
from .recording.termination import TerminationHandler
from .recording.writer import Start
from .schema import DEFAULT_STATS
from .step.loop import Loop
from .storage import files
from .tensors import sharding
from .tensors.hooks import has_compiled_parts
from .tensors.optimizer_hooks import call_before_use, unwrapped
from .tensors.ranks import Ranks
from .tensors.wrapping import Wrapper, on_backward
from .tensors.zero import EngineScaler

# The training arguments that tell the runs of a sweep apart. Others hold paths and tokens.
_HYPERPARAMETERS = (
    "learning_rate",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_grad_norm",
    "warmup_steps",
    "num_train_epochs",
    "seed",
    "bf16",
    "fp16",
)
# The Trainer logs every 500 steps unless it is told otherwise, which is too rarely for a curve.
_RAREST_SAMPLES = 50
# The log has its own, for every sample.
_NOT_TAKEN_FROM_THE_TRAINERS_LOG = ("loss", "grad_norm", "learning_rate", "epoch")


class GradientCallback(FrontEnd, TrainerCallback):  # type: ignore[misc]
    """A callback that logs a Trainer's gradients, layer by layer, with the options of `GradientMonitor`.

    Steps are numbered from 1, as in the Trainer's own log. By default, it samples the first and at least
    those that the Trainer logs, and writes to `<output_dir>/gradlog`.

    Example:
        >>> callback = GradientCallback("*lora_*")
        >>> Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
        >>> callback.run.wide("rms")
    """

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
        verbose: bool = False,
    ) -> None:
        self._options = Options.checked(locals())
        self._state, self._loaded = {}, {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and no part in the run."""
        return {"_options": self._options.as_plain()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._options, self._state, self._loaded = Options(**state["_options"]), {}, {}

    # The start and the end

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """A Trainer calls no hook when its training raises, so `train` gets one."""
        trainer, _checkpoint = _calling_trainer()
        trainer.train = partial(self._around_train, trainer.train)

    def _around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._end_by(error)
            self._write_last_workbook()
            raise

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self._end(failed=True)
        self._trainer, checkpoint = _calling_trainer()
        self._batch: object = None
        self._is_in_step = self._is_in_trainers_backward = False
        self._epoch = self._batch_idx = 0
        loop = self._loop_of(args, state)
        saved = self._loaded or self._read_state(checkpoint, loop.ranks) if state.global_step else {}
        folder = self._options.dirpath or files.join(files.normalize(str(args.output_dir)), "gradlog")
        session = Session(self._options, loop, Start(folder, state.global_step + 1, saved))
        session.open()
        self._begin(session)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._finish()
        self._write_last_workbook()

    def _hook(self, session: Session) -> list[Handle]:
        handles: list[Handle] = [
            Wrapper(self._trainer, "training_step", self._around_training_step),
            Wrapper(self._trainer.accelerator, "backward", self._around_trainers_backward),
            on_backward(self._before_backward, self._after_backward),
            *call_before_use(session.loop.optimizers(), partial(self._tell, Session.before_apply)),
            TerminationHandler(),
        ]
        if self._options.capture:
            handles.append(Wrapper(self._trainer, "compute_loss", self._around_loss))
        if self._engine:  # It steps within the Trainer's backward.
            handles.append(Wrapper(self._engine, "step", self._around_engines_step))
        return handles

    def _loop_of(self, args: TrainingArguments, state: TrainerState) -> Loop:
        trainer = self._trainer
        model = trainer.model_wrapped
        if args.device.type == "xla":
            raise ValueError(
                "GradientCallback does not support XLA, which would compile and run a graph for every "
                "reading. Train on a CPU, CUDA or MPS device, or remove the callback."
            )
        self._engine: Any = model if isinstance(model, sharding.deepspeed_class()) else None
        optimizer = self._engine.optimizer if self._engine else unwrapped(trainer.optimizer)
        max_norm = self._engine.gradient_clipping() if self._engine else args.max_grad_norm
        settings = {name: getattr(args, name, None) for name in _HYPERPARAMETERS}
        steps_in_backward = any(word in str(args.optim).lower() for word in ("lomo", "layerwise"))
        return Loop(
            model,
            lambda: [optimizer],
            Ranks.of_model(model),
            self._options.sampling_interval(_in_step_with(int(state.logging_steps))),
            device=lambda: args.device,
            scaler=EngineScaler(self._engine) if self._engine else trainer.accelerator.scaler,
            front_end="huggingface",
            first_step=1,
            scales_loss=True,
            is_in_step=lambda: self._is_in_step,
            may_be_compiled=has_compiled_parts(model),
            is_clipped=bool(max_norm),
            max_norm=float(max_norm) if max_norm else None,
            clips_as_told=True,
            batch=lambda: self._batch,
            why_no_skipping="this `optim` steps within the backward" if steps_in_backward else None,
            schedulers=lambda: [getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)],
            hyperparameters=flattened(settings) | of_optimizers([optimizer]),
        )

    # A step

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **more: Any) -> None:
        """After a resume, the Trainer skips the batches that are done."""
        epoch, loader = state.epoch or 0, more.get("train_dataloader")
        self._epoch, self._batch_idx = int(epoch), 0
        with suppress(TypeError):  # A stream has no length.
            if isinstance(loader, Sized) and not args.ignore_data_skip:
                self._batch_idx = round(epoch % 1 * len(loader))

    def _around_training_step(self, step: Callable[..., Any], model: Any, inputs: Any, *more: Any) -> Any:
        step_number = self._trainer.state.global_step + 1
        self._tell(Session.start_batch, step_number, Batches(self._epoch, self._batch_idx))
        self._batch, self._is_in_step = inputs, True
        try:
            return step(model, inputs, *more)
        finally:
            self._is_in_step = False
            self._batch_idx += 1

    def _around_loss(
        self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **more: Any
    ) -> Any:
        if not self._is_in_step:
            return compute(model, inputs, *args, **more)
        self._tell(Session.start_call, inputs, lambda batch: compute(model, batch, *args, **more))
        loss = compute(model, inputs, *args, **more)
        self._tell(Session.end_call, loss)
        return loss

    def _around_trainers_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Any other may not be for the model, as in a loss that caches its embeddings' gradients."""
        self._is_in_trainers_backward = True
        try:
            return backward(*args, **kwargs)
        finally:
            self._is_in_trainers_backward = False

    @with_session
    def _before_backward(self, session: Session, loss: Tensor) -> None:
        if self._is_in_step:
            session.before_backward(loss, is_announced=self._is_in_trainers_backward)

    @with_session
    def _after_backward(self, session: Session, loss: Tensor) -> None:
        if self._is_in_step:
            may_step = self._trainer.accelerator.sync_gradients and not self._engine
            session.after_backward(loss, is_the_steps_loss=True, may_step=may_step)

    def _around_engines_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._engine.is_gradient_accumulation_boundary():
            self._tell(Session.before_step, 0, self._epoch)
        return step(*args, **kwargs)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._session and not self._engine:
            self._tell(Session.before_step, 0, self._epoch)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._tell(Session.end_batch)

    @with_session
    def on_step_end(self, session: Session, *_: Any, **__: Any) -> None:
        self._batch = None
        session.after_step()
        session.end_batch()

    @with_session
    def on_log(self, session: Session, args: Any, state: TrainerState, *_: Any, **more: Any) -> None:
        numbers = {
            name: float(value)
            for name, value in (more.get("logs") or {}).items()
            if isinstance(value, Real) and name not in _NOT_TAKEN_FROM_THE_TRAINERS_LOG
        }
        session.log_between_steps(state.global_step, self._epoch, numbers)

    # Checkpoints. The Trainer's own way to keep a callback's state serves one rank, and one such callback.

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        folder = os.path.join(str(args.output_dir), f"checkpoint-{state.global_step}")
        saved = self.state_dict()
        if saved and state.is_world_process_zero and os.path.isdir(folder):
            try:
                with files.replacing(self._state_path(folder)) as file:
                    torch.save(saved, file)
            except OSError as error:
                warn(f"A resume from {folder} will start a new gradient log. The cause: {error}")

    def _read_state(self, checkpoint: str | None, ranks: Ranks) -> dict[str, Any]:
        saved = {}
        if checkpoint and ranks.rank == 0:
            # The checkpoint may have been made without us.
            with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
                saved = torch.load(self._state_path(checkpoint), weights_only=True)
        return ranks.from_first(saved)

    def _state_path(self, checkpoint: str) -> str:
        return os.path.join(checkpoint, f"gradlog-{self._options.name}.pt")


def _in_step_with(logging_steps: int) -> int:
    """An interval of samples that meets each step which the Trainer logs, if there is a fair one."""
    if logging_steps <= _RAREST_SAMPLES:
        return logging_steps
    divisors = (steps for steps in range(_RAREST_SAMPLES, 9, -1) if logging_steps % steps == 0)
    return next(divisors, _RAREST_SAMPLES)


def _calling_trainer() -> tuple[Any, str | None]:
    """A Trainer gives its callbacks neither itself nor the checkpoint that it resumes from."""
    trainer, checkpoint = None, None
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and trainer in (None, caller):
            trainer, given = caller, frame.f_locals.get("resume_from_checkpoint")
            if checkpoint is None and isinstance(given, str | os.PathLike):
                checkpoint = os.fspath(given)
    if trainer is None:
        raise TypeError("GradientCallback works only within a transformers.Trainer, or a class built on it.")
    return trainer, checkpoint
