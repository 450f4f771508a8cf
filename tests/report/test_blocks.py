"""Blocks and roles, on architectures that we did not write, and in each view."""

from xml.etree import ElementTree

import pandas as pd
import peft
import pytest
import torch
import transformers
from torch import nn

from lightning_gradlog import Run, parameter_table, read
from lightning_gradlog.analysis.blocks import Layout
from lightning_gradlog.cli import main
from lightning_gradlog.storage.metadata import Metadata
from tests.report.books import book_of, charts, points, values, words
from tests.report.logs import (
    AWKWARD_NAMES,
    ROLES,
    STACK,
    finding,
    parameter,
    rows,
    transformer_log,
    write_log,
)
from tests.training import ROOT, Module, batches, fit, monitor

SMALL = {"num_hidden_layers": 3}


def model(kind, head=transformers.AutoModel, **options):
    with torch.device("meta"):
        return head.from_config(transformers.AutoConfig.for_model(kind, **options))


def lora(base, *targets):
    with torch.device("meta"):
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=list(targets)))


def layout_of(net):
    return Layout(Metadata(parameters=[parameter(name, p.shape) for name, p in net.named_parameters()]), ())


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 3)


def basic_blocks():
    return nn.Sequential(*(nn.ModuleDict({f"conv{n}": nn.Conv2d(2, 2, 1) for n in (1, 2)}) for _ in range(2)))


@pytest.mark.parametrize(
    ("build", "places"),
    [
        (lambda: model("llama", **SMALL), ["layers.2|mlp.down_proj.weight", "embed_tokens|weight"]),
        (lambda: model("gpt2"), ["h.11|attn.c_attn.bias"]),
        (lambda: model("bert"), ["encoder.layer.3|attention.self.query.weight"]),
        (
            lambda: model("t5"),
            [
                "encoder.block.0|layer.0.SelfAttention.q.weight",
                "decoder.block.5|layer.2.DenseReluDense.wi.weight",
            ],
        ),
        (lambda: model("whisper"), ["decoder.layers.1|fc1.weight", "encoder.conv1|weight"]),
        (
            lambda: model("resnet"),
            [
                "encoder.stages.2.layers.5|layer.1.convolution.weight",
                "encoder.stages.1.layers.0|shortcut.convolution.weight",
            ],
        ),
        (
            lambda: model("convnext"),
            ["encoder.stages.2.layers.7|pwconv1.weight", "encoder.stages.1|downsampling_layer.1.weight"],
        ),
        (lambda: model("swin"), ["encoder.layers.2.blocks.4|layernorm_before.weight"]),
        (
            lambda: lora(model("llama", **SMALL), "q_proj"),
            ["base_model.model.layers.1|self_attn.q_proj.lora_A.default.weight"],
        ),
        (
            lambda: lora(encoder(), "linear1", "linear2"),
            ["base_model.model.layers.1|linear2.lora_B.default.weight"],
        ),
        (
            lambda: nn.Sequential(nn.Embedding(2, 4), encoder(), nn.Linear(4, 2)),
            ["1.layers.2|linear1.weight", "2|bias"],
        ),
        (lambda: nn.ModuleDict({f"layer{n}": basic_blocks() for n in (1, 2)}), ["layer2.1|conv1.weight"]),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), ["2|weight"]),
        (lambda: nn.ModuleDict({"fc1": nn.Linear(2, 2), "fc2": nn.Linear(2, 2)}), ["fc2|bias"]),
    ],
)
def test_names_fall_into_the_blocks_that_a_person_would_name(build, places):
    net = build()
    layout, names = layout_of(net), dict(net.named_parameters())
    for place in places:
        assert place.replace("|", ".") in names
        assert "|".join(layout.place(place.replace("|", "."))[:2]) == place


def test_experts_share_a_role_and_modules_have_the_blocks_of_their_parameters():
    layout = layout_of(model("switch_transformers", num_layers=4, num_sparse_encoder_layers=2))
    assert layout.place("encoder.block.1.layer.1.mlp.experts.expert_5.wi.weight")[:2] == (
        "encoder.block.1",
        "layer.1.mlp.experts.expert_*.wi.weight",
    )
    assert layout.place("encoder.block.2.layer.0.dropout")[:2] == ("encoder.block.2", "layer.0.dropout")
    assert layout.place("encoder.block.2[0]")[:2] == ("encoder.block.2", "(whole)[0]")


@pytest.mark.parametrize(
    ("build", "parts"),
    [
        (
            lambda: lora(model("llama", transformers.AutoModelForCausalLM, **SMALL), "q_proj"),
            "embed_tokens layers norm lm_head",
        ),
        (
            lambda: model("bert", transformers.AutoModelForSequenceClassification),
            "embeddings encoder pooler classifier",
        ),
        (lambda: nn.ModuleDict({"backbone": encoder(), "head": nn.Linear(4, 2)}), "backbone head"),
    ],
)
def test_sub_models_are_found_behind_wrappers(build, parts):
    assert (
        " ".join(name.rpartition(".")[2] for name in parameter_table(Module(build()))["submodel"].unique())
        == parts
    )


def test_blocks_are_in_the_order_of_the_forward_pass_and_frozen_tensors_are_counted_apart(capsys):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body, self.stem = nn.Linear(4, 3), nn.Linear(4, 4), nn.Linear(4, 4)
            self.stem.bias.requires_grad = False

        def forward(self, x):
            return self.head(self.body(self.stem(x)))

    run = fit(Module(Backwards()), batches(2), monitor())
    assert list(run.blocks().index) == ["net.stem", "net.body", "net.head"]
    summary = book_of(run)["Summary"]
    assert list(points(summary, charts(summary)["Gradient RMS by depth (weight matrices)"])["median"]) == [
        f"{block}.weight" for block in run.blocks().index
    ]
    for text in (capsys.readouterr().out, summary["A1"].value):
        assert "5 of 5 trainable tensors (1 frozen)" in text


