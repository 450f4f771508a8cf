"""Plant faults into models that we did not write, and count how often the verdict is right.

Example:
    >>> healthy = run_healthy(MODELS["transformers/llama"])
    >>> healthy.false_alarms
    []
    >>> run_fault(healthy, FAULTS["NaN in backward"]).status
    'right'
"""

from .faults import FAULTS
from .models import MODELS, SETS
from .trials import run_fault, run_healthy

__all__ = ["FAULTS", "MODELS", "SETS", "run_fault", "run_healthy"]
