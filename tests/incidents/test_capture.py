"""`capture` names the planted example and no other, saves its step, and leaves the training alone."""

import dataclasses
import json
import random
import re
import threading
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Subset, default_collate

from lightning_gradlog import GradientRecorder, NonFiniteError, read
from lightning_gradlog.cli import main
from tests.reference import mse
from tests.training import Gan, Module, batches, finish, fit, monitor, python, scaled, trainer

pytestmark = pytest.mark.filterwarnings(r"ignore:.(nonfinite|loss_|vanishing|dead_units)")

SKIP = {"on_nonfinite": "skip", "on_spike": "skip"}
NEXT = torch.utils.data.dataloader._BaseDataLoaderIter.__next__


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))


def examples(count=96, nan=(), spikes=()):
    source = torch.Generator().manual_seed(1)
    x, y = torch.randn(count, 4, generator=source), torch.rand(count, 1, generator=source) * 3.9
    x[list(nan), 2], y[list(spikes)] = torch.nan, 9999
    return list(zip(x, y, strict=True))


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3)


def train(loader, *callbacks, module=None, ckpt_path=None, **options):
    module = module or Module(net(), optimizer=adam)
    torch.manual_seed(3)
    trainer(*callbacks, **options).fit(module, loader, ckpt_path=ckpt_path)
    return module


def captured(loader, module=None, watching=None, **options):
    watcher = monitor(every_n_steps=50, capture=True, **watching or {})
    train(loader, watcher, module=module, **options)
    return watcher.run


def message(run, rule="spike"):
    return run.findings.set_index("rule")["message"][rule]


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_the_planted_examples_are_named_through_shuffling_workers_and_accumulation(options):
    data = examples(160, nan=[11], spikes=[137])
    shuffling = RandomSampler(data, generator=torch.Generator().manual_seed(1))
    loader = DataLoader(data, 8, sampler=shuffling, **options)
    run = captured(loader, watching=SKIP, max_epochs=3, accumulate_grad_batches=2)
    named = run.incidents.groupby("reason")["indices"].sum().to_dict()
    assert named == {"nonfinite": [11] * 3, "spike": [137] * 3}
    assert run.incidents["skipped"].all()
    for step in run.incidents["global_step"]:
        incident = run.incident(step)
        [(batch, row)], [index] = incident.rows, incident.indices
        assert len(incident.batches) == 2
        assert_same([tensor[row] for tensor in incident.batches[batch]], data[index])
    first = run.incidents.query("reason == 'spike'")["global_step"].min()
    assert message(run).endswith(
        f"Example 137 of the data set causes the spike at step {first}: its batch[1] is 9999, and the others "
        "are under 4. It did so in 3 epochs."
    )
    assert "Example 11 of the data set causes the NaN at step" in message(run, "nonfinite")
    assert read("log").incidents.equals(run.incidents)
    assert torch.utils.data.dataloader._BaseDataLoaderIter.__next__ is NEXT


class Stateful(Module):
    """Its step changes its batch, a weight, a list and the metrics."""

    def training_step(self, batch, batch_idx):
        batch[0] *= 2
        self.net[0].bias.data.mul_(0.99)
        self.seen = [*getattr(self, "seen", []), batch[1].sum().item()]
        self.log("sum", self.seen[-1], on_epoch=True, reduce_fx="sum")
        return mse(self.net, batch)


class Noisy(list):
    """A data set with a generator of its own, and with torch's."""

    def __init__(self, items):
        super().__init__(items)
        self.source = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4, generator=self.source) + 0.1 * torch.randn(4), y


def test_training_and_the_order_of_the_data_stay_bit_for_bit_the_same():
    def outcome(*callbacks):
        loader = DataLoader(
            Noisy(examples(spikes=[7])), 8, shuffle=True, collate_fn=lambda x: default_collate(x)
        )
        module = train(loader, *callbacks, module=Stateful(net(), optimizer=adam), max_epochs=3)
        metrics = dict(module.trainer.callback_metrics)
        return module.state_dict(), module.seen, metrics, torch.get_rng_state()

    watcher = monitor(capture=True, track=("grad", "output"))
    assert_same(outcome(watcher), outcome())
    assert [7] in watcher.run.incidents["indices"].tolist()


