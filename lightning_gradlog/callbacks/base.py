"""A callback class for both of Lightning's packages, and what both callbacks ask of a Trainer."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch.distributed as dist
from torch import nn

from ..tensors import sharding
from ..tensors.ranks import Ranks

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback, Trainer
else:

    def _bases() -> list[type]:
        found, failure = [], None
        for package in ("lightning.pytorch", "pytorch_lightning"):
            try:
                found.append(import_module(package).Callback)
            except ImportError as error:
                failure = failure or error
        if not found:
            raise failure
        return found

    class Callback(*_bases()):
        """A callback for both of Lightning's packages, each of which accepts only its own."""


class RunLast(Callback):
    """A callback that is added while the end of a run is being handled, to act after all the others."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_end(self, trainer: "Trainer", *_: Any) -> None:
        self._leave(trainer)
        self._action()

    def on_exception(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        self._leave(trainer)
        # After one Ctrl-C, Lightning ignores the next. Nothing is at stake any more, so let it through.
        is_deaf = current_thread() is main_thread() and signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        with suppress(KeyboardInterrupt, Exception), ExitStack() as stack:
            if is_deaf:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                stack.callback(signal.signal, signal.SIGINT, signal.SIG_IGN)
            self._action()

    def _leave(self, trainer: Any) -> None:
        """With a new list, as Lightning is going through the old one."""
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]


_SUPPORTED = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
_REFUSED = {
    "XLAStrategy": "it averages gradients only inside the optimizer step, and compiles every reading",
    "SingleDeviceXLAStrategy": "it would compile and run a graph for every reading",
}


def class_names(value: object) -> list[str]:
    """Those of its class and that one's bases. Lightning's classes go by name, to cover both packages."""
    return [base.__name__ for base in type(value).__mro__]


def check_strategy(trainer: "Trainer", who: str, **also_refused: str) -> None:
    """Refuse what cannot be logged rightly."""
    name = type(trainer.strategy).__name__
    ancestry = class_names(trainer.strategy)
    refused = _REFUSED | also_refused
    reason = next((refused[base] for base in ancestry if base in refused), None)
    if reason or _SUPPORTED.isdisjoint(ancestry):
        raise ValueError(
            f"{who} does not support {name}: {reason or 'it is not known where it keeps gradients'}. "
            "Use a single CPU, CUDA or MPS device, 'ddp', 'fsdp' or ModelParallelStrategy, "
            "or remove the callback."
        )


def trained_model(trainer: "Trainer") -> nn.Module:
    """The LightningModule with any wrappers around it."""
    return trainer.strategy.model or trainer.lightning_module


def without_logging(trainer: "Trainer") -> AbstractContextManager[Any]:
    """For a step that runs again, so that its metrics do not count twice."""
    return patch.object(trainer.lightning_module, "log", lambda *_, **__: None)


def deepspeed_engine(trainer: "Trainer") -> Any:
    """None under any other strategy."""
    model = trained_model(trainer)
    return model if isinstance(model, sharding.deepspeed_class()) else None


def trainer_ranks(trainer: "Trainer") -> Ranks:
    together = trainer.world_size > 1 and dist.is_initialized()
    same_batch = sharding.tensor_parallel_group(trained_model(trainer)) if together else None
    return Ranks(together, trainer.strategy.root_device, same_batch)
