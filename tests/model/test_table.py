import pandas as pd
import pytest
import torch
from torch import nn

from lightning_gradlog import parameter_table
from tests.reference import statistics
from tests.training import seeded


class Chained(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (
            nn.Linear(2, 3),
            nn.Linear(3, 3),
            nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)),
        )
        self.c[1].weight = self.c[0].weight
        self.c[1].bias.requires_grad_(False)

    def forward(self, x):
        return self.c(self.b(self.a(x).detach())).sum()


@pytest.fixture
def model():
    model = seeded(Chained)
    model(torch.ones(4, 2)).backward()
    return model


def test_a_row_per_parameter_says_what_the_gradient_reaches(model):
    optimizer = torch.optim.SGD([{"params": model.c.parameters()}, {"params": model.a.parameters()}], 0.1)
    table = parameter_table(model, optimizer).set_index("name")
    assert list(table.index) == [name for name, _ in model.named_parameters()]
    assert table["status"].tolist() == ["no_grad"] * 2 + ["ok"] * 4 + ["frozen"]
    assert table["group"].tolist() == [1, 1, pd.NA, pd.NA, 0, 0, 0]
    row = table.loc["c.0.weight"]
    assert (row["shape"], row["dtype"], row["numel"], row["aliases"]) == (
        (3, 3),
        "float32",
        9,
        ("c.1.weight",),
    )
    assert row["grad_rms"] == pytest.approx(statistics(model.c[0].weight.grad)["rms"])
    assert table["grad_rms"].isna().tolist() == [True] * 2 + [False] * 4 + [True]


def test_totals_count_tied_parameters_once_and_show_which_sub_model_gets_nothing(model):
    totals = parameter_table(model, totals=True).set_index("name")
    assert totals["numel"].to_dict() == {"a": 9, "b": 12, "c": 15, "(total)": 36}
    assert totals["trainable"].tolist() == [9, 12, 12, 33]
    assert totals["status"].tolist()[:2] == ["no_grad", "ok"]
    assert totals.loc["b", "grad_rms"] == pytest.approx(
        statistics([p.grad for p in model.b.parameters()])["rms"]
    )


def test_lazy_meta_and_absent_parameters_have_a_table_too():
    assert parameter_table(nn.LazyLinear(3))["numel"].tolist() == [0, 0]
    assert parameter_table(nn.Linear(10**6, 10**6, device="meta"))["numel"].tolist() == [10**12, 10**6]
    assert parameter_table(nn.ReLU()).empty


def test_swapped_arguments_are_refused(model):
    with pytest.raises(TypeError, match=r"`model` must be an nn.Module, not SGD"):
        parameter_table(torch.optim.SGD(model.parameters(), 0.1), model)