def test_another_process_gets_the_same_gradient_from_the_saved_step():
    class Keep(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            torch.save([each.grad for each in module.parameters()], f"gradient{trainer.global_step}.pt")

    watcher = monitor(capture=True)
    train(DataLoader(examples(spikes=[70]), 8), watcher, Keep(), accumulate_grad_batches=2)
    script = """
import sys
from lightning_gradlog import read
run = read("log")
assert run.incidents["global_step"].tolist() == [4] and "torch" not in sys.modules
from tests.incidents.test_capture import *
incident, module = run.incident(4), Module(net())
incident.restore(module)
for batch in incident.batches:
    (mse(module.net, batch) / 2).backward()
assert_same([each.grad for each in module.parameters()], torch.load("gradient4.pt"))
"""
    finish(python("-c", script))
    with pytest.raises(ValueError, match=r"no 'net\.0\.weight'.*whole LightningModule"):
        watcher.run.incident(4).restore(net())
    with pytest.raises(ValueError, match=r"Step 5 was not saved\. Choose from 4"):
        watcher.run.incident(5)


def test_the_error_names_all_examples_with_nan_in_one_batch():
    with pytest.raises(NonFiniteError, match=r"Example 33 .* batch\[0\] holds NaN\. Example 46 "):
        captured(DataLoader(examples(nan=[33, 46]), 16), watching={"on_nonfinite": "raise"})
    incident = read("log").incident(2)
    assert (incident.rows, incident.indices) == ([(0, 1), (0, 14)], [33, 46])


def test_a_nan_and_a_spike_in_one_step_each_get_their_example():
    text = message(captured(DataLoader(examples(nan=[65], spikes=[70]), 8), watching=SKIP), "nonfinite")
    assert "Example 65 of the data set causes the NaN" in text
    assert "Example 70 of the data set causes the spike" in text


def test_a_nan_that_reaches_the_weights_is_saved_once():
    assert captured(DataLoader(examples(nan=[20]), 8)).incidents["indices"].tolist() == [[20]]


class Jolted(Module):
    def training_step(self, batch, batch_idx):
        return mse(self.net, batch) * (1000 if batch_idx == 7 else 1)


def test_no_example_is_blamed_for_a_spike_of_the_whole_step():
    run = captured(DataLoader(examples(), 8), Jolted(net(), optimizer=adam))
    assert "No example is to blame" in message(run)
    assert (run.incident(7).rows, run.incident(7).indices) == ([], [])


def test_only_the_micro_batch_is_named_if_all_its_rows_are_bad():
    run = captured(DataLoader(examples(spikes=range(72, 80)), 8), accumulate_grad_batches=2)
    assert "Only the micro-batch can be named, which is number 1" in message(run)
    assert run.incident(4).rows == []


def test_nobody_is_blamed_if_the_spike_does_not_come_again():
    calls = iter(range(1000))
    module = Module(net(), lambda model, batch: mse(model, batch) * (1000 if next(calls) == 7 else 1), adam)
    assert "No example can be named: run again" in message(captured(DataLoader(examples(), 8), module))


def test_an_overflow_is_an_incident_only_if_the_scale_is_not_its_cause():
    loader = DataLoader(examples(200, nan=[190], spikes=[170]), 8)
    run = captured(loader, watching={"on_nonfinite": "skip"}, plugins=scaled(init_scale=2.0**18))
    assert run.steps["skipped"][0]
    assert run.incidents[["reason", "indices"]].to_numpy().tolist() == [
        ["spike", [170]],
        ["nonfinite", [190]],
    ]
    assert "overflowed with the loss scale" in message(run)
    assert "the loss scale is not the cause" in message(run, "nonfinite")


def sequences():
    lengths = torch.randint(2, 9, (96,), generator=torch.Generator().manual_seed(2)).tolist()
    return [
        (torch.arange(1, n + 1), y, f"{i}.txt")
        for i, (n, (_, y)) in enumerate(zip(lengths, examples(spikes=[77]), strict=True))
    ]


def padded(items):
    tokens, targets, paths = zip(*items, strict=True)
    return {
        "text": {"tokens": pad_sequence(tokens, True)},
        "target": torch.stack(targets),
        "path": list(paths),
    }


def by_length(items):
    return padded(sorted(items, key=lambda item: len(item[0])))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(sequences())


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        (DataLoader(sequences(), 8, collate_fn=padded), "Example 77 of the data set"),
        (DataLoader(sequences(), 8, collate_fn=padded, num_workers=1), "Example 77 of the data set"),
        (DataLoader(sequences(), 8, collate_fn=by_length), "of micro-batch 0 (path='77.txt')"),
        (DataLoader(Stream(), 8, collate_fn=padded), "Row 5 of micro-batch 0 (path='77.txt')"),
    ],
    ids=["padded", "in a worker", "sorted", "stream"],
)
def test_an_index_is_given_only_if_it_is_certain(loader, name):
    def loss(model, batch):
        return F.mse_loss(model(batch["text"]["tokens"]), batch["target"])

    torch.manual_seed(0)
    run = captured(loader, Module(nn.EmbeddingBag(9, 1, padding_idx=0), loss, adam))
    assert f"{name} causes the spike at step 9: its target is 9999" in message(run)
    incident = run.incident(9)
    assert incident.batches[0]["path"][incident.rows[0][1]] == "77.txt"
    assert incident.indices == ([77] if "Example" in name else [])


