import codecs
import csv
from functools import partial
from math import inf, nan

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest
import torch

from lightning_gradlog.cli import main
from lightning_gradlog.schema import unescape_name
from tests.report.books import values
from tests.report.logs import AWKWARD_NAMES, row, rows, write_log


@pytest.fixture
def log(tmp_path):
    series = {"stem.weight": [1.5, 2.5, None], "stem.bias": [0.25, nan, inf], "head.weight": [3.0, 4.0, 5.0]}
    lines = [*rows(series), row(10, "stem", 7.0, "output")]
    write_log(tmp_path / "log", lines, [(0, "loss", 1.0), (20, "loss", 0.5)], settings={"stats": ["max"]})
    return tmp_path / "log"


def exported(log, name, *options):
    assert main(["export", str(log), "-o", str(log.parent / name), *options]) == 0
    return log.parent / name


def lines(path):
    return path.read_text("utf-8-sig").splitlines()


def save_tensors(log, step, **kinds):
    (log / "gradients.tensors").mkdir(exist_ok=True)
    torch.save(kinds, log / "gradients.tensors" / f"step_{step:06d}.pt")


def test_csv_is_gradient_rms_by_step_and_name(log):
    assert exported(log, "wide.csv").read_bytes() == codecs.BOM_UTF8 + (
        b"global_step,stem.weight,stem.bias,head.weight\n0,1.5,0.25,3\n10,2.5,nan,4\n20,,inf,5\n"
    )


def test_filters_choose_names_statistic_and_steps(log):
    options = ["--include", "weight", "--exclude", "head", "--stat", "norm", "--steps", ":10"]
    assert lines(exported(log, "wide.tsv", *options)) == ["global_step\tstem.weight", "0\t3", "10\t5"]


def test_several_kinds_or_statistics_are_named_in_the_header(log):
    options = ["--include", "re:^stem$|head", "--kind", "grad", "--kind", "output", "--steps", "10:"]
    assert lines(exported(log, "wide.csv", *options)) == [
        "global_step,grad/rms/head.weight,output/rms/stem",
        "10,4,7",
        "20,5,",
    ]


@pytest.mark.parametrize(("options", "sep"), [([], ";"), (["--sep", "tab"], "\t"), (["--sep", "|"], "|")])
def test_a_decimal_comma_changes_numbers_but_not_names(log, options, sep):
    header, first, *_ = lines(exported(log, "wide.csv", "--decimal", ",", *options))
    assert header.split(sep)[1] == "stem.weight"
    assert first.split(sep) == ["0", "1,5", "0,25", "3"]


def test_names_in_a_csv_stay_text_and_can_be_recovered(tmp_path):
    names = [*AWKWARD_NAMES, "two\nlines"]
    write_log(tmp_path / "log", rows({name: [1.0] for name in names}))
    header, _ = csv.reader(lines(exported(tmp_path / "log", "wide.csv")))
    assert [unescape_name(cell) for cell in header[1:]] == names
    assert not any(cell.startswith(("=", "+", "-", "@", "0")) for cell in header)


def test_workbook_has_the_runs_statistics_unless_others_are_asked_for(log):
    assert openpyxl.load_workbook(exported(log, "all.xlsx")).sheetnames[1:3] == ["grad max", "output max"]
    book = openpyxl.load_workbook(exported(log, "a.XLSX", "--kind", "grad", "--stat", "std", "--steps", "20"))
    assert book.sheetnames == ["Summary", "grad std", "Scalars", "Parameters", "Run"]
    assert values(book["Scalars"]) == [["global_step", "loss"], [20, 0.5]]


@pytest.mark.parametrize(
    "target",
    [
        "log/gradients.csv",
        "log/../log/gradients.scalars.csv",
        "log/gradients.superseded.csv",
        "json-link.csv",
        "other/gradients.csv",
    ],
)
def test_export_never_overwrites_a_log(log, capsys, target):
    write_log(log.parent / "other", rows({"w": [1.0]}))
    (log.parent / "json-link.csv").hardlink_to(log / "gradients.json")
    before = {path: path.read_bytes() for path in log.parent.rglob("*.*")}
    assert main(["export", str(log), "-o", f"{log.parent}/{target}"]) == 2
    assert "is part of a log" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in log.parent.rglob("*.*")} == before


