"""The rules, and which cause hides which symptom. docs/reference/findings.md says what each one means."""

from ..rule import Rule
from .blindness import AlreadyClipped, Unobserved
from .counters import LostState, SchedulerPace
from .fading import Fading, Vanishing
from .graph import Broadcast, DoubleSoftmax, Unregistered
from .inputs import InputDrift, InputScale, OddBatch, SameData
from .losses import LossFlat, LossRising, NoLoss
from .modules import FrozenAtStart, ModuleMode
from .nonfinite import NonFinite
from .operands import LossInput, Predictions, SoftmaxDim, Targets
from .parts import DeadParts
from .sequences import EndToken, LabelShift, Padding
from .spikes import LossSpike, Spike
from .stuck import StuckWeights
from .wiring import NoGrad, NotInOptimizer, ReplicaDrift, StaleGrad
from .zeros import DeadUnits, ZeroGrad

# Findings of one severity are listed in this order.
RULES: list[type[Rule]] = [
    *(NonFinite, ReplicaDrift, Unobserved, AlreadyClipped),
    *(NoGrad, NotInOptimizer, Unregistered, StaleGrad, StuckWeights, DoubleSoftmax, Broadcast),
    *(LossInput, SoftmaxDim, Targets, LabelShift, EndToken, Padding),
    *(InputDrift, InputScale, OddBatch, SameData, ModuleMode, FrozenAtStart, LostState, SchedulerPace),
    Predictions,
    *(Vanishing, DeadUnits, ZeroGrad, DeadParts, NoLoss, LossRising, LossFlat, Fading, Spike, LossSpike),
]

_ON_GRADIENTS = (
    *("no_grad", "not_in_optimizer", "unregistered", "stale_grad", "stuck_weights"),
    *("vanishing", "zero_grad", "dead_units", "dead_parts", "fading", "spike"),
)
_OF_NO_LEARNING = ("loss_rising.THROWN", "loss_flat", "fading", "predictions")
_ON_THE_LOSS = ("loss_rising", "loss_flat", "loss_spike")

# A warning or an error hides these findings of the same optimizer. Either side is a `rule` or a `rule.CAUSE`.
HIDES: dict[str, tuple[str, ...]] = {
    "nonfinite": ("loss_rising.THROWN", "loss_flat", "fading"),
    "replica_drift": ("replica_drift.UNEQUAL_AT_START",),
    "unobserved.ALL_UNSEEN": _ON_GRADIENTS,
    "unobserved.NO_STEP": _ON_GRADIENTS,
    "already_clipped": ("spike", "loss_spike"),
    "not_in_optimizer": ("not_in_optimizer.UNUSED",),
    "unregistered": ("unregistered.UNSAVED",),
    "stale_grad": ("spike", "loss_rising", "loss_flat"),
    "stuck_weights": ("loss_flat", "predictions"),
    "stuck_weights.CLEARED": ("no_grad", "zero_grad"),
    "double_softmax": ("loss_flat", "loss_input.NOT_LOGARITHMS", "predictions"),
    "broadcast": ("loss_flat", "predictions", "fading"),
    "loss_input": ("loss_flat", "predictions"),
    "softmax_dim": ("loss_flat", "predictions"),
    "softmax_dim.SINGLE": ("zero_grad", "targets.CONSTANT"),
    "label_shift": ("padding",),
    "targets.MASKED": ("zero_grad", "no_loss", "loss_flat"),
    "input_drift": ("input_scale", "predictions", *_ON_THE_LOSS, "vanishing", "dead_units", "spike"),
    "input_scale": ("input_scale.OFF_SCALE", "vanishing", "zero_grad", "loss_flat", "predictions"),
    "lost_state": ("scheduler", "spike", "loss_spike"),
    "vanishing": ("vanishing.SATURATED", "zero_grad", *_OF_NO_LEARNING),
    "dead_units": ("zero_grad", "vanishing", *_OF_NO_LEARNING),
    "zero_grad": ("zero_grad.IDLE", *_OF_NO_LEARNING),
    "no_loss": ("loss_flat",),
    "loss_rising": ("loss_flat", "fading", "predictions"),
    # These are probes of `check`.
    "eval_gap": ("module_mode.MOMENTUM",),
    "mixed_examples": ("future_leak", "cannot_fit"),
}
# What keeps a training's loss flat also keeps `check` from fitting its batch.
HIDES |= {cause: (*hidden, "cannot_fit") for cause, hidden in HIDES.items() if "loss_flat" in hidden}

# And these, unless they are about other layers.
HIDES_IN_ITS_LAYERS: dict[str, tuple[str, ...]] = {"unobserved.SOME_UNSEEN": _ON_GRADIENTS}
