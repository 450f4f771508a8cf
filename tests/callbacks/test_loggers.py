"""`log_to_logger`, with the real libraries, offline."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_gradlog import GradlogWarning
from tests.reference import values_of
from tests.report.test_answers import norms, reference
from tests.report.tuning import tuned_run
from tests.training import At, Module, batches, fit, monitor

SPIKE = "At step 22 (epoch 0, batches 44 to 45)"


def train(logger):
    return tuned_run(trainer={"logger": logger}, log_to_logger=True, excel=True)


def assert_is_the_last_workbook(path):
    with open(path, "rb") as file:
        assert "The run finished" in openpyxl.load_workbook(file)["Summary"]["B1"].value


def test_tensorboard_gets_the_norm_the_histograms_and_the_findings():
    train(logger := TensorBoardLogger("."))
    events = EventAccumulator(logger.log_dir, {"histograms": 0}).Reload()
    sent = {event.step: event.value for event in events.Scalars("gradients/total_norm")}
    assert sent == pytest.approx({step: norms()[step] for step in (*range(0, 30, 3), 22)}, rel=1e-4)
    assert {"gradients/cosine", "gradients/noise_scale", "gradients/applied_norm"} < set(
        events.Tags()["scalars"]
    )
    histogram = events.Histograms("gradients/grad_histogram/net.fc1.weight")[1].histogram_value
    expected = np.histogram(values_of(reference()["grad"][3]["net.fc1.weight"]), histogram.bucket_limit)[0]
    assert (histogram.num, histogram.bucket[1:]) == (28, expected.tolist())
    assert SPIKE in events.Tensors("gradients/findings/text_summary")[-1].tensor_proto.string_val[0].decode()


def test_mlflow_gets_the_norm_the_findings_and_the_workbook(mlflow):
    train(logger := MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri()))
    sent = logger.experiment.get_metric_history(logger.run_id, "gradients/total_norm")
    assert {metric.step: metric.value for metric in sent}[27] == pytest.approx(norms()[27], rel=1e-4)
    [folder] = Path("mlruns").glob(f"*/{logger.run_id}/artifacts/gradients")
    assert SPIKE in (folder / "findings.txt").read_text()
    assert_is_the_last_workbook(folder / "gradients.xlsx")


def test_wandb_gets_all_of_it(wandb):
    train(WandbLogger(id="a1", offline=True))
    wandb.finish()
    [record] = Path("wandb").glob("offline-run-*/run-a1.wandb")
    for text in (
        b"gradients/total_norm",
        b"gradients/grad_histogram/net.fc1.weight",
        b'"histogram"',
        b"gradients-a1",
    ):
        assert text in record.read_bytes()
    [table] = Path("wandb").glob("offline-run-*/files/media/table/gradients/findings*.json")
    assert SPIKE in json.loads(table.read_text())["data"][0][-1]
    [staged] = [path for path in Path().glob("artifacts/staging/*") if path.read_bytes().startswith(b"PK")]
    assert_is_the_last_workbook(staged)


def test_the_upload_waits_for_the_users_checkpoint_and_its_failure_costs_one_warning(mlflow):
    logger, was_saved = MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri()), []
    logger.experiment.log_artifact = lambda *_: was_saved.append(Path("on_exception.ckpt").exists()) or [][0]
    callbacks = monitor(log_to_logger=True, excel=True), OnExceptionCheckpoint("."), At(2, lambda _: 1 / 0)
    with (
        pytest.raises(ZeroDivisionError),
        pytest.warns(GradlogWarning, match="refused the gradient workbook"),
    ):
        fit(Module(), batches(3), *callbacks, logger=logger, enable_checkpointing=True)
    assert was_saved == [True]
