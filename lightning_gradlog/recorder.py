"""The recorder for plain PyTorch and Fabric loops."""

import os
import sys
from collections.abc import Sequence
from numbers import Real
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .diagnosis.evidence import Batches
from .model.inventory import as_optimizers
from .model.patterns import Patterns
from .model.splits import Splits
from .notices import say, warn
from .options import Options, Stats
from .plain.finding import OwnOptimizers
from .plain.loop_hooks import LoopHooks
from .recording import frontend
from .recording.frontend import Handle, with_session
from .recording.hyperparameters import of_optimizers
from .recording.session import Session
from .recording.termination import TerminationHandler
from .recording.writer import Start
from .schema import DEFAULT_STATS
from .step.loop import Loop
from .storage import files
from .tensors import sharding
from .tensors.optimizer_hooks import unwrapped
from .tensors.ranks import Ranks


class GradientRecorder(LoopHooks):
    """A recorder of gradients for any training loop, with the options of `GradientMonitor`.

    It sees each backward and each optimizer step by itself, and finds the optimizer and the loss scaler.
    For a DDP or FSDP model, make it on all ranks; rank 0 writes.

    Args:
        model: The model, wrapped as it is trained.
        optimizer: Several that take each step together, so that they count as one step. A loop that calls
            `step` gives its optimizer too, for the learning rate and the rules that need it.
        scaler: Only for a scaler that is no `torch.amp.GradScaler`.

    Example:
        >>> with GradientRecorder(model, "layer1"):
        ...     for batch in loader:
        ...         optimizer.zero_grad()
        ...         model(batch).mean().backward()
        ...         optimizer.step()
    """

    _is_closed = False
    _reserved: Sequence[str] = ()

    def __init__(
        self,
        model: nn.Module,
        include: Patterns = "*",
        *,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scaler: torch.amp.GradScaler | None = None,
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
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"The first argument must be the model, an nn.Module, not {type(model).__name__}."
            )
        if any(isinstance(module, sharding.deepspeed_class()) for module in model.modules()):
            raise ValueError(
                "GradientRecorder does not support DeepSpeed, whose engine decides by itself when to step. "
                "Use it through Lightning with a GradientMonitor, or Hugging Face's Trainer with a "
                "GradientCallback."
            )
        if scaler is not None and not (hasattr(scaler, "scale") and hasattr(scaler, "is_enabled")):
            raise TypeError(f"`scaler` must be a torch.amp.GradScaler, not {type(scaler).__name__}.")
        self._options = options = Options.checked(locals())
        self._optimizers = OwnOptimizers(model, list(map(unwrapped, as_optimizers(optimizer))))
        self._reserved = options.extra_scalars
        self._state, self._loaded = {}, {}

        self._folder = options.dirpath or files.normalize("gradlog")
        self._identity = id(model), self._folder, options.name
        if any(getattr(each, "_identity", None) == self._identity for each in frontend.at_work):
            warn(
                f"Another recorder named {options.name!r} is still open on this model, with its hooks on. "
                "Close it, or use a `with` block; if you want both, give them two names."
            )
        ranks = Ranks.of_model(model)
        if ranks.size == 1 and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            warn(
                "This model is not wrapped in DDP or FSDP, so the recorder logs this process alone. For one "
                "log of all ranks, give it the wrapped model, on every rank."
            )
        self._loop = Loop(
            model,
            lambda: self._optimizers.known,
            ranks,
            options.sampling_interval(),
            device=lambda: next(model.parameters(), torch.empty(0)).device,
            scaler=scaler,
            scales_loss=True,
            front_end="loop",
            is_manual=True,
            reports_batches=False,
            steps_as_one=True,
            averages_scalars=True,
            has_whole_model=False,
            batch=lambda: self._batch,
            schedulers=self._optimizers.schedulers,
        )
        self._start({})

    def step(self, loss: Tensor | float | None = None, *, epoch: int = 0, **scalars: Tensor | float) -> None:
        """Optional: say yourself when a step's gradients are complete, and log more with them.

        If you call it at all, do so for each optimizer step: after the backward, and before any clipping.

        Args:
            loss: The step's loss, unscaled. By default, the sum of those that went backward.
            epoch: For the log's `epoch` column.
            **scalars: More numbers to log with this step, such as the parts of the loss. `batch_idx`,
                the step's first batch, and `batches`, their number, also go into findings and `Run.steps`.
        """
        if self._is_closed:
            raise RuntimeError(
                "This recorder is closed. Call `step` inside its `with` block, or make a new one."
            )
        numbers = {
            f"logged/{name}" if name in self._reserved else name: _as_number(name, value)
            for name, value in ({"loss": loss} | scalars).items()
            if value is not None
        }
        self._step(numbers, int(epoch))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue the log that this state belongs to, from its step. Call it before the first step."""
        if self._session is None or self._session.logbook.is_open:
            raise RuntimeError("Load a recorder's state before its first step, and before it is closed.")
        if state_dict and "schedule" not in state_dict:
            raise ValueError("This is not a recorder's state. Pass what recorder.state_dict() has returned.")
        self._end(failed=False)
        self._start(state_dict)

    def discard(self) -> None:
        """Forget the inputs, outputs, watched tensors and watched losses since the last `step`.

        Call it after running the model for something other than its own next step: a batch that you
        skip, or a GAN's generator phase, which runs the discriminator too.
        """
        if self._session:
            self._session.start_window()

    def close(self) -> None:
        """Write all files and take all hooks off. Leaving the `with` block does this."""
        self._tell(Session.after_step)
        self._say_if_unused()
        self._is_closed = True
        self._finish()
        self._write_last_workbook()

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no part in the run, and records nothing."""
        return {"_is_closed": self._is_closed, "_state": {}, "_loaded": {}}

    def __enter__(self) -> "GradientRecorder":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._is_closed = True
            self._end_by(error)

    def _start(self, state: dict[str, Any]) -> None:
        step = state["schedule"]["step"] if state else 0
        session = Session(self._options, self._loop, Start(self._folder, step, state))
        self._begin(session)
        session.start_batch()

    def _hook(self, session: Session) -> list[Handle]:
        return [*super()._hook(session), TerminationHandler()]

    def _prepare_step(self) -> None:
        session = self._session
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "GradientRecorder cannot record within torch.cuda.graph, whose replays run no Python. "
                "Capture only the forward and the backward, and call `step` after each replay."
            )
        if self._loop.ranks.size > 1 and sharding.joins_uneven_inputs(self._loop.model):
            raise ValueError(
                "GradientRecorder does not support DDP's join(): a rank that has run out of data would miss "
                "its collectives. Give all ranks the same number of steps, as DistributedSampler does."
            )
        if session and not session.logbook.is_open:
            self._loop.hyperparameters = of_optimizers(self._optimizers.known)
            session.open()
            self._note_writer(session)

    def _step(self, numbers: dict[str, Tensor | float], epoch: int) -> None:
        if self._session is None:
            return
        # A loop may call `step` just after its optimizer's, which is recorded by then.
        is_recorded = self._stepped and not self._loop.says_when_to_read
        self._loop.says_when_to_read = True
        self._log(numbers, epoch, is_recorded=bool(is_recorded))
        if not is_recorded:
            self._record(0, epoch)
            self._next_batch()

    @with_session
    def _log(
        self, session: Session, numbers: dict[str, Tensor | float], epoch: int, *, is_recorded: bool
    ) -> None:
        loss, first, batches = numbers.pop("loss", None), numbers.get("batch_idx"), None
        if is_recorded:
            session.log_after_step(numbers)
            return
        if isinstance(first, float) and first.is_integer():
            batches = Batches(epoch, int(first), int(numbers.get("batches", 1)))
        session.log_step(loss, batches)
        session.log(numbers)

    def _say_if_unused(self) -> None:
        if self._session and not self._session.logbook.is_open and self._loop.ranks.rank == 0:
            say("gradlog: nothing was logged, as no torch optimizer has taken a step on this model.")

    def _end_at_exit(self) -> None:
        """A recorder need not be closed: the script has failed only if an exception has ended it."""
        failed = hasattr(sys, "last_value") or TerminationHandler.has_happened
        if self._loop.ranks.size == 1 and not failed:
            self._tell(Session.after_step)
        self._end(failed=failed)


def _as_number(name: str, value: object) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value
    if isinstance(value, Real):
        return float(value)
    what = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:80]
    raise TypeError(
        f"`{name}` must be a single number, not {what}. Reduce it first, with .mean() for example."
    )
