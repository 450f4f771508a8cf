"""The rules. docs/reference/findings.md says when each fires, and which tempting ones are left out."""

from ..rule import Rule
from .blindness import AlreadyClipped, Unobserved
from .fading import Fading, Vanishing
from .graph import Broadcast, DoubleSoftmax, Unregistered
from .losses import LossFlat, LossRising, NoLoss
from .nonfinite import NonFinite
from .replicas import ReplicaDrift
from .spikes import LossSpike, Spike
from .stuck import StuckWeights
from .wiring import NoGrad, NotInOptimizer, StaleGrad
from .zeros import DeadUnits, ZeroGrad

# They run in this order, and findings of one severity are listed in it.
RULES: list[type[Rule]] = [
    *(NonFinite, ReplicaDrift, Unobserved, AlreadyClipped),
    *(NoGrad, NotInOptimizer, Unregistered, StaleGrad, StuckWeights, DoubleSoftmax, Broadcast),
    *(Vanishing, DeadUnits, ZeroGrad, NoLoss, LossRising, LossFlat, Fading, Spike, LossSpike),
]
