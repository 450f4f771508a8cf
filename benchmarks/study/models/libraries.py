"""Stock models of libraries built on Lightning, each trained by its library's own `fit`."""

from functools import partial

import numpy as np
import pandas as pd

from .base import PLAIN_TRAINER, STEPS, Model

PAST, FUTURE, BATCH = 12, 4, 16


def seasons(series=4, length=200):
    """Noisy waves in long form, under the column names that neuralforecast expects."""
    time = np.tile(np.arange(length), series)
    which = np.repeat(np.arange(series), length)
    values = np.sin(2 * np.pi * time / 12 + which) + 0.1 * np.random.randn(len(time))
    return pd.DataFrame({"unique_id": which, "ds": time, "y": values.astype("float32")})


def cells(count=512, genes=40, types=4):
    """Gene counts of cells of a few types."""
    from anndata import AnnData

    rates = np.random.gamma(0.5, 10, (types, genes))
    return AnnData(np.random.poisson(rates[np.random.randint(types, size=count)]).astype("float32"))


def fit_darts(class_name, options, callbacks, seed):
    from darts import TimeSeries, models

    model = getattr(models, class_name)(
        input_chunk_length=PAST,
        output_chunk_length=FUTURE,
        batch_size=BATCH,
        random_state=seed,
        pl_trainer_kwargs=PLAIN_TRAINER | {"callbacks": callbacks},
        **options,
    )
    model.fit([TimeSeries.from_values(rows["y"].to_numpy()) for _, rows in seasons().groupby("unique_id")])


def fit_neuralforecast(class_name, options, callbacks, seed):
    from neuralforecast import NeuralForecast, models

    model = getattr(models, class_name)(
        h=FUTURE,
        input_size=PAST,
        windows_batch_size=BATCH,
        max_steps=STEPS,
        random_seed=seed,
        callbacks=callbacks,
        **PLAIN_TRAINER,
        **options,
    )
    NeuralForecast([model], freq=1).fit(seasons())


def fit_deep_ar(callbacks, seed):
    """pytorch-forecasting leaves the Trainer to its user."""
    from lightning.pytorch import Trainer
    from pytorch_forecasting import DeepAR, TimeSeriesDataSet

    data = TimeSeriesDataSet(
        seasons(),
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=PAST,
        max_prediction_length=FUTURE,
        time_varying_unknown_reals=["y"],
    )
    model = DeepAR.from_dataset(data, hidden_size=16, learning_rate=5e-3)
    Trainer(callbacks=callbacks, max_steps=STEPS, **PLAIN_TRAINER).fit(model, data.to_dataloader(True, BATCH))


def fit_scvi(class_name, options, callbacks, seed, **training):
    import scvi

    scvi.settings.seed = seed
    data, model_class = cells(), getattr(scvi.model, class_name)
    model_class.setup_anndata(data)
    model_class(data, **options).train(
        max_epochs=STEPS,
        batch_size=2 * BATCH,
        accelerator="cpu",
        callbacks=callbacks,
        enable_progress_bar=False,
        **training,
    )


def stock(package, fit, class_name, **options):
    return Model(f"{package}/{class_name}", partial(fit, class_name, options), needs=(package,))


STOCK_MODELS = [
    stock("darts", fit_darts, "TFTModel", add_relative_index=True),
    stock("darts", fit_darts, "NBEATSModel", num_stacks=3, num_layers=2, layer_widths=32),
    stock("darts", fit_darts, "TiDEModel", hidden_size=32),
    stock("neuralforecast", fit_neuralforecast, "NHITS", mlp_units=[[32, 32]] * 3),
    stock("neuralforecast", fit_neuralforecast, "LSTM", encoder_hidden_size=32, decoder_hidden_size=32),
    Model("pytorch_forecasting/DeepAR", fit_deep_ar, needs=("pytorch_forecasting",)),
    stock("scvi", fit_scvi, "SCVI", n_hidden=32),
    stock("scvi", partial(fit_scvi, lr=2e-2), "AmortizedLDA", n_topics=4, n_hidden=32),  # Trained by Pyro.
]
