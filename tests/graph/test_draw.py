import html
import re
import runpy
import shutil
import sys
from collections import namedtuple
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradlog import draw_graph

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")
tells_hooks = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
needs_saved_state = pytest.mark.skipif(not tells_hooks, reason="this torch only names saved tensors")


class Picture:
    """What a DOT file shows: each node's lines and colour by its title, and the edges between titles."""

    def __init__(self, source):
        titles, self.lines, self.colours = {}, {}, {}
        for key, label, rest in re.findall(r'^\t(\w+|".*?") \[label=<(.*)>(.*)\]$', source, re.MULTILINE):
            title, *lines = texts(label)
            titles[key], self.lines[title] = title, lines
            self.colours[title] = "".join(re.findall(r'fillcolor="(.*?)"', rest))
        self.size = sum(key.startswith("n") for key in titles)
        self.edges = {(titles[a], titles[b]) for a, b in re.findall(r"(\w+) -> (\w+)", source)}
        self.legend = texts("".join(re.findall(r"^\tfontsize=\d+ label=<(.*)>", source, re.MULTILINE)))


def texts(label):
    return [html.unescape(text) for text in re.findall(r">([^<>]+)<", label)]


@pytest.fixture
def draw(tmp_path):
    torch.manual_seed(0)

    def draw(output, model, **options):
        draw_graph(output, model, tmp_path / "graph.dot", **options)
        return Picture((tmp_path / "graph.dot").read_text(encoding="utf-8"))

    return draw


def rms_line(*parameters):
    gradient = torch.cat([parameter.grad.double().flatten() for parameter in parameters])
    return f"grad rms {gradient.square().mean().sqrt():.1e}"


def scaled_sum(**factors):
    """A model whose gradients are these numbers, after a backward."""
    model = nn.ParameterDict({name: torch.ones(2) for name in factors})
    loss = sum((model[name] * factor).sum() for name, factor in factors.items())
    loss.backward()
    return loss, model


class Bottleneck(nn.Module):
    def __init__(self, project):
        super().__init__()
        for number, kernel in enumerate((1, 3, 1), 1):
            self.add_module(f"conv{number}", nn.Conv2d(4, 4, kernel, padding="same", bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(4))
        self.skip = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) if project else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return (self.bn3(self.conv3(y)) + self.skip(x)).relu_()


def narrow_resnet50():
    model = nn.Sequential()
    model.add_module("conv1", nn.Conv2d(3, 4, 3))
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        model.add_module(f"layer{stage}", nn.Sequential(*(Bottleneck(n == 0) for n in range(blocks))))
    model.add_module("flatten", nn.Flatten())
    model.add_module("fc", nn.Linear(16, 10))
    return model


def test_a_small_graph_shows_every_parameter_and_operation_in_forward_order(draw):
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    picture = draw(model(torch.randn(5, 3, requires_grad=True)), model)
    assert picture.edges == {
        ("0.weight", "T  [3, 2]"),
        ("T  [3, 2]", "Addmm  [5, 2]"),
        ("0.bias", "Addmm  [5, 2]"),
        ("input", "Addmm  [5, 2]"),
        ("Addmm  [5, 2]", "Tanh  [5, 2]"),
        ("Tanh  [5, 2]", "output"),
    }
    assert picture.lines["0.weight"] == ["[2, 3]"]
    assert picture.legend == []


def test_after_backward_larger_gradients_are_darker_and_the_legend_spans_them(draw):
    picture = draw(*scaled_sum(small=2e-4, middle=3e-2, large=5.0))
    assert picture.lines["middle"] == ["[2]", "grad rms 3.0e-02"]
    reds = [int(picture.colours[name][1:3], 16) for name in ("small", "middle", "large")]
    assert reds[0] > reds[1] > reds[2]
    assert picture.legend == ["Gradient RMS", "1e-4", "1e-3", "1e-2", "1e-1", "1e0", "1e1"]


def test_zero_and_nonfinite_gradients_have_words_and_colours_of_their_own(draw):
    picture = draw(*scaled_sum(dead=0.0, broken=float("nan"), fine=1.0))
    assert (picture.lines["dead"][-1], picture.lines["broken"][-1]) == ("grad zero", "grad NaN or inf")
    assert len({picture.colours[name] for name in ("dead", "broken", "fine")}) == 3
    assert picture.legend[-2:] == ["NaN or inf", "zero"]


