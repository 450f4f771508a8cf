"""One training run being recorded. The callback and the plain recorder both report their events to it."""

import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.diagnosis import Diagnosis
from ..diagnosis.evidence import Origin
from ..diagnosis.rule import Sight
from ..model.inventory import Inventory
from ..notices import NonFiniteError
from ..options import Options
from ..schema import SCALARS, Finding, Records, Statistics
from ..signals import SIGNALS
from ..signals.evidence.nan_origin import NanOrigin
from ..signals.parameter_status import ParameterStatus
from ..step.loop import Loop
from ..step.reading import Reading
from ..step.step import Step
from ..step.window import Window
from ..storage.contents import LogContents
from ..storage.metadata import Metadata
from ..tensors.measure import Numbers
from ..tensors.scaling import is_still_scaled
from ..version import __version__
from .gaps import GapWatch
from .messages import Messages
from .schedule import Schedule
from .writer import Start, open_writer


class Session:
    """A run that is being recorded. It turns the loop's events into the work of each step."""

    def __init__(self, options: Options, loop: Loop, start: Start) -> None:
        self._options, self._loop, self.ranks = options, loop, loop.ranks
        self._registered = [signal for kind in SIGNALS if (signal := kind(options, loop)).is_wanted]
        self._select()
        self._selection.require_any()
        self._schedule = Schedule(
            loop.every_n_steps,
            options.flush_every_n_steps,
            start.step,
            len(self._selection.by_optimizer),
            start.state.get("schedule", {}),
        )
        self._sight = Sight(
            every_step=options.guard or loop.every_n_steps == 1,
            optimizers=bool(loop.optimizers()),
            movement=True,
            several_ranks=self.ranks.size > 1,
            has_rivals=len(self._selection.by_optimizer) > 1,
            is_clipped=loop.is_clipped,
        )
        self._diagnosis = Diagnosis(self._sight, start.state.get("doctor"), start.step, options.ignore)
        self._gaps = GapWatch()
        self._window = Window()
        self._reading: Reading | None = None
        self._before_update: Step | None = None
        self._last_recorded: tuple[int, int] | None = None  # In this batch, with its epoch.
        self._had_backward = self._has_stepped = False
        self._messages = Messages(options, self._selection, is_rank_zero=self.ranks.rank == 0)
        tables = [table for signal in self._signals for table in signal.tables]
        self.writer = open_writer(options, self.ranks, start, tables, self._metadata())
        self._messages.greet(loop.every_n_steps, self.writer.paths)

    # The events of a step, in their order

    def start_window(self) -> None:
        """The micro-batches so far belong to no coming step."""
        self._window = Window()
        for signal in self._signals:
            signal.start_window()

    def start_batch(self, steps_done: int | None = None) -> None:
        """A loop that can take steps past us says how many there have been."""
        if steps_done is not None:
            self._schedule.step = steps_done
        self._last_recorded, self._has_stepped = None, False
        if self._loop.is_manual:  # Otherwise no step gets past us.
            for optimizer, gap in self._gaps.before_batch(self._selection, self._schedule.step):
                self._diagnosis.observe_gap(optimizer, gap)
                self._warn_of_findings()
        self._prepare_forward()

    def before_backward(self, loss: Tensor) -> None:
        self._reading, self._had_backward = None, True
        if self._were_gradients_dropped():
            self._window.forget_losses()
        for signal in self._signals:
            signal.before_backward(loss)
        self.log_loss(loss)

    def after_backward(self, *, may_step: bool) -> None:
        for signal in self._signals:
            signal.after_backward()
        if may_step and self._is_watching:
            self._read_gradients(is_scaled=True)

    def before_step(self, optimizer: int, epoch: int) -> Step | None:
        """Returns the step that this optimizer is about to take, unless nothing of it is measured."""
        self.after_step()
        step = self._measure(optimizer, epoch)
        self._had_backward, self._has_stepped = False, True
        self.start_window()
        if step:
            self._judge(step)
        self._schedule.advance(optimizer)
        self._gaps.note_step(optimizer)
        self._warn_of_findings()
        if step and step.is_recorded:
            self._before_update, self._last_recorded = step, (step.number, step.epoch)
            if not step.awaits_update:
                self.after_step()
        if self._loop.is_manual:  # This batch may hold another step.
            self._prepare_forward()
        return step

    def after_step(self) -> None:
        step, self._before_update = self._before_update, None
        if step:
            for signal in self._signals:
                signal.after_update(step)
            step.finish()
            self._write(step)
            if step.tensor_parts:
                self.writer.save_tensors(step.number, step.tensor_parts)

    def end_batch(self) -> None:
        """Also for a batch that was cut short, before whatever follows it."""
        for signal in self._signals:
            signal.end_batch()
        if self._schedule.take_flush():
            self.flush()

    # The work of a step

    def _read_gradients(self, *, is_scaled: bool) -> Reading:
        """In full for a sample. Otherwise the norms, and then in full if a rule asks for this step's rows."""
        self._refresh_selection()
        may_be_due = self._schedule.is_any_due
        for is_full in [True] if may_be_due else [False, True]:
            reading = Reading(self._loop, self._selection, self._window, is_full=is_full, is_scaled=is_scaled)
            for signal in self._signals:
                signal.with_gradients(reading, may_be_due)
            optimizers = range(len(self._selection.by_optimizer))
            if is_full or not any(self._wants_rows(reading, optimizer) for optimizer in optimizers):
                break
        self._reading = reading
        return reading

    def _measure(self, optimizer: int, epoch: int) -> Step | None:
        """Start all that needs the live model."""
        self._refresh_selection()
        is_due, reading, had_backward = self._schedule.is_due(optimizer), self._reading, True
        if not (is_due or self._options.guard):
            if reading:
                reading.used_by.add(optimizer)
            return None
        if not (reading and reading.serves(optimizer)):
            is_scaled = is_still_scaled(self._loop.scaler, self._loop.stepping(optimizer))
            reading = self._read_gradients(is_scaled=is_scaled)
            had_backward = self._had_backward or self._loop.is_plain
        reading.used_by.add(optimizer)
        is_recorded = is_due or (reading.is_full and self._wants_rows(reading, optimizer))
        is_checked = self._schedule.take_check(optimizer) or not self._sight.every_step
        number, trainable = self._schedule.step, reading.trainable(optimizer)
        step = Step(
            number,
            epoch,
            optimizer,
            self._window,
            reading,
            trainable,
            is_due,
            is_checked,
            is_recorded,
            had_backward,
        )
        for signal in self._signals:
            signal.before_update(step)
        return step

    def _judge(self, step: Step) -> None:
        """Wait for a step's numbers, write its rows and show it to the rules. This needs only the step."""
        step.finish()
        if step.is_recorded:
            self._messages.announce(step, self._signals)
            self._write(step)
            is_fatal = self._options.on_nonfinite == "raise" and step.gradients.is_spoiled
            if is_fatal or self._diagnosis.wants_rows(step.optimizer, step.gradients):
                for signal in self._signals:
                    signal.examine(step)
        trouble = None if step.is_empty else self._diagnosis.observe(step.optimizer, step.observation())
        if trouble and self._options.on_nonfinite == "raise":
            self._diagnosis.news()
            self.flush(workbook=True)
            raise NonFiniteError(trouble)

    # What the loop logs

    def log_loss(self, loss: Tensor | float) -> None:
        if self._is_watching:
            self._window.add_loss(loss)
            for signal in self._signals:
                signal.with_loss(loss)

    def log(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Keep scalars for the coming step, in case it is recorded."""
        if self._is_watching:
            self._window.add_scalars(scalars)

    def log_after_step(self, scalars: Mapping[str, Tensor | float]) -> None:
        """What is logged late in a batch belongs to that batch's step, if it had one."""
        if scalars and self._last_recorded:
            self.writer.add(*self._last_recorded, [Records(SCALARS, list(Numbers(scalars).values().items()))])
        elif not self._has_stepped:
            self.log(scalars)

    def log_between_steps(self, step: int, epoch: int, scalars: Mapping[str, Tensor | float]) -> None:
        self.writer.add_between_steps(step, epoch, Numbers(scalars).values())

    # The log

    def flush(self, *, workbook: bool | None = None) -> None:
        self.writer.flush(self._metadata(), workbook=workbook)

    def contents(self) -> LogContents:
        return self.writer.contents(self._metadata())

    def findings(self) -> list[Finding]:
        """The ignored ones too."""
        return self._diagnosis.findings() + self._diagnosis.findings(ignored=True)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. Builtins only, since anything else would stop it from loading."""
        return {"schedule": self._schedule.state(), "doctor": self._diagnosis.state()} | self.writer.state()

    def explain_crash(self, error: BaseException) -> None:
        """Distributions and some libraries raise on NaN within the forward, before there is any gradient."""
        is_about_nan = isinstance(error, Exception) and re.search(
            r"\bnan\b|\bNaNs?\b|invalid values", str(error)
        )
        if is_about_nan and not isinstance(error, NonFiniteError | Warning) and self.ranks.size == 1:
            signal = next(each for each in self._signals if isinstance(each, NanOrigin))
            self._diagnosis.observe_crash(self._schedule.step, signal.explain(error) or Origin("forward"))

    def close(self, *, failed: bool, stopped_by: str | None = None) -> None:
        """Runs no collective. After a failure, it is not known whether the last update happened."""
        metadata = self._before_update = self._reading = None
        try:
            for signal in self._signals:
                signal.close()
            metadata = replace(self._metadata(finished=not failed), stopped_by=stopped_by)
            if not failed:
                self._messages.report_silence(self._signals)
        finally:
            self.start_window()
            self.writer.close("failed" if failed else "finished", metadata)
        self._messages.warn_of(self._diagnosis.news(finished=not failed))
        self._messages.sum_up(metadata, failed, self.writer.paths)

    # Small parts

    @property
    def _is_watching(self) -> bool:
        """Whether the coming step needs any tensor work."""
        return self._options.guard or self._schedule.is_any_due

    def _select(self) -> None:
        inventory = Inventory(self._loop.model, self._loop.optimizers())
        self._selection = self._options.select(inventory, as_one=self._loop.is_plain)
        self._status = ParameterStatus(self._options, self._loop, self._selection)
        self._signals = [*self._registered, self._status]

    def _refresh_selection(self) -> None:
        if not self._selection.inventory.is_current(self._loop.optimizers()):
            self._select()
            self._schedule.set_optimizers(len(self._selection.by_optimizer))

    def _prepare_forward(self) -> None:
        self._refresh_selection()
        if self._were_gradients_dropped():
            self.start_window()
        may_be_due = self._schedule.is_any_due
        for signal in self._signals:
            signal.before_forward(self._selection, may_be_due)

    def _were_gradients_dropped(self) -> bool:
        """Whether the user has cleared all gradients since the last backward, as for a bad batch."""
        return self._loop.is_manual and self._window.loss_count > 0 and self._selection.inventory.is_cleared()

    def _wants_rows(self, reading: Reading, optimizer: int) -> bool:
        seen = reading.observation(optimizer, self._schedule.step, reading.trainable(optimizer))
        return self._diagnosis.wants_rows(optimizer, seen)

    def _write(self, step: Step) -> None:
        rows = step.take_rows()
        self.writer.add(step.number, step.epoch, rows)
        if self.writer.is_full:
            self.flush(workbook=False)
        if self._loop.on_statistics and self.ranks.rank == 0:
            for statistics in (each for each in rows if isinstance(each, Statistics)):
                self._loop.on_statistics(step.number, statistics)

    def _warn_of_findings(self) -> None:
        if news := self._diagnosis.news():
            self.flush(workbook=False)
            self._messages.warn_of(news)

    def _metadata(self, *, finished: bool = False) -> Metadata:
        given = {"every_n_steps": self._loop.every_n_steps, "world_size": self.ranks.size}
        return Metadata(
            state="running",
            settings=self._options.as_json() | given,
            versions=_versions(),
            findings=self._diagnosis.findings(finished=finished),
            ignored=self._diagnosis.findings(finished=finished, ignored=True),
            selected=len(self._selection.indices),
            checks=self._diagnosis.checks(),
            parameters=self._status.records(),
        )


@cache
def _versions() -> dict[str, str]:
    versions = {
        "lightning-gradlog": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    with suppress(PackageNotFoundError):
        versions["lightning"] = version("lightning")
    return versions
