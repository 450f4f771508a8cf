"""One training run being recorded. The callback and the plain recorder both drive this."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..diagnosis.doctor import Doctor
from ..diagnosis.evidence import Observation
from ..notices import NonFiniteError
from ..options import Options
from ..storage.schema import Rows
from . import sharding
from .activations import Activations
from .gradients import LeftoverProbe, Losses, Reading, read_gradients
from .measure import Numbers
from .outlet import Outlet, Start
from .overview import Overview
from .ranks import Ranks
from .samples import Sample
from .saving import activation_pieces
from .schedule import Schedule
from .taps import Taps
from .targets import Targets


@dataclass
class Loop:
    """What a session needs to know of the training loop.

    Attributes:
        optimizers: The optimizers as of now.
        is_plain: A hand-written loop: its optimizers step as one, and it does not say when it validates.
        is_manual: The user's code runs between the backward and the step.
        is_in_step: Whether a tensor that is computed now belongs to the coming step.
        may_be_compiled: Whether the model's forward may run in compiled code.
        on_rows: Is given each step's rows, on rank 0.
    """

    model: nn.Module
    optimizers: Callable[[], Sequence[Optimizer]]
    ranks: Ranks
    every_n_steps: int
    is_plain: bool = False
    is_manual: bool = False
    is_in_step: Callable[[], bool] = lambda: True
    may_be_compiled: bool = True
    on_rows: Callable[[int, Rows], None] | None = None


class Session:
    """A step goes: `arm`, forward, `before_backward`, backward, `read`, `commit`, update, `settle`.

    `read` measures the gradients while they are still unclipped, and may be repeated. `commit` takes the
    latest reading, once it is known which optimizer steps.
    """

    def __init__(self, options: Options, loop: Loop, start: Start) -> None:
        self._options, self._loop, self.ranks = options, loop, loop.ranks
        state = start.state or {}
        self._aim()
        self._targets.require_any()
        self.schedule = Schedule(
            loop.every_n_steps,
            options.flush_every_n_steps,
            start.step,
            len(self._targets.groups),
            state.get("schedule", {}),
        )
        self._sees_every_step = options.guard or loop.every_n_steps == 1
        self._doctor = Doctor(
            sees_every_step=self._sees_every_step,
            sees_outputs=options.tracks("output"),
            sees_optimizers=bool(loop.optimizers()),
            state=state.get("doctor"),
            step=start.step,
        )
        self._activations = Activations(self.ranks, lambda key: self._targets.is_saved(key.module))
        self.taps = Taps(
            loop.model, options.track, self._activations, loop.is_in_step, sees_validation=loop.is_plain
        )
        self.probes: defaultdict[int, LeftoverProbe] = defaultdict(LeftoverProbe)
        self._reading: Reading | None = None
        self._unsettled: Sample | None = None
        self.begin_window()
        self.outlet = Outlet(
            options, self.ranks, start, self.schedule, self._doctor, lambda: self._overview.records()
        )
        self.outlet.greet(self._targets)

    @property
    def is_watching(self) -> bool:
        """Whether the coming step needs any tensor work."""
        return self._options.guard or self.schedule.is_any_due

    def begin_window(self) -> None:
        """Forget the micro-batches so far."""
        self._activations.clear()
        self._losses = Losses()
        self._noted: list[Numbers] = []

    def arm(self) -> None:
        """Put the taps on if the coming step may be sampled, and take them off if not."""
        self._keep_up()
        if self._was_given_up():
            self.begin_window()
        if self.schedule.is_any_due:
            self.taps.arm(self._targets.modules, eagerly=self._loop.may_be_compiled)
        else:
            self.taps.disarm()

    def before_backward(self) -> None:
        self._reading = None
        if self._was_given_up():
            self._losses = Losses()
        for probe in self.probes.values():
            probe.look()

    def add_loss(self, loss: Tensor | float, *, is_scaled: bool) -> None:
        if self.is_watching:
            self._losses.add(loss, is_scaled)

    def note(self, scalars: Mapping[str, Tensor | float]) -> None:
        """Keep scalars for the coming step, in case it is recorded."""
        if scalars and self.is_watching:
            own = {name: sharding.as_number(value) for name, value in scalars.items()}
            self._noted = [*(n for n in self._noted if not n.names <= scalars.keys()), Numbers(own)]

    def read(self, scale: Tensor | None, *, is_scaled: bool = True) -> Reading:
        self._keep_up()
        is_sample = self.schedule.is_any_due
        reading = self._read(scale, is_scaled, is_sample=is_sample, with_pieces=is_sample)
        groups = range(len(self._targets.groups))
        if not is_sample and any(
            self._doctor.wants_rows(n, reading.observation(n, self.schedule.step)) for n in groups
        ):
            reading = self._read(scale, is_scaled, is_sample=True, with_pieces=False)
        self._reading, reading.may_be_stale = reading, self._loop.is_manual
        return reading

    def needs_reading(self, optimizer: int) -> bool:
        self._keep_up()
        is_wanted = self._options.guard or self.schedule.is_due(optimizer)
        return is_wanted and not (self._reading and self._reading.serves(optimizer))

    def commit(
        self, optimizer: int, epoch: int, *, accumulation: int | None = None, is_empty: bool = False
    ) -> bool:
        """Record the step that this optimizer is about to take. Returns whether it got rows.

        Args:
            optimizer: Its index.
            epoch: For the rows.
            accumulation: What the loop has divided each loss by, if it is known.
            is_empty: No backward has led to this step, so it says nothing about the model.
        """
        self.settle()
        reading, is_due, is_recorded, trouble = self._reading, self.schedule.is_due(optimizer), False, None
        if reading and (is_due or self._options.guard):
            seen = reading.observation(optimizer, self.schedule.step)
            if seen.loss is not None and accumulation:
                seen.loss *= accumulation / max(self._losses.count, 1)
            is_recorded = is_due or (reading.is_full and self._doctor.wants_rows(optimizer, seen))
            if is_recorded:
                self._record(reading, optimizer, epoch, seen, is_due)
            if not is_empty:
                trouble = self._examine(reading, optimizer, seen, is_recorded)
        if reading:
            reading.used_by.add(optimizer)
        self.begin_window()
        if trouble and self._options.on_nonfinite == "raise":
            self._unsettled = None
            self._doctor.news()
            self.outlet.flush(workbook=True)
            raise NonFiniteError(trouble)
        self.schedule.advance(optimizer)
        self.outlet.tell_findings()
        return is_recorded

    @property
    def awaits_update(self) -> bool:
        return self._unsettled is not None and self._unsettled.awaits_update

    def settle(self) -> None:
        """Finish the last recorded step, now that the optimizer has had its turn."""
        sample, self._unsettled = self._unsettled, None
        if sample is None:
            return
        ratios = sample.add_updates()
        if not sample.skipped:
            self._overview.update_ratios |= ratios
        self._emit(sample, {})
        if sample.saves:
            self.outlet.save_tensors(sample.step, sample.pieces)

    def end_batch(self) -> None:
        if self.schedule.take_flush():
            self.outlet.flush()

    def state(self) -> dict[str, Any]:
        """For a checkpoint. Builtins only, since anything else would stop it from loading."""
        return {"schedule": self.schedule.state(), "doctor": self._doctor.state()} | self.outlet.state()

    def close(self, *, failed: bool) -> None:
        """Runs no collective. After a failure, it is not known whether the last update happened."""
        try:
            self.taps.disarm()
            if not failed:
                self.outlet.report_silent(self._targets, self._activations.fired)
        finally:
            self._unsettled = self._reading = None
            self.begin_window()
            self.outlet.close(failed=failed)

    def _aim(self) -> None:
        loop = self._loop
        self._targets = Targets(loop.model, loop.optimizers(), self._options, as_one=loop.is_plain)
        self._overview = Overview(self._targets)

    def _keep_up(self) -> None:
        if not self._targets.inventory.is_current(self._loop.optimizers()):
            self._aim()
            self.schedule.set_optimizers(len(self._targets.groups))

    def _was_given_up(self) -> bool:
        """Whether the user has cleared all gradients since the last backward, as for a bad batch."""
        inventory = self._targets.inventory
        is_possible = self._loop.is_manual and self._losses.count > 0 and not inventory.is_flattened
        return is_possible and all(tensor.grad is None for tensor in inventory.tensors)

    def _read(self, scale: Tensor | None, is_scaled: bool, *, is_sample: bool, with_pieces: bool) -> Reading:
        along = [look for probe in self.probes.values() for look in probe.looks]
        if is_sample:
            along += [*self._activations.measurements(), *(numbers.start() for numbers in self._noted)]
        return read_gradients(
            self._targets,
            self.ranks,
            self._losses,
            scale=scale,
            is_scaled=is_scaled,
            is_sample=is_sample,
            with_weights=self._options.tracks("weight", "update") and not self._loop.is_manual,
            with_pieces=with_pieces and self._options.tracks("grad"),
            along=along,
        )

    def _record(self, reading: Reading, optimizer: int, epoch: int, seen: Observation, is_due: bool) -> None:
        saves = is_due and bool(self._options.save_tensors)
        sample = Sample(reading.targets, self.ranks, seen.step, epoch, seen.skipped, saves)
        sample.add_parameters(reading, optimizer, seen, self._options)

        noted = {name: value for numbers in self._noted for name, value in numbers.values().items()}
        # Lightning has its own rule for metrics on many ranks: those of rank 0, unless the module syncs them.
        means, as_logged = (noted, {}) if self._loop.is_plain else ({}, noted)
        means = means if seen.loss is None else {"loss": seen.loss} | means
        if is_due:
            collected, means = self._activations.collect(
                [entry.name for entry in self._targets.modules], means
            )
            divisor = (1 if reading.scale is None else reading.scale) * self.ranks.batches
            sample.add_activations(collected, divisor)
            sample.pieces += activation_pieces(collected.tensors, self._activations, self.ranks, divisor)
            seen.units = collected.units
        elif self.ranks.size > 1:
            means = {}  # Averaging needs a collective, and ranks need not agree to record between samples.

        own = self._learning_rates(optimizer)
        if seen.has_grad.any():
            own["grad_norm"] = float(seen.squares[seen.has_grad].sum() ** 0.5)
        if reading.scale is not None:
            own["loss_scale"] = reading.scale
        scalars = means | {name: value for name, value in own.items() if name not in means} | as_logged
        self._emit(sample, scalars)
        self.outlet.announce(sample.step, sample.rows, scalars)
        if is_due:
            self.outlet.count_sample(self._targets, self._activations.fired)
        self._unsettled = sample

    def _examine(self, reading: Reading, optimizer: int, seen: Observation, is_recorded: bool) -> str | None:
        if self._sees_every_step:
            seen.leftover = self.probes[optimizer].verdict()
            self.probes[optimizer].aim(reading.targets, optimizer, seen)
        if not seen.skipped and reading.targets is self._targets:
            self._overview.note(optimizer, reading.table, is_sample=is_recorded)
        return self._doctor.observe(optimizer, seen)

    def _learning_rates(self, optimizer: int) -> dict[str, float]:
        optimizers = self._loop.optimizers() if self._loop.is_plain else [self._loop.optimizers()[optimizer]]
        rates = [group.get("lr") for each in optimizers for group in each.param_groups]
        return Numbers(
            {f"lr_group{n}" if n else "lr": lr for n, lr in enumerate(rates) if lr is not None}
        ).values()

    def _emit(self, sample: Sample, scalars: Mapping[str, float]) -> None:
        self.outlet.record(sample.step, sample.epoch, sample.rows, scalars)
        if self._loop.on_rows and self.ranks.rank == 0:
            for rows in sample.rows:
                self._loop.on_rows(sample.step, rows)
