"""`check`, and the checklist that it returns."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from textwrap import fill, shorten
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from ..diagnosis.diagnosis import NEEDS_TRAINING, Diagnosis
from ..diagnosis.rule import Setup
from ..graph.walk import sources_of, walk_back
from ..notices import counted, say
from ..schema import FINDING_COLUMNS, Check, Finding
from ..tensors import sharding
from ..tensors.hooks import EagerMode, without_our_hooks
from ..tensors.sandbox import sandbox
from ..tensors.wrapping import Wrapper, on_backward
from . import fitting, modes, stand_in
from .dependence import dependence_in
from .first_step import first_step
from .trial import Fault, LossFunction, NotChecked, Trial, copy_of

# The rules that need extra passes, in the order of the checklist.
PROBES = (
    "mixed_examples",
    "future_leak",
    "ignored_input",
    "random_eval",
    "eval_gap",
    "first_loss",
    "cannot_fit",
)
_NOT_FINITE = "needs a finite loss and finite gradients"

# What a probe has found, or why it could not look, or None if it has passed.
Result = Fault | str | None


class Checklist:
    """What `check` has found. As text, it is what `check` has printed.

    Attributes:
        findings: What is wrong, gravest first, in the columns of `Run.findings`.
        checks: A row per rule: whether it `ran`, and if not, the `reason`.
    """

    def __init__(self, findings: Sequence[Finding], checks: Sequence[Check]) -> None:
        self._findings, self._checks = findings, checks
        frame = pd.DataFrame(findings, columns=list(Finding._fields))
        self.findings = frame[list(FINDING_COLUMNS)].astype({"first_step": "int64"})
        self.checks = pd.DataFrame(checks, columns=list(Check._fields))

    def __repr__(self) -> str:
        return f"<Checklist: {counted(len(self.findings), 'finding')}>"

    def __str__(self) -> str:
        failed = _failed(self._findings)
        passed = [each.rule for each in self._checks if each.ran and each.rule not in failed]
        left = [each for each in self._checks if each.reason not in ("", NEEDS_TRAINING)]
        lines = [f"Checked one batch: {len(failed)} failed, {len(passed)} passed, {len(left)} not checked."]
        lines += [f"{each.severity.upper()} {each.rule}: {each.message}" for each in self._findings]
        lines.append(f"Passed: {', '.join(passed) or 'none'}.")
        by_reason = defaultdict(list)
        for each in left:
            by_reason[each.reason].append(each.rule)
        lines += [f"Not checked: {', '.join(rules)} ({reason})." for reason, rules in by_reason.items()]
        lines.append("The other checks need a training run.")
        return "\n".join(fill(line, 100, subsequent_indent="  ", break_on_hyphens=False) for line in lines)


def check(model: nn.Module, batch: Any, loss: LossFunction | None = None) -> Checklist:
    """Run a few passes over one batch, and print what passed, what failed and what could not be checked.

    It writes no file. Weights, buffers, gradients, modes, the batch and the random state stay as they are.

    Args:
        model: A LightningModule, a Hugging Face model or any other module.
        batch: One batch of training data, with several examples.
        loss: `loss(model, batch)` returns the loss. By default it is the `training_step` of a
            LightningModule, or `model(**batch).loss` if the batch is a mapping.

    Example:
        >>> result = check(model, (x, y), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
        >>> assert result.findings.query("severity != 'note'").empty
    """
    _refuse_bad_input(model, batch, loss)
    device = next(model.parameters()).device
    with _leaving_no_trace(model, device):
        optimizers = stand_in.attach_trainer(model)
        trial = _trial(model, batch, loss, device)
        seen = first_step(trial, optimizers)
        diagnosis = Diagnosis(Setup("check", optimizers=bool(optimizers), has_rivals=len(optimizers) > 1))
        diagnosis.observe(0, seen)
        is_finite = math.isfinite(seen.loss or 0) and not seen.evidence.alarm.is_nonfinite
        results = _probe(trial) if is_finite else dict.fromkeys(PROBES, _NOT_FINITE)
    checklist = _checklist(diagnosis, results, is_finite)
    say(str(checklist))
    return checklist


def _checklist(diagnosis: Diagnosis, results: Mapping[str, Result], is_finite: bool) -> Checklist:
    reasons = {each.rule: each.reason for each in diagnosis.checks()}
    for rule in PROBES:
        result = results[rule]
        reasons[rule] = result if isinstance(result, str) else ""
        if isinstance(result, Fault):
            diagnosis.add(rule, result.severity, result.name, result.message)
    findings = diagnosis.findings(finished=True)
    for rule in diagnosis.alarmed() - _failed(findings):
        reasons[rule] = "is ignored, or explained by another"
    for rule, reason in reasons.items():
        if not is_finite and reason not in ("", NEEDS_TRAINING):
            reasons[rule] = _NOT_FINITE
    return Checklist(findings, [Check(rule, not reason, reason) for rule, reason in reasons.items()])


def _failed(findings: Sequence[Finding]) -> set[str]:
    """A rule that has only notes has passed."""
    return {finding.rule for finding in findings if finding.severity != "note"}


def _refuse_bad_input(model: object, batch: object, loss: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The first argument must be the model, an nn.Module, not {type(model).__name__}.")
    if isinstance(batch, torch.utils.data.DataLoader | Iterator):
        raise TypeError("`batch` must be one batch, and not a loader. Pass next(iter(loader)).")
    example = "loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])"
    if loss is None and not (stand_in.is_lightning(model) or isinstance(batch, Mapping)):
        raise TypeError(
            "`check` needs `loss`, since the model is no LightningModule and the batch is no mapping. "
            f"For example, pass {example}."
        )
    if loss is not None and (not callable(loss) or type(loss).__module__ == nn.MSELoss.__module__):
        raise TypeError(f"`loss` must be a function of the model and the batch, such as {example}.")
    if sharding.is_parallel(model):
        raise ValueError("`check` runs in one process. Pass the model before DDP or FSDP wraps it.")
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in chain(model.parameters(), model.buffers())):
        raise ValueError(
            "Some of the model's weights have no values yet, and `check` must not change that. Run a batch "
            "through its lazy layers, or load the weights that are on the meta device."
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("The model has no trainable weights. Build its layers or unfreeze some first.")


@contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A backward may also reach weights that are not the model's."""
    gradients = {id(weight): (weight, weight.grad) for weight in model.parameters()}

    def set_aside(loss: Tensor) -> None:
        for function in walk_back([loss.grad_fn]):
            for source in sources_of(function):
                leaf = getattr(source, "variable", None)
                if leaf is not None and id(leaf) not in gradients:
                    gradients[id(leaf)], leaf.grad = (leaf, leaf.grad), None

    def put_back() -> None:
        for leaf, gradient in gradients.values():
            leaf.grad = gradient

    with ExitStack() as stack:
        stack.callback(put_back)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(sandbox(model, device, weights=True))
        # A recorder that is at work must not take these passes for its training's.
        backward = inspect.unwrap(torch.autograd.backward)
        bypass = Wrapper(torch.autograd, "backward", lambda _, *args, **kwargs: backward(*args, **kwargs))
        stack.callback(bypass.remove)
        stack.enter_context(without_our_hooks(model))
        EagerMode.hold()
        stack.callback(EagerMode.release)
        stack.callback(on_backward(set_aside, lambda _: None).remove)
        yield


def _trial(model: nn.Module, batch: Any, loss: LossFunction | None, device: torch.device) -> Trial:
    if loss is not None:
        return Trial(model, batch, loss, device, is_manual=False)
    if stand_in.is_lightning(model):
        batch = stand_in.transferred(model, copy_of(batch), device)
        return Trial(model, batch, stand_in.training_step, device, is_manual=not model.automatic_optimization)
    batch = copy_of(batch, lambda tensor: tensor.to(device))
    return Trial(model, batch, lambda model, batch: model(**batch), device, is_manual=False)


def _probe(trial: Trial) -> dict[str, Result]:
    """By rule, what the extra passes show."""
    if not trial.model.training:
        trial.model.train()
    results = {
        "first_loss": _attempt(fitting.first_loss, trial),
        "random_eval": _attempt(modes.random_eval, trial),
        "eval_gap": _attempt(modes.eval_gap, trial),
    }
    draws_noise = results["random_eval"] is modes.DRAWS_NOISE
    with dependence_in(trial) as dependence:
        results["mixed_examples"] = _attempt(dependence.mixed_examples)
        results["future_leak"] = _attempt(dependence.future_leak, draws_noise)
        results["ignored_input"] = _attempt(dependence.ignored_input)
    del dependence  # It holds a graph.
    results["cannot_fit"] = _attempt(fitting.cannot_fit, trial, isinstance(results["ignored_input"], Fault))
    return results


def _attempt(probe: Callable[..., Fault | None], *arguments: object) -> Result:
    try:
        return probe(*arguments)
    except NotChecked as lack:
        return str(lack)
    except Warning:
        raise
    except Exception as error:  # The user's code may refuse any unusual pass. The others still count.
        return shorten(f"met {error.__cause__ or error!r}", 300)
