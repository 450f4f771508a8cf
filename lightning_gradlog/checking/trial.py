"""Running the user's step on a copy of the batch, and watching what it computes."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..graph.replay import observed
from ..graph.walk import functions_behind
from ..model.names import NamedModule, walk
from ..tensors.hooks import tensors_in
from ..tensors.sandbox import RandomState, sandbox
from ..tensors.wrapping import on_backward
from .terms import Term, terms_of

LossFunction = Callable[[Any, Any], Any]

_DROPOUTS = frozenset([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout])
_SET_REQUIRES_GRAD = inspect.getattr_static(Tensor, "requires_grad").__set__


class NotChecked(Exception):
    """The message says what a probe lacks."""


class Fault(NamedTuple):
    """What a probe has found wrong, and in which module. It is only a note if that may be meant."""

    message: str
    severity: str = "warning"
    name: str = ""


class Source(NamedTuple):
    """An input, and the `handle` to differentiate by: the input itself, or its embedding."""

    values: Tensor
    handle: Tensor


def copy_of(batch: Any, change: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    return deepcopy(batch, {id(tensor): change(tensor.detach()) for _, tensor in tensors_in(batch)})


class Trial:
    """A model, a batch and the way to their loss.

    Attributes:
        is_manual: The step runs its own backwards.
    """

    def __init__(
        self, model: nn.Module, batch: Any, loss: LossFunction, device: torch.device, *, is_manual: bool
    ) -> None:
        self.model, self.batch, self.device, self.is_manual = model, batch, device, is_manual
        self.modules = walk(model)[1]
        self.start = RandomState.now(device)
        self._loss = loss

    def loss(self, batch: Any) -> Tensor:
        """Under manual optimization, the sum of all that has gone backward."""
        losses: list[Tensor] = []
        hook = on_backward(losses.append, lambda _: None)
        try:
            result = self._loss(self.model, batch)
        except Warning:
            raise
        except Exception as error:
            raise RuntimeError(
                f"Computing the loss has raised {error!r:.300}. Pass one batch as the model gets it in "
                "training, or say how to get its loss with loss=lambda model, batch: ..."
            ) from error
        finally:
            hook.remove()
        if self.is_manual and losses:
            result = sum(loss.sum() for loss in losses)
        return _as_loss(result)

    @contextmanager
    def sandbox(self, start: RandomState | None = None) -> Iterator[None]:
        """By default every pass draws the same random numbers."""
        self.model.zero_grad()
        with sandbox(self.model, self.device, start or self.start):
            yield

    @contextmanager
    def with_other_values(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """A sandbox in which the `.data` of these weights may be replaced."""
        originals = {weight: weight.data for weight in weights}
        try:
            with self.sandbox():
                yield
        finally:
            for weight, original in originals.items():
                weight.data = original

    def watch(self, batch: Any = None, *, traces_inputs: bool = False) -> "Pass":
        """Compute the loss once. Call this in a sandbox."""
        seen = Pass(traces_inputs=traces_inputs)
        batch = copy_of(self.batch if batch is None else batch, seen.take_input)
        with observed(self.modules, seen):
            loss = self.loss(batch)
        seen.finish(loss)
        return seen


def _as_loss(result: Any) -> Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"The step has returned {type(result).__name__}, and no loss. A Hugging Face model needs "
            "`labels` in the batch. For another model, pass loss=lambda model, batch: ... that returns one."
        )
    if loss.numel() != 1:
        raise ValueError(
            f"The loss has the shape {tuple(loss.shape)}. Reduce it to one number, with .mean()."
        )
    if not loss.requires_grad:
        raise ValueError(
            "The loss has no autograd graph, so nothing can learn from it. Look for a .detach(), .item(), "
            "argmax, torch.tensor(...) or torch.no_grad() on the way to it, or unfreeze some weights."
        )
    return loss


class Pass(TorchFunctionMode):
    """What one forward pass has computed.

    Attributes:
        layers: The name and output of each call of a layer with weights that leads to the loss, in order.
        sources: Only if it traces the inputs.
        dropouts: The modules within which dropout has acted.
        batch_norms: The nodes of the graph that normalize by the batch's own statistics.
    """

    loss: Tensor
    nodes: list[Any]
    terms: list[Term]

    def __init__(self, *, traces_inputs: bool) -> None:
        super().__init__()
        self.layers: list[tuple[str, Tensor]] = []
        self.sources: list[Source] = []
        self.dropouts: list[str] = []
        self.batch_norms: list[Any] = []
        self._traces_inputs = traces_inputs
        self._running: list[str] = []
        self._from_batch: dict[int, Tensor] = {}  # Whole numbers, which no gradient can follow.

    @property
    def prediction(self) -> Tensor:
        if self.terms:
            return self.terms[0].prediction
        if not self.layers:
            raise NotChecked("needs a layer or one of torch's losses, to tell what the prediction is")
        return self.layers[-1][1]

    def take_input(self, tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        if self._traces_inputs and tensor.is_floating_point():
            return self._traced(tensor, tensor)
        if self._traces_inputs:
            self._from_batch[id(tensor)] = tensor
        return tensor

    def enter(self, entry: NamedModule, *_: Any) -> None:
        self._running.append(entry.name)

    def leave(self, entry: NamedModule, module: nn.Module, _: Any, output: Any) -> None:
        name = self._running.pop()
        is_layer = entry.is_leaf or isinstance(module, nn.MultiheadAttention)
        if is_layer and next(module.parameters(), None) is not None:
            self.layers += [(name, tensor) for _, tensor in tensors_in(output)][:1]

    def finish(self, loss: Tensor) -> None:
        """Leave out what was computed on the side, such as a metric."""
        self.loss, self.nodes = loss, functions_behind([loss.grad_fn])
        behind = set(self.nodes)
        self.layers = [(name, output) for name, output in self.layers if output.grad_fn in behind]
        self.terms = terms_of(loss)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == _SET_REQUIRES_GRAD and args[1] and args[0].requires_grad:
            return None  # As Wav2Vec2 does to its input. torch would refuse it for our traced copy.
        result = function(*args, **kwargs)
        if function is F.batch_norm and kwargs.get("training"):
            self.batch_norms.append(result.grad_fn)
        is_dropout = kwargs.get("dropout_p") or (function in _DROPOUTS and kwargs["training"] and kwargs["p"])
        if is_dropout and self._running:  # In the step itself, it is an augmentation.
            self.dropouts.append(self._running[-1])
        if not self._from_batch or not any(id(t) in self._from_batch for _, t in tensors_in(args)):
            return result
        if function in (F.embedding, F.embedding_bag) and id(args[0]) in self._from_batch:
            return self._traced(args[0], result)
        self._from_batch.update((id(t), t) for _, t in tensors_in(result) if not t.is_floating_point())
        return result

    def _traced(self, values: Tensor, tensor: Tensor) -> Tensor:
        """The step gets a copy, which it may change in place."""
        if not (tensor.ndim and tensor.numel() and tensor.layout is torch.strided):
            return tensor
        self.sources.append(Source(values.detach(), tensor.requires_grad_()))
        return tensor.clone()
