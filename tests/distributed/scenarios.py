"""What the ranks run: python -m torch.distributed.run ... -m tests.distributed.scenarios NAME...

Each scenario logs into a folder of its name. Several share one launch, since starting ranks is slow.
"""

import json
import os
import shutil
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gradlog import (
    GradientNoise,
    GradientRecorder,
    GradlogWarning,
    NonFiniteError,
    parameter_table,
    watch,
    watch_losses,
)
from lightning_gradlog.recording.session import Session
from lightning_gradlog.schema import KINDS
from lightning_gradlog.tensors import devices, kernels
from lightning_gradlog.tensors.sharding import own_part
from tests.recording.test_cost import Transfers
from tests.reference import in_windows, mse
from tests.training import At, Module, batches, exactly_scaled, fit, monitor, sgd, trainer

MESHES_RUN = torch.__version__ >= "2.13"  # In torch 2.6, FSDP2 does not run on a CPU.
SKIPPING_LAYOUTS = ("replicated", "unshared", "flat", "sharded")
LAYERS = ("fc1", "act", "fc2", "norm", "head")
DATA = [(x, y + 1) for x, y in batches(6, (8, 4, 4))]
LONG_DATA = batches(22, (8, 4, 4))  # For three checked steps.
EVERYTHING = {"track": KINDS, "every_n_steps": 2, "save_tensors": ["gain", "fc1", "norm"]}
EVERYTHING["stats"] = ("rms", "histogram", "cosine", "noise_scale")


class Net(nn.Module):
    """`head` shards unevenly, and `gain` leaves all ranks but one with an empty shard."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.tensor([1.5]))
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6)
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 3)

    def forward(self, x):
        for name in LAYERS:
            x = getattr(self, name)(x)
        return x * self.gain


def share(batch, rank=None, ranks=None):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if ranks is None else (rank, ranks)
    return [tensor.chunk(ranks)[rank] for tensor in batch]


def own_loss(net, batch):
    return mse(net, share(batch))


def two_groups(net):
    parameters = list(net.parameters())
    return torch.optim.SGD([{"params": parameters[:4], "lr": 0.3}, {"params": parameters[4:]}], 0.1)


def shard(net, mesh):
    for module in (net.fc1, net.fc2, net):
        fully_shard(module, mesh=mesh)


class Validated(Module):
    """A forward without a backward leaves sharded models in another state."""

    def validation_step(self, batch):
        self.loss(self.net, batch)


class Meshed(Validated):
    def configure_model(self):
        data, tensor = self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"]
        if tensor.size() > 1:
            plan = {
                "fc1": ColwiseParallel(),
                "fc2": RowwiseParallel(output_layouts=Shard(1)),
                "norm": SequenceParallel(),  # Its gradients are Partial.
                "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
            }
            parallelize_module(self.net, tensor, plan)
        if data.size() > 1:
            shard(self.net, data)
        self.loss = lambda net, batch: mse(net, share(batch, data.get_local_rank(), data.size()))


class CpuFSDP(FSDPStrategy):
    """The stock strategy refuses a CPU."""

    def _setup_model(self, model):
        options = {"sharding_strategy": self.sharding_strategy, "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(model, **options, **self.kwargs)


def on_ranks(module, *callbacks, strategy="ddp", data=DATA, nodes=1, **options):
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    options = {"use_distributed_sampler": False, "accumulate_grad_batches": 2} | options
    return fit(module, data, *callbacks, strategy=strategy, devices=local, num_nodes=nodes, **options)


def leave(name, value):
    Path(f"{name}.rank{dist.get_rank()}.json").write_text(json.dumps(value))


def ddp(name, **options):
    on_ranks(Validated(Net(), own_loss), monitor(dirpath=name, **EVERYTHING), **options)


def ddp_scaled(name):
    """Autocast would round each rank's share differently."""
    ddp(name, plugins=exactly_scaled())


def fsdp(name, sharding, **options):
    if sharding == "HYBRID_SHARD":
        options["device_mesh"] = init_device_mesh("cpu", (2, 2))
    strategy = CpuFSDP(sharding_strategy=sharding, auto_wrap_policy={nn.Linear}, **options)
    ddp(name, strategy=strategy, validation=DATA[:1])


def meshed(name, data, tensor):
    strategy = ModelParallelStrategy(data_parallel_size=data, tensor_parallel_size=tensor)
    on_ranks(Meshed(Net()), monitor(dirpath=name, **EVERYTHING), strategy=strategy, validation=DATA[:1])


