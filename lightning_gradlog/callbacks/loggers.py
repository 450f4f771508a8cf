"""The Trainer's loggers: what `log_to_logger` sends them, and the hyperparameters that they may see."""

import math
import os
import re
import tempfile
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .. import bins
from ..analysis.settings import BATCH_SIZE
from ..notices import warn
from ..options import Options
from ..recording.hyperparameters import flattened, of_optimizers
from ..schema import (
    FINDING_COLUMNS,
    SCALARS,
    STATS,
    STEPS,
    Finding,
    Histograms,
    PartRows,
    Records,
    Rows,
    Statistics,
    sheet_stats,
)
from ..step.loop import Listener
from ..storage import files
from .base import class_names

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_BUCKETS_PER_SIGN = 60
# A server may be away for a moment. But each try can cost a long time-out, so there is a last one.
_MOST_FAILURES_IN_A_ROW = 5


def hyperparameters(trainer: "Trainer") -> dict[str, Any]:
    """Only those that Lightning would give a logger, and so none that were saved with `logger=False`."""
    found: dict[str, Any] = {}
    for part in (cast(Any, trainer).datamodule, trainer.lightning_module):
        if getattr(part, "_log_hyperparams", False):
            found |= flattened(part.hparams)
    settings: dict[str, Any] = {
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "precision": trainer.precision,
    }
    schedulers = [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs]
    settings["scheduler"] = ",".join(schedulers) or None
    found |= flattened({"trainer": settings}) | of_optimizers(trainer.optimizers)
    batch_size = getattr(getattr(trainer.train_dataloader, "batch_sampler", None), "batch_size", None)
    return found | ({BATCH_SIZE: batch_size} if isinstance(batch_size, int) else {})


class _Histogram(NamedTuple):
    """One tensor's, with its statistics."""

    counts: list[int]
    edges: list[float]
    stats: dict[str, float]


class Loggers(Listener):
    """All loggers get numbers, and some get more. One that fails costs only what it was being sent."""

    def __init__(self, trainer: "Trainer", options: Options) -> None:
        if not trainer.loggers:
            warn(
                "log_to_logger=True has no effect, as the Trainer has no logger. Give it one, such as "
                "CSVLogger."
            )
        self._trainer, self._options = trainer, options
        self._targets = [_target(logger, options.name) for logger in trainer.loggers]
        self._sent_findings: list[Finding] = []
        self._step = self._logger_step = -1
        self._optimizer: int | None = None  # Of that step, once its row has come.
        self._layer_metrics: dict[str, float] = {}
        self._step_metrics: dict[str, float] = {}

    def take_rows(self, step: int, rows: Sequence[Rows]) -> None:
        """Numbers wait for the step's own row, so that CSVLogger gets one line and not two."""
        if step != self._step:
            self._step, self._logger_step, self._optimizer = step, self._as_logger_step(step), None
        for each in rows:
            self._gather(each)
        if self._optimizer is not None:
            self._send_metrics()
        histograms = dict(self._histograms(rows))
        if histograms:
            self._send("histograms", lambda target: target.histograms(self._logger_step, histograms))

    def take_findings(self, step: int, findings: Sequence[Finding]) -> None:
        if list(findings) == self._sent_findings:
            return
        if self._send("findings", lambda target: target.findings(self._as_logger_step(step), findings)):
            self._sent_findings = list(findings)

    def close(self, step: int, findings: Sequence[Finding], workbook: str | None) -> None:
        self.take_findings(step, findings)
        if workbook:
            self._send("workbook", lambda target: target.workbook(workbook))

    def _as_logger_step(self, step: int) -> int:
        """Lightning logs at its count of batches, which only manual optimization sets apart from steps."""
        if self._trainer.lightning_module.automatic_optimization:
            return step
        return getattr(self._trainer.fit_loop.epoch_loop, "_batches_that_stepped", step)

    def _gather(self, rows: Rows) -> None:
        if isinstance(rows, Statistics):
            self._layer_metrics.update(_layer_metrics(rows, sheet_stats(self._options.stats)))
        elif isinstance(rows, PartRows):
            own = [row for row in rows.rows if row.stat not in STATS]
            self._layer_metrics.update(
                {f"{rows.kind}_{row.stat}/{row.name}": float(row.value) for row in own}
            )
        elif isinstance(rows, Records) and rows.table is SCALARS:
            for name, value in rows.values:
                if name in self._options.extra_scalars:
                    self._step_metrics[name] = value
        elif isinstance(rows, Records) and rows.table is STEPS:
            row = dict(zip(STEPS.columns, rows.values[0], strict=True))
            self._optimizer = row["optimizer"]
            for name in ("total_norm", "applied_norm"):
                if row[name] is not None and not row["skipped"]:
                    self._step_metrics[name] = row[name]

    def _send_metrics(self) -> None:
        """Optimizers that step in one batch share a logger's step, and so need keys of their own."""
        ending = f"_optimizer{self._optimizer}" if self._optimizer else ""
        named = self._layer_metrics | {name + ending: value for name, value in self._step_metrics.items()}
        metrics = {f"{self._options.name}/{name}": value for name, value in named.items()}
        self._layer_metrics, self._step_metrics = {}, {}
        if metrics:
            self._send("metrics", lambda target: target.metrics(self._logger_step, metrics))

    def _histograms(self, rows: Sequence[Rows]) -> Iterator[tuple[str, _Histogram]]:
        """Of the tensors that are finite. Each kind's histograms follow its statistics."""
        for statistics, histograms in pairwise(rows):
            if not (isinstance(histograms, Histograms) and isinstance(statistics, Statistics)):
                continue
            places = {name: place for place, name in enumerate(statistics.names)}
            for name, counts in zip(histograms.names, histograms.counts, strict=True):
                stats = dict(zip(STATS, statistics.stats[places[name]].tolist(), strict=True))
                if statistics.status[places[name]] != "overflow" and math.isfinite(stats["rms"]):
                    key = f"{self._options.name}/{histograms.kind}_histogram/{name}"
                    yield key, _Histogram(*bins.as_buckets(counts, _BUCKETS_PER_SIGN), stats)

    def _send(self, what: str, send: Callable[["_Target"], object]) -> bool:
        """Whether every logger has taken it."""
        outcomes = [target.attempt(what, send) for target in self._targets]
        return all(outcomes)


