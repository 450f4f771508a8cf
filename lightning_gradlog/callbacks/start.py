"""Starting a session for a Trainer: its folder, its interval and its loggers."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from ..model.inventory import Inventory
from ..options import Options
from ..recording.session import Session
from ..recording.writer import Start
from ..step.loop import Listener, Loop
from ..storage import files
from ..tensors.hooks import has_compiled_parts
from ..tensors.zero import EngineScaler
from .base import class_names, deepspeed_engine, trained_model, trainer_ranks, without_logging
from .counter import NO_BACKWARD, StepCounter
from .loggers import Loggers, hyperparameters

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def open_session(
    counter: StepCounter, options: Options, state: Mapping[str, Any], log_to_logger: bool
) -> Session:
    """Call this on all ranks: even reading `trainer.log_dir` is a collective."""
    trainer = counter.trainer
    root = trainer.log_dir or trainer.default_root_dir
    if "MLFlowLogger" in class_names(trainer.logger):
        root = trainer.default_root_dir  # MLflow takes each folder in its store for an experiment.
    folder = options.dirpath or files.join(files.normalize(root), "gradlog")
    if options.capture and "dataloader_iter" in signature(trainer.lightning_module.training_step).parameters:
        raise ValueError(
            "`capture` cannot keep the batches of a training_step that fetches them from `dataloader_iter`. "
            "Let it take a batch, or remove capture=True."
        )
    loop = Loop(
        model=trained_model(trainer),
        optimizers=lambda: trainer.optimizers,
        ranks=trainer_ranks(trainer),
        every_n_steps=options.sampling_interval(trainer.log_every_n_steps),  # type: ignore[attr-defined]
        device=lambda: trainer.strategy.root_device,
        scaler=trainer.scaler,
        scales_loss=True,
        accumulation=lambda: trainer.accumulate_grad_batches if counter.is_automatic else None,
        is_manual=not counter.is_automatic,
        unscales_before_step=not counter.is_automatic,
        is_in_step=counter.is_in_step,
        may_be_compiled=has_compiled_parts(trained_model(trainer)),
        is_clipped=bool(trainer.gradient_clip_val),
        max_norm=_max_norm(trainer),
        clips_as_told=_clips_as_told(trainer),
        batch=lambda: counter.batch,
        schedulers=lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
        restores_optimizers=bool(trainer.ckpt_path),  # A second `fit` makes new ones.
        replay=partial(_loss_again, counter) if counter.is_automatic and trainer.world_size == 1 else None,
        on_step_without_backward=partial(counter.warn_once, NO_BACKWARD),
        identity=_identity(trainer),
        hyperparameters=hyperparameters(trainer),
        listener=Loggers(trainer, options) if log_to_logger and trainer.is_global_zero else Listener(),
    )
    engine = deepspeed_engine(trainer)
    if engine:
        loop = _under_deepspeed(loop, engine)
    start = Start(folder, counter.step, state if counter.step else {}, _nearby(trainer))
    session = Session(options, loop, start)
    session.open()
    return session


def check_patterns(trainer: "Trainer", options: Options) -> None:
    """`fast_dev_run` writes nothing, but it should show up a wrong pattern."""
    options.select(Inventory(trained_model(trainer), trainer.optimizers)).require_any()


def _under_deepspeed(loop: Loop, engine: Any) -> Loop:
    """The engine scales the loss and clips by itself, and its backward cannot be repeated."""
    max_norm = float(engine.gradient_clipping()) or None
    return replace(
        loop,
        scaler=EngineScaler(engine),
        scales_loss=False,
        is_clipped=bool(max_norm),
        max_norm=max_norm,
        clips_as_told=True,
        replay=None,
    )


def _max_norm(trainer: "Trainer") -> float | None:
    by_norm = (trainer.gradient_clip_algorithm or "norm") == "norm"
    return float(trainer.gradient_clip_val) if by_norm and trainer.gradient_clip_val else None


def _clips_as_told(trainer: "Trainer") -> bool:
    methods = trainer.lightning_module.configure_gradient_clipping, trainer.lightning_module.clip_gradients
    owners = {getattr(method, "__qualname__", "").partition(".")[0] for method in methods}
    adds_noise = any("GradientNoise" in class_names(callback) for callback in cast(Any, trainer).callbacks)
    return owners == {"LightningModule"} and not adds_noise


def _loss_again(counter: StepCounter) -> Tensor:
    """Run the training step once more, without logging its metrics twice."""
    module = counter.trainer.lightning_module
    arguments = (counter.batch, counter.batch_idx)[: len(signature(module.training_step).parameters)]
    with without_logging(counter.trainer):
        output: Any = counter.trainer.strategy.training_step(*arguments)
    return cast(Tensor, output["loss"] if isinstance(output, Mapping) else output)


def _identity(trainer: "Trainer") -> dict[str, str]:
    """Runs of W&B and MLflow share a folder, so the log says which is whose."""
    identity: dict[str, str] = {}
    for logger in trainer.loggers if trainer.is_global_zero else ():
        kinds, own = class_names(logger), cast(Any, logger)
        with suppress(Exception):  # Their servers may be out of reach.
            if "WandbLogger" in kinds:
                identity |= {"wandb_run_id": own.experiment.id, "wandb_run_name": own.experiment.name or ""}
            elif "MLFlowLogger" in kinds:
                identity["mlflow_run_id"] = own.run_id
                identity["mlflow_run_name"] = own.experiment.get_run(own.run_id).info.run_name
    return {key: str(value) for key, value in identity.items()}


def _nearby(trainer: "Trainer") -> list[str]:
    """If a version's folder has been moved as a whole, the log is still beside `checkpoints`."""
    if not trainer.ckpt_path or str(trainer.ckpt_path).startswith("http"):
        return []
    checkpoints = files.split(files.normalize(trainer.ckpt_path))[0]
    return [files.join(files.split(checkpoints)[0], "gradlog")]