def test_rows_that_are_reordered_after_the_loader_get_no_index():
    class Flipping(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [tensor.flip(0) for tensor in batch]

    incident = captured(DataLoader(examples(spikes=[70]), 8), Flipping(net(), optimizer=adam)).incident(8)
    assert (incident.rows, incident.indices) == ([(0, 1)], [])


def test_a_row_with_examples_of_two_loaders_gets_no_index():
    loaders = [DataLoader(examples(spikes=[70]), 8), DataLoader(examples(192), 8, sampler=range(96, 192))]
    module = Module(net(), lambda model, batch: mse(model, batch[0]) + mse(model, batch[1]), adam)
    incident = captured(loaders, module).incident(8)
    assert (incident.rows, incident.indices) == ([(0, 6)], [])


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Sealed:
    def __init__(self, x, y):
        self.x, self.y, self.lock = x, y, threading.Lock()


def in_objects(kind):
    loader = DataLoader(examples(spikes=[70]), 8, collate_fn=lambda items: kind(*default_collate(items)))
    return captured(loader, Module(net(), lambda model, batch: mse(model, (batch.x, batch.y)), adam))


def test_a_batch_of_another_class_is_saved_whole_and_loads_only_on_request():
    run = in_objects(Pair)
    assert run.incident(8).indices == [70]
    with pytest.raises(ValueError, match="weights_only=False"):
        _ = run.incident(8).batches
    assert run.incident(8, weights_only=False).batches[0].y[6] == 9999


def test_the_finding_says_why_a_batch_is_neither_searched_nor_saved():
    run = in_objects(Sealed)
    assert "its rows cannot be taken apart. Its batches could not be saved" in message(run)
    with pytest.raises(ValueError, match="saved without its batches"):
        _ = run.incident(8).batches


def test_the_files_stay_within_their_number_and_size(monkeypatch):
    monkeypatch.setattr("lightning_gradlog.incidents.capture._MOST_SAVED", 3)
    monkeypatch.setattr("lightning_gradlog.incidents.capture._MOST_BYTES", 140_000)
    module = Module(nn.Sequential(nn.Linear(4, 4000), nn.Linear(4000, 1)), optimizer=adam)
    run = captured(DataLoader(examples(nan=range(0, 96, 24)), 8), module, SKIP)
    assert run.incidents["message"].str.contains("no room to save its weights").tolist() == [
        False,
        True,
        True,
    ]
    assert len(list(Path("log/gradients.incidents").iterdir())) == 3
    assert "Example 72 " in message(run, "nonfinite")


def test_a_resume_keeps_the_earlier_incidents_and_sets_the_later_aside():
    saver = ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1)
    options = {"max_epochs": 2, "enable_checkpointing": True}
    train(DataLoader(examples(spikes=[70]), 8), monitor(capture=True, **SKIP), saver, **options)
    data = DataLoader(examples(spikes=[70])[::-1], 8)
    run = captured(data, watching=SKIP, ckpt_path="checkpoints/epoch=0.ckpt", max_epochs=2)
    assert run.incidents[["global_step", "indices"]].to_numpy().tolist() == [[8, [70]], [15, [25]]]
    with pytest.raises(ValueError, match="Choose from 8, 15"):
        run.incident(20)
    assert "Example 70 " in message(run)


def test_manual_optimization_saves_the_batch_and_runs_nothing_again():
    data = batches(4)
    data[2][0][0, 0] = torch.nan
    run = fit(Gan(), data, monitor(capture=True, **SKIP))
    assert run.incidents["global_step"].tolist() == [4, 5]
    assert run.incidents["message"].str.contains("under manual optimization").all()
    assert_same(run.incident(5).batches, [data[2]])


def test_the_default_findings_tell_of_capture():
    run = fit(Module(net(), optimizer=adam), list(DataLoader(examples(nan=[90], spikes=[70]), 8)), monitor())
    assert all("capture=True names the example" in message(run, rule) for rule in ("spike", "nonfinite"))
    assert run.incidents.empty
    with pytest.raises(ValueError, match="With capture=True"):
        run.incident(8)