def _layer_metrics(rows: Statistics, stats: Sequence[str]) -> Iterator[tuple[str, float]]:
    """Keys such as `grad_rms/fc.weight`. What was not measured, or overflowed, is left out."""
    for stat in stats:
        values = rows.stats[:, STATS.index(stat)].tolist()
        for layer, status, value in zip(rows.names, rows.status, values, strict=True):
            if status == "nonfinite" or (status in ("ok", "zero") and not math.isnan(value)):
                yield f"{rows.kind}_{stat}/{layer}", value


class _Target:
    """A logger that takes only numbers."""

    def __init__(self, logger: Any, name: str) -> None:
        self.logger, self.name = logger, name
        self._failures: Counter[str] = Counter()

    def attempt(self, what: str, send: Callable[["_Target"], object]) -> bool:
        """Whether it worked. The first failure gives a warning, and so does giving up."""
        if self._failures[what] >= _MOST_FAILURES_IN_A_ROW:
            return False
        try:
            send(self)
        except Exception as error:  # Each logger's client has exceptions of its own.
            self._note_failure(what, error)
            return False
        if what in self._failures:
            self._failures[what] = 0
        return True

    def _note_failure(self, what: str, error: Exception) -> None:
        is_first = what not in self._failures
        self._failures[what] += 1
        refused = f"{type(self.logger).__name__} refused the gradient {what}"
        cause = files.without_credentials(repr(error))
        if is_first:
            warn(f"{refused}, which the log itself still has: {cause}")
        elif self._failures[what] == _MOST_FAILURES_IN_A_ROW:
            warn(f"{refused} {_MOST_FAILURES_IN_A_ROW} times in a row, and gets no more: {cause}")

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.logger.log_metrics(metrics, step)

    def histograms(self, step: int, histograms: dict[str, _Histogram]) -> None:
        pass

    def findings(self, step: int, findings: Sequence[Finding]) -> None:
        pass

    def workbook(self, path: str) -> None:
        """Loggers upload only local files."""
        with tempfile.TemporaryDirectory() as folder:
            local = os.path.join(folder, files.split(path)[1])
            files.copy(path, local)
            self.upload(local)

    def upload(self, path: str) -> None:
        pass


class _TensorBoard(_Target):
    def histograms(self, step: int, histograms: dict[str, _Histogram]) -> None:
        for key, (counts, edges, stats) in histograms.items():
            sums = sum(counts), sum(counts) * stats["mean"], stats["norm"] ** 2
            self.logger.experiment.add_histogram_raw(
                key, stats["min"], stats["max"], *sums, edges, [0, *counts], step
            )

    def findings(self, step: int, findings: Sequence[Finding]) -> None:
        """Indented, or Markdown would read the names as markup."""
        self.logger.experiment.add_text(
            f"{self.name}/findings", textwrap.indent(_as_text(findings), "    "), step
        )


class _Wandb(_Target):
    def histograms(self, step: int, histograms: dict[str, _Histogram]) -> None:
        import wandb

        self.logger.log_metrics(
            {key: wandb.Histogram(np_histogram=one[:2]) for key, one in histograms.items()}, step
        )

    def findings(self, step: int, findings: Sequence[Finding]) -> None:
        rows = [list(finding[: len(FINDING_COLUMNS)]) for finding in findings]
        self.logger.log_text(f"{self.name}/findings", list(FINDING_COLUMNS), rows, step=step)

    def upload(self, path: str) -> None:
        name = re.sub(r"[^\w.-]", "-", f"{self.name[:80]}-{self.logger.experiment.id}", flags=re.ASCII)
        self.logger.experiment.log_artifact(path, name=name, type="gradlog")


class _Mlflow(_Target):
    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        super().metrics(step, {_mlflow_key(key): value for key, value in metrics.items()})

    def findings(self, step: int, findings: Sequence[Finding]) -> None:
        self.logger.experiment.log_text(self.logger.run_id, _as_text(findings), f"{self.name}/findings.txt")

    def upload(self, path: str) -> None:
        self.logger.experiment.log_artifact(self.logger.run_id, path, self.name)


def _mlflow_key(key: str) -> str:
    """Lightning drops the signs that MLflow refuses, which would make `blocks.1[1]` into `blocks.11`."""
    key = re.sub(r"-(?=-)", "--u002d", key)
    key = re.sub(r"\[(\w+)\](?=\[|$)", r"--\1", key)
    return re.sub(r"[^a-zA-Z0-9_/. -]", lambda sign: f"--u{ord(sign[0]):04x}", key)


def _target(logger: Any, name: str) -> _Target:
    known = {"TensorBoardLogger": _TensorBoard, "WandbLogger": _Wandb, "MLFlowLogger": _Mlflow}
    for kind in class_names(logger):
        if kind in known:
            return known[kind](logger, name)
    return _Target(logger, name)


def _as_text(findings: Sequence[Finding]) -> str:
    paragraphs = (f"{f.severity.upper()} {f.rule}: {f.message}" for f in findings)
    return "\n\n".join(
        textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False) for text in paragraphs
    )
