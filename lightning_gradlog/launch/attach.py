"""Within the script: giving each kind of training its front end, unless it has one."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..incidents.loaders import Loaders
from ..notices import warn
from ..plain import finding, scalers
from ..recorder import GradientRecorder
from ..recording import frontend
from ..recording.frontend import Handle
from ..tensors import hooks
from ..tensors.optimizer_hooks import Arguments, parameters_of
from ..tensors.ranks import Ranks
from ..tensors.wrapping import on_backward
from .imports import LOGS, given_options

_trainers_at_work: list[object] = []
# A script may keep making new models and optimizers, as meta-learning does.
_MOST_LOGS = 20


def around_lightnings_fit(fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from ..callbacks.monitor import GradientMonitor

    if not any(isinstance(callback, GradientMonitor) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, GradientMonitor(**given_options()))
    with _at_work(trainer):
        return fit(trainer, *args, **kwargs)


def around_hugging_faces_train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from ..huggingface import GradientCallback

    if not any(isinstance(callback, GradientCallback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(GradientCallback(**given_options()))
    with _at_work(trainer):
        return train(trainer, *args, **kwargs)


def around_new_optimizer(make: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    make(optimizer, *args, **kwargs)
    if not _trainers_at_work:
        _plain_loops().add(optimizer)


@cache
def _plain_loops() -> "PlainLoops":
    return PlainLoops()


@contextmanager
def _at_work(trainer: object) -> Iterator[None]:
    _trainers_at_work.append(trainer)
    try:
        yield
    finally:
        _trainers_at_work.pop()


def _note_log(path: str) -> None:
    with suppress(OSError), open(os.environ[LOGS], "a") as logs:
        logs.write(json.dumps(path) + "\n")


class _Recorder(GradientRecorder):
    """It is made in the middle of a backward or a step, so `PlainLoops` tells it of those."""

    def _hook_steps(self) -> list[Handle]:
        return []


class PlainLoops:
    """A model gets its recorder when an optimizer of it first has gradients, or takes a step.

    A recorder keeps its model alive. So when the script makes an optimizer for another model, as for the next
    fold of a cross-validation, the open recorders close. One whose model trains on goes on in the same log.
    """

    def __init__(self) -> None:
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        # Those without an open recorder, each with the state of the one that it had.
        self._waiting: WeakKeyDictionary[Optimizer, dict[str, Any]] = WeakKeyDictionary()
        self._marks: WeakKeyDictionary[Optimizer, list[object]] = WeakKeyDictionary()
        self._recorders: list[_Recorder] = []
        self._logs = 0
        if given_options().get("capture"):  # A recorder starts only within its first batch.
            Loaders()
        scalers.wrap_scalers("scale", scalers.mark_scaled)
        on_backward(self._before_backward, self._after_backward)
        register_optimizer_step_pre_hook(hooks.untraced(self._before_step))
        register_optimizer_step_post_hook(hooks.untraced(self._after_step))

    def add(self, optimizer: Optimizer) -> None:
        if not any(isinstance(tensor, nn.Parameter) for tensor in parameters_of(optimizer)):
            return
        self._optimizers.add(optimizer)
        if any(recorder._optimizers.include(optimizer) for recorder in self._recorders):
            return
        self._waiting[optimizer] = {}
        for recorder in list(self._recorders):
            # One rank alone may fit a probe, and must then not leave a recorder that all ranks share.
            if recorder._loop.ranks.size == 1 or _is_on_all_ranks(optimizer):
                self._close(recorder)

    def _before_backward(self, loss: Tensor) -> None:
        if self._is_left_to_others():
            return
        for optimizer in self._waiting:
            self._marks[optimizer] = hooks.gradient_marks(parameters_of(optimizer))
        for recorder in self._recorders:
            recorder._before_backward(loss)

    def _after_backward(self, loss: Tensor) -> None:
        while self._marks:
            optimizer, marks = self._marks.popitem()
            if marks == hooks.gradient_marks(parameters_of(optimizer)):
                continue
            recorder = self._start(optimizer)
            if recorder:
                recorder._find_scaler(loss)
        for recorder in self._recorders:
            recorder._after_backward(loss)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if optimizer in self._waiting and not self._is_left_to_others():
            self._start(optimizer)
        for recorder in self._recorders:
            args, kwargs = recorder._before_optimizer(optimizer, args, kwargs) or (args, kwargs)
        return args, kwargs

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        for recorder in self._recorders:
            recorder._after_optimizer(optimizer)

    def _is_left_to_others(self) -> bool:
        """A Trainer has its callback, and the script may have a recorder of its own."""
        has_own = any(not isinstance(each, _Recorder) for each in frontend.at_work)
        if not (has_own or _trainers_at_work):
            return False
        for recorder in list(self._recorders):
            self._close(recorder)
        return True

    def _start(self, optimizer: Optimizer) -> _Recorder | None:
        state = self._waiting.pop(optimizer, None)
        if state is None:
            return None
        self._logs += not state
        if not state and self._logs > _MOST_LOGS:
            if self._logs == _MOST_LOGS + 1:
                warn(f"This script has trained {_MOST_LOGS} models. Any further ones get no gradient log.")
            return None
        model = finding.model_holding(optimizer)
        if model is None:
            return None
        options = given_options()
        variable = finding.variable_names().get(id(model))
        if state:
            options["name"] = state["name"]
        elif variable and len(self._optimizers) > 1:
            options["name"] = f"{options.get('name', 'gradients')}-{variable}"
        try:
            recorder = _Recorder(model, **options)
        except ValueError as error:  # Another of the script's models may be the one that fits the patterns.
            warn(f"This training goes on without a gradient log. {error}")
            return None
        if state:
            recorder.load_state_dict(state["recorder"])
        for other in filter(recorder._optimizers.include, list(self._waiting)):
            del self._waiting[other]
        self._recorders.append(recorder)
        return recorder

    def _close(self, recorder: _Recorder) -> None:
        self._recorders.remove(recorder)
        recorder.close()
        for optimizer in filter(recorder._optimizers.include, self._optimizers):
            self._waiting[optimizer] = {"name": recorder._options.name, "recorder": recorder.state_dict()}


def _is_on_all_ranks(optimizer: Optimizer) -> bool:
    model = finding.model_holding(optimizer)
    return model is not None and Ranks.of_model(model).size > 1


frontend.on_new_log.append(_note_log)
