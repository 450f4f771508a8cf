"""What `log_to_logger` sends to the Trainer's loggers. All get numbers, and some get more."""

import math
import os
import re
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from .. import bins
from ..notices import warn
from ..options import Options
from ..report.live import logger_metrics
from ..schema import (
    FINDING_COLUMNS,
    SCALARS,
    STATS,
    STEPS,
    Finding,
    Histograms,
    Records,
    Rows,
    Statistics,
    sheet_stats,
)
from ..step.loop import Listener
from ..storage import files

_BUCKETS_PER_SIGN = 60


class _Histogram(NamedTuple):
    """One tensor's, with its statistics."""

    counts: list[int]
    edges: list[float]
    stats: dict[str, float]


class Loggers(Listener):
    """A logger that refuses one sort of thing gets no more of it."""

    def __init__(self, loggers: Sequence[Any], options: Options) -> None:
        if not loggers:
            warn(
                "log_to_logger=True has no effect, as the Trainer has no logger. Give it one, such as "
                "CSVLogger."
            )
        self._options, self._refused = options, set[tuple[int, str]]()
        self._targets = [_target(logger, options.name) for logger in loggers]
        self._findings: Sequence[Finding] = []
        self._waiting: dict[str, float] = {}
        self._concluded = -1

    def take_rows(self, step: int, rows: Sequence[Rows]) -> None:
        """Numbers wait for the step's norms, so that CSVLogger gets one line and not two."""
        self._waiting |= {key: value for each in rows for key, value in self._metrics(each)}
        self._concluded = step if any(each.table is STEPS for each in rows) else self._concluded
        if self._waiting and step == self._concluded:
            metrics, self._waiting = self._waiting, {}
            self._send("metrics", lambda target: target.logger.log_metrics(metrics, step))
        if histograms := dict(self._histograms(rows)):
            self._send("histograms", lambda target: target.histograms(step, histograms))

    def take_findings(self, step: int, findings: Sequence[Finding]) -> None:
        if list(findings) != self._findings:
            self._findings = list(findings)
            self._send("findings", lambda target: target.findings(step, findings))

    def close(self, step: int, findings: Sequence[Finding], workbook: str | None) -> None:
        self.take_findings(step, findings)
        if workbook:
            self._send("workbook", lambda target: target.workbook(workbook))

    def _metrics(self, rows: Rows) -> Iterator[tuple[str, float]]:
        name = self._options.name
        if isinstance(rows, Statistics):
            yield from logger_metrics(name, rows, sheet_stats(self._options.stats)).items()
        elif isinstance(rows, Records) and rows.table is SCALARS:
            yield from (
                (f"{name}/{key}", value) for key, value in rows.values if key in self._options.extra_scalars
            )
        elif isinstance(rows, Records) and rows.table is STEPS:
            step = dict(zip(STEPS.columns, rows.values[0], strict=True))
            norms = [
                key for key in ("total_norm", "applied_norm") if step[key] is not None and not step["skipped"]
            ]
            yield from ((f"{name}/{key}", step[key]) for key in norms)

    def _histograms(self, rows: Sequence[Rows]) -> Iterator[tuple[str, _Histogram]]:
        """Of the tensors that are finite. Each kind's histograms follow its statistics."""
        for statistics, histograms in pairwise(rows):
            if isinstance(histograms, Histograms) and isinstance(statistics, Statistics):
                places = {name: place for place, name in enumerate(statistics.names)}
                for name, counts in zip(histograms.names, histograms.counts, strict=True):
                    stats = dict(zip(STATS, statistics.stats[places[name]].tolist(), strict=True))
                    if statistics.status[places[name]] != "overflow" and math.isfinite(stats["rms"]):
                        key = f"{self._options.name}/{histograms.kind}_histogram/{name}"
                        yield key, _Histogram(*bins.as_buckets(counts, _BUCKETS_PER_SIGN), stats)

    def _send(self, sort: str, send: Callable[["_Target"], object]) -> None:
        for place, target in enumerate(self._targets):
            try:
                if (place, sort) not in self._refused:
                    send(target)
            except Exception as error:
                self._refused.add((place, sort))
                warn(
                    f"{type(target.logger).__name__} refused the gradient {sort} and gets no more: {error!r}"
                )


class _Target:
    """A logger that takes only numbers."""

    def __init__(self, logger: Any, name: str) -> None:
        self.logger, self.name = logger, name

    def histograms(self, step: int, histograms: dict[str, _Histogram]) -> None:
        pass

    def findings(self, step: int, findings: Sequence[Finding]) -> None:
        pass

    def workbook(self, path: str) -> None:
        """Loggers upload only local files."""
        with tempfile.TemporaryDirectory() as folder:
            files.copy(path, local := os.path.join(folder, files.split(path)[1]))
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
    def findings(self, step: int, findings: Sequence[Finding]) -> None:
        self.logger.experiment.log_text(self.logger.run_id, _as_text(findings), f"{self.name}/findings.txt")

    def upload(self, path: str) -> None:
        self.logger.experiment.log_artifact(self.logger.run_id, path, self.name)


def _target(logger: Any, name: str) -> _Target:
    """Classes go by name, to cover both of Lightning's packages."""
    known = {"TensorBoardLogger": _TensorBoard, "WandbLogger": _Wandb, "MLFlowLogger": _Mlflow}
    return next((known[base.__name__] for base in type(logger).__mro__ if base.__name__ in known), _Target)(
        logger, name
    )


def _as_text(findings: Sequence[Finding]) -> str:
    paragraphs = (f"{f.severity.upper()} {f.rule}: {f.message}" for f in findings)
    return "\n\n".join(
        textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False) for text in paragraphs
    )
