"""What the verdict covers, and findings that the user accepts."""

import ast
import json
import re

import openpyxl
import pytest
from torch import nn

from lightning_gradlog import GradientMonitor, GradlogWarning, list_runs, read
from lightning_gradlog.cli import main
from lightning_gradlog.recording.step_table import StepTable
from tests.diagnosis.trainings import Net, examples, learner
from tests.report.books import book_of, words
from tests.report.logs import CHECKS, rows, write_log
from tests.training import ROOT, At, fit, monitor


def with_unused_layers():
    net = Net()
    net.pooler, net.spare = nn.Linear(2, 2), nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(9))
    return learner(net)


def verdicts(capsys):
    """Of the console, the workbook and the terminal."""
    console = capsys.readouterr().out.splitlines()[-1]
    main(["show", "log"])
    shown = capsys.readouterr().out.split("\n\n")[1].splitlines()[0]
    assert shown == openpyxl.load_workbook("log/gradients.xlsx")["Summary"]["A1"].value + "."
    return re.search(r"tensors, (.*)\. See", console)[1], shown


def test_nothing_found_says_what_it_covers(capsys):
    fit(learner(), examples(5), monitor("head", excel=True))
    assert verdicts(capsys) == ("nothing found", "Nothing found in 2 of 8 tensors.")


def test_a_crashed_run_has_no_verdict(capsys):
    with pytest.raises(ZeroDivisionError):
        fit(learner(), examples(5), monitor(excel=True), At(3, lambda _: 1 / 0))
    assert verdicts(capsys) == ("no verdict, as the run failed", "No verdict: the run failed.")
    assert_both_checks_fail("the run failed", capsys)


def assert_both_checks_fail(reason, capsys):
    for command in ("show", "runs"):
        assert main([command, "log", "--check"]) == 1
        assert capsys.readouterr().err.endswith(f"gradients.csv: {reason}.\n")


@pytest.mark.parametrize(("state", "reason"), [("killed", "the run was killed"), ("lost", "the run failed")])
def test_any_state_but_running_and_finished_is_an_early_end_in_every_view(state, reason, tmp_path, capsys):
    run = write_log(tmp_path / "log", rows({"w": [1.0]}), state=state, steps=8, checks=CHECKS)
    assert main(["show", "log"]) == 0
    for text in (capsys.readouterr().out, words(book_of(run)["Summary"]), run._repr_html_()):
        assert f"No verdict: {reason}" in text
        assert "The log reaches step 7." in text
    assert list_runs("log")["verdict"].tolist() == ["no verdict"]
    assert_both_checks_fail(reason, capsys)


def test_a_stopped_recording_has_no_verdict(capsys, monkeypatch):
    def break_it(_):
        monkeypatch.setattr(StepTable, "add", None)

    with pytest.warns(GradlogWarning, match="logging has stopped"):
        fit(learner(), examples(5), monitor(excel=True), At(3, break_it))
    assert verdicts(capsys) == ("no verdict, as the recording stopped", "No verdict: the recording stopped.")
    assert_both_checks_fail("the recording stopped", capsys)


def test_an_empty_log_is_not_checked(capsys):
    module = learner()
    module.automatic_optimization, module.training_step = False, lambda batch, batch_idx: None
    fit(module, examples(3), monitor(excel=True))
    assert verdicts(capsys) == ("nothing checked", "Not checked.")
    assert_both_checks_fail("no check has run", capsys)


def test_a_run_that_is_still_going_passes_the_check_but_is_not_called_clear(capsys):
    codes = []
    check = At(3, lambda _: codes.append(main(["show", "log", "--check"])))
    fit(learner(), examples(5), monitor(flush_every_n_steps=2), check)
    assert codes == [0]
    assert "No findings so far in 8 of 8 tensors." in capsys.readouterr().out


def test_the_text_in_a_warning_silences_it(capsys):
    with pytest.warns(GradlogWarning) as caught:
        fit(with_unused_layers(), examples(12), monitor(dirpath="first"))
    [text] = [str(warning.message) for warning in caught if warning.category is GradlogWarning]
    ignore = ast.literal_eval(re.search(r"ignore=(.*)\.$", text)[1])
    assert ignore == ("no_grad:net.pooler", "no_grad:net.spare.*.*")
    run = fit(with_unused_layers(), examples(12), monitor(ignore=ignore, excel=True))
    assert run.findings.empty
    assert run.settings["ignore"] == list(ignore)
    assert verdicts(capsys) == ("nothing found (1 ignored)", "Nothing found in 28 of 28 tensors (1 ignored).")
    assert main(["show", "log", "--check"]) == 0


def test_ignoring_one_layer_does_not_hide_another():
    with pytest.warns(GradlogWarning, match=r"reached 'net.spare' \(18 trainable"):
        run = fit(with_unused_layers(), examples(12), monitor(ignore="no_grad:pooler"))
    assert run.findings["name"].tolist() == ["net.spare"]


@pytest.mark.filterwarnings("ignore:.no_grad")
@pytest.mark.parametrize(
    ("ignore", "code"),
    [("spike", 1), ("no_grad", 0), ("no_grad:pooler", 1), ("no_grad:pooler no_grad:re:spare", 0)],
)
def test_the_command_line_ignores_a_finding_only_if_all_its_layers_match(ignore, code, capsys):
    fit(with_unused_layers(), examples(12), monitor())
    capsys.readouterr()
    assert (
        main(["show", "log", "--check", "--json", *(f"--ignore={entry}" for entry in ignore.split())]) == code
    )
    shown = json.loads(capsys.readouterr().out)
    assert (len(shown["findings"]), len(shown["ignored"])) == (code, 1 - code)


def test_a_finding_of_release_0_1_can_be_ignored(capsys):
    assert main(["show", str(ROOT / "tests" / "fixtures" / "format-1"), "--ignore", "no_grad:spare"]) == 0
    assert "Nothing found in 4 of 5 tensors (1 ignored)." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ignore", "error", "words"),
    [
        ("spikes", ValueError, "Closest: 'spike'"),
        ("no_grad:", ValueError, "after the colon"),
        ("no_grad:type:Linear", ValueError, "after the colon"),
        ("no_grad:re:(", ValueError, "not a valid regular expression"),
        ([3], TypeError, "takes texts such as"),
    ],
)
def test_a_wrong_entry_fails_in_the_constructor(ignore, error, words):
    with pytest.raises(error, match=words):
        GradientMonitor(ignore=ignore)


def test_a_run_has_its_checks_and_settings():
    fit(learner(), examples(5), monitor("head", guard=False, every_n_steps=2))
    run = read("log")
    checks = run.checks.set_index("rule")
    assert checks.loc["nonfinite"].tolist() == [True, ""]
    assert checks.loc["spike"].tolist() == [False, "needs guard=True"]
    assert (run.settings["include"], run.settings["every_n_steps"]) == (["head"], 2)