def test_unreached_and_frozen_parameters_are_listed_apart(draw):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("cut", "cold", "head")})
    model["lazy"] = nn.LazyLinear(2, bias=False)
    model.cold.requires_grad_(False)
    picture = draw(model.head(model.cold(model.cut(torch.ones(1, 2)).detach())), model)
    assert picture.lines["Not reached (2)"] == ["cut.weight  [2, 2]", "lazy.weight"]
    assert picture.lines["Frozen (1)"] == ["cold.weight  [2, 2]"]


def test_a_long_list_of_frozen_parameters_is_given_by_module(draw):
    model = narrow_resnet50().requires_grad_(False)
    model.fc.requires_grad_()
    lines = draw(model(torch.randn(2, 3, 4, 4)), model).lines["Frozen (162)"]
    assert lines == ["2 in conv1", "31 in layer1", "40 in layer2", "58 in layer3", "31 in layer4"]


@dataclass
class ModelOutput:
    loss: object
    extras: object
    absent: object = None


def test_nested_outputs_are_named_by_their_place(draw):
    model = nn.Linear(2, 2)
    y = model(torch.ones(1, 2))
    pair = namedtuple("Pair", "first second")(y, y.argmax())
    picture = draw(ModelOutput(y.sum(), {"pair": pair, "text": "a", "bias": model.bias}), model)
    assert picture.edges >= {
        ("Sum  scalar", "output[loss]"),
        ("Addmm  [1, 2]", "output[extras][pair][0]"),
        ("bias", "output[extras][bias]"),
    }
    assert picture.lines["output[extras][pair][1]"] == ["scalar", "has no gradient"]


def test_names_have_no_wrapper_segments_and_foreign_parameters_are_marked(draw):
    model, other = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    picture = draw(other(model(torch.ones(1, 2))), nn.DataParallel(model))
    assert picture.lines.keys() >= {"weight", "parameter of another model"}


def test_a_resnet50_folds_into_a_chain_of_its_blocks(draw):
    model = narrow_resnet50()
    loss = model(torch.randn(2, 3, 4, 4)).square().mean()
    loss.backward()
    picture = draw(loss, model)
    blocks = [name for name, module in model.named_modules() if isinstance(module, Bottleneck)]
    chain = ["conv1", *blocks, "fc", "output"]
    assert picture.edges == set(pairwise(chain))
    assert picture.lines["layer2.1"] == [
        f"9 parameters, {sum(p.numel() for p in model.layer2[1].parameters())} values",
        rms_line(*model.layer2[1].parameters()),
        "3 Convolution, 3 NativeBatchNorm, 3 Relu, Add",
    ]


@pytest.mark.parametrize("max_nodes", [4, 10, 50, 150])
def test_a_folded_graph_has_at_most_max_nodes(draw, max_nodes):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(120)))
    steps = [torch.ones(1, 2, requires_grad=True)]
    for layer in model:
        steps.append(layer(steps[-1]))
    picture = draw([*steps[1:], steps[-1].detach()], model, max_nodes=max_nodes)
    assert max_nodes / 3 < picture.size <= max_nodes
    assert picture.legend == [f"Folded from {120 * 5 + 2} nodes."]
    assert any(title.startswith("0 … ") for title in picture.lines)


def test_densely_connected_layers_are_folded_until_the_edges_are_few(draw):
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(48))
    features = [torch.ones(1, 2)]
    for layer in model:
        features.append(layer(torch.stack(features).mean(0)))
    assert 50 < len(draw(features[-1], model).edges) <= 150


def test_without_a_limit_nothing_is_folded(draw):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(30)))
    assert draw(model(torch.ones(1, 2)), model, max_nodes=None).size == 30 * 4 + 1


def test_a_long_recurrence_folds_into_its_cell(draw):
    model = nn.ModuleDict({"cell": nn.RNNCell(2, 2), "head": nn.Linear(2, 1)})
    state = None
    for x in torch.randn(1500, 1, 2):
        state = model.cell(x, state)
    picture = draw(model.head(state), model)
    assert picture.edges == {("cell", "head"), ("head", "output")}
    assert "1,500 Tanh" in picture.lines["cell"][-1]


def test_a_tied_weight_is_folded_into_each_of_its_modules(draw):
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 2, bias=False), nn.Linear(2, 5, bias=False))
    model[2].weight = model[0].weight
    picture = draw(model(torch.tensor([[1, 2]])), model, max_nodes=5)
    assert picture.edges == {("0", "1"), ("1", "2"), ("2", "output")}
    assert "Mm" in picture.lines["2"][-1]


