import random
import shutil
import subprocess
import sys
import zipfile
from math import inf, nan, sqrt
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.utils.escape import unescape
from python_calamine import CalamineWorkbook

from lightning_gradlog import Run
from lightning_gradlog.notices import ProgressBar
from lightning_gradlog.report.workbook import data_sheets
from lightning_gradlog.report.workbook.xlsx.book import legal_name
from tests.report.books import book_of, layer_rows, values, words, written
from tests.report.logs import (
    AWKWARD_NAMES,
    CHECKS,
    deep_log,
    finding,
    parameter,
    row,
    rows,
    transformer_log,
    write_log,
)
from tests.report.tuning import tuned_run

CONTROL_NAMES = ["bell\x07", "two\nlines", "return\r", "nul\x00", "\uffff"]


def calamine(file, sheet):
    return CalamineWorkbook.from_filelike(file).get_sheet_by_name(sheet).to_python()


def test_sheets_follow_kinds_and_statistics_and_summary_opens_first(tmp_path):
    run = write_log(tmp_path, rows({"a": [1.0]}, "output") + rows({"w": [2.0]}))
    book = book_of(run, ["mean", "rms", "mean"])
    data = ["grad mean", "grad rms", "output mean", "output rms"]
    assert book.sheetnames == ["Summary", *data, "Scalars", "Parameters", "Run"]
    assert (
        [sheet.title for sheet in book if sheet.sheet_view.tabSelected] == [book.active.title] == ["Summary"]
    )


@pytest.mark.parametrize("engine", ["openpyxl", "calamine"])
def test_data_sheet_holds_the_numbers_of_the_csv(tmp_path, engine):
    if engine == "calamine":
        pytest.importorskip("pandas", minversion="2.2")
    run = deep_log(tmp_path, layers=12, steps=30, decades=25)
    csv = pd.read_csv(run.path)
    expected = csv.pivot(index="global_step", columns="name", values="norm")[csv["name"].unique()]
    sheet = pd.read_excel(written(run, ["norm"]), "grad norm", index_col="global_step", engine=engine)
    pd.testing.assert_frame_equal(sheet, expected, check_names=False, rtol=1e-12, atol=0)


def test_data_sheet_is_frozen_wide_enough_and_scientific(tmp_path):
    name = "encoder.layers.10.attention.weight"
    sheet = book_of(write_log(tmp_path, rows({name: [1e-7]})))["grad rms"]
    assert sheet.freeze_panes == "B2"
    assert sheet.column_dimensions["B"].width > len(name)
    assert sheet["B2"].number_format == "0.000E+00"


def test_a_layer_that_joins_later_takes_its_place_in_the_model(tmp_path):
    lines = [row(0, "head", 1.0), row(10, "stem", 2.0), row(10, "head", 3.0)]
    sheet = book_of(write_log(tmp_path, lines))["grad rms"]
    assert values(sheet) == [["global_step", "stem", "head"], [0, None, 1], [10, 2, 3]]


def test_missing_nan_inf_and_overflow_look_different(tmp_path):
    lines = [row(0, "unused", None), row(0, "empty", 0.0, numel=0), row(0, "nan", nan), row(0, "up", inf)]
    lines += [row(0, "down", -inf), row(0, "skipped", inf, status="overflow"), row(0, "zero", 0.0)]
    sheet = book_of(write_log(tmp_path, lines), ["mean"])["grad mean"]
    assert values(sheet)[1] == [0, None, None, "NaN", "inf", "-inf", "inf", 0]
    assert sheet["E2"].fill.fgColor.rgb != sheet["G2"].fill.fgColor.rgb


def test_scalars_keep_every_digit_and_tell_nan_from_a_gap(tmp_path):
    scalars = [(0, "accuracy", 0.25), (0, "loss", 1 / 3), (1, "loss", nan)]
    sheet = book_of(write_log(tmp_path, [], scalars))["Scalars"]
    assert values(sheet) == [["global_step", "loss", "accuracy"], [0, 1 / 3, 0.25], [1, "NaN", None]]


