"""What is measured."""

from ..step.signal import Signal
from .activations.signal import Activations
from .clipping import AppliedNorm, EarlyClipping
from .cosine import Cosine
from .evidence.batch import BatchSize, BatchValues
from .evidence.counters import Counters
from .evidence.forwards import Forwards
from .evidence.graph import Graph
from .evidence.idle_parts import IdleParts
from .evidence.leftovers import Leftovers
from .evidence.modules import FrozenWeights, ModuleModes
from .evidence.movement import WeightMovement
from .evidence.nan_origin import NanOrigin
from .evidence.operands import Operands
from .evidence.relu_units import ReluUnits
from .evidence.replicas import Replicas
from .noise_scale import NoiseScale
from .own_statistics import OwnStatistics
from .parameter_status import ParameterStatus
from .parameters import Gradients, Updates, Weights
from .rival_losses import RivalLosses
from .saved_tensors import SavedTensors
from .scalars import LoggedScalars, Scalars
from .settings import Settings

# They are called in this order, which is also that of a step's rows.
SIGNALS: list[type[Signal]] = [
    Gradients,
    Weights,
    Updates,
    LoggedScalars,
    Activations,
    OwnStatistics,
    Scalars,
    Cosine,
    NoiseScale,
    RivalLosses,
    BatchSize,
    BatchValues,
    ModuleModes,
    FrozenWeights,
    Counters,
    Leftovers,
    Graph,
    Operands,
    ReluUnits,
    IdleParts,
    WeightMovement,
    AppliedNorm,
    EarlyClipping,
    Forwards,
    Replicas,
    NanOrigin,
    SavedTensors,
    ParameterStatus,
    Settings,
]
