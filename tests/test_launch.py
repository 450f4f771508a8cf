"""`gradlog run` on scripts that know nothing of us. Each start of Python takes seconds, so there are few."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from lightning_gradlog import list_runs, read
from lightning_gradlog.cli import main
from tests.callbacks.test_manual import gan_loop
from tests.distributed.test_ranks import free_port
from tests.hugging import by_hand, llama
from tests.reference import assert_parts, assert_rows, every, plain_loop, singly
from tests.training import LOOPBACK, batches, finish, mlp, python

# As in tests/training.py, which would import Lightning and this package.
PLAIN = """
import sys, torch
from collections import OrderedDict
from torch import nn

def mlp():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(fc1=nn.Linear(4, 7), act=nn.Tanh(), fc2=nn.Linear(7, 3)))

def batches(count):
    source = torch.Generator().manual_seed(1)
    return [(torch.randn(5, 4, generator=source), torch.randn(5, 3, generator=source)) for _ in range(count)]

def train(net, data):
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu")
    for x, y in data:
        optimizer.zero_grad()
        scaler.scale(nn.functional.mse_loss(net(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
"""
OPTIONS = "--every-n-steps", "2", "--no-excel"


def gradlog_run(script, *options, arguments=(), code=0):
    Path("train.py").write_text(script)
    command = "-m", "lightning_gradlog", "run", *options, "train.py", *arguments
    return finish(python(*command, env=LOOPBACK), code=code)


def expected(steps, prefix=""):
    return every(2, plain_loop(mlp(), singly(batches(steps)), prefix=prefix)["grad"])


def test_a_plain_script_keeps_its_name_arguments_and_exit_code_and_each_of_its_trainings_gets_a_log():
    script = (
        PLAIN
        + """
print("I am", __name__, sys.argv[1:], sys.path[0] == __file__.rpartition("/")[0])
for steps in (3, 5):
    train(mlp(), batches(steps))

torch.manual_seed(0)
g, d, unused = nn.Linear(4, 3), nn.Linear(3, 1), mlp()
optimizers = torch.optim.SGD(d.parameters(), 0.1), torch.optim.SGD(g.parameters(), 0.1)
for x, y in batches(4):
    losses = lambda: (d(g(x).detach()) - d(y)).tanh().mean(), lambda: -d(g(x)).tanh().mean()
    for optimizer, loss in zip(optimizers, losses):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

# Its steps have a closure, and another model is trained in between.
main = mlp()
optimizer = torch.optim.SGD(main.parameters(), 0.1)
for step, (x, y) in enumerate(batches(7)):
    optimizer.zero_grad()
    optimizer.step(lambda: nn.functional.mse_loss(main(x), y).backward())
    if step == 2:
        train(mlp(), batches(1))
sys.exit(7)
"""
    )
    output = gradlog_run(script, "--every-n-steps", "2", arguments=["--name", "-m", "x y"], code=7)
    assert "I am __main__ ['--name', '-m', 'x y'] True" in output
    first, second, critic, generator, *last = map(read, list_runs("gradlog")["path"])
    assert_rows(first.frame, expected(3))
    assert_rows(second.frame, expected(5))
    turns = list(gan_loop(batches(4), 1, 2)[0].values())
    for run, name, own in ((critic, "d", turns[::2]), (generator, "g", turns[1::2])):
        assert Path(run.path).stem == f"gradients-{name}"
        assert_rows(
            run.frame.assign(name=f"{name}." + run.frame["name"]), dict(zip((0, 2), own, strict=True))
        )
    [interrupted] = [run for run in last if Path(run.path).stem == "gradients-main"]
    assert_rows(interrupted.frame, expected(7))
    assert (interrupted.steps.index.tolist(), len(last)) == (list(range(7)), 2)
    *_, verdict, where = output.splitlines()
    assert verdict.startswith("Nothing found")
    assert re.fullmatch(r"gradlog: see .*gradients-net.*\.xlsx", where)


def test_modules_that_share_an_optimizer_go_by_their_variables_and_no_more_than_20_models_get_a_log():
    script = """
def train_apart(encoder, activation, decoder):
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], 0.1)
    for x, y in batches(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(decoder(activation(encoder(x))), y).backward()
        optimizer.step()

train_apart(*mlp())
train(nn.Linear(4, 3), batches(1))
for _ in range(21):
    train(mlp(), batches(1))
"""
    output = gradlog_run(PLAIN + script, *OPTIONS, "--include", "*coder*", "--include", "fc*")
    paths = list_runs("gradlog")["path"]
    frame = read(paths[0]).frame
    assert set(frame["name"].str.partition(".")[0]) == {"encoder", "decoder"}
    frame["name"] = frame["name"].replace({"encoder": "fc1", "decoder": "fc2"}, regex=True)
    by_name = {step: dict(sorted(named.items())) for step, named in expected(3).items()}
    assert_rows(frame.sort_values(["global_step", "name"]), by_name)
    assert output.count("This training goes on without a gradient log. No parameter matches") == 1
    assert (len(paths), output.count("has trained 20 models")) == (19, 1)


def test_lightning_and_hugging_face_get_their_callbacks_and_nothing_is_logged_twice():
    script = (
        """
from lightning_gradlog import GradientRecorder
from tests import hugging, training

training.fit(training.Module(), training.batches(3))
training.fit(training.Module(), training.batches(3), training.monitor(dirpath="own", name="monitor"))
hugging.trainer(hugging.llama()).train()
"""
        + PLAIN
        + """
with GradientRecorder(net := mlp(), dirpath="own", name="recorder", excel=False):
    train(net, batches(3))
"""
    )
    gradlog_run(script, *OPTIONS, "--split", "q_proj=heads", "--split", "fc2.weight=0,3")
    found = [os.path.relpath(path) for path in list_runs(".")["path"]]
    assert found == [
        "gradlog/gradients.csv",
        "own/monitor.csv",
        "out/gradlog/gradients.csv",
        "own/recorder.csv",
    ]
    assert_rows(read(found[0]).frame, expected(3, "net."))
    steps = by_hand(llama())
    assert_rows(read(found[2]).frame, {step: steps[step] for step in (1, 2, 4, 6)}, rel=2e-3)
    assert_parts(read(found[0]), expected(3, "net."), "net.fc2.weight", 0, 3)
    query, heads = "model.layers.0.self_attn.q_proj.weight", llama().config.num_attention_heads
    assert_parts(read(found[2]), {step: steps[step] for step in (1, 2, 4, 6)}, query, 0, heads, rel=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="set up for Linux")
@pytest.mark.xdist_group("ranks")
def test_ranks_that_the_script_starts_write_one_log_also_if_one_of_them_trains_a_probe():
    Path("train.py").write_text(
        PLAIN
        + """
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()

def data():
    for step, (x, y) in enumerate(batches(3)):
        yield x, y + 2 * rank - 1
        if step == rank == 0:
            train(mlp(), batches(1))

train(nn.parallel.DistributedDataParallel(mlp()), data())
torch.distributed.destroy_process_group()
"""
    )
    address = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", *address, "train.py"
    output = finish(python("-m", "lightning_gradlog", "run", *OPTIONS, *torchrun, env=LOOPBACK))
    assert len(list_runs(".")) == output.count("gradlog: see") == 2
    assert_rows(read("gradlog/gradients.csv").frame, expected(3), rel=1e-4)


def test_a_script_that_never_steps_gets_one_line_and_its_own_sitecustomize(capfd, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('customized')")
    Path("train.py").write_text("import sys; print('torch' in sys.modules)")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    assert main(["run", "train.py"]) == 0
    *own, ours = capfd.readouterr().out.splitlines()
    assert own == ["customized", "False"]
    assert ours.startswith("gradlog: nothing was logged")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_sigterm_reaches_the_script():
    Path("train.py").write_text("import pathlib, time; pathlib.Path('ready').touch(); time.sleep(60)")
    process = python("-m", "lightning_gradlog", "run", "train.py")
    while not Path("ready").exists() and process.poll() is None:
        time.sleep(0.05)
    process.terminate()
    finish(process, timeout=30, code=128 + signal.SIGTERM)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name the script"),
        (["missing.py"], "no script 'missing.py'"),
        (["--track", "gradient", __file__], "Choose from grad, weight"),
        (["--every-n-steps", "0", __file__], "1 or more"),
        (["--ignore", "spiky", __file__], "Closest: 'spike'"),
    ],
)
def test_mistakes_are_told_before_the_script_starts(arguments, words, capsys):
    assert main(["run", *arguments]) == 2
    assert words in capsys.readouterr().err
