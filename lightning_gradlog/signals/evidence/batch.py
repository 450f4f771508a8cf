"""What the rules see of a step's batch."""

import math
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ...diagnosis.summaries import Batch, BatchTensor, Values
from ...step.signal import Signal
from ...step.step import Step
from ...tensors.excerpts import Excerpt, is_readable, thinned
from ...tensors.hooks import tensors_in
from ...tensors.pending import Numbers, Pending

_MOST_TENSORS = 6
_MOST_ELEMENTS_FOR_NORMS = 1 << 20


class BatchSize(Signal):
    """The number of examples, which takes a look at one shape and never waits for a device."""

    every_step = True
    purpose = "the size of the batch"

    def before_update(self, step: Step) -> None:
        for _, tensor in tensors_in(self.loop.batch()):
            if tensor.dim() and not tensor.is_nested:
                step.evidence.examples = tensor.size(0)
                return


class BatchValues(Signal):
    """Excerpts of the last batch of a checked step, or of a spike that gets rows."""

    purpose = "the batch"

    def before_update(self, step: Step) -> None:
        def look_at_a_spike() -> None:
            if step.evidence.alarm.spike:
                self._look(step)

        if step.is_checked:
            self._look(step)
        elif step.is_recorded:  # Such a step is finished at once, while its batch is still there.
            step.when_ready(self.contained(look_at_a_spike))

    def _look(self, step: Step) -> None:
        readable = (pair for pair in tensors_in(self.loop.batch()) if pair[1].dim() and is_readable(pair[1]))
        copies = [_Copy(path, tensor) for path, tensor in islice(readable, _MOST_TENSORS)]
        if not copies:
            return
        terms = [term for copy in copies for term in copy.fingerprint]
        fingerprint = Numbers(terms)
        if step.is_checked:
            step.reading.window.fingerprint = terms

        def finish() -> None:
            own, mean = sum(fingerprint.values()), step.mean_fingerprint
            is_shared = None
            if step.is_checked and mean is not None and self.loop.ranks.batches > 1:
                is_shared = math.isclose(own, mean)
            step.evidence.batch = Batch([copy.summary() for copy in copies], own, is_shared)

        step.when_ready(self.contained(finish), fingerprint, *copies)


class _Copy(Pending):
    """Some elements of a tensor, and the norm of each row, which also sees what lies between those."""

    def __init__(self, path: str, tensor: Tensor) -> None:
        super().__init__()
        rows = thinned(tensor, _MOST_ELEMENTS_FOR_NORMS, whole=0).float().reshape(len(tensor), -1)
        self._name = f"batch{path}"
        self._elements = Excerpt(tensor)
        self._norms = Excerpt(torch.linalg.vector_norm(rows, dim=1))
        self.parts += self._elements.parts + self._norms.parts
        self.fingerprint = self._elements.fingerprint(), self._norms.fingerprint()

    @np.errstate(all="ignore")
    def summary(self) -> BatchTensor:
        elements, norms = self._elements.values, np.nan_to_num(self._norms.values, posinf=0)
        usual = np.quantile(norms, 0.75)
        return BatchTensor(
            name=self._name,
            values=Values.of(elements, self._elements.shape),
            is_float=self._elements.is_float,
            has_equal_rows=bool((elements == elements[0]).all() and (norms == norms[0]).all()),
            largest_row=int(norms.argmax()),
            excess=float(norms.max() / usual) if usual and self._norms.is_whole else 1.0,
        )
