"""What all front ends have in common: a session's life, its resume, and access to its log."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from multiprocessing.util import Finalize
from threading import get_ident
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar
from weakref import WeakSet

import pandas as pd

from ..incidents.loaders import Loaders
from ..notices import NonFiniteError, warn
from ..run import Run, run_of
from ..schema import ROWS
from ..tensors.hooks import hide_from_scripting, untraced
from .faults import RanksHaveStopped
from .session import Session
from .writer import Writer

P = ParamSpec("P")
D = TypeVar("D", bound="FrontEnd")

# The attributes of a front end that belong to a run, and not to a copy or a pickle.
LIVE = (
    "_session",
    "_writer",
    "_close_listener",
    "_finalizer",
    "_hooks",
    "_depth",
    "_owes_flush",
    "_training_thread",
)


# The front ends that have a session, and those who are told the path of each log as it is opened.
at_work: WeakSet["FrontEnd"] = WeakSet()
on_new_log: list[Callable[[str], None]] = []


class Handle(Protocol):
    """A hook that is in place."""

    def remove(self) -> None: ...


def with_session(method: Callable[Concatenate[D, Session, P], None]) -> Callable[Concatenate[D, P], None]:
    """For a method that needs an open session: passes it in, and keeps our faults from the training."""

    @wraps(method)
    def guarded(self: D, /, *args: P.args, **kwargs: P.kwargs) -> None:
        session = self._session
        if session is None:
            return
        try:
            self._depth += 1
            method(self, session, *args, **kwargs)
            if self._owes_flush and self._depth == 1 and self._session:
                self._owes_flush = False
                session.flush(workbook=True)
        except (NonFiniteError, Warning):
            raise
        except RanksHaveStopped as stop:
            self._give_up(session, str(stop))
        except Exception as error:
            if session.loop.ranks.size == 1:
                self._give_up(session, repr(error))
            else:
                session.faults.contain(error)
        finally:
            self._depth -= 1

    return untraced(guarded)


class FrontEnd:
    """The base of the callbacks and the recorder: the owner of a session, which outlives it.

    Attributes:
        _state: What a checkpoint needs in order to continue the latest session.
        _loaded: The state from a checkpoint, until a session goes on from it.
    """

    _state: dict[str, Any]
    _loaded: dict[str, Any]
    _session: Session | None = None
    _writer = Writer()
    _close_listener: Callable[[str | None], None] | None = None
    _finalizer: Finalize | None = None
    _hooks: Sequence[Handle] = ()
    _depth = 0  # Of calls into the session. A signal handler runs on top of them.
    _owes_flush = False
    _training_thread: int | None = None

    @property
    def run(self) -> Run:
        """The log so far, flushed or not. It is read anew each time, and is empty on all ranks but 0."""
        if not self._depth and get_ident() == self._training_thread:
            self._tell(Session.catch_up)
        try:
            self._depth += 1  # A flush from a signal handler would show the waiting rows twice.
            return run_of(self._session.logbook.contents() if self._session else self._writer.contents())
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
            self._tell(Session.flush, workbook=True)
        else:
            self._write_last_workbook()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs in order to continue this log, as plain values. The rows are flushed first.

        A signal handler, such as Lightning's for SLURM, may call this in the middle of our own work. The
        files are then left alone, and the state carries the rows that are still to be written.
        """
        if not self._depth:
            self._flush_for_checkpoint()
        elif self._session:
            self._keep_state(self._session)
        return self._loaded or self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next run continue the log that this state belongs to."""
        self._loaded = state_dict

    @with_session
    def _tell(self, session: Session, event: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call this method of the session."""
        event(session, *args, **kwargs)

    # A session's life

    def _begin(self, session: Session) -> None:
        self._training_thread, self._loaded = get_ident(), {}
        self._hooks = [*self._hook(session), *hide_from_scripting()]
        if session.options.capture:
            self._hooks.append(Loaders())
        self._session = session
        at_work.add(self)
        self._note_writer(session)
        # Unlike atexit, this also runs when a worker process ends, where Lightning calls no hook.
        self._finalizer = Finalize(None, self._at_exit, exitpriority=0)

    def _hook(self, session: Session) -> list[Handle]:
        """For the events that the loop does not report by itself."""
        raise NotImplementedError

    def _note_writer(self, session: Session) -> None:
        self._writer = session.logbook.writer
        if self._writer.location:
            for tell in on_new_log:
                tell(self._writer.location.path(ROWS.suffix))

    @with_session
    def _flush_for_checkpoint(self, session: Session) -> None:
        session.flush()
        self._keep_state(session)

    def _keep_state(self, session: Session) -> None:
        self._state = session.state()

    def _finish(self) -> None:
        """The training has come to its end."""
        if self._session and self._session.faults.cause:
            self._give_up(self._session, self._session.faults.cause)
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

    def _give_up(self, session: Session, cause: str) -> None:
        self._abandon(cause)
        if session.loop.ranks.rank == 0:
            more = " Bad steps are no longer skipped." if session.options.skips else ""
            warn(f"Gradient logging has stopped, and training goes on without it.{more} The cause: {cause}")

    def _abandon(self, stopped_by: str | None = None) -> None:
        """Something has failed already. The rows are written first, and a second fault must not hide it."""
        with suppress(Exception):
            self._end(failed=True, stopped_by=stopped_by)

    def _end(self, *, failed: bool, stopped_by: str | None = None) -> None:
        # After a fault of ours, torch may be going through these hooks. They do nothing from now on.
        if stopped_by is None:
            self._unhook()
        session = self._session
        if session is None:
            return
        with suppress(Exception):  # For a checkpoint that a signal asks for while we close.
            if not failed:
                self._keep_state(session)
        self._session = None
        at_work.discard(self)
        try:
            session.close(failed=failed, stopped_by=stopped_by)
        finally:
            self._note_writer(session)
            self._close_listener = session.logbook.close_listener
            self._cancel_finalizer()
            self._keep_state(session)

    def _unhook(self) -> None:
        hooks, self._hooks = self._hooks, ()
        for hook in reversed(hooks):
            hook.remove()

    def _write_last_workbook(self) -> None:
        close_listener, self._close_listener = self._close_listener, None
        try:
            self._writer.write_last_workbook()
        finally:
            self._cancel_finalizer()
        if close_listener:
            close_listener(self._writer.last_workbook)

    def _cancel_finalizer(self) -> None:
        if self._finalizer and not (self._session or self._writer.owes_workbook):
            self._finalizer.cancel()
            self._finalizer = None

    def _at_exit(self) -> None:
        self._end_at_exit()
        self._writer.write_last_workbook()

    def _end_at_exit(self) -> None:
        self._abandon()
