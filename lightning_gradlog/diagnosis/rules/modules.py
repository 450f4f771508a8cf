"""Rules for the modules' state. Some method means each of these, so they are only notes."""

from collections.abc import Sequence

from ..evidence import Observation
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..summaries import Modes
from ..words import Words


class ModuleMode(Rule):
    """Dropout and running statistics are on where nothing is trained, or off where something is."""

    id = "module_mode"
    reads = "modes"
    settles_one_batch = True
    is_per_optimizer = False
    IN_EVAL = Cause(
        "The dropout or BatchNorm in {modules} is in eval mode while it is trained, so nothing is dropped "
        "and no statistics are updated there.",
        Words(
            "Unless that is meant, call model.train(), also after each validation.",
            lightning="Unless that is meant, call train() on it before fit: Lightning keeps the mode that "
            "a module has, and from_pretrained gives eval mode.",
        ),
        severity="note",
        patience=2,
    )
    STILL_MOVING = Cause(
        "The BatchNorm in {modules} is frozen but in train mode, so its running statistics still change "
        "whenever it runs.",
        "If it should stay as it is, call eval() on it, and again after each train().",
        severity="note",
        patience=2,
    )
    MOMENTUM = Cause(
        "The BatchNorm in {modules} has a momentum of {momentum:g}, so the running statistics that eval mode "
        "uses {effect}.",
        "In torch, the momentum is the weight of the new batch, 0.1 by default.",
        severity="note",
        patience=3,
        ending=WITHDRAWN,
    )
    AS_IN_KERAS = 0.9

    def judge(self, seen: Observation, modes: Modes) -> Reports:
        odd = {name: each for name, each in modes.momenta.items() if not 0 < each < self.AS_IN_KERAS}
        momentum = next(iter(odd.values()), 0)
        effect = "are little more than the last batch's" if momentum else "are never updated"
        alike = [name for name in odd if odd[name] == momentum]
        return [
            Report(self.IN_EVAL, modes.trained_in_eval, among=modes.modules),
            Report(self.STILL_MOVING, modes.frozen_in_train, among=modes.modules),
            Report(self.MOMENTUM, alike, {"momentum": momentum, "effect": effect}, among=modes.modules),
        ]


class FrozenAtStart(Rule):
    """A frozen layer has never been trained."""

    id = "frozen_untrained"
    reads = "untrained"
    needs = "needs a model that is not sharded"
    settles_one_batch = True
    is_per_optimizer = False
    INITIAL = Cause(
        "The frozen weights of {modules} ({tensors:#layer}) look like initial values, which were never "
        "trained.",
        "Unless they should be random, see whether the pretrained weights were loaded, and whether a new "
        "head was frozen with the rest.",
        severity="note",
        patience=3,
        ending=WITHDRAWN,  # A teacher starts as a copy of its student.
    )

    def judge(self, seen: Observation, untrained: Sequence[str]) -> Reports:
        return [Report(self.INITIAL, untrained)]