def plain(name, wrapper, is_told=True):
    """Unless the recorder `is_told` of each step, the loop calls nothing of ours."""
    net = Net()
    model = nn.parallel.DistributedDataParallel(net) if wrapper == "ddp" else net
    if wrapper == "fsdp2":
        shard(net, init_device_mesh("cpu", (dist.get_world_size(),)))
    if wrapper == "fsdp":
        options = {"use_orig_params": True, "auto_wrap_policy": ModuleWrapPolicy({nn.Linear})}
        model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), **options)
    optimizer = sgd(model)
    options = {"optimizer": optimizer} if is_told else {}
    with GradientRecorder(model, dirpath=name, excel=False, **options, **EVERYTHING) as recorder:
        for window in in_windows(DATA, 2):
            optimizer.zero_grad()
            total = 0
            for batch in window:
                (loss := own_loss(model, batch) / 2).backward()
                total += loss.detach()
            if is_told:
                recorder.step(loss=total)
            optimizer.step()
    leave(name, parameter_table(model)["grad_rms"].tolist())


def joined(name):
    model = nn.parallel.DistributedDataParallel(Net())
    try:
        with GradientRecorder(model, dirpath=name, excel=False) as recorder, model.join():
            own_loss(model, DATA[0]).backward()
            recorder.step()
    except ValueError as error:
        leave(name, str(error))


