"""Calling many signals for an event."""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec

from ..step.signal import Signal

P = ParamSpec("P")


class Audience:
    """Some signals. An event reaches only those that have a method of their own for it."""

    def __init__(self, signals: Iterable[Signal]) -> None:
        self.signals = list(signals)
        self._methods: dict[object, list[tuple[Signal, Any]]] = {}

    def tell(self, event: Callable[Concatenate[Signal, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Call this method of `Signal` on each. An optional one that fails costs only itself."""
        if (methods := self._methods.get(event)) is None:
            own = [signal for signal in self.signals if getattr(type(signal), event.__name__) is not event]
            methods = self._methods[event] = [(signal, getattr(signal, event.__name__)) for signal in own]
        for signal, method in methods:
            try:
                if not signal.has_failed:
                    method(*args, **kwargs)
            except Exception as error:
                signal.fail(error)
