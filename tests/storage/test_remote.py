"""Folders on S3, against moto's server on loopback, and on other fsspec file systems."""

import os
import uuid

import fsspec
import pandas as pd
import pytest
import torch
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from moto.server import ThreadedMotoServer

from lightning_gradlog import GradientRecorder, GradlogWarning, read
from tests.reference import assert_rows, plain_loop, singly
from tests.training import At, Module, batches, fit, mlp, monitor

DATA = batches(1) * 8


def expected():
    return plain_loop(mlp(), singly(DATA))["grad"]


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": settings["AWS_ENDPOINT_URL"]})
        yield fsspec.filesystem("s3")
    server.stop()


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def test_a_remote_default_root_dir_gets_all_files(s3, bucket):
    seen = []
    watcher = monitor(dirpath=None, excel=True, flush_every_n_steps=2, save_tensors="fc2.bias")
    fit(
        Module(),
        DATA,
        watcher,
        At(5, lambda _: seen.extend(read(bucket).wide("rms").index)),
        default_root_dir=bucket,
    )
    run = read(f"{bucket}/gradlog")
    assert_rows(run.frame, expected())
    assert seen == [0, 1, 2, 3]
    assert torch.equal(run.tensor("net.fc2.bias", 3).double(), expected()[3]["net.fc2.bias"])
    with s3.open(f"{bucket}/gradlog/gradients.xlsx") as file:
        assert len(pd.read_excel(file, "grad rms", engine="openpyxl")) == 8
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("first", "second"), [("{}/a", "{}/a"), ("{}/a", "{}/b"), ("{}/a", "local"), ("local", "{}/a")]
)
def test_a_resume_carries_the_history_within_and_between_stores(bucket, first, second):
    fit(Module(), DATA, monitor(dirpath=first.format(bucket)), At(3, lambda t: t.save_checkpoint("at3.ckpt")))
    fit(Module(), DATA * 2, monitor(dirpath=second.format(bucket)), ckpt_path="at3.ckpt", max_steps=8)
    assert_rows(read(second.format(bucket)).frame, expected())


@pytest.mark.parametrize("second", ["a", "b"])
def test_a_remote_log_has_its_history_from_the_start_of_a_resume(tmp_path, second):
    seen, store = [], f"memory://{tmp_path.name}"
    fit(Module(), DATA, monitor(dirpath=f"{store}/a"), At(3, lambda t: t.save_checkpoint("at3.ckpt")))
    look = At(3, lambda _: seen.extend(read(f"{store}/{second}").wide("rms").index))
    fit(Module(), DATA, monitor(dirpath=f"{store}/{second}"), look, ckpt_path="at3.ckpt")
    assert seen == [0, 1, 2]


def test_a_name_that_is_taken_after_the_listing_is_not_overwritten(bucket, monkeypatch):
    first = fit(Module(), DATA[:2], monitor(dirpath=bucket))
    monkeypatch.setattr("lightning_gradlog.storage.files.names_in", lambda _: [])
    assert fit(Module(), DATA, monitor(dirpath=bucket)).path == f"{bucket}/gradients-v1.csv"
    assert read(f"{bucket}/gradients.csv").frame.equals(first.frame)


def test_a_run_whose_log_another_has_resumed_moves_on_with_all_its_rows(bucket):
    def branch(_):
        fit(Module(), DATA, monitor(dirpath=bucket), ckpt_path="at3.ckpt", max_steps=4)

    with pytest.warns(GradlogWarning, match="taken over"):
        fit(
            Module(),
            DATA,
            monitor(dirpath=bucket),
            At(3, lambda t: t.save_checkpoint("at3.ckpt")),
            At(6, branch),
        )
    assert_rows(read(f"{bucket}/gradients-rescued.csv").frame, expected())
    assert read(f"{bucket}/gradients.csv").wide("rms").index.tolist() == [0, 1, 2, 3]


def test_a_large_log_grows_on_the_server_without_being_sent_again(s3, bucket, monkeypatch):
    net = torch.nn.ParameterDict({f"{'x' * 3000}{n}": torch.ones(1) for n in range(1000)})
    with GradientRecorder(
        net, dirpath=bucket, every_n_steps=1, flush_every_n_steps=1, excel=False, track="weight"
    ) as log:
        log.step()
        log.step()
        sent, put = [], s3.put_file
        monkeypatch.setattr(s3, "put_file", lambda local, remote: (sent.append(remote), put(local, remote)))
        log.step()
        assert not [path for path in sent if path.endswith("gradients.csv")]
        assert sent
    assert read(bucket).frame["global_step"].value_counts().to_dict() == {0: 1000, 1: 1000, 2: 1000}
    assert len(s3.find(bucket)) == 4


def test_a_missing_bucket_fails_before_the_first_step(s3):
    with pytest.raises(OSError, match="Cannot write the gradient log in s3://no-such-bucket/log"):
        fit(Module(), DATA, monitor(dirpath="s3://no-such-bucket/log"))


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_outage_loses_nothing(s3, bucket, comes_back):
    events = [
        At(3, lambda _: s3.rm(bucket, recursive=True)),
        At(7, lambda _: comes_back and s3.mkdir(bucket)),
    ]
    with pytest.warns(GradlogWarning, match=r"Cannot write|gradients-rescued\.csv instead"):
        fit(Module(), DATA, monitor(dirpath=bucket, flush_every_n_steps=2), *events)
    assert_rows(read(bucket if comes_back else "gradients-rescued.csv").frame, expected())


def test_a_file_system_with_folders_and_renames(tmp_path):
    class Drive(DirFileSystem):
        protocol, cachable = "drive", False

        def __init__(self):
            super().__init__(str(tmp_path), LocalFileSystem())

    fsspec.register_implementation("drive", Drive, clobber=True)
    fit(Module(), DATA, monitor(dirpath="drive://deep/log", flush_every_n_steps=2, save_tensors="*"))
    assert_rows(read("drive://deep/log").frame, expected())
    assert sorted(os.listdir("deep/log")) == [
        f"gradients.{e}" for e in ("csv", "json", "scalars.csv", "steps.csv", "tensors")
    ]
