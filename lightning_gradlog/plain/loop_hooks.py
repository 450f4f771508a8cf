"""The recorder's hooks in torch: which call is which event."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..notices import NonFiniteError, warn
from ..recording.frontend import FrontEnd, Handle, with_session
from ..recording.session import Session
from ..step.loop import Loop
from ..tensors import hooks
from ..tensors.optimizer_hooks import Arguments, Closure, around_closure, unwrapped
from ..tensors.wrapping import Wrapper, on_backward
from . import scalers
from .finding import OwnOptimizers

_UNTOLD_STEP = (
    "An optimizer has taken a step without a call of recorder.step(), and the log lacks such steps. Call it "
    "for every step, or never. For fewer rows, raise `every_n_steps`."
)
_SCALED_STEP = (
    "This loop scales its loss in a way that the recorder could not see, so the step just logged has the "
    "loss scale in it. Later steps are right. Pass `scaler=` to get that one right too."
)


class LoopHooks(FrontEnd):
    """The part of `GradientRecorder` that follows a loop by its backward passes and its optimizers' steps.

    Gradients are read after each backward, before anything can clip them, and a step is recorded when an
    optimizer takes it. Once the loop has called `step`, those calls decide both.

    Attributes:
        _has_new_gradients: A backward of this model has run since the last step.
        _stepping: The optimizers whose step is under way. A wrapper comes before the optimizer within it.
        _stepped: Those that have begun a step since the latest backward.
        _stepped_since_told: Those that have since the loop last called `step`.
    """

    _loop: Loop
    _optimizers: OwnOptimizers
    _batch: object = None
    _is_in_backward = _is_evaluating_again = _has_new_gradients = _has_missed_a_step = False

    def _hook(self, session: Session) -> list[Handle]:
        model = self._loop.model
        self._keeps_scaler = self._loop.scaler is not None
        self._stepping: list[Optimizer] = []
        self._stepped: list[Optimizer] = []
        self._stepped_since_told: list[Optimizer] = []
        handles: list[Handle] = [
            *self._hook_steps(),
            *scalers.wrap_scalers("scale", scalers.mark_scaled),
            *scalers.wrap_scalers("unscale_", self._around_unscaling),
            *scalers.wrap_scalers("step", self._around_scalers_step),
        ]
        with suppress(RuntimeError):  # A scripted model takes no hook.
            handles.append(
                model.register_forward_pre_hook(hooks.PassiveHook(self._note_batch), with_kwargs=True)
            )
            if session.options.handles_bad_steps:
                # Fabric's own wrapper objects to any backward but Fabric's.
                inner = dict(model.named_children()).get("_forward_module", model)
                before, after = hooks.PassiveHook(self._before_model), hooks.PassiveHook(self._after_model)
                handles.append(inner.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                handles.append(inner.register_forward_hook(after))
        with suppress(AttributeError):  # Both of torch's ways to clip begin here, however they are imported.
            handles.append(Wrapper(clip_grad, "_group_tensors_by_device_and_dtype", self._around_clipping))
        return handles

    def _hook_steps(self) -> list[Handle]:
        return [
            on_backward(self._before_backward, self._after_backward),
            register_optimizer_step_pre_hook(hooks.untraced(self._before_optimizer)),
            register_optimizer_step_post_hook(hooks.untraced(self._after_optimizer)),
        ]

    # The forward and the backward

    def _note_batch(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled() and not self._is_in_backward:
            self._batch = _as_batch(args, kwargs)

    def _before_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        count, has_names = len(args), bool(kwargs)

        def rerun(batch: Any) -> Any:
            if not count:
                return model(**batch)
            return model(*batch[:count], **batch[count] if has_names else {})

        if self._may_be_training(model):
            self._tell(Session.start_call, _as_batch(args, kwargs), rerun)

    def _after_model(self, model: nn.Module, _: Any, result: Any) -> None:
        if self._may_be_training(model):
            self._tell(Session.end_call, result)

    def _may_be_training(self, model: nn.Module) -> bool:
        is_step_under_way = self._is_in_backward or self._is_evaluating_again
        return (torch.is_grad_enabled() or model.training) and not is_step_under_way

    @with_session
    def _before_backward(self, session: Session, loss: Tensor) -> None:
        if self._is_evaluating_again:
            return
        self._is_in_backward, self._earlier_scaler = True, self._loop.scaler
        self._find_scaler(loss)
        # Between micro-batches, shards need not show what a backward has added.
        session.before_backward(loss, is_announced=session.is_sharded and self._batch is not None)

    @with_session
    def _after_backward(self, session: Session, loss: Tensor) -> None:
        if self._is_evaluating_again:
            return
        self._is_in_backward, is_told = False, self._loop.says_when_to_read
        if session.after_backward(loss, is_the_steps_loss=True, may_step=not is_told):
            self._has_new_gradients, self._stepped = True, []
        else:
            self._loop.scaler = self._earlier_scaler
        if not is_told:
            session.look_for_gaps()

    def _find_scaler(self, loss: Tensor) -> None:
        if self._keeps_scaler:
            return
        scaler = scalers.scaler_of(loss)
        is_continued = self._has_new_gradients and loss.numel() > 1  # The backward of a detached part.
        if scaler is not None or not is_continued:
            self._loop.scaler = scaler

    # Between the backward and the step

    def _around_unscaling(self, unscale: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = unwrapped(args[0] if args else kwargs["optimizer"])
        if scaler.is_enabled() and self._optimizers.include(optimizer) and not self._stepping:
            self._confirm_scaler(scaler)
            self._tell(Session.before_clipping)
        return unscale(scaler, *args, **kwargs)

    def _around_clipping(self, group: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._stepping:
            self._tell(Session.before_clipping, None if self._has_new_gradients else lists[0])
        return group(lists, *args, **kwargs)

    @with_session
    def _confirm_scaler(self, session: Session, scaler: Any) -> None:
        """It is about to unscale these gradients. If the loss has not shown it, no later one will."""
        if self._loop.scaler is scaler:
            return
        self._loop.scaler, self._keeps_scaler = scaler, True
        session.read_again()
        if self._loop.says_when_to_read and not self._has_new_gradients:
            warn(_SCALED_STEP)

    # The optimizer's step

    def _around_scalers_step(self, step: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow, the scaler does not call the optimizer."""
        optimizer = unwrapped(args[0] if args else kwargs["optimizer"])
        if not (scaler.is_enabled() and self._optimizers.include(optimizer)):
            return step(scaler, *args, **kwargs)
        self._confirm_scaler(scaler)
        self._begin_step(optimizer)
        self._stepping = [optimizer]
        result = step(scaler, *args, **kwargs)
        self._after_optimizer(optimizer)
        return result

    def _before_optimizer(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._is_in_backward or not self._optimizers.include(optimizer):
            return None
        if self._stepping and not self._has_new_gradients:
            self._stepping.append(optimizer)
            self._tell(Session.before_apply, optimizer)
            return None
        has_gradients, self._stepping = self._has_new_gradients, []
        arguments = around_closure(args, kwargs, partial(self._evaluate, optimizer))
        if has_gradients or arguments is None:
            self._use_gradients(optimizer)
        return arguments

    def _evaluate(self, optimizer: Optimizer, closure: Closure) -> Any:
        """LBFGS and SAM evaluate a step again. The first time is the one at the step's own weights."""
        self._is_evaluating_again = bool(self._stepping)
        try:
            loss = closure()
        finally:
            self._is_evaluating_again = False
        if not self._stepping:
            self._use_gradients(optimizer)
        return loss

    def _use_gradients(self, optimizer: Optimizer) -> None:
        self._begin_step(optimizer)
        self._stepping = [optimizer]
        self._tell(Session.before_apply, optimizer)

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping and self._stepping[-1] is optimizer:
            self._stepping.pop()
            if not self._stepping:
                self._end_step()

    def _begin_step(self, optimizer: Optimizer) -> None:
        joins_step = self._loop.steps_as_one and 0 < len(self._stepped) < len(self._optimizers.known)
        self._stepped = [*self._stepped, optimizer] if joins_step else [optimizer]
        if self._session and not (self._loop.says_when_to_read or joins_step):
            self._record(self._turn_of(optimizer), epoch=0)
        if self._session and self._loop.says_when_to_read and not self._has_missed_a_step:
            self._has_missed_a_step = self._has_new_gradients and optimizer in self._stepped_since_told
            self._stepped_since_told.append(optimizer)
            if self._has_missed_a_step:
                warn(_UNTOLD_STEP)
        self._has_new_gradients = False

    def _turn_of(self, optimizer: Optimizer) -> int:
        """Given optimizers take each step together, and those that are found take turns."""
        if self._optimizers.are_given:
            return 0
        self._optimizers.adopt(optimizer)
        self._loop.steps_as_one = False
        return self._optimizers.known.index(optimizer)

    def _record(self, optimizer: int, epoch: int) -> None:
        self._has_new_gradients, self._stepped_since_told = False, []
        self._prepare_step()
        self._before_step(optimizer, epoch)

    def _prepare_step(self) -> None:
        """Raise if this loop cannot be recorded, or its log cannot be opened."""
        raise NotImplementedError

    @with_session
    def _before_step(self, session: Session, optimizer: int, epoch: int) -> None:
        try:
            session.before_step(optimizer, epoch)
        except NonFiniteError:
            session.pass_over_step(optimizer)
            self._next_batch()
            raise
        finally:
            self._batch = None

    @with_session
    def _end_step(self, session: Session) -> None:
        is_waiting_for_others = self._loop.steps_as_one and len(self._stepped) < len(self._optimizers.known)
        if self._optimizers.known and not is_waiting_for_others:
            session.after_step()
            if not self._loop.says_when_to_read:
                self._next_batch()

    @with_session
    def _next_batch(self, session: Session) -> None:
        session.end_batch()
        session.start_batch()


def _as_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return (*args, kwargs) if args and kwargs else args or kwargs
