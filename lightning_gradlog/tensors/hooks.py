"""Hooks on modules and tensors that leave no trace on training. All private autograd names are here."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .sharding import own_part
from .wrapping import Wrapper

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """Keep dynamo from compiling our code as part of a training step that calls it."""
    return cast(F, torch.compiler.disable(function))


class UncopiedHook:
    """A module hook that does nothing in a copy or a pickle of its module."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # `().__init__` takes any arguments and returns None, and unpickles without this library.
        return getattr, ((), "__init__")


class PassiveHook(UncopiedHook):
    """An uncopied hook that leaves no trace in a compiled graph either."""

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._hook(*args)


@contextmanager
def without_our_hooks(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has just the forward hooks that it had before."""
    names = "_forward_pre_hooks", "_forward_hooks"
    tables = [vars(module).get(name, {}) for module in model.modules() for name in names]
    saved = [(table, dict(table)) for table in tables]
    for table, hooks in saved:
        for key, hook in hooks.items():
            if isinstance(hook, UncopiedHook):
                del table[key]
    try:
        yield
    finally:
        for table, hooks in saved:
            table.clear()
            table.update(hooks)


def hide_from_scripting() -> list[Wrapper]:
    """`torch.jit` compiles a module's hooks with it, and fails on ours. So they step aside meanwhile."""

    def hook(script: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with without_our_hooks(model):
            return script(model, *args, **kwargs)

    try:
        return [Wrapper(torch.jit._recursive, "create_script_module", hook)]
    except AttributeError:
        return []


def has_compiled_parts(model: nn.Module) -> bool:
    """Whether a module is compiled: wrapped, in place, by Lightning, or by a decorator on a method."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    members = [member for holder in (*model.modules(), *classes) for member in vars(holder).values()]
    return any(isinstance(member, FunctionType) and _is_compiled(member) for member in members)


def _is_compiled(function: FunctionType) -> bool:
    marks = vars(function)
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


class EagerMode:
    """A switch that runs compiled code eagerly while it is held: hooks added after compiling never fire."""

    _holders = 0
    _stance = ExitStack()

    @classmethod
    def hold(cls) -> None:
        if not cls._holders:
            cls._stance.enter_context(torch.compiler.set_stance("force_eager"))
        cls._holders += 1

    @classmethod
    def release(cls) -> None:
        cls._holders -= 1
        if not cls._holders:
            cls._stance.close()


def tensors_in(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in a nest of tuples, lists, dicts and dataclasses, each with a path such as `[1][keys]`."""
    items: Any = ()
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, PackedSequence):
        yield path, value.data
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = enumerate(value)
    elif is_dataclass(value) and not isinstance(value, type):
        items = ((field.name, getattr(value, field.name, None)) for field in fields(value))
    for key, item in items:
        yield from tensors_in(item, f"{path}[{key}]")


class GradientHook:
    """A hook for the gradient of a tensor as it is now, even if it is changed in place. It keeps no data.

    A hook on a view never fires once the view has been changed in place, because autograd then rebuilds
    its history from the base. In that case the gradient is cut out of the base's.
    """

    def __init__(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
        self._receive = receive
        self._handles = [tensor.register_hook(self._from_tensor)]
        self._counter: Tensor | None = None
        base = tensor._base
        if base is not None and base.grad_fn is not None and _is_cut_from(tensor, base):
            # A detached alias shares the version counter. Emptied, it holds on to nothing else.
            self._counter, self._version = tensor.detach(), tensor._version
            self._counter.data = tensor.new_empty(0)
            self._base = base.shape, base.stride()
            self._view = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
            self._handles.append(base.register_hook(self._from_base))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _was_changed(self) -> bool:
        return self._counter is not None and self._counter._version != self._version

    def _from_tensor(self, gradient: Tensor | None) -> None:
        if gradient is not None and not self._was_changed():
            self._receive(gradient)

    def _from_base(self, gradient: Tensor | None) -> None:
        if gradient is not None and self._was_changed():
            with torch.no_grad():
                if gradient.stride() != self._base[1] or gradient.storage_offset():
                    gradient = gradient.new_empty_strided(*self._base).copy_(gradient)
                gradient = gradient.as_strided(*self._view)
            self._receive(gradient)


def _is_cut_from(view: Tensor, base: Tensor) -> bool:
    is_plain = all(type(t) is Tensor and t.layout is torch.strided and not t.is_nested for t in (view, base))
    return is_plain and view.dtype == base.dtype


def gradient_marks(parameters: Iterable[Tensor]) -> list[object]:
    """Something to compare: it changes when a backward adds to any of their gradients."""
    gradients = (parameter.grad for parameter in parameters)
    try:
        return [(id(gradient), own_part(gradient)._version) for gradient in gradients if gradient is not None]
    except AttributeError:  # Should torch not count the changes in place, there always seems to be one.
        return [object()]


def is_recomputing() -> bool:
    """Whether this forward is one that activation checkpointing repeats during a backward."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_full_backward() -> bool:
    """False under `torch.autograd.grad`, as in a gradient penalty, and under `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_recording_graph() -> bool:
    """Whether gradients are on, or only suspended for the forward of a reentrant checkpoint."""
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or in_function


@contextmanager
def hidden_from_autograd() -> Iterator[None]:
    """Hide our arithmetic from autograd, and from selective checkpointing, which counts operations."""
    from torch.utils._python_dispatch import _disable_current_modes

    with torch.no_grad(), _disable_current_modes():
        yield