def test_an_earlier_export_is_replaced(log):
    exported(log, "wide.csv")
    assert len(lines(exported(log, "wide.csv", "--steps", "0"))) == 2


def test_a_failed_export_keeps_the_old_file(log, monkeypatch, capsys):
    def fill_the_disk(run, file, stats):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = exported(log, "all.xlsx")
    before = path.read_bytes()
    monkeypatch.setattr("lightning_gradlog.report.workbook.write.write_workbook", fill_the_disk)
    assert main(["export", str(log), "-o", str(path)]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert path.read_bytes() == before
    assert sorted(entry.name for entry in log.parent.iterdir()) == ["all.xlsx", "log"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (torch.tensor(0.1, dtype=torch.float64), [[0.1]]),
        (torch.tensor([1.5, -3e38], dtype=torch.bfloat16), [[1.5], [-226 * 2.0**120]]),
        (torch.tensor([[nan, -inf]], dtype=torch.float16), [[nan, -inf]]),
        (torch.tensor([[0.0, 2.0], [0.0, 0.0]]).to_sparse(), [[0, 2], [0, 0]]),
        (torch.tensor([[1 + 2j, 3 - 4j]]).conj(), [[1, -2, 3, 4]]),
        (torch.tensor([True, False]), [[1], [0]]),
        (torch.arange(24).reshape(2, 1, 3, 2, 2), [list(range(12)), list(range(12, 24))]),
        (torch.zeros(0, 3), np.zeros((0, 3))),
    ],
)
def test_a_whole_tensor_becomes_a_matrix(log, tensor, expected, suffix):
    save_tensors(log, 0, grad={"lstm[0]": tensor})
    path = exported(log, f"tensor{suffix}", "--tensor", "lstm[0]")
    reader = pd.read_csv if suffix == ".csv" else partial(pd.read_excel, engine="openpyxl")
    matrix = reader(path, index_col=0)
    assert matrix.index.name == f"lstm[0] {tuple(tensor.shape)}"
    np.testing.assert_allclose(matrix.to_numpy(float), expected, rtol=1e-8)


def test_columns_of_a_matrix_are_titled_with_their_index(log):
    kernel = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    save_tensors(log, 0, grad={"w": kernel})
    matrix = pd.read_csv(exported(log, "w.csv", "--tensor", "w"), index_col=0)
    assert matrix["[:, 2, 0, 1]"].astype("float32").tolist() == kernel[:, 2, 0, 1].tolist()


def test_step_and_kind_choose_the_tensor(log):
    for step in (0, 10):
        save_tensors(log, step, grad={"w": torch.tensor(step + 1)}, weight={"w": torch.tensor(step + 2)})
    assert lines(exported(log, "w.csv", "--tensor", "w"))[1] == "0,11"
    assert lines(exported(log, "w.csv", "--tensor", "w", "--step", "0", "--kind", "weight"))[1] == "0,2"


def test_a_sparse_tensor_too_large_to_fill_in_is_refused(log, capsys):
    huge = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)
    save_tensors(log, 0, grad={"w": huge})
    assert main(["export", str(log), "-o", str(log / "w.csv"), "--tensor", "w"]) == 2
    assert "too large with its zeros" in capsys.readouterr().err


def test_a_damaged_tensor_file_is_named(log, capsys):
    save_tensors(log, 0, grad={"w": torch.ones(3)})
    path = log / "gradients.tensors" / "step_000000.pt"
    path.write_bytes(path.read_bytes()[:100])
    assert main(["export", str(log), "-o", str(log / "w.csv"), "--tensor", "w"]) == 2
    assert "step_000000.pt is damaged" in capsys.readouterr().err


def test_parquet_has_the_rows_with_their_types_and_tells_nan_from_a_gap(tmp_path):
    write_log(tmp_path / "log", rows({"007": [0.5, nan], "=a": [None, inf], "out": [1.0, 1.0]}))
    assert main(["export", "log", "-o", "rows.parquet", "--exclude", "out"]) == 0
    table = pyarrow.parquet.read_table("rows.parquet")
    types = [str(table.schema.field(name).type) for name in ("global_step", "name", "rms", "nonfinite")]
    assert types == ["int64", "string", "double", "int64"]
    assert str(table.select(["name", "rms", "nonfinite"]).to_pydict()) == str(
        {"name": ["007", "=a", "007", "=a"], "rms": [0.5, None, nan, inf], "nonfinite": [0, None, 4, 4]}
    )
