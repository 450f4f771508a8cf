"""Recording what passes through modules, and through `watch`, during a sampled step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...model.names import NamedModule
from ...notices import warn
from ...tensors import hooks
from ...tensors.hooks import EagerMode, GradientHook, PassiveHook
from .calls import Calls, Key

T = TypeVar("T", bound=Tensor)

_MOST_WATCHED_NAMES = 1000

_attached: list["ModuleHooks"] = []
_open: WeakSet["ModuleHooks"] = WeakSet()


def watch(name: str, tensor: T) -> T:
    """Record an intermediate tensor and its gradient, as the kinds `output` and `output_grad`.

    Needs no `track`, and does nothing outside a sampled step.

    Args:
        name: The name in the log. Calls with one name in one step are merged.
        tensor: Any tensor in a forward or a training step.

    Returns:
        The same tensor.

    Example:
        >>> y = watch("y", 3 * x)
    """
    if not isinstance(name, str) or not name or not isinstance(tensor, Tensor):
        raise TypeError(
            f"`watch` takes a name and a tensor, as in watch('y', y), not {type(name).__name__} "
            f"and {type(tensor).__name__}."
        )
    if _attached:
        _watch(name, tensor)
    if not torch.compiler.is_compiling():
        for module_hooks in _open:
            module_hooks.note_watched(name)
    return tensor


@hooks.untraced
def _watch(name: str, tensor: Tensor) -> None:
    for module_hooks in _attached:
        module_hooks.watch(name, tensor)


class ModuleHooks:
    """Hooks on the selected modules, which exist only between `attach` and `detach`.

    Args:
        model: The whole model.
        kinds: The tracked kinds.
        is_in_step: Whether a tensor that is computed now belongs to the coming step.
        sees_validation: Whether hooks stay on through validation, which must then be told from training.

    Attributes:
        calls: Takes the tensors.
        called: The modules that have run in any sampled step, and the names that were watched in one.
        watched: The names that `watch` has been given at any time.
        in_backward: Set while the training loss is known to be going backward.
    """

    def __init__(
        self,
        model: nn.Module,
        kinds: Sequence[str],
        calls: Calls,
        is_in_step: Callable[[], bool],
        *,
        sees_validation: bool,
    ) -> None:
        self._model, self._kinds, self.calls, self._is_in_step = model, kinds, calls, is_in_step
        self._sees_validation = sees_validation
        self._handles: list[RemovableHandle | GradientHook] = []
        self.called: set[str] = set()
        self._module_names: set[str] = set()
        self._holds_eager = self._in_training_forward = self.in_backward = False
        self._has_warned = self.has_failed = False
        self.watched: set[str] = set()
        _open.add(self)

    def attach(self, modules: Sequence[NamedModule], *, eagerly: bool) -> None:
        if self in _attached or self.has_failed:
            return
        _attached.append(self)
        self._module_names = {entry.name for entry in modules}
        if modules and eagerly:
            EagerMode.hold()
            self._holds_eager = True
        for entry in modules:
            with suppress(RuntimeError):  # Scripted modules take no hooks, and are reported as silent.
                if "input" in self._kinds:
                    before = PassiveHook(partial(self._before, entry))
                    self._handles.append(entry.module.register_forward_pre_hook(before, with_kwargs=True))
                if "output" in self._kinds or "output_grad" in self._kinds:
                    self._handles.append(
                        entry.module.register_forward_hook(PassiveHook(partial(self._after, entry)))
                    )
        if modules and self._sees_validation:
            with suppress(RuntimeError):
                self._handles.append(
                    self._model.register_forward_pre_hook(PassiveHook(self._enter), prepend=True)
                )
                self._handles.append(
                    self._model.register_forward_hook(PassiveHook(self._leave), always_call=True)
                )

    def detach(self) -> None:
        if self not in _attached:
            return
        _attached.remove(self)
        while self._handles:
            self._handles.pop().remove()
        if self._holds_eager:
            self._holds_eager = False
            EagerMode.release()

    def close(self) -> None:
        self.detach()
        _open.discard(self)

    def watch(self, name: str, tensor: Tensor) -> None:
        self._record(self._as_logged(name), tensor, "output", with_gradient=True)

    def note_watched(self, name: str) -> None:
        if len(self.watched) < _MOST_WATCHED_NAMES:
            self.watched.add(self._as_logged(name))

    def _as_logged(self, name: str) -> str:
        return f"{name} (watched)" if name in self._module_names else name

    def _enter(self, *_: Any) -> None:
        with self._contained():
            self._in_training_forward = hooks.is_recording_graph()

    def _leave(self, *_: Any) -> None:
        self._in_training_forward = False

    def _before(
        self, entry: NamedModule, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._record(entry.name, dict(enumerate(args)) | kwargs, "input")

    def _after(self, entry: NamedModule, module: nn.Module, _: Any, output: object) -> None:
        kind = "output" if "output" in self._kinds else None
        is_relu = isinstance(module, nn.ReLU | nn.ReLU6)
        self._record(entry.name, output, kind, with_gradient="output_grad" in self._kinds, is_relu=is_relu)

    def _record(self, name: str, value: object, kind: str | None, **how: bool) -> None:
        with self._contained():
            self._take(name, value, kind, **how)

    def _take(
        self,
        name: str,
        value: object,
        kind: str | None,
        *,
        with_gradient: bool = False,
        is_relu: bool = False,
    ) -> None:
        if not self._is_in_step():
            return
        if self._sees_validation and not (self._in_training_forward or hooks.is_recording_graph()):
            return
        # Some loops train in eval mode, so such calls count, but only if the step has no others.
        doubtful = self._sees_validation and not self._model.training
        found = list(hooks.tensors_in(value))
        self.called.add(name)
        for path, tensor in found:
            suffix = path if len(found) > 1 else ""
            # A repeated forward has been counted, but under reentrant checkpointing only it has a graph.
            if kind and not hooks.is_recomputing():
                self._safely(Key(kind, name, suffix), self.calls.add, tensor, doubtful, is_relu)
            if with_gradient and tensor.requires_grad:
                self._safely(Key("output_grad", name, suffix), self._follow, tensor, doubtful)

    def _follow(self, key: Key, tensor: Tensor, doubtful: bool) -> None:
        self.calls.expect(key, tensor, doubtful)

        @self._contained()
        def receive(gradient: Tensor) -> None:
            if not self._is_in_step():
                return
            is_training_loss = self.in_backward or hooks.is_full_backward()
            again = hooks.keeps_graph()
            self._safely(key, self.calls.add_gradient, gradient, not is_training_loss, token, again)
            if is_training_loss and not again:  # A parameter, unlike an activation, would fire next time too.
                hook.remove()

        token = object()
        hook = GradientHook(tensor, receive)
        self._handles.append(hook)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """These hooks run within the user's forward and backward, and rely on private names of torch."""
        try:
            yield
        except (AttributeError, ImportError) as error:
            if not self.has_failed:
                self.has_failed = True
                warn(
                    "Inputs, outputs and watched tensors are not logged, as torch has changed: "
                    f"{error!r:.200}"
                )

    def _safely(self, key: Key, action: Callable[..., None], *arguments: Any) -> None:
        """A tensor that cannot be measured, such as one inside `vmap`, costs its row and nothing more."""
        try:
            with hooks.hidden_from_autograd():
                action(key, *arguments)
        except ImportError:
            raise
        except Exception as error:
            self.calls.leave_out(key)
            if not self._has_warned:
                self._has_warned = True
                warn(f"Cannot record the {key.kind} of {key.name!r}, so it is left out: {error!r:.200}")
