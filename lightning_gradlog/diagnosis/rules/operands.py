"""Rules for what the loss is given: its predictions and its targets."""

from collections.abc import Sequence
from math import prod

from ..evidence import Observation
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..summaries import Softmax, Term
from ..words import Words

_ACTIVATIONS = {"Abs": "abs", "Exp": "exp", "Relu": "ReLU"}
_FEWEST_ROWS = 8


class TermRule(Rule):
    """A rule that looks at the terms of the loss in a checked step."""

    reads = "terms"
    needs = "needs one of torch's common losses, with operands that are neither compiled nor checkpointed"
    settles_one_batch = True


class LossInput(TermRule):
    """The predictions are not of the sort that the loss expects."""

    id = "loss_input"
    stops_at_warning = True
    NOT_LOGARITHMS = Cause(
        "{loss} expects log-probabilities, but gets {given}.",
        "Apply log_softmax to the model's logits first.",
    )
    NOT_PROBABILITIES = Cause(
        "The loss clamps values to between 0 and 1 and takes their logarithm, so it expects probabilities. "
        "But {share:.0%} of them lie outside that range, where they get no gradient.",
        "Apply a softmax or a sigmoid first, or use a loss that takes logits.",
    )
    OUT_OF_REACH = Cause(
        "The predictions come out of {activation}, whose range does not hold the targets. Even the best of "
        "them would leave a squared error of {share:.0%} of the targets' variance.",
        "Remove that activation, or scale the targets into its range.",
        patience=3,
        at_end=2,
    )
    ABOVE_ZERO = 0.05  # A logarithm with an epsilon in it can be just above zero.
    MANY_OUTSIDE = 0.05
    # Noise on the targets, as in a denoiser that has no clean ones, leaves some out of reach.
    SOME_UNREACHABLE = 0.02
    MUCH_UNREACHABLE = 0.25

    def judge(self, seen: Observation, terms: Sequence[Term]) -> Reports:
        for term in terms:
            if term.loss == "nll_loss" and term.is_plain and term.predictions:
                if term.predictions.high > self.ABOVE_ZERO:
                    return [Report(self.NOT_LOGARITHMS, facts={"loss": term.loss, "given": "values above 0"})]
            elif term.loss == "kl_div" and term.total < 0.01 and term.activation in ("Softmax", "Addmm"):
                given = "probabilities" if term.activation == "Softmax" else "logits"
                return [Report(self.NOT_LOGARITHMS, facts={"loss": term.loss, "given": given})]
            elif term.loss == "clipped_log" and term.outside > self.MANY_OUTSIDE:
                return [Report(self.NOT_PROBABILITIES, facts={"share": term.outside})]
            elif term.loss == "regression" and term.is_plain and term.unreachable > self.SOME_UNREACHABLE:
                activation = _ACTIVATIONS.get(term.activation, term.activation.lower())
                severity = "warning" if term.unreachable > self.MUCH_UNREACHABLE else "note"
                facts = {"activation": activation, "share": term.unreachable}
                return [Report(self.OUT_OF_REACH, facts=facts, severity=severity)]
        return []


class SoftmaxDim(Rule):
    """The softmax before the loss does not run over the classes."""

    id = "softmax_dim"
    reads = "softmaxes"
    needs = "needs a softmax in the loss, outside of compiled code"
    settles_one_batch = True
    stops_at_warning = True
    ASTRAY = Cause(
        "A softmax before the loss runs over dimension {dim} of a tensor of shape {shape}, {where}.",
        "Give it the dimension of the classes.",
    )
    SINGLE = Cause(
        "A softmax before the loss runs over dimension {dim} of a tensor of shape {shape}. Over a single "
        "value it always gives 1, and passes no gradient.",
        "For one logit, use binary_cross_entropy_with_logits. Otherwise give it the dimension of the "
        "classes.",
        patience=3,
    )
    FAR_FROM_ONE = 0.1  # Above the rounding of bfloat16.

    def judge(self, seen: Observation, softmaxes: Sequence[Softmax]) -> Reports:
        terms = [term for term in seen.evidence.terms or () if term.loss == "nll_loss"]
        is_unnormalized = any(term.is_plain and term.total > self.FAR_FROM_ONE for term in terms)
        for shape, dim in softmaxes:
            facts = {"shape": shape, "dim": dim}
            if shape[dim] == 1 and prod(shape) > 1:
                severity = "warning" if len(softmaxes) == 1 or is_unnormalized else "note"
                return [Report(self.SINGLE, facts=facts, severity=severity)]
            # A contrastive loss normalizes a square both ways, and a ranking loss a column of scores.
            if dim == 0 and len(shape) > 1 and shape[0] not in (1, shape[1]) and prod(shape[1:]) > 1:
                if is_unnormalized or len(softmaxes) == 1:
                    where = "where the examples usually are, so that each depends on the rest of its batch"
                    severity = "warning" if is_unnormalized else "note"
                    return [Report(self.ASTRAY, facts=facts | {"where": where}, severity=severity)]
            elif is_unnormalized and set(softmaxes) == {(shape, dim)} and _all_log_softmax(terms):
                where = "and the probabilities that nll_loss gets do not add up to 1 over its classes"
                return [Report(self.ASTRAY, facts=facts | {"where": where})]
        return []


