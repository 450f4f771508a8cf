"""Rules for losses over sequences of tokens."""

from collections.abc import Sequence

from ..evidence import Observation
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..summaries import Term
from ..words import Words

_SHIFTS_ITSELF = (
    "A causal language model from Hugging Face shifts the labels itself, and wants them unshifted."
)


class TokenRule(Rule):
    """A rule that compares the targets with the tokens that went in."""

    reads = "terms"
    needs = (
        "needs a cross-entropy over sequences, with their embedding in the graph or input_ids in the batch"
    )
    settles_one_batch = True


class LabelShift(TokenRule):
    """The target at each position is one of the input tokens, but not the next."""

    id = "label_shift"
    stops_at_warning = True
    COPIED = Cause(
        "The target at each position is the input token {where}, so the model can copy it and learns nothing "
        "about what comes next.",
        "Shift them, so that the target is the input token one position later.",
        patience=3,  # A denoiser may get one batch without noise.
        at_end=2,
    )
    SKIPPED = Cause(
        "The target at each position is the input token {offset} positions later, and not the next one, so "
        "the labels seem to be shifted twice.",
        f"Shift them only once. {_SHIFTS_ITSELF}",
    )

    def judge(self, seen: Observation, terms: Sequence[Term]) -> Reports:
        found = [term.tokens for term in terms if term.tokens]
        offsets = {tokens.offset for tokens in found} - {None}
        if 1 in offsets or len(offsets) > 1:  # Several heads may each look further ahead.
            return []
        for tokens in found:
            if tokens.offset is not None and tokens.offset > 1:
                return [Report(self.SKIPPED, facts={"offset": tokens.offset})]
            if tokens.offset is not None:
                facts = {"where": "before it" if tokens.offset else "at that position"}
                if tokens.is_direct:
                    return [Report(self.COPIED, facts=facts)]
                remark = "That is fine if the model shifts, masks or compresses the batch's tokens itself."
                return [Report(self.COPIED, facts=facts, remarks=[remark], severity="note")]
        return [] if found else None


class EndToken(TokenRule):
    """A language model is never taught to end a text."""

    id = "end_token"
    needs = "needs a language model whose config has an eos_token_id"
    MASKED = Cause(
        "The end-of-text token is in the inputs, but its label is masked{when_so}. So the model never learns "
        "to stop.",
        "If it is also the padding token, mask the labels by the attention mask, or pad with another token.",
        patience=3,
        at_end=2,
        ending="By step {step} it was a target.",
    )
    MISSING = Cause(
        "Texts end, but the end-of-text token is never a target{when_so}. So the model does not learn to "
        "stop.",
        "If it should, append that token to each text, and keep its label.",
        severity="note",
        patience=3,
        ending=WITHDRAWN,
    )

    has_been_target: bool = False

    def judge(self, seen: Observation, terms: Sequence[Term]) -> Reports:
        found = [term.tokens for term in terms if term.tokens]
        found = [tokens for tokens in found if tokens.offset == 1 and tokens.ends is not None]
        self.has_been_target |= any(tokens.ends for tokens in found)
        if self.has_been_target:
            return []
        facts = {"when_so": Words(" at the checks from step {since} to step {step}", check="")}
        if any(tokens.masked_ends for tokens in found):
            return [Report(self.MASKED, facts=facts)]
        return [Report(self.MISSING, facts=facts)] if any(tokens.stops for tokens in found) else None


class Padding(TokenRule):
    """The loss counts the padding."""

    id = "padding"
    COUNTED = Cause(
        "{share:.0%} of the targets that the loss counts stand where the input is padding. They are easy, so "
        "the loss looks better than it is, and the real ones weigh less.",
        "Set their labels to the loss's ignore_index, which is -100 by default.",
        patience=3,
        at_end=2,
    )
    SOME = 0.1
    MOST = 0.5

    def judge(self, seen: Observation, terms: Sequence[Term]) -> Reports:
        shares = [term.tokens.padding for term in terms if term.tokens and term.is_plain]
        if not shares:
            return None
        share = sum(shares) / len(shares)
        severity = "warning" if share > self.MOST else "note"
        return [Report(self.COUNTED, facts={"share": share}, severity=severity)] if share > self.SOME else []
