"""Keeping a fault of ours from a training on several ranks, where one that drops out hangs the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

import numpy as np
import torch.distributed as dist

from ..notices import NonFiniteError
from ..tensors.ranks import Ranks
from .measurer import Measurer


class RanksHaveStopped(Exception):
    """Raised on all ranks at once, once they know that one of them has had a fault."""


class Faults:
    """A rank with a fault measures no more, and tells the others before their next collective.

    A sharded model has collectives in every step, and there a fault ends the job. In a `with` block of
    this, an error goes to `contain`.

    Attributes:
        cause: This rank's own fault.
    """

    def __init__(self, ranks: Ranks, measurer: Measurer) -> None:
        self._ranks, self._measurer = ranks, measurer
        self._is_among_collectives = False
        self.cause: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self.contain(error)
        return True

    def contain(self, error: Exception) -> None:
        """Keep the error for the next agreement, or raise it if there can be none."""
        can_agree = not (self._is_among_collectives or self._measurer.selection.inventory.is_sharded)
        is_a_fault = not isinstance(error, RanksHaveStopped | NonFiniteError | Warning)
        if not (self._ranks.size > 1 and can_agree and is_a_fault):
            raise error
        if self.cause is None:
            self.cause = repr(error)
            self._measurer.stop()

    def agree(self) -> None:
        """A collective, to be run before any others."""
        ranks = self._ranks
        if ranks.size == 1 or self._measurer.selection.inventory.is_sharded:
            return
        if ranks.reduce(np.array([float(self.cause is not None)]), dist.ReduceOp.MAX)[0]:
            rank, cause = next(pair for pair in enumerate(ranks.from_all(self.cause)) if pair[1])
            raise RanksHaveStopped(f"{cause} on rank {rank}")

    @contextmanager
    def among_collectives(self) -> Iterator[None]:
        """After an error in here, the other ranks may be waiting in a collective."""
        self._is_among_collectives = True
        yield
        self._is_among_collectives = False
