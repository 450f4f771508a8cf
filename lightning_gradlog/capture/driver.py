"""What the callback and the plain recorder have in common: a session's life, and access to its log."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from multiprocessing.util import Finalize
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import pandas as pd
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..notices import NonFiniteError, warn
from ..storage.run import Run
from .hooks import untraced
from .outlet import Outlet
from .session import Session

P = ParamSpec("P")
D = TypeVar("D", bound="Driver")


class Driver:
    _session: Session | None = None
    _outlet: Outlet | None = None
    _finalizer: Finalize | None = None
    _is_alone = True

    @property
    def run(self) -> Run:
        """The log so far, flushed or not. It is read anew each time, and is empty on all ranks but 0."""
        return self._outlet.run() if self._outlet else Run()

    @property
    def frame(self) -> pd.DataFrame:
        """Every row so far: the same as `run.frame`."""
        return self.run.frame

    def flush(self) -> None:
        """Write all files now, the workbook included."""
        if self._session:
            self._session.outlet.flush(workbook=True)

    def _begin(self, session: Session) -> None:
        self._session, self._outlet, self._is_alone = session, session.outlet, session.ranks.size == 1
        # Unlike atexit, this also runs when a worker process ends, where Lightning calls no hook.
        self._finalizer = Finalize(None, self._end_at_exit, exitpriority=0)

    def _end(self, *, failed: bool) -> None:
        session, self._session = self._session, None
        if self._finalizer:
            self._finalizer.cancel()
            self._finalizer = None
        if session:
            session.close(failed=failed)

    def _finish(self) -> None:
        try:
            self._end(failed=False)
        except Warning:
            raise
        except Exception as error:
            warn(f"The gradient log may lack its last findings or its workbook. The cause: {error!r}")

    def _abandon(self) -> None:
        """Something has failed already. The rows are written first, and a second fault must not hide it."""
        with suppress(Exception):
            self._end(failed=True)

    def _end_at_exit(self) -> None:
        self._abandon()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and no part in the run."""
        return {key: value for key, value in vars(self).items() if key not in self._LIVE}

    _LIVE: tuple[str, ...] = ("_session", "_outlet", "_finalizer")


def recording(method: Callable[Concatenate[D, Session, P], None]) -> Callable[Concatenate[D, P], None]:
    """For a method that needs an open session: passes it in, and keeps our faults from the training.

    With several ranks an error is left to end the job, since one rank dropping out would hang the others.
    """

    @wraps(method)
    def guarded(self: D, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self._session is None:
            return
        try:
            method(self, self._session, *args, **kwargs)
        except (NonFiniteError, Warning):
            raise
        except Exception as error:
            if not self._is_alone:
                raise
            self._abandon()
            warn(f"Gradient logging has stopped, and training goes on without it. The cause: {error!r}")

    return untraced(guarded)


def is_still_scaled(scaler: Any, optimizers: Iterable[Optimizer]) -> bool:
    """Whether the scaler has yet to unscale these optimizers' gradients. It has no public way to tell."""
    states = scaler._per_optimizer_states if scaler is not None and scaler.is_enabled() else {}
    return all(id(each) not in states or states[id(each)]["stage"].name == "READY" for each in optimizers)


def loss_scale(scaler: Any, device: torch.device) -> Tensor | None:
    """The scale of a gradient scaler, read without waiting for the device."""
    if scaler is None or not scaler.is_enabled():
        return None
    return cast(Tensor, scaler.scale(torch.ones((), dtype=torch.float32, device=device)))
