"""Experts, heads and other parts of a tensor, against a float64 calculation on slices."""

import copy
import pickle
from itertools import pairwise
from math import prod

import pytest
import torch
import transformers
from hypothesis import given, strategies as st
from torch import nn

from lightning_gradlog import GradientMonitor, GradientRecorder, GradlogWarning, read
from lightning_gradlog.model.inventory import Inventory
from lightning_gradlog.model.splits import find_splits
from lightning_gradlog.schema import STATS
from lightning_gradlog.tensors import moments
from lightning_gradlog.tensors.splitting import Split, measure_slabs, slabs_of_flat
from tests.reference import assert_parts, assert_rows, in_windows, plain_loop, singly, statistics
from tests.training import At, Module, batches, exactly_scaled, fit, mlp, monitor

SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 6, "vocab_size": 11}
SMALL |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 6}
IDS = torch.randint(1, 11, (2, 2, 5), generator=torch.Generator().manual_seed(0))
SPLIT = {"fc1": 0, "fc2.weight": (1, 7)}


def language_model(kind, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **options)
    ).eval()


def language_loss(net, ids):
    return net(ids).logits.square().mean()


def splits_in(net, wanted):
    inventory = Inventory(net, [])
    splits, _ = find_splits(inventory, range(len(inventory.names)), wanted)
    return {inventory.names[index]: tuple(split) for index, split in splits.items()}


@pytest.mark.parametrize("stats", [STATS, ("rms", "histogram")])
def test_each_part_has_its_true_statistics_and_the_whole_keeps_its_own(kernel, stats):
    data, kinds = batches(4), ("grad", "weight", "update")
    watcher = monitor(split=SPLIT, track=kinds, stats=stats)
    run = fit(Module(), data, watcher, accumulate_grad_batches=2, plugins=exactly_scaled())
    expected = plain_loop(mlp(), in_windows(data, 2))
    for kind in kinds:
        assert_rows(run.frame, expected[kind], kind)
        for name, dim in [("fc1.weight", 0), ("fc1.bias", 0), ("fc2.weight", 1)]:
            assert_parts(run, expected[kind], f"net.{name}", dim, 7, kind, set(stats) & set(STATS), rel=2e-5)
    if "histogram" in stats:
        assert run.histogram("net.fc1.weight")["count"].sum() == 28


@given(st.data())
def test_shards_that_cut_through_parts_add_up_to_them(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    dim = data.draw(st.integers(0, len(shape) - 1))
    split = Split(dim, data.draw(st.sampled_from([n for n in range(1, 7) if shape[dim] % n == 0])), "parts")
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, prod(shape)), max_size=3))), prod(shape)]
    whole, table = torch.arange(prod(shape)).sin().view(shape), moments.empty(split.number)
    for start, end in pairwise(cuts):
        slabs = list(slabs_of_flat(whole.flatten()[start:end], start, shape, split))
        moments.merge_into(table, slice(None), measure_slabs([slabs], [split]).table)
    for found, part in zip(moments.statistics(table), whole.chunk(split.number, dim), strict=True):
        assert found.tolist() == pytest.approx([statistics([part])[stat] for stat in STATS], abs=1e-6)


@pytest.mark.parametrize("kind", ["bfloat16", "complex", "sparse", "channels_last"])
def test_tensors_of_other_types_and_layouts(kind):
    torch.manual_seed(0)
    gradient = torch.randn(3, 4, 2, 2, dtype={"bfloat16": torch.bfloat16, "complex": torch.cfloat}.get(kind))
    net = nn.ParameterDict({"w": torch.zeros_like(gradient)})
    forms = {"sparse": gradient.to_sparse(1), "channels_last": gradient.to(memory_format=torch.channels_last)}
    with GradientRecorder(net, split={"w": (1, 2)}, excel=False) as recorder:
        net["w"].grad = forms.get(kind, gradient)
        recorder.step()
    assert_parts(recorder.run, {0: {"w": gradient}}, "w", 1, 2)


def test_the_experts_and_heads_of_a_real_mixture_of_experts():
    net = language_model("mixtral", num_local_experts=8, experts_implementation="eager", **GROUPED)
    twin, block = copy.deepcopy(net).double(), "net.model.layers.0"
    twin.config._experts_implementation = "eager"
    run = fit(Module(net, language_loss), list(IDS), monitor(split={"self_attn": "heads"}))
    expected = plain_loop(twin, singly(IDS), loss=language_loss)["grad"]
    cuts = {
        "mlp.experts.gate_up_proj": (0, 8),
        "mlp.experts.down_proj": (0, 8),
        "self_attn.q_proj.weight": (0, 4),
    }
    cuts |= {
        "self_attn.k_proj.weight": (0, 2),
        "self_attn.v_proj.weight": (0, 2),
        "self_attn.o_proj.weight": (1, 4),
    }
    for name, (dim, number) in cuts.items():
        assert_parts(run, expected, f"{block}.{name}", dim, number, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "output", "zeros"),
    [
        ("llama", GROUPED, "o_proj", {"q_proj.weight": [1], "k_proj.weight": [], "o_proj.weight": [1]}),
        ("gpt2", SMALL, "attn.c_proj", {"c_attn.weight": [1, 5, 9], "attn.c_proj.weight": [1]}),
        ("gpt_neox", SMALL, "attention.dense", {"value.weight": [3, 4, 5], "attention.dense.weight": [1]}),
        ("bert", SMALL, "attention.output.dense", {"value.bias": [1], "attention.output.dense.weight": [1]}),
    ],
)
def test_a_masked_head_is_the_one_without_gradient(kind, options, output, zeros):
    net = language_model(kind, is_decoder=True, **options)
    [layer] = [module for name, module in net.named_modules() if name.endswith(output)]
    mask = torch.tensor([1.0, 0, 1, 1])[:, None]
    layer.register_forward_pre_hook(lambda _, args: (args[0].unflatten(-1, (4, -1)) * mask).flatten(-2))
    with GradientRecorder(net, split={"*": "heads"}, excel=False) as recorder:
        language_loss(net, IDS[0]).backward()
        recorder.step()
    run = recorder.run
    for ending, expected in zeros.items():
        [name] = [name for name in run.wide("rms") if name.endswith(ending)]
        assert [part for part, rms in run.parts(name).loc[0].items() if rms == 0] == expected