def test_names_stay_text_on_every_sheet(tmp_path):
    run = write_log(
        tmp_path,
        rows({name: [1.0] for name in AWKWARD_NAMES}),
        [(0, name, 1.0) for name in AWKWARD_NAMES],
        parameters=[parameter(name) for name in AWKWARD_NAMES],
        findings=[finding("spike", "note", "=1+1", "=SUM(A1) <b>")],
        settings={"include": "=cmd"},
    )
    book = book_of(run)
    assert values(book["grad rms"])[0][1:] == values(book["Scalars"])[0][1:] == AWKWARD_NAMES
    assert [cells[0] for cells in values(book["Parameters"])][1:-1] == AWKWARD_NAMES
    assert list(layer_rows(book["Summary"])) == AWKWARD_NAMES
    assert {cell.data_type for sheet in book for cells in sheet for cell in cells} == {"s", "n", "b"}
    assert calamine(written(run), "grad rms")[0][1:] == AWKWARD_NAMES


def test_characters_that_xml_forbids_are_written_as_excel_codes(tmp_path):
    file = written(write_log(tmp_path, rows({name: [1.0] for name in CONTROL_NAMES})))
    header = values(openpyxl.load_workbook(file)["grad rms"])[0]
    assert [unescape(cell) for cell in header[1:]] == CONTROL_NAMES