class Lopsided(nn.Module):
    """Rank 1 alone uses `rare` and calls `watch`. Nobody uses `idle`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.common, self.rare, self.idle = nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(1, 1)

    def forward(self, x, rank):
        y = self.common(x)
        return watch("seen", self.rare(y)) if rank == 1 else y


def lopsided(name):
    def loss(net, batch):
        return mse(partial(net, rank=dist.get_rank()), share(batch))

    watcher = monitor(dirpath=name, track=("grad", "output", "output_grad"))
    on_ranks(Module(Lopsided(), loss), watcher, strategy=DDPStrategy(find_unused_parameters=True))


def poisoned():
    """From the third step on, the share of the last rank alone has a NaN."""
    data = [[tensor.clone() for tensor in batch] for batch in DATA]
    data[4][0][-1] = torch.nan
    return data


def nan(name, sharded, on_nonfinite):
    module = Meshed(Net()) if sharded else Module(Net(), own_loss)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else "ddp"
    watcher = monitor(dirpath=name, every_n_steps=50, track=KINDS, on_nonfinite=on_nonfinite)
    try:
        on_ranks(module, watcher, data=poisoned(), strategy=strategy)
        leave(name, "finished")
    except NonFiniteError:
        leave(name, "raised")


def skipping(name, layout):
    """Only the last rank meets the bad rows. Each leaves whether it ends as it does without their steps."""

    def train(data, *callbacks):
        def optimizer(net):
            return torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.1)

        module, strategy = Module(Net(), own_loss, optimizer), "ddp"
        if layout == "sharded":
            module = Meshed(Net(), optimizer=optimizer)
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        elif layout == "flat":
            strategy = CpuFSDP(auto_wrap_policy={nn.Linear})
        elif layout == "unshared":  # The ranks' gradients differ, and so would their verdicts.
            names = [f"net.{each}" for each, _ in module.net.named_parameters()]
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
            module.shared = nn.Parameter(torch.ones(()))
            module.loss = lambda net, batch: own_loss(net, batch) + module.shared
        else:
            module.net.act = nn.BatchNorm1d(4)
        on_ranks(module, *callbacks, data=data, strategy=strategy)
        state = module.trainer.optimizers[0].state.values()
        tensors = [*module.parameters(), *module.buffers(), *(t for each in state for t in each.values())]
        return [own_part(tensor).tolist() for tensor in tensors]

    data = [[tensor.clone() for tensor in batch] for batch in DATA * 3]
    data[3][0][-1], data[12][1][-1] = torch.nan, 9999
    watcher = monitor(dirpath=name, every_n_steps=4, on_nonfinite="skip", on_spike="skip")
    leave(name, train(data, watcher) == train(data[:2] + data[4:12] + data[14:]))


def planted():
    data = [(x, y) for batch in batches(20, (8, 4, 4)) for x, y in zip(*batch, strict=True)]
    data[150][1][0, 0] = 9999
    return data


def capturing(name, is_plain):
    """Each rank leaves whether it has trained as it does without `capture`."""

    def loss(net, batch):
        dist.all_reduce(torch.ones(1))  # As a loss does that looks at the whole batch.
        return mse(net, batch)

    def train(is_captured):
        net, options = Net(), {"dirpath": name, "capture": True, "excel": False}
        net.act = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1))
        sampler = torch.utils.data.DistributedSampler(planted(), seed=1)
        loader = torch.utils.data.DataLoader(planted(), 4, sampler=sampler)
        if is_plain:
            model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
            with GradientRecorder(model, **options) if is_captured else ExitStack():
                for batch in loader:
                    optimizer.zero_grad()
                    mse(model, batch).backward()
                    optimizer.step()
        else:
            module = Module(net, loss, lambda net: torch.optim.Adam(net.parameters()))
            callbacks = [monitor(every_n_steps=4, **options)] * is_captured
            trainer(*callbacks, strategy="ddp", devices=2, accumulate_grad_batches=2).fit(module, loader)
        return [tensor.tolist() for tensor in net.state_dict().values()]

    leave(name, train(True) == train(False))


def capturing_sharded(name):
    try:
        on_ranks(Module(Net(), own_loss), monitor(dirpath=name, capture=True), strategy=CpuFSDP())
    except ValueError as error:
        leave(name, str(error))


def unwritable(name):
    Path("file").touch()
    try:
        on_ranks(Module(Net(), own_loss), monitor(dirpath="file/log"))
    except OSError as error:
        leave(name, str(error))


def blocked_later(name):
    def block(trainer):
        if trainer.is_global_zero and Path(name).is_dir():
            shutil.rmtree(name)
            Path(name).touch()

    on_ranks(Module(Net(), own_loss), monitor(dirpath=name, name=name, **EVERYTHING), At(1, block))
    leave(name, "finished")


def faulty(name, place):
    """Rank 1 alone has a fault in our code, from its second step on."""

    def fail(*_, **__):
        raise KeyError("ours")

    module, watcher = Module(Net(), own_loss), monitor(dirpath=name, **EVERYTHING)
    with ExitStack() as patches, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def spoil(trainer):
            if place and trainer.global_rank == 1:
                patches.enter_context(patch(f"lightning_gradlog.{place}", fail))

        on_ranks(module, watcher, At(1, spoil), data=DATA * 2)
    told = [str(each.message) for each in caught if each.category is GradlogWarning]
    leave(name, {"weights": module.net.gain.tolist(), "warnings": told})


def flattened(name):
    try:
        fsdp(name, "FULL_SHARD", use_orig_params=False)
    except ValueError as error:
        leave(name, str(error))


def noise(name, target, sharded=False):
    net = nn.Linear(1, 20_000, bias=False)
    nn.init.zeros_(net.weight)

    class Noisy(Module):
        def configure_model(self):
            if sharded:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    module = Noisy(
        net, lambda n, _: 0 * n(torch.ones(1, 1)).sum(), lambda n: torch.optim.SGD(n.parameters(), 1)
    )
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else "ddp"
    on_ranks(module, GradientNoise(std=0.5, target=target), data=DATA[:2], strategy=strategy)
    leave(name, (net.weight.to_local() if sharded else net.weight).flatten().tolist())


EVENTS = (
    "start_batch",
    "before_backward",
    "after_backward",
    "before_step",
    "before_apply",
    "after_step",
    "end_batch",
)


class Collectives(TorchDispatchMode):
    """Counts the collectives and the reads in a session's methods by step, and finds the largest tensor."""

    def __init__(self):
        super().__init__()
        self.counts, self.reads, self.largest, self.step = Counter(), Counter(), 0, None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace and "wait" not in function.name():
            self.counts[self.step] += 1
            self.largest = max(
                [
                    self.largest,
                    *(t.numel() for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t)),
                ]
            )
        return function(*args, **kwargs or {})

    @contextmanager
    def watching(self):
        originals = {name: getattr(Session, name) for name in EVENTS}
        depth = []

        def counted(method):
            def run(session, *args, **kwargs):
                if depth:
                    return method(session, *args, **kwargs)
                self.step = session._schedule.step - (method.__name__ in ("before_apply", "after_step"))
                depth.append(1)
                with self, Transfers() as transfers:
                    result = method(session, *args, **kwargs)
                self.reads[self.step] += transfers.count
                depth.pop()
                return result

            return run

        for name, method in originals.items():
            setattr(Session, name, counted(method))
        yield self
        for name, method in originals.items():
            setattr(Session, name, method)


