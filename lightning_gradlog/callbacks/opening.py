"""Starting a session for a Trainer: its folder, its interval and its loggers."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..capture.hooks import has_compiled_parts
from ..capture.outlet import Start
from ..capture.session import Loop, Session
from ..capture.targets import Targets
from ..notices import warn
from ..options import Options
from ..report.live import logger_metrics
from ..storage import files
from ..storage.schema import Rows
from .base import ranks_of, trained_model
from .progress import Progress

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def open_session(
    progress: Progress, options: Options, state: Mapping[str, Any], log_to_logger: bool
) -> Session:
    """Call this on all ranks: even reading `trainer.log_dir` is a collective."""
    trainer = progress.trainer
    folder = options.dirpath or files.join(
        files.normalize(trainer.log_dir or trainer.default_root_dir), "gradlog"
    )
    loop = Loop(
        model=trained_model(trainer),
        optimizers=lambda: trainer.optimizers,
        ranks=ranks_of(trainer),
        every_n_steps=options.every_n_steps or trainer.log_every_n_steps or 50,  # type: ignore[attr-defined]
        is_manual=not progress.is_automatic,
        is_in_step=progress.is_in_step,
        may_be_compiled=has_compiled_parts(trained_model(trainer)),
        on_rows=_sender(trainer, options) if log_to_logger else None,
    )
    return Session(
        options, loop, Start(folder, progress.step, state if progress.step else None, _nearby(trainer))
    )


def rehearse(trainer: "Trainer", options: Options) -> None:
    """`fast_dev_run` writes nothing, but it should show up a wrong pattern."""
    Targets(trained_model(trainer), trainer.optimizers, options, as_one=False).require_any()


def _nearby(trainer: "Trainer") -> list[str]:
    """If a version's folder has been moved as a whole, the log is still beside `checkpoints`."""
    if not trainer.ckpt_path or str(trainer.ckpt_path).startswith("http"):
        return []
    checkpoints = files.split(files.normalize(trainer.ckpt_path))[0]
    return [files.join(files.split(checkpoints)[0], "gradlog")]


def _sender(trainer: "Trainer", options: Options) -> Callable[[int, Rows], None]:
    loggers = list(trainer.loggers)
    if not loggers and trainer.is_global_zero:
        warn(
            "log_to_logger=True has no effect, as the Trainer has no logger. Give it one, such as CSVLogger."
        )

    def send(step: int, rows: Rows) -> None:
        metrics = logger_metrics(options.name, rows, options.stats)
        for logger in list(loggers) if metrics else ():
            try:
                logger.log_metrics(metrics, step)
            except Exception as error:
                loggers.remove(logger)
                warn(f"{type(logger).__name__} refused the gradient metrics and gets no more: {error!r}")

    return send
