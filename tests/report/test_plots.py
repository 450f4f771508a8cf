import io
import re
import sys
from math import inf, nan
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

from lightning_gradlog import GradlogWarning, Run
from lightning_gradlog.report import plots, theme
from tests.report.logs import deep_log, finding, parameter, row, rows, write_log


def panels(figure):
    return {axes.get_title("left"): axes for axes in figure.axes if axes.get_title("left")}


def line(axes, label):
    return next(line for line in axes.lines if line.get_label() == label)


def test_plot_shows_depth_heat_map_and_layers_over_time(tmp_path):
    run = write_log(
        tmp_path,
        rows({"a": [1e-9, 3e-9, 2e-9], "b": [1.0, 5.0, 4.0]}),
        [(0, "loss", 2.0), (10, "loss", -1.0), (0, "grad_norm", 3.0)],
        findings=[finding("vanishing", "warning", "a", "...")],
    )
    figure = run.plot()
    depth, heat, over_time, norm, loss = panels(figure).values()
    assert figure.get_suptitle() == "1 warning: vanishing"
    np.testing.assert_allclose(line(depth, "median").get_ydata(), [2e-9, 4.0])
    np.testing.assert_allclose(over_time.lines[1].get_xydata(), [[0, 1], [10, 5], [20, 4]])
    lightness = heat.images[0].get_array().sum(axis=2)
    assert lightness.shape == (2, 3)
    assert lightness[0].min() > lightness[1].max()
    assert [axes.get_yscale() for axes in (depth, over_time, norm, loss)] == [
        "log",
        "log",
        "linear",
        "linear",
    ]


def test_plot_takes_patterns_aliases_and_a_kind(tmp_path):
    lines = rows({"embed.weight": [1.0], "mid.weight": [1.0], "mid.bias": [1.0]}) + rows(
        {"y": [1.0]}, "output"
    )
    run = write_log(tmp_path, lines, parameters=[parameter("embed.weight", aliases=["head.weight"])])

    def drawn(*patterns, **options):
        return [label.get_text() for label in run.plot(*patterns, **options).axes[1].get_yticklabels()]

    assert drawn("mid", exclude=re.compile("bias$")) == ["mid.weight"]
    assert drawn(["head"]) == ["embed.weight"]
    assert drawn(kind="output") == ["y"]


def pixels(figure):
    """Of the picture that a notebook gets: the RRGGBB at a point of some axes."""
    image = imread(io.BytesIO(figure._repr_png_()))

    def color_at(axes, x, y):
        across, up = axes.transData.transform((x, y))
        return to_hex(image[len(image) - 1 - int(up), int(across)])[1:].upper()

    return color_at


@pytest.mark.parametrize(
    ("history", "colors", "mark", "drawn"),
    [
        ([0.0, 0.0], [theme.PALE_ORANGE] * 2, "zero or no gradient", []),
        ([None, None], [theme.ORANGE] * 2, "zero or no gradient", []),
        ([nan, inf], [theme.RED] * 2, "NaN or inf", []),
        ([1e-45, 1e38], [theme.PALETTE[0], theme.PALETTE[-1]], "median", [[0, 1e-45], [10, 1e38]]),
    ],
)
def test_what_a_log_axis_has_no_place_for_is_marked_in_the_picture(tmp_path, history, colors, mark, drawn):
    scalars = [(0, "loss", nan), (0, "grad_norm", 0.0)]
    figure = write_log(tmp_path, rows({"w": history}), scalars).plot()
    depth, heat, over_time, norm, loss = panels(figure).values()
    color_at = pixels(figure)
    assert [color_at(heat, span, 0) for span in (0, 1)] == colors
    assert np.isfinite(line(depth, mark).get_ydata()).all()
    assert [xy for one in over_time.lines if one.get_label() == "w" for xy in one.get_xydata().tolist()] == [
        pytest.approx(point, rel=1e-12, abs=0) for point in drawn
    ]
    assert line(norm, "grad_norm").get_xydata().tolist() == [[0, 0]]
    assert line(loss, "NaN or inf").get_xdata().tolist() == [0]


@pytest.mark.parametrize("blocks", [1, 15])
def test_no_line_is_drawn_across_zeros_or_nan(tmp_path, blocks):
    history = [1.0, 1.0, 0.0, 1.0, 1.0, nan, 1.0, 1.0]
    sizes = {f"h.{n}.{role}.weight": history for n in range(blocks) for role in "qkv"}
    figure = write_log(tmp_path, rows(sizes)).plot()
    over_time = list(panels(figure).values())[2]
    over_time.set_ylim(0.2, 3)
    over_time.grid(False)
    color_at = pixels(figure)
    assert [color_at(over_time, step, 1) == "FFFFFF" for step in (5, 15, 35, 45)] == [False, True] * 2
    assert [line(over_time, mark).get_xdata().tolist() for mark in ("zero or no gradient", "NaN or inf")] == [
        [20],
        [50],
    ]


def test_each_layers_line_is_in_the_picture_at_its_values(tmp_path):
    series = {"a": [2e-3, 5e-3, 3e-3], "b": [0.2, 0.5, 0.4]}
    figure = write_log(tmp_path, rows(series)).plot()
    over_time, color_at = panels(figure)["Gradient RMS by step"], pixels(figure)
    for history, color in zip(series.values(), theme.LINES, strict=False):
        assert [color_at(over_time, 10 * place, rms) for place, rms in enumerate(history)] == [color] * 3
    assert color_at(over_time, 10, 0.03) == "FFFFFF"


def test_names_are_drawn_as_they_are(tmp_path):
    names = ["$x^$", "_hidden", "a$b", "0.10", r"\$"]
    figure = write_log(tmp_path, [row(0, name, 1.0) for name in names]).plot()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plots.save(figure, tmp_path / "plot.svg", "svg")
    texts = [element.text for element in ElementTree.parse(tmp_path / "plot.svg").iterfind(".//{*}text")]
    assert [texts.count(name) for name in names] == [3] * len(names)


def test_characters_that_no_font_has_give_one_warning(tmp_path):
    figure = write_log(tmp_path, [row(0, "\U00013000\U00013001", 1.0)]).plot()
    with pytest.warns(GradlogWarning, match="No installed font") as caught:
        plots.save(figure, tmp_path / "plot.png", "png")
    assert len(caught) == 1


def test_a_large_model_gets_few_labels_and_few_lines(tmp_path):
    depth, heat, over_time, *_ = panels(deep_log(tmp_path, layers=200, steps=3).plot()).values()
    assert len(line(depth, "median").get_ydata()) == 200
    assert max(len(depth.get_xticks()), len(heat.get_yticks())) <= 25
    legend = [text.get_text() for text in over_time.get_legend().get_texts()]
    assert (len(legend), legend[0], legend[-1]) == (8, "net.0.weight", "net.199.weight")


def test_an_empty_log_cannot_be_plotted():
    with pytest.raises(ValueError, match="no rows to plot"):
        Run().plot()


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        Run().plot()