def test_a_step_that_fetches_its_own_batches_is_refused():
    class Fetching(Module):
        def training_step(self, dataloader_iter):
            raise AssertionError

    with pytest.raises(ValueError, match="dataloader_iter"):
        captured(DataLoader(examples(), 8), Fetching())
    assert torch.utils.data.dataloader._BaseDataLoaderIter.__next__ is NEXT


# Loops that give no function from the batch to the loss


def plain(model, data, loss=F.mse_loss, dtype=None):
    optimizer, gradients = adam(model), []
    torch.manual_seed(4)
    # It fetches one batch ahead, as Accelerate does.
    for index, ((x, y), _) in enumerate(pairwise(DataLoader(data, 8, shuffle=True))):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            value = loss(model((x - 1) / 2).float(), y) / 2
        value.backward()
        if index % 2:
            gradients.append([each.grad for each in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
    return gradients


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_plain_loop_names_the_example_and_saves_the_loaders_batches(dtype):
    model, twin, data = net(), net(), examples(160, spikes=[137])
    with GradientRecorder(model, capture=True, excel=False) as recorder:
        gradients = plain(model, data, dtype=dtype)
    assert_same((gradients, model.state_dict()), (plain(twin, data, dtype=dtype), twin.state_dict()))
    [step] = recorder.run.incidents["global_step"]
    assert "Example 137 of the data set" in message(recorder.run)
    twin.zero_grad()
    recorder.run.incident(step).restore(twin)
    for x, y in recorder.run.incident(step).batches:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            (F.mse_loss(twin((x - 1) / 2).float(), y) / 2).backward()
    assert_same([each.grad for each in twin.parameters()], gradients[step])


@pytest.mark.parametrize("layer", [nn.LayerNorm, nn.BatchNorm1d])
def test_a_plain_loop_names_an_input_with_nan_also_if_that_spreads_to_all_rows(layer):
    model = nn.Sequential(nn.Linear(4, 8), layer(8), nn.Linear(8, 1))
    with GradientRecorder(model, capture=True, excel=False, **SKIP) as recorder:
        plain(model, examples(160, nan=[137]))
    assert recorder.run.incidents["indices"].tolist() == [[137]]


class WithLoss(nn.Module):
    """It is called as Hugging Face's models are."""

    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x, y):
        prediction = self.net(x)
        return {"loss": F.mse_loss(prediction, y), "prediction": prediction}


def train_by_keywords(model, call):
    optimizer = adam(model)
    data = [{"x": x, "y": y} for x, y in examples(240, spikes=[237])]
    with GradientRecorder(model, capture=True, excel=False) as recorder:
        for batch in DataLoader(data, 8):
            optimizer.zero_grad()
            call(**batch)["loss"].backward()
            optimizer.step()
    return recorder.run


def test_a_plain_loop_names_the_example_of_a_model_that_takes_keywords_and_returns_its_loss():
    model = WithLoss()
    assert train_by_keywords(model, model).incidents["indices"].tolist() == [[237]]


def test_a_plain_loop_that_never_calls_the_model_itself_is_told_why_nobody_is_named():
    model = WithLoss()
    assert "no call of the model itself was seen" in message(train_by_keywords(model, model.forward))


def test_a_step_that_raises_when_it_runs_again_blames_nobody_and_harms_nothing():
    calls = count()

    def loss(model, batch):
        if next(calls) == 30:
            raise KeyError("used up")
        return mse(model, batch)

    loader = DataLoader(examples(240, spikes=[237]), 8)
    module = Module(net(), loss, adam)
    assert "running it again has raised KeyError('used up')" in message(captured(loader, module))
    assert_same(module.state_dict(), train(loader).state_dict())


def test_a_plain_loop_blames_nobody_for_a_target_that_its_loss_spreads_to_all_rows():
    model, data = net(), examples(160)
    data[137][1][0] = torch.nan
    with GradientRecorder(model, capture=True, excel=False, **SKIP) as recorder:
        plain(model, data, lambda output, target: F.mse_loss(output, target).sqrt())
    assert recorder.run.incidents["indices"].tolist() == [[]]


def test_gradlog_run_takes_the_flags():
    Path("train.py").write_text(
        "import torch\n"
        "x, y, model = torch.randn(64, 4), torch.randn(64, 1), torch.nn.Linear(4, 1)\n"
        "y[50], optimizer = 9999, torch.optim.SGD(model.parameters(), 0.01)\n"
        "for x, y in torch.utils.data.DataLoader(list(zip(x, y)), 8, num_workers=1):\n"
        "    optimizer.zero_grad()\n"
        "    (model(x) - y).square().mean().backward()\n"
        "    optimizer.step()\n"
    )
    assert main(["run", "--capture", "--on-spike", "skip", "--no-excel", "train.py"]) == 0
    assert read("gradlog").incidents[["skipped", "indices"]].to_numpy().tolist() == [[True, [50]]]
    assert json.loads(Path("gradlog/gradients.json").read_text())["settings"]["capture"]


def test_hugging_faces_trainer_names_the_example_in_padded_token_batches():
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    from tests.hugging import callback

    def collate(items):
        tokens = pad_sequence([item["input_ids"] for item in items], True)
        return {
            "input_ids": tokens,
            "attention_mask": tokens > 0,
            "labels": torch.cat([i["labels"] for i in items]),
        }

    def weights(*callbacks):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = BertForSequenceClassification(BertConfig(vocab_size=9, num_labels=1, **sizes))
        data = [{"input_ids": tokens, "labels": target} for tokens, target, _ in sequences()]
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        Trainer(
            model, TrainingArguments("out", **options, **quiet), collate, data, callbacks=[*callbacks]
        ).train()
        return model.state_dict()

    watcher = callback(capture=True)
    assert_same(weights(watcher), weights())
    assert watcher.run.incidents["indices"].tolist() == [[77], [77]]
    assert "its labels is 9999" in message(watcher.run)


def mixed(x, y):
    return 0.7 * x + 0.3 * x.roll(1, 0), 0.7 * y + 0.3 * y.roll(1, 0)


class MixesAfterTheLoader(Module):
    def on_after_batch_transfer(self, batch, _):
        return *mixed(*batch), batch[1]

    def training_step(self, batch, batch_idx):
        return mse(self.net, batch[:2])


def mixing_at_times(items):
    batch = default_collate(items)
    return mixed(*batch) if torch.rand(()) < 0.4 else batch


class Sorting(list):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def time_first(items):
    x, y = default_collate(items)
    return x.expand(5, -1, -1).clone(), y.expand(5, -1, -1).clone()


@pytest.mark.parametrize(
    ("data", "options", "module"),
    [
        (list, {}, lambda: MixesAfterTheLoader(net(), optimizer=adam)),
        (list, {"collate_fn": mixing_at_times}, lambda: None),
        (Sorting, {}, lambda: None),
        (list, {"collate_fn": time_first}, lambda: Module(nn.Linear(4, 1), optimizer=adam)),
    ],
    ids=["mixup in a hook", "mixup at times", "sorted indices", "time first"],
)
def test_no_index_is_given_where_a_row_may_not_be_that_example(data, options, module):
    loader = DataLoader(data(examples(spikes=[7])), 8, shuffle=True, **options)
    run = captured(loader, module(), watching=SKIP, max_epochs=3)
    assert len(run.incidents) >= 2
    assert run.incidents["indices"].sum() == []


def test_a_plain_loop_whose_loss_mixes_the_targets_names_no_innocent_example():
    model = net()
    optimizer = adam(model)
    with GradientRecorder(model, excel=False, capture=True, **SKIP) as recorder:
        for x, y in DataLoader(examples(160, spikes=[137]), 8):
            optimizer.zero_grad()
            out = model(x)
            (F.mse_loss(out, y) + F.mse_loss(out, y.roll(1, 0))).backward()
            optimizer.step()
    assert re.findall(r"Example (\d+)", message(recorder.run)) == ["137"]


def test_an_example_of_a_subset_is_named_in_the_whole_set_too():
    run = captured(DataLoader(Subset(examples(160, spikes=[137]), range(60, 160)), 8))
    assert run.incidents["indices"].tolist() == [[77]]
    assert "Example 77 of the data set (137 of the set that it was split from) causes" in message(run)


class WithGenerators(Module):
    """It also steps its scheduler itself."""

    def configure_optimizers(self):
        self.sources = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
        optimizer = adam(self)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer

    def training_step(self, batch, batch_idx):
        self.schedule.step()
        return mse(self.net, batch) * (1 + 0.01 * sum(source.random() for source in self.sources))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_the_generators_and_the_scheduler_that_a_module_holds_are_put_back():
    loader, watcher = DataLoader(examples(spikes=[60]), 8), monitor(capture=True)
    modules = [train(loader, *callbacks, module=WithGenerators(net())) for callbacks in ([watcher], [])]
    assert len(watcher.run.incidents) == 1
    assert_same(*(module.state_dict() for module in modules))