@pytest.mark.parametrize("log", ["awkward", "large", "tuned"])
def test_the_file_passes_an_audit_against_the_standard(tmp_path, log):
    names = [*AWKWARD_NAMES, *CONTROL_NAMES]
    run = {
        "awkward": lambda: write_log(
            tmp_path, rows({name: [1.0, nan] for name in names}), [(0, "loss", 1.0)]
        ),
        "large": lambda: transformer_log(tmp_path),
        "tuned": tuned_run,
    }[log]()
    Path("book.xlsx").write_bytes(written(run, run.settings.get("stats", ["rms"])).read())
    audit = Path(sys.executable).with_name("openxml-audit")
    done = subprocess.run([audit, "-f", "microsoft365", "book.xlsx"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_more_names_than_excel_has_columns_go_on_to_another_sheet(tmp_path):
    names = [f"w{index}" for index in range(16_385)]
    run = write_log(tmp_path, [row(0, name, place + 1.0) for place, name in enumerate(names)])
    book = CalamineWorkbook.from_filelike(written(run))
    first, second = (book.get_sheet_by_name(name).to_python() for name in ("grad rms", "grad rms (2)"))
    assert first == [["global_step", *names[:16_383]], list(range(16_384))]
    assert second == [["global_step", "w16383", "w16384"], [0, 16_384, 16_385]]


def test_more_steps_than_excel_has_rows_go_on_to_another_sheet(tmp_path, monkeypatch):
    assert data_sheets.MAX_ROWS == 2**20
    monkeypatch.setattr(data_sheets, "MAX_ROWS", 3)
    book = book_of(write_log(tmp_path, rows({"w": [1.0, 2.0, 3.0]})))
    assert values(book["grad rms"]) == [["global_step", "w"], [0, 1], [10, 2]]
    assert values(book["grad rms (2)"]) == [["global_step", "w"], [20, 3]]


def test_a_sheet_is_split_before_it_could_need_zip64(tmp_path, monkeypatch):
    widest_cell = f'<c s="9999"><v>{-sys.float_info.min!r}</v></c>'
    assert (
        data_sheets.MAX_CELLS * len(widest_cell) + 2**20 * len('<row r="1048576"></row>')
        < zipfile.ZIP64_LIMIT
    )
    monkeypatch.setattr(data_sheets, "MAX_CELLS", 9)
    book = book_of(write_log(tmp_path, rows({"a": [1.0, 2.0, 3.0], "b": [4.0, 5.0, 6.0]})))
    assert values(book["grad rms"]) == [["global_step", "a", "b"], [0, 1, 4], [10, 2, 5]]
    assert values(book["grad rms (2)"]) == [["global_step", "a", "b"], [20, 3, 6]]


@pytest.mark.parametrize(
    ("wanted", "taken", "expected"),
    [
        ("lstm[0]:a/b\\c?*", [], "lstm_0__a_b_c__"),
        ("'quoted'", [], "quoted"),
        ("x" * 40, ["X" * 31], "x" * 27 + " (2)"),
        ("History", [], "History (2)"),
        ("", [], "Sheet"),
    ],
)
def test_sheet_names_obey_excels_rules(wanted, taken, expected):
    assert legal_name(wanted, taken) == expected


def test_parameters_and_submodels_without_a_gradient_stand_out(tmp_path):
    parameters = [
        parameter("stem.weight", (3, 2), "no_grad"),
        parameter("head.weight", (4, 3), grad_rms=2.0, aliases=["tied.weight"]),
        parameter("head.bias", (4,), grad_rms=1.0),
        parameter("teacher.weight", (5,), "frozen", optimizer=None),
    ]
    sheet = book_of(write_log(tmp_path, [], parameters=parameters))["Parameters"]
    header, *body = values(sheet)
    assert body[1][:7] == ["head.weight", "ok", "head", "(4, 3)", "float32", 12, True]
    assert body[1][header.index("aliases")] == "tied.weight"
    rms = pytest.approx(sqrt((12 * 2.0**2 + 4 * 1.0**2) / 16))
    assert [cells[-6:] for cells in body] == [
        ["stem", "no_grad", 1, 6, 6, None],
        ["head", "ok", 2, 16, 16, rms],
        ["teacher", "frozen", 1, 5, 0, None],
        ["(total)", "1 no_grad, 2 ok, 1 frozen", 4, 27, 22, rms],
    ]
    coloured = [cell.value for cells in sheet["2:4"] for cell in cells if cell.fill.fill_type]
    assert coloured == ["stem.weight", "no_grad", "stem", "no_grad"]


def test_run_sheet_has_settings_and_versions_but_no_internals(tmp_path):
    settings = {"include": ["a", "b"], "guard": True, "every_n_steps": 50}
    run = write_log(
        tmp_path,
        [],
        settings=settings,
        checks=CHECKS,
        versions={"torch": "2.10"},
        lineage=[{"id": "secret", "start": 0, "before": []}],
    )
    sheet = book_of(run)["Run"]
    expected = {"include": '["a", "b"]', "guard": True, "every_n_steps": 50, "torch": "2.10"}
    assert dict(values(sheet)).items() >= (expected | {"started": "2023-11-14 22:13:20 UTC"}).items()
    assert dict(values(sheet))["dead_units"] == 'could not run: needs track="output"'
    assert "secret" not in words(sheet)


def test_an_empty_run_gives_a_workbook_that_says_so():
    book = book_of(Run())
    assert book.sheetnames == ["Summary", "Scalars", "Parameters", "Run"]
    assert "The log has no rows." in words(book["Summary"])


def test_writing_leaves_the_global_random_state_alone(tmp_path):
    run = deep_log(tmp_path, layers=3, steps=3)
    python, numpy = random.getstate(), np.random.get_state()
    written(run)
    assert random.getstate() == python
    np.testing.assert_equal(np.random.get_state(), numpy)


def test_progress_counts_up_to_all_data_cells(tmp_path, monkeypatch):
    def update(bar, cells):
        bar.n += cells
        told.append((bar.n, bar.total))

    told = []
    monkeypatch.setattr(ProgressBar, "update", update)
    written(deep_log(tmp_path, layers=3, steps=5), ["rms", "mean"])
    assert told == [(30, 70), (60, 70), (70, 70)]


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_reads_names_numbers_and_charts(tmp_path):
    lines = rows({name: [1.5e-20, None, nan] for name in AWKWARD_NAMES})
    run = write_log(tmp_path, lines, [(0, "loss", 1.0), (0, "grad_norm", 2.0)])
    (tmp_path / "book.xlsx").write_bytes(written(run).read())
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "ods", "book.xlsx"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with open(tmp_path / "book.ods", "rb") as file:
        header, *body = calamine(file, "grad rms")
    assert header[1:] == AWKWARD_NAMES
    assert [cells[-1] for cells in body] == [1.5e-20, "", "NaN"]
    parts = zipfile.ZipFile(tmp_path / "book.ods").namelist()
    assert sum(name.startswith("Object ") and name.endswith("content.xml") for name in parts) == 4
