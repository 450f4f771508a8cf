"""Running a failed training step once more, to catch the operation that makes NaN or inf."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..diagnosis.evidence import Origin
from ..diagnosis.structure import Structure
from ..model.inventory import Inventory
from ..model.names import NamedModule
from ..tensors.hooks import EagerMode, UncopiedHook, tensors_in
from .structure import nodes_of
from .walk import functions_behind, operation_name

_NOT_THE_USERS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
# What is allocated, or filled on request, holds NaN by no fault.
_FILLING = ("empty", "full", "fill", "tensor")


@contextmanager
def observed(modules: Iterable[NamedModule], observer: Any) -> Iterator[None]:
    """The observer is a `TorchFunctionMode`, and is also told to `enter` and `leave` each module."""
    with ExitStack() as stack:
        for entry in modules:
            if not isinstance(entry.module, torch.jit.ScriptModule):  # It takes no hooks.
                enter = UncopiedHook(partial(observer.enter, entry))
                leave = UncopiedHook(partial(observer.leave, entry))
                stack.enter_context(entry.module.register_forward_pre_hook(enter))
                stack.enter_context(entry.module.register_forward_hook(leave, always_call=True))
        with observer:
            yield


def replay(compute_loss: Callable[[], Tensor], inventory: Inventory) -> Origin | None:
    """None if the NaN does not come again. Call this in a sandbox."""
    tracer = _Tracer()
    # The user's step may well raise an error when it meets the NaN.
    with ExitStack() as stack, torch.enable_grad(), suppress(Exception):
        EagerMode.hold()
        stack.callback(EagerMode.release)
        with observed(inventory.modules, tracer):
            loss = compute_loss()
        if loss.isfinite().all():
            backward = _backward_origin(loss, inventory, tracer)
            # A forward NaN that is masked away does no harm, unless backward meets it.
            return tracer.origin if backward and tracer.origin else backward
    return tracer.origin


class _Tracer(TorchFunctionMode):
    """An observer of a forward pass, which notes the first function to make NaN or inf of other values.

    Attributes:
        places: For each node of the graph, the module and the line that made it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.origin: Origin | None = None
        self.places: dict[Any, tuple[str, str]] = {}
        self._running = [""]
        self._finished = ""

    def enter(self, entry: NamedModule, *_: Any) -> None:
        self._running.append(entry.name)
        self._finished = ""

    def leave(self, *_: Any) -> None:
        self._finished = self._running.pop()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_clean = self.origin is None and not _has_nan((args, kwargs))
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "").strip("_")
        for _, tensor in tensors_in(result):
            if tensor.grad_fn is not None and tensor.grad_fn not in self.places:
                self.places[tensor.grad_fn] = self._place()
        if was_clean and not any(word in name for word in _FILLING) and _has_nan(result):
            module, where = self._place()
            self.origin = Origin("forward", module, f"in {name}(), {where}")
        return result

    def _place(self) -> tuple[str, str]:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        user = next((f for f in frames if not f.f_code.co_filename.startswith(_NOT_THE_USERS)), None)
        line = f" ({user.f_code.co_filename}, line {user.f_lineno})" if user else ""
        inside = f"within {self._running[-1]!r}" if self._running[-1] else "outside the model's layers"
        after = f", after {self._finished!r}" if self._finished else ""
        return self._finished or self._running[-1], inside + after + line


def _backward_origin(loss: Tensor, inventory: Inventory, tracer: _Tracer) -> Origin | None:
    functions, found = functions_behind([loss.grad_fn]), []

    def check(place: int, made: Any, given: Any) -> None:
        if _has_nan(made, either_sign=True) and not _has_nan(given, either_sign=True):
            found.append(place)

    with ExitStack() as stack:
        for place, function in enumerate(functions):
            stack.enter_context(function.register_hook(partial(check, place)))
        torch.autograd.grad(loss, [t for t in inventory.tensors if t.requires_grad], allow_unused=True)
    if not found:
        return None
    layer = Structure(nodes_of(functions, inventory)[0]).layer_at(found[0])
    where = tracer.places.get(functions[found[0]], ("", f"after {layer!r}"))[1]
    return Origin("backward", layer, f"in the derivative of {operation_name(functions[found[0]])}, {where}")


def _has_nan(value: object, *, either_sign: bool = False) -> bool:
    """Or inf. In a forward pass -inf does not count, since masks hold it by design."""
    for _, tensor in tensors_in(value):
        if tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested:
            is_sound = tensor.isfinite() if either_sign else tensor < torch.inf
            if not is_sound.all():
                return True
    return False
