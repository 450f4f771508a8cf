import re

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

from lightning_gradlog import globs
from lightning_gradlog.model.names import walk
from lightning_gradlog.model.patterns import parse_patterns, select
from tests.training import Module, batches, fit, monitor


def block():
    return nn.ModuleDict(
        {"conv1": nn.Conv2d(1, 1, 1), "conv11": nn.Linear(1, 1, bias=False), "act": nn.ReLU()}
    )


def model():
    stages = {"layer1": nn.Sequential(*(block() for _ in range(11))), "fc": nn.Linear(1, 1)}
    return nn.ModuleDict({"net": nn.ModuleDict(stages)})


def selected(net, include, exclude=(), with_modules=False):
    patterns = parse_patterns("include", include), parse_patterns("exclude", exclude)
    selection = select(*walk(net), *patterns, with_modules=with_modules)
    selection.require_any()
    return [entry.name for entry in (selection.modules if with_modules else selection.parameters)]


FIRST = ["net.layer1.0.conv1.weight", "net.layer1.0.conv1.bias"]
FC = ["net.fc.weight", "net.fc.bias"]
CONVS = [f"net.layer1.{n}.conv1.{kind}" for n in range(11) for kind in ("weight", "bias")]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.0.conv1.weight", FIRST[:1]),
        ("0.conv1", FIRST),
        ("net.fc", FC),
        ("fc", FC),
        ("bias", [*CONVS[1::2], FC[1]]),
        ("layer1.[01].conv1.w?ight", [CONVS[0], CONVS[2]]),
        (r"re:\.0\.conv1\.", FIRST),
        (re.compile("FC", re.IGNORECASE), FC),
        ("type:Conv2d", CONVS),
        ("type:torch.nn.Conv2d", CONVS),
        (nn.Conv2d, CONVS),
        (["fc.bias", "0.conv1", "fc"], FIRST + FC),
    ],
)
def test_each_form_of_pattern_selects_its_parameters_in_model_order(pattern, names):
    assert selected(model(), pattern) == names


def test_a_name_from_the_start_wins_over_the_same_name_after_a_dot():
    net = nn.ModuleDict({"fc": nn.Linear(1, 1, bias=False), "head": nn.ModuleDict({"fc": nn.Linear(1, 1)})})
    assert selected(net, "fc") == ["fc.weight"]


def test_exclude_takes_the_same_patterns():
    assert selected(model(), "*", ["layer1", "bias"]) == FC[:1]


def test_modules_are_those_that_match_or_own_a_selected_parameter():
    inner = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    net = nn.Sequential(inner, nn.Tanh(), nn.MultiheadAttention(2, 1))
    assert selected(net, "*", with_modules=True) == ["0.0", "0.1", "1", "2", "2.out_proj"]
    assert selected(net, "0", with_modules=True) == ["0", "0.0"]
    assert selected(net, "0.0.bias", with_modules=True) == ["0.0"]
    assert selected(net, "type:ReLU", with_modules=True) == ["0.1"]
    assert selected(net, "*", ["0", "2"], with_modules=True) == ["1"]


@pytest.mark.parametrize(
    ("wrap", "segment"),
    [
        (torch.compile, "_orig_mod"),
        (nn.DataParallel, "module"),
        (checkpoint_wrapper, "_checkpoint_wrapped_module"),
    ],
)
def test_wrappers_are_left_out_of_names_and_optional_in_patterns(wrap, segment):
    net = nn.ModuleDict({"net": wrap(nn.Sequential(nn.Linear(1, 1)))})
    assert selected(net, "net.0.weight") == selected(net, f"net.{segment}.0.weight") == ["net.0.weight"]


def test_a_layer_that_is_merely_called_module_keeps_its_name():
    assert selected(nn.ModuleDict({"module": nn.Linear(1, 1)}), "weight") == ["module.weight"]


def test_a_tied_parameter_matches_by_any_alias_and_comes_once():
    net = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    net["head"].weight = net["embed"].weight
    assert selected(net, "head") == selected(net, "*") == selected(net, nn.Linear) == ["embed.weight"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("change", "endings"),
    [
        (parametrizations.spectral_norm, ["parametrizations.weight.original"]),
        (
            parametrizations.weight_norm,
            ["parametrizations.weight.original0", "parametrizations.weight.original1"],
        ),
        (nn.utils.weight_norm, ["weight_g", "weight_v"]),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), ["weight_orig"]),
    ],
)
def test_a_parametrized_or_pruned_weight_matches_by_its_plain_name(change, endings):
    assert selected(nn.ModuleDict({"fc": change(nn.Linear(2, 2))}), "fc.weight") == [
        f"fc.{e}" for e in endings
    ]


@pytest.mark.parametrize(
    ("include", "exclude", "message"),
    [
        ("layer1.0.conv.weight", (), r"matches 'layer1.0.conv.weight'. Closest: 'net.layer1.0.conv1.weight'"),
        ("FC", (), "No parameter matches 'FC'"),
        ("type:Conv3d", (), "Closest: 'type:Conv2d'"),
        ("type:ReLU", (), "only modules.*track="),
        ("fc", "net", "`exclude` .'net'. removes all"),
    ],
)
def test_selecting_nothing_says_why(include, exclude, message):
    with pytest.raises(ValueError, match=message):
        selected(model(), include, exclude)


paths = st.lists(st.sampled_from(["a", "b", "ab", "0", "10", "1"]), min_size=1, max_size=4)


@given(st.lists(paths, min_size=1, max_size=8), paths)
def test_a_plain_pattern_matches_whole_segments_from_the_start_or_else_anywhere(names, pattern):
    at_start = [name for name in names if name[: len(pattern)] == pattern]
    anywhere = [
        name for name in names if any(name[i : i + len(pattern)] == pattern for i in range(len(name)))
    ]
    assert globs.select(".".join(pattern), map(".".join, names)) == list(map(".".join, at_start or anywhere))


@given(st.lists(paths, min_size=1, max_size=8), paths)
def test_a_leading_star_crosses_any_number_of_dots(names, tail):
    below_the_top = [n for n in names if any(n[i : i + len(tail)] == tail for i in range(1, len(n)))]
    assert globs.select("*." + ".".join(tail), map(".".join, names)) == list(map(".".join, below_the_top))


def test_an_exclude_that_removes_everything_is_blamed_and_not_a_typo_beside_it():
    with pytest.raises(ValueError, match=r"`exclude` .* removes all"):
        fit(Module(), batches(1), monitor("fc1", exclude=["fc1", "typo"]))


def test_a_repeat_that_is_too_large_is_refused_in_words():
    with pytest.raises(ValueError, match="not a valid regular expression"):
        parse_patterns("include", "re:a{99999999999}")
