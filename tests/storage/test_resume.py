"""An interrupted and resumed run leaves the log of an uninterrupted one."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from pandas.testing import assert_frame_equal

from lightning_gradlog import GradlogWarning, NonFiniteError, read
from tests.reference import assert_rows, mse, plain_loop, singly
from tests.training import At, Gan, Module, batches, fit, loader, mlp, monitor, trainer

# The same batch throughout, since Lightning starts a loader anew when it resumes in mid-epoch.
DATA = batches(1) * 4


class Validated(Module):
    def training_step(self, batch, batch_idx):
        self.log("train", loss := mse(self.net, batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", mse(self.net, batch), batch_size=1)

    def on_train_epoch_end(self):
        self.log("closing", float(self.current_epoch))


def crash(trainer):
    raise KeyError("crash")


def train(*callbacks, module=Validated, checkpoints=None, include="*", watch=None, **options):
    """12 steps in 3 epochs, with a checkpoint in `ckpt/` after each epoch."""
    checkpoints = {"filename": "{step}", "save_on_train_epoch_end": True} | (checkpoints or {})
    saver = ModelCheckpoint("ckpt", save_top_k=-1, **checkpoints)
    watcher = monitor(include, **{"track": ("grad", "update"), "every_n_steps": 2} | (watch or {}))
    options = {"max_epochs": 3, "enable_checkpointing": True, "validation": DATA[:1]} | options
    return fit(module(), DATA, watcher, saver, *callbacks, **options)


def interrupted(step=11, *callbacks, **options):
    with pytest.raises(KeyError, match="crash"):
        train(At(step, crash), *callbacks, **options)


@pytest.fixture
def whole():
    return train(watch={"dirpath": "whole"}, checkpoints={"filename": "whole-{step}"})


def assert_same_log(folder, whole):
    assert_frame_equal(read(folder).frame, whole.frame)
    scalars = [pd.read_csv(path.replace(".csv", ".scalars.csv")) for path in (read(folder).path, whole.path)]
    assert_frame_equal(*(table.sort_values(["global_step", "name"], ignore_index=True) for table in scalars))


def test_resuming_from_an_older_checkpoint_sets_the_later_rows_aside(whole):
    interrupted()
    train(ckpt_path="ckpt/step=4.ckpt")
    assert_same_log("log", whole)
    assert pd.read_csv("log/gradients.superseded.csv")["global_step"].unique().tolist() == [4, 6, 8, 10]


@pytest.mark.parametrize("step", [3, 6])
def test_resuming_in_mid_epoch(whole, step):
    checkpoints = {"every_n_train_steps": 3, "save_on_train_epoch_end": False}
    interrupted(checkpoints=checkpoints)
    train(ckpt_path=f"ckpt/step={step}.ckpt", checkpoints=checkpoints)
    assert_same_log("log", whole)


def test_resuming_from_the_checkpoint_that_an_exception_leaves(whole):
    interrupted(7, OnExceptionCheckpoint("."))
    assert train(OnExceptionCheckpoint("."), ckpt_path="on_exception.ckpt").frame.equals(whole.frame)


def test_a_new_version_folder_gets_the_whole_history_and_the_old_one_stays(whole):
    watch = {"dirpath": None, "save_tensors": "fc2.bias"}
    interrupted(watch=watch, logger=CSVLogger("."))
    before = Path("lightning_logs/version_0/gradlog/gradients.csv").read_bytes()
    run = train(ckpt_path="ckpt/step=8.ckpt", watch=watch, logger=CSVLogger("."))
    assert_same_log("lightning_logs/version_1", whole)
    assert Path("lightning_logs/version_0/gradlog/gradients.csv").read_bytes() == before
    means = [run.tensor("net.fc2.bias", step).mean().item() for step in range(0, 12, 2)]
    assert means == pytest.approx(whole.wide("mean")["net.fc2.bias"].tolist())


def test_saved_tensors_past_the_checkpoint_are_set_aside_too():
    interrupted(watch={"save_tensors": "*"})
    train(ckpt_path="ckpt/step=4.ckpt", watch={"save_tensors": "*"}, max_steps=6)
    saved = sorted(path.name[5:-3] for path in Path("log/gradients.tensors").glob("*.pt"))
    assert (saved, len(list(Path("log").glob("*/superseded-*/*.pt")))) == (["000000", "000002", "000004"], 4)


def test_going_back_to_a_branch_that_was_set_aside_restores_it_and_mixes_nothing(whole):
    class Other(Validated):
        def training_step(self, batch, batch_idx):
            return 2 * super().training_step(batch, batch_idx)

    interrupted()
    for _ in range(2):
        other = train(ckpt_path="ckpt/step=4.ckpt", module=Other, checkpoints={"filename": "other-{step}"})
        train(ckpt_path="ckpt/step=8.ckpt", checkpoints={"filename": "again-{step}"})
        assert_same_log("log", whole)
    train(ckpt_path="ckpt/other-step=8.ckpt", module=Other, checkpoints={"filename": "last-{step}"})
    assert_frame_equal(read("log").frame, other.frame)


def test_damage_in_the_rows_that_were_set_aside_leaves_a_gap_and_stops_no_training():
    interrupted()
    train(ckpt_path="ckpt/step=4.ckpt", max_steps=5, checkpoints={"filename": "other-{step}"})
    path = Path("log/gradients.superseded.csv")
    path.write_text(path.read_text().replace(",ok,28,", ",ok,many,", 1))
    with pytest.warns(GradlogWarning, match="lacks the rows from step 3 to step 6"):
        run = train(ckpt_path="ckpt/step=8.ckpt")
    assert run.wide("rms").index.tolist() == [0, 2, 8, 10]


def test_changed_patterns_keep_the_old_rows(whole):
    interrupted(include="fc2")
    frame = train(ckpt_path="ckpt/step=8.ckpt").frame
    kept = whole.frame.query("global_step >= 8 or name.str.contains('fc2')", engine="python")
    assert_frame_equal(frame, kept.reset_index(drop=True))


def test_a_checkpoint_made_without_the_callback_starts_a_log_at_its_step(whole):
    (plain := trainer(max_epochs=1)).fit(Validated(), loader(DATA), loader(DATA[:1]))
    plain.save_checkpoint("plain.ckpt")
    assert_frame_equal(
        train(ckpt_path="plain.ckpt").frame, whole.frame.query("global_step >= 4").reset_index(drop=True)
    )


def test_with_the_old_log_gone_there_is_a_warning_and_training_goes_on(whole):
    interrupted()
    shutil.rmtree("log")
    with pytest.warns(GradlogWarning, match="is gone, so the new log starts at step 8"):
        frame = train(ckpt_path="ckpt/step=8.ckpt").frame
    assert_frame_equal(frame, whole.frame.query("global_step >= 8").reset_index(drop=True))


def test_another_runs_log_under_the_old_name_is_not_taken_for_the_old_log():
    interrupted()
    shutil.rmtree("log")
    other = fit(Module(), batches(9), monitor())
    with pytest.warns(GradlogWarning, match="is gone"):
        assert train(ckpt_path="ckpt/step=8.ckpt").path.endswith("gradients-v1.csv")
    assert_frame_equal(read("log/gradients.csv").frame, other.frame)


def test_a_log_that_was_moved_is_found_in_the_new_folder(whole):
    interrupted()
    os.rename("log", "moved")
    train(ckpt_path="ckpt/step=8.ckpt", watch={"dirpath": "moved"})
    assert_same_log("moved", whole)


def test_a_torn_last_line_is_mended(whole):
    interrupted(8)
    for path, torn in (
        ("log/gradients.csv", "8,2,grad,net.fc1.weight,ok,28,0.0"),
        ("log/gradients.scalars.csv", "8,2,loss,1"),
    ):
        with open(path, "a") as file:
            file.write(torn)
    train(ckpt_path="ckpt/step=8.ckpt")
    assert_same_log("log", whole)
    assert not os.path.exists("log/gradients.superseded.csv")


def test_rows_missing_before_the_checkpoint_are_reported():
    interrupted()
    lines = Path("log/gradients.csv").read_text().splitlines(keepends=True)
    Path("log/gradients.csv").write_text("".join(lines[:17]))
    with pytest.warns(GradlogWarning, match="lacks the rows from step 3 to step 6"):
        train(ckpt_path="ckpt/step=8.ckpt")


@pytest.mark.parametrize("with_json", [True, False])
def test_a_resume_continues_a_log_that_a_spreadsheet_has_saved_and_keeps_that_version(whole, with_json):
    interrupted()
    for path in ("log/gradients.csv", "log/gradients.scalars.csv"):
        table = pd.read_csv(path, dtype=str).assign(note="mine").iloc[:, ::-1].rename(columns=str.upper)
        numbers = table.columns.difference(["NAME"])
        table[numbers] = table[numbers].apply(lambda column: column.str.replace(".", ","))
        text = "My run\r\n\r\n" + table.to_csv(sep=";", index=False, lineterminator="\r\n")
        Path(path).write_bytes(text.encode("utf-16"))
    edited = Path("log/gradients.csv").read_bytes()
    if not with_json:
        os.remove("log/gradients.json")
    train(ckpt_path="ckpt/step=8.ckpt")
    assert_same_log("log", whole)
    assert Path("log/gradients.csv.edited-1").read_bytes() == edited


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("gradients.csv", "a,b\n1,2\n", "gradients.csv"),
        ("gradients.json", '{"gradlog_format": 2}', "format 2"),
    ],
)
def test_a_log_that_cannot_be_read_is_left_alone_and_training_goes_on(file, content, cause):
    interrupted()
    Path("log", file).write_text(content)
    rows = Path("log/gradients.csv").read_bytes()
    with pytest.warns(GradlogWarning, match=f"{cause}.*left as it is"):
        run = train(ckpt_path="ckpt/step=8.ckpt")
    assert (Path(run.path).name, run.wide("rms").index.tolist()) == ("gradients-v1.csv", [8, 10])
    assert Path("log", file).read_text() == content
    assert Path("log/gradients.csv").read_bytes() == rows


def test_a_damaged_side_table_costs_a_resume_only_itself(whole):
    interrupted()
    Path("log/gradients.scalars.csv").write_text("my notes\n")
    with pytest.warns(GradlogWarning, match="scalars.csv is not a table of a log.*damaged file is kept"):
        run = train(ckpt_path="ckpt/step=8.ckpt")
    assert_frame_equal(run.frame, whole.frame)
    assert_frame_equal(run.steps, whole.steps)
    assert Path("log/gradients.scalars.csv.edited-1").read_text() == "my notes\n"


def test_an_edit_after_the_checkpoint_and_a_foreign_superseded_file_are_both_kept(whole):
    interrupted()
    with open("log/gradients.csv", "a") as file:
        file.write("# my note\n")
    Path("log/gradients.superseded.csv").write_text("mine\n")
    train(ckpt_path="ckpt/step=8.ckpt")
    assert_same_log("log", whole)
    assert Path("log/gradients.csv.edited-1").read_text().endswith("# my note\n")
    assert Path("log/gradients.superseded.csv.edited-1").read_text() == "mine\n"
    assert pd.read_csv("log/gradients.superseded.csv")["global_step"].unique().tolist() == [8, 10]


def test_a_log_that_was_sorted_and_doubled_is_in_order_again_after_a_resume(whole):
    interrupted()
    path = Path("log/gradients.csv")
    header, *lines = path.read_text().splitlines(keepends=True)
    path.write_text(header + "".join(sorted(lines * 2, key=lambda line: -int(line.partition(",")[0]))))
    train(ckpt_path="ckpt/step=8.ckpt")
    assert path.read_text() == Path(whole.path).read_text()


@pytest.mark.parametrize("file", ["gradients.csv", "gradients.scalars.csv"])
def test_early_rows_that_were_pasted_below_the_last_are_not_carried_over_twice(whole, file):
    train(max_epochs=2)
    path = Path("log", file)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines + lines[1:3]))
    train(ckpt_path="ckpt/step=8.ckpt")
    assert pd.read_csv(path)["global_step"].is_monotonic_increasing
    assert_same_log("log", whole)


def test_each_optimizers_count_survives_a_resume():
    options = {"module": lambda: Gan(3), "validation": None, "watch": {"every_n_steps": 3}}
    whole = train(**options).frame
    assert_frame_equal(train(ckpt_path="ckpt/step=6.ckpt", **options).frame, whole)


def test_the_state_is_builtins_and_does_not_grow_with_the_run():
    sizes = []
    for steps in (60, 600):
        (run := trainer(monitor(track=("grad", "output")))).fit(Module(), loader(batches(steps)))
        run.save_checkpoint("state.ckpt")
        [state] = torch.load("state.ckpt", weights_only=True)["callbacks"].values()
        assert json.loads(json.dumps(state)) == state
        sizes.append(len(json.dumps(state)))
    assert sizes[1] < 1.1 * sizes[0] < 16_000


def test_rows_are_on_disk_when_a_checkpoint_is():
    seen = []
    train(At(4, lambda _: seen.extend(read("log").wide("rms").index)))
    assert seen == [0, 2]


def test_a_second_run_takes_a_new_name():
    watcher = monitor()
    first, second = (fit(Module(), batches(steps), watcher) for steps in (2, 3))
    assert_frame_equal(read("log/gradients.csv").frame, first.frame)
    with pytest.warns(GradlogWarning, match="opening the newest, 'gradients-v1.csv'"):
        assert_rows(read("log").frame, plain_loop(mlp(), singly(batches(3)))["grad"])
    assert second.path.endswith("gradients-v1.csv")


def test_a_workbook_left_on_its_own_is_not_overwritten():
    Path("log").mkdir()
    Path("log/gradients.xlsx").write_text("mine")
    fit(Module(), batches(1), monitor(excel=True))
    assert Path("log/gradients.xlsx").read_text() == "mine"


def test_a_second_fit_that_goes_on_from_the_first_continues_its_log():
    (run := trainer(monitor())).fit(module := Module(), loader(batches(2)))
    run.fit_loop.max_epochs = 2
    run.fit(module, loader(batches(2)))
    assert_rows(read("log").frame, plain_loop(mlp(), singly(batches(2) * 2))["grad"])


def test_a_second_fit_continues_after_a_resume_but_not_from_a_foreign_checkpoint():
    (plain := trainer(max_epochs=3)).fit(Module(), loader(DATA))
    plain.save_checkpoint("plain.ckpt")
    fit(Module(), DATA, monitor(), At(4, lambda t: t.save_checkpoint("own.ckpt")), max_epochs=2)
    run, module = trainer(watcher := monitor()), Module()
    for epochs, checkpoint in ((2, "own.ckpt"), (3, None)):
        run.fit_loop.max_epochs = epochs
        run.fit(module, loader(DATA), ckpt_path=checkpoint)
    assert watcher.run.wide("rms").index.tolist() == list(range(run.global_step))
    run.fit_loop.max_epochs = 4
    run.fit(module, loader(DATA), ckpt_path="plain.ckpt")
    assert watcher.run.wide("rms").index.tolist() == [12, 13, 14, 15]


def test_the_json_file_is_whole_from_the_start_of_a_resume():
    interrupted()
    seen = []
    train(At(8, lambda _: seen.append(len(read("log").parameters))), ckpt_path="ckpt/step=8.ckpt")
    assert seen == [4]


def test_the_scalars_of_a_step_that_raised_give_way_to_those_of_its_repeat():
    def loss(net, batch):
        return mse(net, batch) * (torch.nan if module.global_step == 2 else 1)

    module = Module(loss=loss)
    with pytest.raises(NonFiniteError, match="At step 2"):
        fit(
            module, DATA, monitor(on_nonfinite="raise"), OnExceptionCheckpoint("."), enable_checkpointing=True
        )
    run = fit(Module(), DATA, monitor(), ckpt_path="on_exception.ckpt")
    assert run.scalars["loss"].to_dict() == pytest.approx(plain_loop(mlp(), singly(DATA))["loss"])
    assert run.findings.empty


def test_resuming_a_run_that_is_still_going_leaves_its_files_to_it(whole):
    branches = []
    train(At(9, lambda _: branches.append(train(ckpt_path="ckpt/step=4.ckpt"))))
    assert_same_log("log/gradients.csv", whole)
    assert_same_log("log/gradients-v1.csv", whole)


class Tunable(Validated):
    lr, batch_size = 0.1, 2

    def train_dataloader(self):
        return loader(batches(4, (self.batch_size, 4)))

    def val_dataloader(self):
        return loader(DATA)

    def test_step(self, batch, batch_idx):
        pass


def test_tuning_a_dev_run_validating_and_testing_leave_no_files():
    module, run = Tunable(), trainer(monitor(dirpath=None))
    Tuner(run).lr_find(module, num_training=5, update_attr=False)
    Tuner(run).scale_batch_size(module, max_trials=2)
    trainer(monitor(dirpath=None)).validate(module, loader(DATA))
    run.test(module, loader(DATA))
    trainer(monitor(), fast_dev_run=True).fit(module, val_dataloaders=loader(DATA))
    assert os.listdir() == []
    run.fit(module)
    assert read("gradlog").wide("rms").index.tolist() == [0, 1, 2, 3]


def test_a_learning_rate_search_within_fit_leaves_no_rows():
    run = fit(
        Tunable(),
        DATA,
        monitor(),
        LearningRateFinder(num_training_steps=9, update_attr=False),
        max_epochs=-1,
        max_steps=4,
    )
    assert run.wide("rms").index.tolist() == [0, 1, 2, 3]
    assert_rows(run.frame[:4], plain_loop(mlp(), singly(DATA[:1]))["grad"])
