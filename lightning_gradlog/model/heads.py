"""Where the attention heads lie in a parameter, going by the names and attributes that libraries use."""

import re
from collections.abc import Sequence
from itertools import product

from torch import nn

from ..tensors.splitting import Split
from .names import NamedModule, NamedParameter

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
_HEAD_SIZE = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "dim_head", "d_head")
_ATTENTION = re.compile(r"att(n|ention)", re.IGNORECASE)
_PROJECTION = re.compile(r"(?:to_|w_?|linear_|fc_)?(\w+?)(?:_proj|_lin|_net|_projection)?(?:_weight|_bias)?")
_ROLES = {
    **dict.fromkeys(["q", "query", "q_b", "q_attn", "kv_b"], "query"),
    **dict.fromkeys(["k", "v", "key", "value"], "key"),
    **dict.fromkeys(["kv", "key_value"], "key and value"),
    **dict.fromkeys(["qkv", "in", "c_attn", "query_key_value"], "all three"),
    **dict.fromkeys(["o", "out", "c", "proj", "projection", "dense"], "output"),
}


def heads_of(parameter: NamedParameter, shape: Sequence[int]) -> Split | None:
    """None if it has no heads, as a norm or an output's bias has not, or if nothing tells where they are."""
    holder, path = parameter.holders[0], [parameter.name.rpartition(".")[2]]
    layer = holder.module
    while not _is_attention(holder):
        if not holder.holders:
            return None
        path.append(holder.name.rpartition(".")[2])
        holder = holder.holders[0]
    role = _role(path)
    if role is None:
        return None
    dim = _dim(role, path, layer, len(shape))
    if dim is None:
        return None
    number = _number(holder.module, role, shape[dim])
    if not number or shape[dim] % number:
        return None
    return Split(dim, number, "parts" if role in ("key and value", "all three") else "heads")


def _is_attention(entry: NamedModule) -> bool:
    """A block, or a whole model, may know the number of heads too, but it has more inside."""
    if _ATTENTION.search(type(entry.module).__name__):
        return True
    if _attribute([entry.module], _HEADS) is None:
        return False
    return not any(_ATTENTION.search(type(inner).__name__) for inner in entry.module.modules())


def _role(path: Sequence[str]) -> str | None:
    for segment in path:
        match = _PROJECTION.fullmatch(segment.lower())
        if match and match[1] in _ROLES:
            return _ROLES[match[1]]
    return None


def _dim(role: str, path: Sequence[str], layer: nn.Module, dims: int) -> int | None:
    """Heads are the outputs of a query, key or value projection, and the inputs of an output projection."""
    is_output = role == "output"
    if ("lora_B" if is_output else "lora_A") in path:
        return None
    if dims < 2:
        return 0 if dims and not is_output and path[0].endswith("bias") else None
    is_transposed = type(layer).__name__ == "Conv1D"  # Hugging Face's, as in GPT-2.
    return int(is_output != is_transposed)


def _number(attention: nn.Module, role: str, width: int) -> int | None:
    """BERT keeps its sizes in a child of the module that holds its output projection."""
    sources = [attention, *attention.children(), getattr(attention, "config", None)]
    heads, key_heads, size = (_attribute(sources, names) for names in (_HEADS, _KEY_HEADS, _HEAD_SIZE))
    if size and not hasattr(attention, "v_head_dim"):  # With that, heads have several sizes.
        has_gates = role == "query" and heads is not None and width == 2 * heads * size
        if width % size == 0:
            return heads if has_gates else width // size
    if not heads:
        return None
    key_heads = key_heads or heads
    numbers = {"key": key_heads, "key and value": 2 * key_heads, "all three": heads + 2 * key_heads}
    return numbers.get(role, heads)


def _attribute(sources: Sequence[object], names: Sequence[str]) -> int | None:
    for source, name in product(sources, names):
        value = getattr(source, name, None)
        if type(value) is int and value > 0:
            return value
    return None
