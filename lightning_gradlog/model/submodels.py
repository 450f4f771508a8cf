"""The parts of a model, as a person would name them."""

from collections import Counter
from collections.abc import Sequence

from ..globs import common_prefix
from .names import ROOT, NamedModule

# A part with such a name says nothing, if it is most of the model.
_WRAPPERS = {"base_model", "model", "module", "net", "network", "transformer"}


def submodels(names: Sequence[str], modules: Sequence[NamedModule]) -> list[str]:
    """For each parameter, its part at the first level where the model branches, past any mere wrapper."""
    # Hugging Face models name the attribute that holds all but their head.
    own = (getattr(type(entry.module), "base_model_prefix", None) for entry in modules)
    wrappers = _WRAPPERS.union(name for name in own if isinstance(name, str))
    prefixes = [common_prefix(names)]
    while True:
        inside = [name.removeprefix(prefixes[-1]) for name in names if name.startswith(prefixes[-1])]
        sizes = Counter(name.partition(".")[0] for name in inside if "." in name)
        [(head, count)] = sizes.most_common(1) or [("", 0)]
        if head not in wrappers or 2 * count <= len(names):
            break
        prefixes.append(common_prefix(name for name in names if name.startswith(f"{prefixes[-1]}{head}.")))

    def part(name: str) -> str:
        prefix = next(prefix for prefix in reversed(prefixes) if name.startswith(prefix))
        head, dot, _ = name.removeprefix(prefix).partition(".")
        return prefix + head if dot else prefix[:-1] or ROOT

    return [part(name) for name in names]
