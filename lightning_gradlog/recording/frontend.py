"""What the callback and the plain recorder have in common: a session's life, and access to its log."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from multiprocessing.util import Finalize
from threading import get_ident
from typing import Concatenate, ParamSpec, TypeVar

import pandas as pd
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..notices import NonFiniteError, warn
from ..run import Run, run_of
from ..tensors.hooks import untraced
from ..tensors.optimizer_hooks import call_before_use
from .session import Session
from .writer import Writer

P = ParamSpec("P")
D = TypeVar("D", bound="FrontEnd")


def with_session(method: Callable[Concatenate[D, Session, P], None]) -> Callable[Concatenate[D, P], None]:
    """For a method that needs an open session: passes it in, and keeps our faults from the training.

    With several ranks an error is left to end the job, since one rank dropping out would hang the others.
    """

    @wraps(method)
    def guarded(self: D, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self._session is None:
            return
        try:
            self._depth += 1
            method(self, self._session, *args, **kwargs)
            if self._owes_flush and self._depth == 1 and self._session:
                self._owes_flush = False
                self._session.flush(workbook=True)
        except (NonFiniteError, Warning):
            raise
        except Exception as error:
            if not self._is_alone:
                raise
            self._abandon(repr(error))
            warn(f"Gradient logging has stopped, and training goes on without it. The cause: {error!r}")
        finally:
            self._depth -= 1

    return untraced(guarded)


class FrontEnd:
    """The base of the monitor and the recorder: the owner of a session, which outlives it."""

    _session: Session | None = None
    _writer = Writer()
    _farewell: Callable[[str | None], None] | None = None
    _finalizer: Finalize | None = None
    _step_hooks: Sequence[RemovableHandle] = ()
    _is_alone = True
    _depth = 0  # Of calls into the session. A signal handler runs on top of them.
    _owes_flush = False
    _training_thread: int | None = None

    @property
    def run(self) -> Run:
        """The log so far, flushed or not. It is read anew each time, and is empty on all ranks but 0."""
        if not self._depth and get_ident() == self._training_thread:
            self._catch_up()
        try:
            self._depth += 1  # A flush from a signal handler would show the waiting rows twice.
            return run_of(self._session.contents() if self._session else self._writer.contents())
        finally:
            self._depth -= 1

    @property
    def frame(self) -> pd.DataFrame:
        """Every row so far: the same as `run.frame`."""
        return self.run.frame

    def flush(self) -> None:
        """Write all files now, the workbook included."""
        if self._depth:
            self._owes_flush = True
        elif self._session:
            self._flush()
        else:
            self._write_last_workbook()

    @with_session
    def _catch_up(self, session: Session) -> None:
        session.catch_up()

    @with_session
    def _flush(self, session: Session) -> None:
        session.flush(workbook=True)

    def _before_apply(self, optimizer: Optimizer) -> None:
        if self._session and self._session.awaiting_optimizer:
            self._apply(optimizer)

    @with_session
    def _apply(self, session: Session, optimizer: Optimizer) -> None:
        session.before_apply(optimizer)

    def _begin(self, session: Session) -> None:
        self._training_thread = get_ident()
        self._step_hooks = call_before_use(session.loop.optimizers(), self._before_apply)
        self._session, self._writer, self._is_alone = session, session.writer, session.ranks.size == 1
        # Unlike atexit, this also runs when a worker process ends, where Lightning calls no hook.
        self._finalizer = Finalize(None, self._at_exit, exitpriority=0)

    def _end(self, *, failed: bool, stopped_by: str | None = None) -> None:
        session, self._session = self._session, None
        for handle in self._step_hooks:
            handle.remove()
        self._step_hooks = ()
        try:
            if session:
                session.close(failed=failed, stopped_by=stopped_by)
        finally:
            self._farewell = session.farewell if session else self._farewell
            self._cancel_finalizer()

    def _write_last_workbook(self) -> None:
        farewell, self._farewell = self._farewell, None
        try:
            self._writer.write_last_workbook()
        finally:
            self._cancel_finalizer()
        if farewell:
            farewell(self._writer.last_workbook)

    def _cancel_finalizer(self) -> None:
        if self._finalizer and not (self._session or self._writer.owes_workbook):
            self._finalizer.cancel()
            self._finalizer = None

    def _finish(self) -> None:
        try:
            self._end(failed=False)
        except Warning:
            raise
        except Exception as error:
            warn(f"The gradient log may lack its last findings or its workbook. The cause: {error!r}")

    def _end_by(self, error: BaseException) -> None:
        """The training has raised."""
        try:
            with suppress(Exception):
                if self._session:
                    self._session.explain_crash(error)
        finally:
            self._abandon()

    def _abandon(self, stopped_by: str | None = None) -> None:
        """Something has failed already. The rows are written first, and a second fault must not hide it."""
        with suppress(Exception):
            self._end(failed=True, stopped_by=stopped_by)

    def _at_exit(self) -> None:
        self._end_at_exit()
        self._writer.write_last_workbook()

    def _end_at_exit(self) -> None:
        self._abandon()
