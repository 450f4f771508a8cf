"""Where DeepSpeed's ZeRO keeps this rank's part of each weight and gradient."""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .sharding import FlatShard, Spread, deepspeed_class


def partitions_of(model: nn.Module) -> "Partitions | None":
    """None unless the model is a DeepSpeed engine."""
    if not isinstance(model, deepspeed_class()):
        if deepspeed_class() and any(hasattr(each, "ds_id") for each in model.parameters()):
            raise ValueError(
                "DeepSpeed's ZeRO 3 has split these parameters, and only its engine knows where they are. "
                "Use a GradientMonitor with Lightning's DeepSpeedStrategy."
            )
        return None
    engine: Any = model
    obstacle = _obstacle(engine)
    if obstacle:
        raise ValueError(
            f"Gradients cannot be logged under DeepSpeed {obstacle}. Use ZeRO stage 1, 2 or 3 without that, "
            "or remove the callback."
        )
    return _Stage3(engine) if engine.zero_optimization_stage() == 3 else _Stage1Or2(engine)


def _obstacle(engine: Any) -> str | None:
    optimizer, kind = engine.optimizer, type(engine.optimizer).__name__
    inner = type(engine.basic_optimizer).__name__
    offloads = "cpu_offload", "offload_optimizer", "offload_param"
    obstacles = {
        "without ZeRO, for which 'ddp' is the same": not engine.zero_optimization_stage(),
        "with offloading, as they may still be on their way to the host": any(
            getattr(optimizer, name, False) for name in offloads
        ),
        "with `round_robin_gradients`, under which it mixes up the layers' places": getattr(
            optimizer, "round_robin_gradients", False
        ),
        "with `grad_accum_dtype` in float32 at stage 1, though they can at stage 2": kind == "BF16_Optimizer",
        f"with its {kind}": kind not in ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"),
        "with Muon, which puts updates in their place": "muon" in inner.lower(),
        "with expert, tensor, sequence or pipeline parallelism": (
            engine.has_moe_layers or engine.dp_world_size != dist.get_world_size()
        ),
        "with `torch_autocast` in float16": getattr(optimizer, "torch_autocast_gradscaler", None),
        "with `managed_gradient_accumulation` off, under which they are averaged only within its step": (
            not engine.config.get("managed_gradient_accumulation", True)
        ),
        "with DeepCompile": engine.config.get("compile", {}).get("deepcompile"),
    }
    return next((words for words, is_so in obstacles.items() if is_so), None)


class Partitions:
    """The parameters of an engine. Weights are the optimizer's own, in float32, and parts may be empty.

    Attributes:
        groups: The parameters of each of the optimizer's groups, which itself holds only flat buffers.
        shards: By the `id` of each parameter that is split.
    """

    groups: list[list[Tensor]]
    shards: dict[int, FlatShard]

    def __init__(self, engine: Any) -> None:
        self._optimizer = engine.optimizer
        self._spread = Spread(dist.get_world_size(), dist.get_rank())

    def weight(self, parameter: Tensor) -> Tensor:
        raise NotImplementedError

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """From the last backward of a step until the step. One that no optimizer holds is not averaged."""
        raise NotImplementedError


class _Stage1Or2(Partitions):
    """Each group is laid end to end and cut in equal parts, so most parameters lie on one rank."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.groups = self._optimizer.bit16_groups
        self.shards, self._mappings = {}, {}
        for each in chain(*self.groups):
            mapping, _ = self._mappings[id(each)] = _mapping(each)
            start = mapping.lp_fragment_address.start if mapping else 0
            self.shards[id(each)] = FlatShard(each.shape, self._spread, zero_start=start)

    def weight(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self.shards:
            return parameter
        mapping, _ = self._mappings[id(parameter)]
        return mapping.hp_fragment.detach() if mapping else parameter.new_empty(0, dtype=torch.float32)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        if id(parameter) not in self.shards:
            return parameter.grad
        mapping, place = self._mappings[id(parameter)]
        if mapping is None:
            return parameter.new_empty(0)
        averaged = self._optimizer.averaged_gradients.get(mapping.param_group_index)
        return None if averaged is None else averaged[place].reshape(-1)


def _mapping(parameter: Any) -> tuple[Any, int]:
    """Where its part lies, if this rank has one, and its place among the averaged gradients."""
    mapping = parameter._hp_mapping
    return mapping, parameter._index_in_param_group if mapping else -1


class _Stage3(Partitions):
    """Each parameter is padded and cut in equal parts."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.groups = [[] for _ in self._optimizer.param_groups]
        self.shards = {}
        for each in engine.module.parameters():
            start = self._spread.number * each.partition_numel()
            self.shards[id(each)] = FlatShard(each.ds_shape, self._spread, zero_start=start)
        self._places: dict[int, tuple[int, int, int]] = {}  # The subgroup, the place in it and the offset.
        for number, members in enumerate(self._optimizer.fp16_groups):
            self.groups[self._optimizer.sub_group_to_group_id[number]] += members
            offset = 0
            for place, each in enumerate(members):
                self._places[id(each)] = number, place, offset
                offset += each.partition_numel()

    def weight(self, parameter: Any) -> Tensor:
        if id(parameter) not in self._places:
            return self._unpadded(parameter, parameter.ds_tensor)
        number, _, offset = self._places[id(parameter)]
        return self._unpadded(
            parameter, self._optimizer.fp32_partitioned_groups_flat[number].detach()[offset:]
        )

    def gradient(self, parameter: Any) -> Tensor | None:
        if id(parameter) not in self._places:
            start = self._spread.number * parameter.partition_numel()
            own = parameter.grad
            return None if own is None else self._unpadded(parameter, own.reshape(-1)[start:])
        number, place, _ = self._places[id(parameter)]
        averaged = self._optimizer.averaged_gradients.get(number)
        return None if averaged is None else self._unpadded(parameter, averaged[place])

    def _unpadded(self, parameter: Any, values: Tensor) -> Tensor:
        size = parameter.partition_numel()
        return values[: max(0, min(size, parameter.ds_numel - self._spread.number * size))]


class EngineScaler:
    """An engine's loss scale, in the form of a `GradScaler`. Gradients stay scaled until its step."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def is_enabled(self) -> bool:
        return bool(self._engine.fp16_enabled())

    def scale(self, tensor: Tensor) -> Tensor:
        return tensor * float(self._engine.optimizer.loss_scale)
