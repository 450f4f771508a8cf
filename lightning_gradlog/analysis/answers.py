"""Answers to the questions of someone who tunes a run, each as a label and a sentence or two.

They give figures and their usual reading. Unlike findings, they are no verdict.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ..notices import counted
from ..storage.tally import Tally
from .curves import Curve
from .histograms import FORMATS, Magnitudes
from .roles import RoleTable

Answer = tuple[str, str]

_MOST_PAIRS = 3
# A median cosine this far from zero is more than noise. Fewer samples than this get no reading.
_CLEAR_COSINE, _FEWEST_SAMPLES = 0.3, 3


def about_roles(table: RoleTable) -> Iterator[Answer]:
    sentences = []
    has_zeros = {gap.subject for gap in table.gaps if gap.factor == np.inf}
    for subject, below, factor in table.gaps:
        names = ", ".join(below[:6]) + f" and {len(below) - 6} more" * (len(below) > 6)
        verb = "is" if len(below) == 1 else "are"
        others = "any other role that is not zero" if subject in has_zeros else "any other role"
        size = "zero or missing" if factor == np.inf else f"{_rounded(factor)} times below {others}"
        sentences.append(f"In {subject.lower()} RMS, {names} {verb} {size}.")
    if sentences:
        yield "Weakest", " ".join(sentences)


def about_steps(tallies: Sequence[Tally]) -> Iterator[Answer]:
    for optimizer, tally in enumerate(tallies):
        if not tally.norms.count:
            continue
        whose, clipped = f"Optimizer {optimizer}: " * (len(tallies) > 1), tally.factors.count
        sizes = f"The median total norm is {_rounded(tally.norms.quantile(0.5))}"
        sizes += f", and 90% are at most {_rounded(tally.norms.quantile(0.9))}" * (tally.norms.count >= 10)
        if clipped or tally.clip_value:
            steps = counted(
                tally.compared,
                "step" if tally.compared >= tally.norms.count > tally.steps / 2 else "measured step",
            )
            text = f"{clipped:,} of {steps} ({clipped / max(tally.compared, 1):.0%}) were clipped"
            text += f" to {tally.clip_value:.3g}" if tally.clip_value else ""
            text += f" since step {tally.compared_since:,}" if tally.compared_since else ""
            if clipped:
                typical, most = _rounded(tally.factors.quantile(0.5)), _rounded(tally.factors.largest)
                text += f", typically by a factor of {typical} and at most {most}"
            yield "Clipping", f"{whose}{text}. {sizes}."
            sizes = ""
        measured = f" of the {tally.norms.count:,} measured" * (tally.norms.count <= tally.steps / 2)
        largest = f"The largest{measured}, {tally.norms.largest:.3g}, came at {tally.peak}."
        yield "Total norm", whose + (f"{sizes}. {largest}" if sizes else largest)


def about_cosine(curve: Curve) -> Iterator[Answer]:
    for label, _, values in curve.lines:
        late = values[len(values) // 2 :]
        cosine = round(float(np.median(late)), 2) + 0.0
        reading = (
            "That is too few to judge."
            if len(late) < _FEWEST_SAMPLES
            else "Each step partly undoes the last: the learning rate may be too high."
            if cosine < -_CLEAR_COSINE
            else "Steps keep their direction, so they do not oscillate."
            if cosine > _CLEAR_COSINE
            else "No oscillation shows above the noise of the batches."
        )
        text = (
            f"The cosine with the step before is {cosine:.2f} (median of the last "
            f"{counted(len(late), 'sample')})."
        )
        yield "Oscillation", f"{_whose(curve, label)}{text} {reading}"


def about_noise_scale(curve: Curve, recent_step: int) -> Iterator[Answer]:
    """A last value from before `recent_step` is out of date."""
    for label, steps, values in curve.lines:
        reading = (
            "Later samples gave no value, as when noise hides the true gradient."
            if steps[-1] < recent_step
            else "It rests on too few samples to judge."
            if len(values) < _FEWEST_SAMPLES
            else "Noise dominates each step, so a larger batch would pay."
            if values[-1] > 3
            else "A larger batch would gain little."
            if values[-1] < 1 / 3
            else "The batch is near the size at which a larger one stops paying."
        )
        text = (
            f"The noise scale is {_rounded(values[-1])} times the batch (a running mean, at step "
            f"{steps[-1]:,})."
        )
        yield "Batch size", f"{_whose(curve, label)}{text} {reading}"


def about_losses(losses: pd.DataFrame) -> Iterator[Answer]:
    """The pairs that disagree most."""
    pairs = list(losses[np.isfinite(losses["cosine"])].groupby(["a", "b"], sort=False))
    for (a, b), pair in sorted(pairs, key=lambda entry: entry[1]["cosine"].median())[:_MOST_PAIRS]:
        ratio, cosine = (pair["norm_a"] / pair["norm_b"]).median(), pair["cosine"].median()
        larger, smaller = (a, b) if ratio >= 1 else (b, a)
        reading = (
            "fight"
            if cosine < -_CLEAR_COSINE
            else "agree"
            if cosine > _CLEAR_COSINE
            else "are mostly independent"
        )
        yield (
            "Losses",
            (
                f"The gradient of {larger!r} is {_rounded(max(ratio, 1 / ratio))} times that of "
                f"{smaller!r}. They {reading}: their median cosine is {cosine:.2f}, and it is negative in "
                f"{(pair['cosine'] < 0).sum():,} of {counted(len(pair), 'sample')}."
            ),
        )


def about_underflow(magnitudes: Magnitudes) -> Iterator[Answer]:
    table = magnitudes.underflow().dropna()
    shares = ", ".join(
        f"{name} {_percent(np.average(table[name], weights=table['values']))}" for name in FORMATS
    )
    yield (
        "Underflow",
        f"Of the nonzero {magnitudes.kind} values, unscaled, these formats would lose: {shares}.",
    )


def _whose(curve: Curve, label: str) -> str:
    return f"{label.capitalize()}: " * (len(curve.lines) > 1)


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _rounded(value: float | None) -> str:
    """Two digits, without an exponent where a person would write none."""
    rounded = float(f"{value or 0:.2g}")
    return f"{rounded:,.0f}" if 100 <= rounded < 1e6 else f"{rounded:.2g}"
