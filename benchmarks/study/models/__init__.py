"""The models of the study, and their split into a set to tune the rules on and a set to test them on."""

from .architectures import ARCHITECTURES
from .base import Model
from .libraries import STOCK_MODELS
from .pretrained import FINE_TUNES

__all__ = ["MODELS", "SETS", "Model"]

# The first rules were already known to fail on these, so they cannot be held out.
KNOWN = {f"transformers/{name}" for name in ("bert", "llama", "mixtral", "roberta")}


def held_out():
    """A third of the architectures, at even distances in the alphabet. Adding one changes the split."""
    names, count = sorted({model.name for model in ARCHITECTURES} - KNOWN), len(ARCHITECTURES) // 3
    return [names[place * len(names) // count] for place in range(count)]


MODELS = {model.name: model for model in (*ARCHITECTURES, *STOCK_MODELS, *FINE_TUNES)}
SETS = {
    "tuning": [model for name, model in MODELS.items() if name not in held_out()],
    "held-out": [MODELS[name] for name in held_out()],
}