def _all_log_softmax(terms: Sequence[Term]) -> bool:
    return all(term.activation == "LogSoftmax" for term in terms)


class Targets(TermRule):
    """The targets are not what the loss needs."""

    id = "targets"
    MASKED = Cause(
        "No target of {what} counts: all are the ignored label{when_so}.",
        "Look at how the labels are masked, and whether a length limit cuts off the part that should count.",
        patience=3,
        at_end=2,
        ending="By step {step} some targets counted.",
    )
    OUT_OF_RANGE = Cause(
        "The targets of binary cross-entropy reach {side}, but must lie between 0 and 1. The loss then has "
        "no lower bound, and drives the predictions to the extremes.",
        "Scale masks and images to that range, and code two classes as 0 and 1.",
    )
    CONSTANT = Cause(
        "All targets of a batch have one and the same value{when_so}.",
        "Unless the loss makes its own targets or one class is very rare, see whether the data is shuffled, "
        "and whether a cast or a division loses the labels.",
        severity="note",
        patience=3,
        ending=WITHDRAWN,
        recovery=3,
    )
    WITH_GRADIENT = Cause(
        "Both sides of a regression loss carry gradient, so it also pulls the targets towards the "
        "predictions.",
        "If they come from a teacher, a target network or the next state's value, detach them.",
        severity="note",
    )
    SLACK = 0.25  # GANs are given noisy labels of up to 1.2.

    def judge(self, seen: Observation, terms: Sequence[Term]) -> Reports:
        reports = []
        facts = {"when_so": Words(", at each check from step {since} to step {step}", check="")}
        if all(term.is_masked for term in terms):
            severity = "note" if seen.total_norm > 0 else "warning"  # Another kind of term may be at work.
            what = "a term of the loss" if seen.total_norm > 0 else "the loss"
            reports.append(Report(self.MASKED, facts=facts | {"what": what}, severity=severity))
        if not self.setup.has_rivals and all(map(_has_constant_targets, terms)):
            reports.append(Report(self.CONSTANT, facts=facts))
        if any(term.has_target_gradient for term in terms):
            reports.append(Report(self.WITH_GRADIENT))
        for term in terms:
            if term.loss == "binary_cross_entropy" and term.is_plain and term.targets:
                is_above = term.targets.high > 1 + self.SLACK
                if is_above or term.targets.low < -self.SLACK:
                    side = "well above 1" if is_above else "well below 0"
                    return [*reports, Report(self.OUT_OF_RANGE, facts={"side": side})]
        return reports


def _has_constant_targets(term: Term) -> bool:
    return bool(term.targets and term.targets.is_constant and prod(term.targets.shape) >= _FEWEST_ROWS)


class Predictions(TermRule):
    """Long after the start, the predictions are still nothing like the targets."""

    id = "predictions"
    settles_one_batch = False
    ALL_ALIKE = Cause(
        "The model predicts nearly the same for every example of a batch, though their targets differ, at "
        "each check from step {since} to step {step}.",
        "Look for a learning rate that is too high, inputs that carry no signal, or a term of the loss that "
        "outweighs this one.",
        severity="note",
        patience=3,
        min_steps=50,
        ending=WITHDRAWN,
    )
    OFF_SCALE = Cause(
        "The targets are {factor:.2g} times the size of the predictions at step {step}, and have been far "
        "from it since step {since}.",
        "Scale the targets to a mean of about 0 and a spread of about 1.",
        severity="note",
        patience=3,
        min_steps=50,
        ending=WITHDRAWN,
    )
    LITTLE_VARIATION = 0.03
    FAR = 5
    USUAL_SIZES = (0.03, 20)

    def judge(self, seen: Observation, terms: Sequence[Term]) -> Reports:
        reports = {}
        for term in terms:
            made, wanted = term.predictions, term.targets
            if not (made and wanted and wanted.variation and made.rows >= _FEWEST_ROWS):
                continue
            is_regression = term.loss == "regression"
            unit = wanted.variation if is_regression else 1
            is_alike = made.variation < self.LITTLE_VARIATION * unit
            factor = wanted.rms / made.rms if made.rms else 1
            is_large = wanted.rms > self.USUAL_SIZES[1] and factor > self.FAR
            is_small = wanted.rms < self.USUAL_SIZES[0] and factor < 1 / self.FAR
            if is_regression and (is_large or is_small):
                reports["scale"] = Report(self.OFF_SCALE, facts={"factor": factor})
            elif is_alike and (is_regression or term.activation != "Sigmoid"):
                reports["alike"] = Report(self.ALL_ALIKE)
        return list(reports.values())
