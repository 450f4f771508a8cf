"""The parameters and modules of a model, under the names that the log gives them."""

import re
from dataclasses import dataclass, field

from torch import nn

from ..diagnosis.structure import reachable
from ..tensors.sharding import deepspeed_class

ROOT = "(model)"

# The attributes under which compile, FSDP, activation checkpointing and Fabric keep the real module.
WRAPPER_SEGMENTS = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_original_module"}
)
_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(eq=False)
class Named:
    """Something in a model, with every name that it goes by.

    Attributes:
        aliases: Its names without wrapper segments. The first is the one in the log.
        raw: Its names as torch gives them.
        holders: The modules that hold it directly.
    """

    aliases: list[str] = field(default_factory=list)
    raw: list[str] = field(default_factory=list)
    holders: list["NamedModule"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.aliases[0] or ROOT

    def ancestors(self) -> set["NamedModule"]:
        return set(reachable(self.holders, lambda module: module.holders))


@dataclass(eq=False, kw_only=True)
class NamedModule(Named):
    """A module. It is a leaf if it has no submodules."""

    module: nn.Module
    is_leaf: bool = True


@dataclass(eq=False, kw_only=True)
class NamedParameter(Named):
    """A parameter. `plain` has its names from before it was parametrized or pruned, for patterns."""

    tensor: nn.Parameter
    plain: list[str] = field(default_factory=list)


def walk(model: nn.Module) -> tuple[list[NamedParameter], list[NamedModule]]:
    """Each parameter and module once, in model order. Wrappers and parametrizations are seen through."""
    parameters: dict[int, NamedParameter] = {}
    modules: dict[int, NamedModule] = {}

    def visit(module: nn.Module, name: str, raw: str, holder: NamedModule | None) -> None:
        # The public way leaves out a child's second name.
        given = module._modules.items() if hasattr(module, "_modules") else module.named_children()
        children = [(key, child) for key, child in given if child is not None]
        for key, child in children:
            if _is_wrapped(module, key):
                visit(child, name, _dotted(raw, key), holder)
                return
        entry = modules.setdefault(id(module), NamedModule(module=module))
        _add_names(entry, name, raw, holder)
        owned = list(module.named_parameters(recurse=False, remove_duplicate=False))
        add_parameters(owned, entry, name, raw)
        for key, child in children:
            if key == "parametrizations" and nn.utils.parametrize.is_parametrized(module):
                add_parameters(list(child.named_parameters(key, remove_duplicate=False)), entry, name, raw)
            else:
                entry.is_leaf = False
                visit(child, _dotted(name, key), _dotted(raw, key), entry)

    def add_parameters(owned: list[tuple[str, nn.Parameter]], owner: NamedModule, at: str, raw: str) -> None:
        for key, tensor in owned:
            entry = parameters.setdefault(id(tensor), NamedParameter(tensor=tensor))
            _add_names(entry, _dotted(at, key), _dotted(raw, key), owner)
            plain = _plain_key(owner.module, key)
            if plain:
                entry.plain.append(_dotted(at, plain))

    visit(model, "", "", None)
    return list(parameters.values()), list(modules.values())


def _is_wrapped(parent: nn.Module, key: str) -> bool:
    if key == "module":
        return isinstance(parent, (*_PARALLEL_WRAPPERS, deepspeed_class()))
    return key in WRAPPER_SEGMENTS


def _add_names(entry: Named, name: str, raw: str, holder: NamedModule | None) -> None:
    entry.aliases.append(name)
    entry.raw.append(raw)
    if holder is not None:
        entry.holders.append(holder)


def _plain_key(module: nn.Module, key: str) -> str | None:
    match = re.fullmatch(r"parametrizations\.(\w+)\.original\d*", key)
    if match:
        return match[1]
    # Pruning and the older weight and spectral norms leave the computed tensor as a plain attribute.
    match = re.fullmatch(r"(\w+)_(orig|g|v)", key)
    return match[1] if match and match[1] in vars(module) else None


def _dotted(head: str, tail: str) -> str:
    return f"{head}.{tail}" if head else tail
