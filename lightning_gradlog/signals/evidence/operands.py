"""What the loss compares, and what the first layers get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from ...diagnosis.summaries import LayerInput, Softmax, Term, Values
from ...graph import operands
from ...graph.operands import Comparison
from ...graph.walk import functions_behind, operation_name, result_shape, setting
from ...schema import Floats
from ...step.signal import Signal
from ...step.step import Step
from ...step.window import Window
from ...tensors.excerpts import Excerpt, is_readable, thinned
from ...tensors.hooks import tensors_in
from .tokens import compare_tokens

_MOST_BACKWARDS = 4
_MOST_TERMS = 6
_MOST_FIRST_LAYERS = 3
_MOST_LABELS = 1 << 17
_FLAT = 0.005  # Of an activation's range, at either end.
_ROUNDING = 1e-2  # Of bfloat16.


@dataclass
class _Look:
    """What has been copied of one loss's graph, and the functions that sum it up once it has arrived."""

    softmaxes: list[Softmax]
    factors: list[tuple[int, ...]]
    excerpts: list[Excerpt] = field(default_factory=list)
    terms: list[Callable[[], Term]] = field(default_factory=list)
    inputs: dict[str, Callable[[], LayerInput]] = field(default_factory=dict)

    def copy(self, tensor: Tensor, *most: int) -> Excerpt:
        self.excerpts.append(Excerpt(tensor, *most))
        return self.excerpts[-1]


class Operands(Signal):
    """Excerpts of the tensors that the graph holds, taken before a checked step's backward frees them."""

    purpose = "what the loss compares"
    _window: Window | None = None
    _looks: Sequence[_Look] = ()

    def before_checked_backward(self, loss: Tensor, window: Window) -> None:
        earlier = self._looks_of(window)
        if window.backwards >= _MOST_BACKWARDS:
            return
        functions = operands.loss_functions(loss.grad_fn)
        look = _Look(list(filter(None, map(_softmax, functions))), list(operands.factors(functions)))
        for comparison in islice(operands.comparisons(functions), _MOST_TERMS):
            if comparison.loss == "nll_loss":
                look.terms.append(self._over_classes(look, comparison, functions))
            else:
                look.terms.append(_over_values(look, comparison))
        if not earlier:
            self._copy_inputs(look, loss)
        self._window, self._looks = window, [*earlier, look]

    def before_update(self, step: Step) -> None:
        looks = self._looks_of(step.reading.window)
        if not (looks and step.is_checked):
            return

        @np.errstate(all="ignore")
        def finish() -> None:
            evidence = step.evidence
            evidence.terms = [term() for look in looks for term in look.terms] or None
            evidence.layer_inputs = [given() for given in looks[0].inputs.values()] or None
            evidence.softmaxes = [softmax for look in looks for softmax in look.softmaxes] or None
            evidence.factors = {shape for look in looks for shape in look.factors}

        step.when_ready(self.contained(finish), *(excerpt for look in looks for excerpt in look.excerpts))

    def _looks_of(self, window: Window) -> Sequence[_Look]:
        """Without the last, if that backward has proved to be another model's."""
        return self._looks[: window.backwards] if window is self._window else ()

    def _copy_inputs(self, look: _Look, loss: Tensor) -> None:
        inventory = self.selection.inventory
        layers = operands.first_layers(functions_behind([loss.grad_fn]))
        for weight, given, squash in islice(layers, _MOST_FIRST_LAYERS):
            index = inventory.index_of(weight)
            name = None if index is None else inventory.names[index]
            if name and name not in look.inputs:
                look.inputs[name] = _layer_input(look, name, given, squash)

    def _over_classes(
        self, look: _Look, comparison: Comparison, functions: Sequence[Any]
    ) -> Callable[[], Term]:
        scores, labels = comparison.predictions, comparison.targets
        assert scores is not None
        assert labels is not None
        term, ignored = _bare_term(comparison), setting(comparison.function, "ignore_index")
        predictions, targets = look.copy(scores), look.copy(labels, _MOST_LABELS)
        counts = look.copy(labels.ne(ignored).any())
        totals = None
        if term.activation in ("Log", "LogSoftmax") and scores.dim() > 1:
            totals = look.copy(thinned(scores, _MOST_LABELS, whole=1).float().logsumexp(1))

        candidates = _fitting(operands.tokens_behind(comparison.function, labels.numel()), labels)
        is_direct = bool(candidates)
        if not (is_direct or any(map(operands.is_shift, functions))):
            candidates = _fitting(self._batch_tokens(), labels)
        inputs = [look.copy(tokens, _MOST_LABELS) for tokens in candidates]
        mask = self._in_batch("attention_mask") if inputs else None
        attended = None if mask is None else look.copy(mask, _MOST_LABELS)
        ends = [end for end in self._end_tokens() if end < scores.shape[1]] if inputs else []

        def finish() -> Term:
            counted = targets.values != ignored
            tokens = None
            if inputs and counted.any():
                given = [each.values for each in inputs]
                tokens = compare_tokens(
                    targets.values, counted, given, attended.values if attended else None, ends, is_direct
                )
            kept = targets.values[counted]
            return term._replace(
                predictions=Values.of(predictions.values, predictions.shape),
                targets=Values.of(kept, kept.shape) if kept.size else None,
                is_masked=not counts.values,
                total=float(np.median(np.abs(totals.values))) if totals else 0.0,
                tokens=tokens,
            )

        return finish

    def _in_batch(self, key: str) -> Tensor | None:
        for path, tensor in tensors_in(self.loop.batch()):
            if path.endswith(f"[{key}]") and is_readable(tensor):
                return tensor
        return None

    def _batch_tokens(self) -> list[Tensor]:
        """For a frozen embedding, which is not in the graph."""
        for key in ("decoder_input_ids", "input_ids"):
            tokens = self._in_batch(key)
            if tokens is not None:
                return [tokens]
        return []

    def _end_tokens(self) -> set[int]:
        """As a model from Hugging Face names them."""
        found: set[object] = set()
        for entry in self.selection.inventory.modules:
            for name in ("config", "generation_config"):
                given = getattr(vars(entry.module).get(name), "eos_token_id", None)
                found.update(given if isinstance(given, list) else [given])
        return {token for token in found if isinstance(token, int)}