def traffic(name):
    found = {}
    for sharded in (False, True):
        for track in (("grad",), KINDS):
            for depth in (2, 20):
                net = nn.Sequential(
                    nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(depth)), nn.Linear(64, 3)
                )

                class Deep(Module):
                    def configure_model(self, sharded=sharded):
                        if sharded:
                            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

                strategy = (
                    ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else "ddp"
                )
                with Collectives().watching() as seen:
                    on_ranks(
                        Deep(net, own_loss),
                        monitor(dirpath=name, every_n_steps=2, track=track),
                        strategy=strategy,
                    )
                found[f"{sharded} {len(track)} {depth}"] = {
                    "guard": seen.counts[1],
                    "sample": seen.counts[2],
                    "largest": seen.largest,
                }
    leave(name, found)


def late(name):
    """FSDP2 as on CUDA, with a NaN on one rank in a step between samples."""
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    watcher = monitor(
        exclude="norm", dirpath=name, every_n_steps=3, track=KINDS[:3], stats=("rms", "histogram")
    )
    options = {"data": poisoned(), "strategy": strategy, "accumulate_grad_batches": 1}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(devices, is_host=lambda _: False, is_cuda=lambda _: True))
        stack.enter_context(patch.object(kernels, "WANTED", "torch"))
        seen = stack.enter_context(Collectives().watching())
        on_ranks(Meshed(Net()), watcher, **options)
    leave(name, [[seen.counts[step], seen.reads[step]] for step in range(6)])


def terms(net, batch):
    return {"fit": mse(net, batch), "size": 0.3 * net(batch[0]).abs().mean()}


def rivals(name, sharded=False):
    """With clipping and a pattern. Rank 1 alone watches a third term."""

    def loss(net, batch):
        watch_losses(**(parts := terms(net, share(batch))))
        if dist.get_rank() == 1:
            watch_losses(lonely=net.gain.sum())
        return sum(parts.values())

    class Rivals(Module):
        def configure_model(self):
            if sharded:
                shard(self.net, self.device_mesh["data_parallel"])

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else "ddp"
    watcher = monitor(exclude="norm", dirpath=name, every_n_steps=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_ranks(Rivals(Net(), loss), watcher, strategy=strategy, gradient_clip_val=0.5)
    leave(name, [str(each.message) for each in caught if each.category.__name__ == "GradlogWarning"])


def drifting(name, tensor=1):
    """From step 1 on, one rank has another `gain`."""

    def nudge(trainer):
        trainer.lightning_module.net.gain.data.add_(1e-5 * (trainer.global_rank == 1))

    class Parallel(Module):
        def configure_model(self):
            if tensor > 1:
                parallelize_module(
                    self.net,
                    self.device_mesh["tensor_parallel"],
                    {"fc1": ColwiseParallel(output_layouts=Replicate())},
                )

    strategy = (
        ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=tensor) if tensor > 1 else "ddp"
    )
    on_ranks(Parallel(Net(), mse), monitor(dirpath=name, every_n_steps=2), At(1, nudge), strategy=strategy)


def same_data(name):
    """Both ranks get every batch. They use all of it, or their share, or they do get their own."""
    on_ranks(Module(Net(), mse), monitor(dirpath=f"{name}/whole"), data=LONG_DATA)
    on_ranks(Module(Net(), own_loss), monitor(dirpath=f"{name}/share"), data=LONG_DATA)
    on_ranks(Module(Net(), mse), monitor(dirpath=f"{name}/own"), data=list(map(share, LONG_DATA)))


class Routed(Net):
    """Of three experts, the first is never used, and the last only between samples."""

    def __init__(self):
        super().__init__()
        self.experts, self.calls = nn.Parameter(torch.randn(3, 4, 4)), 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x @ self.experts[2 if self.calls % 10 == 5 else 1])


def largest(tensor):
    return tensor.max()


SPLITS = {
    "experts": (0, 3),
    "fc1.weight": (0, 4),
    "fc2.weight": (1, 4),
    "head.weight": (1, 3),
    "norm.bias": (0, 6),
}
SPLITTING = {"split": {name: how for name, how in SPLITS.items() if name != "experts"}, "every_n_steps": 10}
SPLITTING |= {"track": KINDS[:3], "stats": ("rms", "mean", "max", largest), "save_tensors": ()}
ROUTED = {"data": (DATA * 4)[:21], "accumulate_grad_batches": 1}