EXPECTED = pd.DataFrame(
    {f"{role}.weight": [size * (1 + block / 100) for block in range(12)] for role, size in ROLES.items()},
    pd.Index([f"{STACK}.{block}" for block in range(12)], name="block"),
)


def test_the_tables_of_a_run(tmp_path):
    name = f"{STACK}.3.mlp.down_proj.weight"
    run = transformer_log(tmp_path, findings=[finding("fading", "warning", name, "...")])
    pd.testing.assert_frame_equal(run.blocks(), EXPECTED)
    pd.testing.assert_frame_equal(run.blocks("norm"), 2 * EXPECTED)
    assert run.layers().loc[name, ["block", "role", "status", "findings"]].tolist() == [
        f"{STACK}.3",
        "mlp.down_proj.weight",
        "warning",
        ("fading",),
    ]
    with pytest.raises(ValueError, match="add 'output' to `track`"):
        run.layers("output")
    assert Run().layers().empty
    assert Run().blocks().empty
    (tmp_path / "gradients.json").unlink()
    pd.testing.assert_frame_equal(read(tmp_path).blocks(), EXPECTED)


def test_the_workbook_of_a_large_model_leads_with_its_roles(tmp_path):
    book = book_of(transformer_log(tmp_path))
    summary = book["Summary"]
    assert "mlp.down_proj is 10,000 times below any other role" in words(summary)
    assert STACK not in words(summary)
    lines = points(summary, charts(summary)["Gradient RMS by depth and role"])
    assert lines == {
        role: pytest.approx({str(b): s for b, s in enumerate(EXPECTED[f"{role}.weight"])}) for role in ROLES
    }
    header, *body = values(book["Blocks"])
    assert (header[1:], body[11][1:]) == (list(EXPECTED), pytest.approx(EXPECTED.iloc[11].tolist()))
    assert book["Blocks"]["E2"].fill.fgColor.rgb > book["Blocks"]["B2"].fill.fgColor.rgb
    assert words(book["Layers"]).count(STACK) == 1


def test_show_fits_a_screen_and_has_every_layer_a_flag_away(tmp_path, capsys):
    transformer_log(tmp_path, blocks=125)
    main(["show", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert [line.split()[0] for line in lines if line.endswith("<- weakest")] == ["mlp.down_proj"]
    main(["show", str(tmp_path), "--all"])
    text = capsys.readouterr().out
    assert (text.count("_proj.weight"), text.count(STACK)) == (500, 1)


def test_the_plot_has_a_line_for_each_role(tmp_path):
    depth = transformer_log(tmp_path).plot().axes[0]
    assert {line.get_label(): list(line.get_ydata()) for line in depth.lines} == {
        role: pytest.approx(EXPECTED[f"{role}.weight"].tolist()) for role in ROLES
    }
    assert max(depth.lines, key=lambda line: line.get_linewidth()).get_label() == "mlp.down_proj"


def test_a_notebook_shows_whole_messages_and_the_blocks_and_names_stay_text(tmp_path):
    message = "<script>alert(1)</script> " + "word " * 100
    run = write_log(
        tmp_path,
        rows({name: [0.5] for name in AWKWARD_NAMES}),
        findings=[finding("spike", "warning", "", message)],
    )
    root = ElementTree.fromstring(run._repr_html_().replace("<wbr>", ""))
    texts = ["".join(cell.itertext()) for cell in root.iter() if cell.tag in ("h3", "td", "th")]
    assert {"1 warning: spike", message, "<a&b>", "5.0e-01"} <= set(texts)
    assert "no rows" in Run()._repr_html_()
    assert "Gradient RMS by block" in read(ROOT / "tests" / "fixtures" / "format-1")._repr_html_()


def test_a_role_without_any_gradient_is_the_weakest(tmp_path, capsys):
    sizes = {"q": 1.0, "k": 2.0, "v": 0.0, "o": None}
    write_log(
        tmp_path, rows({f"h.{n}.{role}.weight": [size] for n in range(3) for role, size in sizes.items()})
    )
    main(["show", str(tmp_path)])
    assert "Weakest: In gradient RMS, v, o are zero or missing." in capsys.readouterr().out


def test_a_block_that_has_died_or_gone_nan_is_marked_in_every_map(tmp_path, capsys):
    sizes = {f"h.{n}.{role}.weight": [1.0] * 3 for n in range(15) for role in "qkv"}
    sizes |= {
        "h.0.q.weight": [1.0, 1.0, 0.0],
        "h.1.q.weight": [None] * 3,
        "h.2.q.weight": [1.0, 1.0, float("nan")],
    }
    run = write_log(tmp_path, rows(sizes))
    marks = ["zero", "no gradient", "NaN or inf"]
    assert [cells[1] for cells in values(book_of(run)["Blocks"])[1:5]] == [*marks, 1]
    root = ElementTree.fromstring(run._repr_html_().replace("<wbr>", ""))
    assert [cells[1].text for cells in root.findall("table")[-1][1:5]] == [*marks, "1.0e+00"]
    main(["show", str(tmp_path)])
    assert " 0-!" in capsys.readouterr().out


def test_a_role_is_flagged_if_a_rule_warns_of_one_block_and_only_notes_another(tmp_path, capsys):
    names = [f"{STACK}.{block}.attn.q_proj.weight" for block in (2, 5)]
    findings = [
        finding("no_grad", "warning", names[0], "Lost."),
        finding("no_grad", "note", names[1], "Idle."),
    ]
    main(["show", transformer_log(tmp_path, findings=findings).path])
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("attn.q_proj ")]
    assert line.split()[1] == "warning"