def _fitting(candidates: Sequence[Tensor], labels: Tensor) -> list[Tensor]:
    """The tokens that have a label for each position, or for all but the last."""
    found: list[Tensor] = []
    for tokens in candidates:
        if tokens.dim() == 2 and tokens.shape[1] > 2 and tokens.numel() <= _MOST_LABELS:
            is_like_first = not found or tokens.shape == found[0].shape
            if is_like_first and tokens.numel() - labels.numel() in (0, len(tokens)):
                found.append(tokens)
    return found


def _bare_term(comparison: Comparison) -> Term:
    activation = operation_name(comparison.maker)
    return Term(comparison.loss, activation, comparison.is_plain, comparison.has_target_gradient)


def _over_values(look: _Look, comparison: Comparison) -> Callable[[], Term]:
    bare, sign = _bare_term(comparison), comparison.sign
    low, high = operands.range_of(comparison.maker)
    tensors = comparison.predictions, comparison.targets, comparison.difference
    predictions, targets, difference = (None if each is None else look.copy(each) for each in tensors)
    totals = None
    if comparison.loss == "kl_div" and comparison.targets is not None and comparison.targets.dim() > 1:
        totals = look.copy(comparison.targets.detach().sum(-1).log())

    def finish() -> Term:
        term = bare._replace(total=float(np.median(np.abs(totals.values))) if totals else np.nan)
        wanted: Floats | None = targets.values if targets else None
        if predictions:
            made = predictions.values
            outside = float((np.abs(made - 0.5) > 0.51).mean())
            term = term._replace(predictions=Values.of(made, predictions.shape), outside=outside)
            if difference:
                wanted = made - sign * difference.values
        if wanted is None:
            return term
        values = Values.of(wanted, predictions.shape if predictions else wanted.shape)
        excess = np.square(wanted - wanted.clip(low, high)).mean()
        size = max(values.rms, term.predictions.rms if term.predictions else 0)
        # Targets that were worked out from the difference may be rounded to just beyond the range.
        if not values.spread or excess < (_ROUNDING * size) ** 2:
            return term._replace(targets=values)
        return term._replace(targets=values, unreachable=float(excess / wanted.var()))

    return finish


def _layer_input(look: _Look, name: str, given: Tensor, squash: Any) -> Callable[[], LayerInput]:
    excerpt = look.copy(given)
    result = operands.operands_of(squash).get("result") if squash else None
    squashed = None if result is None else look.copy(result)
    low, high = operands.range_of(squash) if squash else (0, 1)

    def finish() -> LayerInput:
        saturated = 0.0
        if squashed:
            places = (squashed.values - low) / (high - low)
            saturated = float((np.minimum(places, 1 - places) < _FLAT).mean())
        return LayerInput(name, Values.of(excerpt.values, excerpt.shape), saturated)

    return finish


def _softmax(function: Any) -> Softmax | None:
    shape = result_shape(function) if operation_name(function) in ("Softmax", "LogSoftmax") else None
    return Softmax(shape, setting(function, "dim") % len(shape)) if shape else None