def parts(name, layout):
    module, strategy = Module(Routed(), own_loss), "ddp"
    if layout == "flat":
        strategy = CpuFSDP(sharding_strategy="FULL_SHARD", auto_wrap_policy={nn.Linear})
    elif layout:
        module = Meshed(Routed())
        strategy = ModelParallelStrategy(data_parallel_size=layout[0], tensor_parallel_size=layout[1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_ranks(module, monitor(dirpath=name, **SPLITTING), strategy=strategy, **ROUTED)
    leave(name, [str(each.message) for each in caught if each.category is GradlogWarning])


def dying(name):
    ddp_options = {"dirpath": name, "every_n_steps": 1}
    on_ranks(
        Module(Net(), own_loss), monitor(**ddp_options), At(2, lambda trainer: 1 / (1 - trainer.global_rank))
    )


def two_nodes(name):
    """Each node has a working folder of its own. Only the checkpoint is in a shared one."""
    watch = EVERYTHING | {"ignore": "same_data"}  # Each rank gets the whole batch, and takes its share.
    saver = ModelCheckpoint("../checkpoints", "{step}", save_top_k=-1)
    options = {"nodes": 2, "enable_checkpointing": True}
    on_ranks(Module(Net(), own_loss), monitor(**watch), saver, max_epochs=2, max_steps=5, **options)
    on_ranks(
        Module(Net(), own_loss),
        monitor(**watch),
        ckpt_path="../checkpoints/step=3.ckpt",
        max_epochs=2,
        nodes=2,
    )


SCENARIOS = {
    "ddp": ddp,
    "ddp_scaled": ddp_scaled,
    "fsdp_full_shard": partial(fsdp, sharding="FULL_SHARD"),
    "fsdp_shard_grad_op": partial(fsdp, sharding="SHARD_GRAD_OP"),
    "fsdp_no_shard": partial(fsdp, sharding="NO_SHARD"),
    "fsdp_hybrid": partial(fsdp, sharding="HYBRID_SHARD"),
    "fsdp2": partial(meshed, data=2, tensor=1),
    "fsdp2_on_4": partial(meshed, data=4, tensor=1),
    "tensor_parallel": partial(meshed, data=1, tensor=2),
    "fsdp2_and_tensor_parallel": partial(meshed, data=2, tensor=2),
    "plain_ddp": partial(plain, wrapper="ddp"),
    "plain_fsdp2": partial(plain, wrapper="fsdp2"),
    "plain_ddp_by_itself": partial(plain, wrapper="ddp", is_told=False),
    "plain_fsdp_by_itself": partial(plain, wrapper="fsdp", is_told=False),
    "plain_fsdp2_by_itself": partial(plain, wrapper="fsdp2", is_told=False),
    "parts_ddp": partial(parts, layout=None),
    "parts_fsdp": partial(parts, layout="flat"),
    "parts_fsdp2": partial(parts, layout=(2, 1)),
    "parts_tensor_parallel": partial(parts, layout=(1, 2)),
    "parts_fsdp2_and_tensor_parallel": partial(parts, layout=(2, 2)),
    "late_sharded": late,
    "fault_in_nothing": partial(faulty, place=None),
    "fault_in_measuring": partial(faulty, place="recording.measurer.Reading"),
    "fault_in_judging": partial(faulty, place="recording.step_table.StepTable._applied_norm"),
    "fault_in_updates": partial(faulty, place="signals.parameters._WeightCopy.changes"),
    **{f"skipping_{layout}": partial(skipping, layout=layout) for layout in SKIPPING_LAYOUTS},
    "same_data": same_data,
    "capturing": partial(capturing, is_plain=False),
    "capturing_plain": partial(capturing, is_plain=True),
    "capturing_sharded": capturing_sharded,
    "rivals": rivals,
    "rivals_sharded": partial(rivals, sharded=True),
    "drifting": drifting,
    "drifting_tensor_parallel": partial(drifting, tensor=2),
    "noise_grad": partial(noise, target="grad"),
    "noise_output_grad": partial(noise, target="output_grad"),
    "noise_sharded": partial(noise, target="grad", sharded=True),
    **{
        f"nan_{layout}_{action}": partial(nan, sharded=layout == "sharded", on_nonfinite=action)
        for layout in ("replicated", "sharded")
        for action in ("warn", "raise")
    },
    **{
        f.__name__: f
        for f in (joined, lopsided, unwritable, blocked_later, flattened, traffic, dying, two_nodes)
    },
}


def needs_mesh(name):
    return any(word in name for word in ("fsdp2", "tensor_parallel", "sharded", "hybrid", "traffic"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    for scenario in sys.argv[1:]:
        if MESHES_RUN or not needs_mesh(scenario):
            SCENARIOS[scenario](scenario)