def test_only_projections_have_heads_and_only_stacks_of_matrices_are_experts():
    assert splits_in(nn.TransformerEncoderLayer(8, 2, 4), {"*": "heads"}) == {
        "self_attn.in_proj_weight": (0, 6, "parts"),
        "self_attn.in_proj_bias": (0, 6, "parts"),
        "self_attn.out_proj.weight": (1, 2, "heads"),
    }
    net = nn.ModuleDict({"experts": nn.ModuleList([nn.Conv1d(2, 2, 2)]), "conv_experts": nn.Conv1d(2, 2, 2)})
    net.expert_weights, net.positions = (nn.Parameter(torch.zeros(5, 2, 2)) for _ in range(2))
    assert splits_in(net, {}) == {"expert_weights": (0, 5, "experts")}
    assert splits_in(net, {"expert_weights": (0, 1), "positions": -1}) == {"positions": (2, 2, "parts")}


def test_the_heads_of_a_lora_adapter_lie_in_one_of_its_halves():
    peft = pytest.importorskip("peft")
    net = peft.get_peft_model(
        language_model("llama", **GROUPED), peft.LoraConfig(target_modules=["v_proj", "o_proj"])
    )
    found = {name.partition("attn.")[2]: split for name, split in splits_in(net, {"lora_*": "heads"}).items()}
    assert found == {
        "v_proj.lora_B.default.weight": (0, 2, "heads"),
        "o_proj.lora_A.default.weight": (1, 4, "heads"),
    }


def test_many_parts_take_a_few_lines_and_by_default_only_their_rms(tmp_path):
    net = nn.Embedding(2500, 2)
    with GradientRecorder(net, split={"weight": 0}, dirpath="log", excel=False) as recorder:
        (net.weight.sum(dim=1) @ torch.arange(2500.0)).backward()
        recorder.step()
    assert len((tmp_path / "log" / "gradients.parts.csv").read_text().splitlines()) == 1 + 3
    assert read("log").parts("weight").loc[0].tolist() == list(range(2500))
    with pytest.raises(ValueError, match="have 'rms', 'norm', and no 'mean'"):
        read("log").parts("weight", "mean")


def test_parts_go_on_across_a_resume_and_a_pickle():
    first = monitor(split=SPLIT)
    fit(Module(), batches(4), first, At(2, lambda trainer: trainer.save_checkpoint("a.ckpt")))
    before = first.run.parts("net.fc2.weight")
    data = batches(4)[2:]
    after = fit(Module(), data * 2, pickle.loads(pickle.dumps(first)), ckpt_path="a.ckpt").parts(
        "net.fc2.weight"
    )
    assert after.to_numpy() == pytest.approx(before.to_numpy())


@pytest.mark.parametrize(
    ("split", "error", "cause"),
    [
        ("fc1", TypeError, "must be a dict"),
        ({"fc1": "rows"}, ValueError, "Give 'heads', a dimension"),
        ({"fc1": (0, 0)}, ValueError, "Give 'heads', a dimension"),
        ({"fc1": (0, 2)}, ValueError, r"whose shape is \(7, 4\), into 2 equal parts"),
        ({"fc1.weight": 2}, ValueError, r"the shape is \(7, 4\)"),
        ({"fc1": "heads"}, ValueError, "finds no heads in 'net.fc1.weight'"),
        ({"fc3": 0}, GradlogWarning, "nothing to cut. No parameter matches 'fc3'. Closest"),
    ],
)
def test_a_wrong_split_is_told_before_the_first_step(split, error, cause):
    module = Module()
    with pytest.raises(error, match=cause):
        fit(module, batches(1), GradientMonitor(split=split, excel=False))
    assert torch.equal(module.net.fc1.weight, mlp().fc1.weight)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["net.fc2.bias"], "Closest: 'net.fc"), (["net.fc1.bias", "rms", "update"], "Add 'update' to `track`")],
)
def test_asking_for_parts_that_were_not_recorded(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        fit(Module(), batches(1), monitor(split=SPLIT)).parts(*arguments)


@pytest.mark.parametrize(
    ("projection", "heads"), [("to_q", 8), ("to_k", 8), ("to_kv", 8 + 8), ("to_qkv", 8 + 8 + 8)]
)
def test_an_attention_that_tells_only_its_number_of_heads_is_cut_into_slices_of_one_head(projection, heads):
    mixer = nn.ModuleDict({projection: nn.Linear(4, heads * 48, bias=False)})
    mixer.num_heads = 8
    assert splits_in(mixer, {projection: "heads"})[f"{projection}.weight"][:2] == (0, heads)
