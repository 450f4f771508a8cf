"""The rows of the kinds `input`, `output` and `output_grad`."""

import numpy as np
from torch import Tensor

from ...model.selection import Selection
from ...notices import counted, listed, warn
from ...options import Options
from ...schema import MODULE_KINDS, Floats
from ...step.loop import Loop
from ...step.parts import TensorPart
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import moments
from ...tensors.hooks import has_compiled_parts
from ...tensors.moments import ABS_SUM, COUNT, SEEN, SUM
from ...tensors.ranks import SharedKeys
from ...tensors.scaling import loss_scale
from .calls import Calls, Key
from .module_hooks import ModuleHooks

_RUNS_EAGERLY = (
    "To track inputs or outputs, sampled steps run without compilation. That rounds differently and can "
    "need far more memory, as FlexAttention does. To keep the model compiled, leave them out of `track`, "
    "and call watch() on the tensors that you need."
)


class Activations(Signal):
    """The statistics of what passes through modules and `watch`. It is always on, as `watch` needs no option.

    The step's `rank_means` and `rank_flags` are merged here too, which saves them collectives of their own.
    """

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._serves_functions = bool(options.functions) and loop.ranks.size == 1
        self._hooks = ModuleHooks(
            loop.model,
            options.track,
            self._new_calls(),
            loop.is_in_step,
            sees_validation=not loop.reports_batches,
        )
        self._shared: SharedKeys[Key] = SharedKeys(loop.ranks)
        self._has_bins = options.bin_unit is not None
        self._split: set[tuple[bool, str]] = set()

    def select(self, selection: Selection) -> None:
        is_first = not hasattr(self, "selection")
        super().select(selection)
        may_warn = is_first and self.loop.ranks.rank == 0
        if may_warn and selection.modules and has_compiled_parts(self.loop.model):
            warn(_RUNS_EAGERLY)

    def start_window(self) -> None:
        self._hooks.calls = self._new_calls()

    def before_forward(self, may_be_due: bool) -> None:
        if may_be_due:
            self._hooks.attach(self.selection.modules, eagerly=self.loop.may_be_compiled)
        else:
            self._hooks.detach()

    def before_backward(self, loss: Tensor) -> None:
        self._hooks.in_backward = True

    def after_backward(self) -> None:
        self._hooks.in_backward = False

    def before_update(self, step: Step) -> None:
        if step.is_due:
            calls = self._new_calls() if self._hooks.has_failed else self._hooks.calls
            step.when_ready(lambda: self._finish(step, calls), *calls.close())

    def end_batch(self) -> None:
        self._hooks.detach()

    def close(self) -> None:
        self._hooks.close()

    def why_silent(self, samples: int) -> str | None:
        reasons = self._why_modules_are_silent(samples), self._why_watch_is_silent()
        return " ".join(filter(None, reasons))

    def _why_watch_is_silent(self) -> str | None:
        unlogged = sorted(self._hooks.watched - self._hooks.called)
        if not unlogged or self._hooks.has_failed:
            return None
        return (
            f"There are no rows for {listed(unlogged)}, as watch() was not given that name in the forward "
            "of a sampled step. It does nothing in validation, or in a later hook such as "
            "on_before_optimizer_step. Call it within training_step."
        )

    def _why_modules_are_silent(self, samples: int) -> str | None:
        silent = [entry.name for entry in self.selection.modules if entry.name not in self._hooks.called]
        if not silent or self._hooks.has_failed:
            return None
        return (
            f"{listed(silent)} did not run in {counted(samples, 'sampled step')}, so there are no "
            "rows for inputs and outputs there. A module is not seen if it is unused, scripted or called "
            "by a compiled function, if its .forward() is called directly, or if a fused operation does "
            "its work, as attention does for out_proj. If that is expected, add it to `exclude`."
        )

    def _finish(self, step: Step, calls: Calls) -> None:
        ranks, records, scale = self.loop.ranks, calls.records(), step.totals.scale
        if ranks.size > 1:
            records = self._merge_with_scalars(step, records)
        for key in [key for key in records if key.kind == "unreached"]:
            records.setdefault(key._replace(kind="output_grad"), records.pop(key))
        self._hooks.called.update(key.module for key in records)
        # The gradient of an output has the loss scale in it, and is yet to be averaged over ranks.
        divisors = {"input": 1, "output": 1, "output_grad": (1 if scale is None else scale) * ranks.batches}
        ordered = calls.in_order(records, [entry.name for entry in step.selection.modules])
        for kind in MODULE_KINDS:
            keys = [key for key in ordered if key.kind == kind]
            if keys:
                table = moments.stacked([records[key] for key in keys], with_bins=self._has_bins)
                step.add_statistics(kind, [key.name for key in keys], moments.divided(table, divisors[kind]))
        for key, tensor in calls.tensors():
            self._hand_on(step, key, tensor, divisors[key.kind])
        # Records are in the order of their calls.
        spoiled = (
            key for key, record in records.items() if key.kind == "output" and np.isnan(record[ABS_SUM])
        )
        step.first_nan_output = next((key.module for key in spoiled), None)
        step.evidence.units.update(calls.units())

    def _hand_on(self, step: Step, key: Key, tensor: Tensor, divisor: float) -> None:
        """To the user's own statistics, and to `save_tensors`."""
        part = TensorPart(key.kind, key.name, tensor).divided(divisor)
        if self._serves_functions:
            step.activations.setdefault((key.kind, key.name), []).append(part.tensor)
        if not step.selection.is_saved(key.module):
            return
        rank_in_batch = self.loop.ranks.rank_in_batch
        # Nothing tells along which axis a tensor-parallel activation is split, so its parts stay apart.
        if self._is_split(key):
            step.tensor_parts.append(part._replace(name=f"{key.name}@tp{rank_in_batch}"))
        elif rank_in_batch == 0:
            step.tensor_parts.append(part)

    def _merge_with_scalars(self, step: Step, records: dict[Key, Floats]) -> dict[Key, Floats]:
        for name, value in step.rank_means.items():
            records[Key("number", name)] = moments.counting(1, value)
        for name in step.rank_flags:
            records[Key("flag", name)] = moments.counting(1)
        step.rank_means, step.rank_flags, merged = {}, set(), {}
        for key, record in self._merge_ranks(records).items():
            if key.kind == "number":
                step.rank_means[key.module] = float(record[SUM] / record[COUNT])
            elif key.kind == "flag":
                step.rank_flags.add(key.module)
            else:
                merged[key] = record
        return merged

    def _merge_ranks(self, records: dict[Key, Floats]) -> dict[Key, Floats]:
        ranks = self.loop.ranks
        keys, table = self._shared.table(records, with_bins=self._has_bins)
        if not keys:
            return {}
        copies = np.ones(len(keys))
        if ranks.per_batch > 1:
            # A plain tensor does not say whether it is split over these ranks. Copies have equal moments.
            alike = ranks.alike_in_batch(table)
            self._split.update(
                (k.kind == "input", k.name) for k, same in zip(keys, alike, strict=True) if not same
            )
            copies[[k.kind != "number" and not self._is_split(k) for k in keys]] = ranks.per_batch
        merged = dict(zip(keys, ranks.merge(table, copies), strict=True))
        return {key: record for key, record in merged.items() if record[SEEN] or record[COUNT]}

    def _is_split(self, key: Key) -> bool:
        """Whether tensor-parallel ranks hold different parts of this tensor."""
        return (key.kind == "input", key.name) in self._split

    def _new_calls(self) -> Calls:
        return Calls(self._is_saved, self._bin_unit)

    def _bin_unit(self, kind: str) -> Tensor | float | None:
        if not self._has_bins or kind != "output_grad":
            return self.options.bin_unit
        scale = loss_scale(self.loop.scaler, self.loop.device)
        return (1.0 if scale is None else scale) * self.loop.ranks.batches

    def _is_saved(self, module: str) -> bool:
        return self._serves_functions or self.selection.is_saved(module)