def test_one_nonfinite_gradient_marks_its_whole_block(draw):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    loss = model(torch.ones(1, 2)).sum()
    loss.backward()
    model[0].bias.grad[0] = float("inf")
    picture = draw(loss, model, max_nodes=4)
    assert "grad: 1 NaN or inf" in picture.lines["0"]
    assert rms_line(*model[1].parameters()) in picture.lines["1"]


@needs_saved_state
def test_saved_tensors_are_shown_on_request_before_and_after_backward(draw):
    model = nn.Linear(3, 2)
    loss = model(torch.randn(5, 3)).exp().sum()
    assert draw(loss, model).lines["Addmm  [5, 2]"] == []
    assert draw(loss, model, saved_tensors=True).lines["Addmm  [5, 2]"] == ["saves mat1 [5, 3]"]
    loss.backward()
    assert draw(loss, model, saved_tensors=True).lines["Addmm  [5, 2]"] == ["saves mat1 (freed)"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_drawing_reruns_no_checkpoint_and_changes_no_state(draw, reentrant):
    model, calls = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh()), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    loss = checkpoint(model, torch.randn(5, 3, requires_grad=True), use_reentrant=reentrant).sum()
    random_state = torch.get_rng_state()
    picture = draw(loss, model, saved_tensors=True)
    assert len(calls) == 1
    assert model[0].weight.grad is None
    assert torch.equal(random_state, torch.get_rng_state())
    if reentrant:
        assert "Not reached, or inside a reentrant checkpoint (2)" in picture.lines
    else:
        assert picture.lines["Tanh  [5, 3]"] == ["saves result (packed)" if tells_hooks else "saves result"]
    loss.backward()
    assert len(calls) == 2
    assert draw(loss, model, saved_tensors=True).size == picture.size


@needs_dot
@pytest.mark.parametrize("max_nodes", [None, 8], ids=["whole", "folded"])
def test_names_stay_text(tmp_path, max_nodes):
    names = ['say "hi"', "a\\N\\n\\", "<b>&amp;</b>", "a:b", "编码器", "{a|b}"]
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in [*names, "two\nlines"]})
    y = torch.ones(1, 2)
    for layer in model.values():
        y = layer(y)
    draw_graph({"<x>": y}, model, tmp_path / "graph.svg", max_nodes=max_nodes)
    shown = {text.text for text in ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}text")}
    suffix = "" if max_nodes else ".weight"
    assert shown >= {"output[<x>]", *(name + suffix for name in [*names, "two\\nlines"])}


@needs_dot
@pytest.mark.parametrize(("name", "start"), [("g.svg", b"<?xml"), ("g.PNG", b"\x89PNG"), ("g.pdf", b"%PDF")])
def test_the_ending_chooses_the_format_and_no_other_file_is_left(tmp_path, name, start):
    draw_graph(*scaled_sum(a=1.0), tmp_path / "new" / name)
    (written,) = (tmp_path / "new").iterdir()
    assert (written.name, written.read_bytes()[: len(start)]) == (name, start)


def test_without_the_dot_program_a_picture_gives_the_install_hint(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"apt install graphviz.*ends in \.dot"):
        draw_graph(*scaled_sum(a=1.0), tmp_path / "graph.svg")
    assert list(tmp_path.iterdir()) == []


def test_without_the_graphviz_package_the_error_names_the_extra(draw, monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match=r"'plot' extra.*pip install graphviz"):
        draw(*scaled_sum(a=1.0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"output": torch.ones(2)}, ValueError, "no autograd graph.*no_grad"),
        ({"output": 0.25}, TypeError, "no tensor in `output`.*float"),
        ({"model": {"a": torch.ones(2)}}, TypeError, "must be an nn.Module, not dict"),
        ({"path": "graph.jpg"}, ValueError, r"End it in \.svg"),
        ({"max_nodes": 0}, ValueError, "`max_nodes` must be an integer from 4 up"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(tmp_path, change, error, message):
    loss, model = scaled_sum(a=1.0)
    with pytest.raises(error, match=message):
        draw_graph(**{"output": loss, "model": model, "path": tmp_path / "graph.dot"} | change)


def test_the_example_shows_the_cut_layer_even_without_the_dot_program(tmp_path, monkeypatch):
    example = Path(__file__).resolve().parents[2] / "examples" / "draw_graph.py"
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example))
    picture = Picture((tmp_path / "graph.dot").read_text(encoding="utf-8"))
    assert picture.lines["Not reached (2)"] == ["gate.weight  [16, 16]", "gate.bias  [16]"]
