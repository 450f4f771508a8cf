"""Layer-by-layer gradient statistics for PyTorch Lightning, in a spreadsheet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "GradientMonitor",
    "GradientNoise",
    "GradientRecorder",
    "GradlogWarning",
    "NonFiniteError",
    "Run",
    "draw_graph",
    "parameter_table",
    "read",
    "watch",
]

# Loaded on first use, so that reading a log imports neither torch nor Lightning.
_HOMES = {
    "GradientMonitor": "callbacks.monitor",
    "GradientNoise": "callbacks.noise",
    "GradientRecorder": "capture.recorder",
    "GradlogWarning": "notices",
    "NonFiniteError": "notices",
    "Run": "storage.run",
    "draw_graph": "capture.graph",
    "parameter_table": "capture.parameters",
    "read": "storage.reader",
    "watch": "capture.taps",
}

if TYPE_CHECKING:
    from .callbacks.monitor import GradientMonitor
    from .callbacks.noise import GradientNoise
    from .capture.graph import draw_graph
    from .capture.parameters import parameter_table
    from .capture.recorder import GradientRecorder
    from .capture.taps import watch
    from .notices import GradlogWarning, NonFiniteError
    from .storage.reader import read
    from .storage.run import Run


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
