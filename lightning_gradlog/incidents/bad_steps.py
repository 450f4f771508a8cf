"""What is done about a NaN or a spike, once the guard has seen it and before the optimizer acts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from ..diagnosis.guard import Alarm
from ..notices import warn
from ..options import Options
from ..step.loop import Loop
from ..step.step import Step
from ..step.window import Window
from ..tensors import sharding
from .buffers import Buffers
from .calls import Call, Rerun
from .capture import Capture
from .loaders import Loaders
from .skipping import Skipper, why_unable

# A forward that has had no backward may be a validation's. And a loop may take its steps where we do not see.
_MOST_UNUSED_CALLS = 8
_MOST_CALLS = 256

_SPOILED_BUFFERS = (
    "A step was skipped, but a buffer of the model, such as BatchNorm's running mean, still holds NaN. It "
    "got there before the step was seen to begin. Reset that buffer, or the model will give NaN in eval mode."
)


class BadSteps:
    """It keeps what the coming step started from, so that the step can be left out, saved and run again.

    Args:
        state: From `state()`, to go on where a checkpoint was made.
    """

    def __init__(self, options: Options, loop: Loop, state: Mapping[str, Any], *, is_sharded: bool) -> None:
        self._options, self._loop, self._is_sharded = options, loop, is_sharded
        self._capture = Capture(loop, state) if options.capture else None
        self._calls: list[Call] = []
        self.skipper = Skipper()
        self._window: Window | None = None
        self._buffers: Buffers | None = None
        self._has_seen_call = self._has_checked_buffers = False

    def refuse_what_cannot_work(self) -> None:
        if self._capture and (self._is_sharded or self._is_deepspeed):
            raise ValueError(
                "`capture` does not support FSDP, tensor parallelism or DeepSpeed, whose steps cannot be run "
                "again on the side. Remove capture=True, or look for the examples on one device or with DDP."
            )
        reason = self._why_no_skipping() if self._options.skips else None
        if reason:
            raise ValueError(
                f"Steps cannot be skipped here: {reason}. To stop before a NaN is applied, use "
                'on_nonfinite="raise" in place of "skip".'
            )

    def before_forward(self, window: Window) -> None:
        """A batch starts, or the next step within one."""
        is_still_empty = self._loop.is_manual and not window.had_backward
        if self._options.handles_bad_steps and (window is not self._window or is_still_empty):
            self._start(window)

    def start_call(self, window: Window, batch: Any, rerun: Rerun | None) -> None:
        """Between two steps of a plain loop, anything may happen. Its step starts with the model's call."""
        is_plain = not self._loop.reports_batches
        if window is not self._window or (is_plain and not self._has_seen_call):
            self._start(window)
        self._has_seen_call = True
        if self._capture:
            earlier, latest = self._calls[:-_MOST_UNUSED_CALLS], self._calls[-_MOST_UNUSED_CALLS:]
            self._calls = [call for call in earlier[-_MOST_CALLS:] if call.is_used] + latest
            self._calls.append(Call(batch, rerun, self._loop.device(), with_delivery=is_plain))

    def end_call(self, result: Any) -> None:
        if self._calls and self._calls[-1].rerun:
            self._calls[-1].follow(result)

    def decide(self, step: Step) -> None:
        """A collective. If the step is to be skipped, it is from here on as if the scaler had done so."""
        alarm = step.evidence.alarm = self._agreed(step.evidence.alarm)
        self.skipper.expect(self._loop.stepping(step.optimizer) if alarm.is_skipped else ())
        if alarm.is_skipped:
            step.totals = step.totals._replace(skipped=True)
        is_refused = alarm.is_nonfinite and self._options.on_nonfinite == "skip"
        if self._buffers and (alarm.is_skipped or is_refused):
            self._buffers.rewind()
            if not self._has_checked_buffers and self._buffers.have_nan():
                warn(_SPOILED_BUFFERS)
            self._has_checked_buffers = True

    def wants_capture(self, step: Step) -> bool:
        return self._capture is not None and self._capture.wants(step)

    def capture(self, step: Step) -> dict[str, Any] | None:
        """A collective. Returns the content of the step's file, if it gets one from this rank."""
        assert self._capture
        assert self._buffers
        calls = [call for call in self._calls if call.is_used]
        if not calls and self._loop.is_manual and self._loop.reports_batches:  # A batch's second step.
            calls = [Call(self._loop.batch(), None, self._loop.device(), with_delivery=False)]
        return self._capture.take(step, calls, self._buffers)

    def end_step(self) -> None:
        self._calls = []
        Loaders.forget_items()

    def state(self) -> dict[str, Any]:
        return {"incidents": self._capture.state()} if self._capture else {}

    def close(self) -> None:
        self.skipper.expect(())
        self._window, self._buffers, self._calls = None, None, []

    def _start(self, window: Window) -> None:
        self._buffers, self._calls = None, []  # Before the next copies are made.
        self._window, self._has_seen_call = window, False
        self._buffers = Buffers(self._loop.model, is_sharded=self._is_sharded)

    def _agreed(self, own: Alarm) -> Alarm:
        """The gravest of all ranks. They differ if the ranks have parameters or gradients of their own."""
        ranks = self._loop.ranks
        is_bad = own.is_nonfinite or own.overflows or own.spike
        if ranks.size == 1 or not ranks.reduce(np.array([float(bool(is_bad))]), dist.ReduceOp.MAX)[0]:
            return own
        alarms = ranks.from_all(own)
        return max(alarms, key=lambda a: (a.spoils_weights, a.is_nonfinite, a.overflows, a.spike))

    @property
    def _is_deepspeed(self) -> bool:
        return isinstance(self._loop.model, sharding.deepspeed_class())

    def _why_no_skipping(self) -> str | None:
        loop = self._loop
        if self._is_deepspeed:
            return "DeepSpeed's engine keeps the gradients and takes the step by itself"
        if not loop.optimizers():
            return "the recorder knows of no optimizer. Pass it as `optimizer`"
        return loop.why_no_skipping or next(filter(None, map(why_unable, loop.optimizers())), None)
