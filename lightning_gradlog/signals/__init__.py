"""What is measured, one signal in each module."""

from ..step.signal import Signal
from .activations.signal import Activations
from .gradients import Gradients
from .leftovers import Leftovers
from .saved_tensors import SavedTensors
from .scalars import Losses, Scalars
from .updates import Updates
from .weights import Weights

# They are called in this order, which is also that of a step's rows.
SIGNALS: list[type[Signal]] = [
    Gradients,
    Weights,
    Updates,
    Losses,
    Activations,
    Scalars,
    Leftovers,
    SavedTensors,
]
