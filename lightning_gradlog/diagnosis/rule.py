"""What a rule is made of: the causes that it knows, and its reports of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from .evidence import Event, Observation
from .history import LossHistory, RunawayRate
from .saving import NOT_SAVED
from .words import FrontEnd, Words

WITHDRAWN = ""


class Setup(NamedTuple):
    """How a run is set up: what it lets the rules see, and what they should know of it.

    Attributes:
        front_end: Under `check` there is only one batch, so nothing waits.
        every_step: Steps between samples are observed.
        optimizers: It is known which parameters the optimizers hold.
        has_rivals: Several optimizers take turns, so that one's loss may rise as another learns.
        is_clipped: The Trainer clips the gradients.
        could_replay: With `on_nonfinite="raise"`, a step with NaN would be run again.
        could_capture: With `capture=True`, the examples behind a bad step would be named.
        skips_nonfinite: Steps with NaN are skipped, unless there are too many in a row.
    """

    front_end: FrontEnd = "lightning"
    every_step: bool = True
    optimizers: bool = True
    several_ranks: bool = False
    has_rivals: bool = False
    is_clipped: bool = False
    could_replay: bool = False
    could_capture: bool = False
    skips_nonfinite: bool = False


@dataclass
class Cause:
    """Something that can be wrong. It is an attribute of its rule, and goes by that attribute's name.

    Attributes:
        words: A template for a report's facts. It also gets `name`, `modules` and the number of `tensors`;
            the steps `since` and `step`, and the latter with its batch as `when`; and the `streak`.
        patience: How many verdicts in a row must report a subject before that is a finding.
        min_steps: And how many steps those must span.
        at_end: If set, a run that ends while this waits gets it too: as a note if the streak is shorter.
        ending: Without one, the first finding stands. With one, it follows the latest report, and once there
            is none for `recovery` verdicts, it is `WITHDRAWN`, or becomes a note with this sentence.
        repeats: Each report is an event. They are counted, and the one of the largest `size` is described.
    """

    words: str | Words
    advice: str | Words = ""
    severity: str = "warning"
    patience: int = 1
    min_steps: int = 0
    at_end: int = 0
    ending: str | None = None
    recovery: int = 1
    repeats: bool = False
    name: str = field(default="", init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class Report(NamedTuple):
    """A cause that holds at this step.

    Attributes:
        subjects: The tensors or modules that it is about. By default it is about the whole run.
        remarks: More sentences for the message, which are templates too.
        since: The step from which it holds, if that is not this one.
        severity: In place of the cause's.
        waits: It is not sure yet, and only counts if the run ends here.
        among: A module stands for its subjects if it has no others of these. By default they are the layers.
        modules: How to name the subjects, if not by the fewest modules. The first is the finding's name.
        sequel: Text that ends the finding. If the cause repeats, it is the latest, and not the worst event's.
    """

    cause: Cause
    subjects: Sequence[str] = ("",)
    facts: Mapping[str, Any] = {}
    remarks: Sequence[str | Words] = ()
    since: int | None = None
    severity: str | None = None
    waits: bool = False
    size: float = 0.0
    among: Sequence[str] = ()
    modules: Sequence[str] = ()
    sequel: str = ""


# All that is wrong at a step. That is `[]` if the step passes, and None if it tells nothing.
Reports = Sequence[Report] | None


@dataclass
class Rule:
    """A check with bounded memory. Its fields go into checkpoints, except those with an underscore.

    Attributes:
        reads: What `judge` is given after the observation: `loss`, `new_graph`, or a field of `Evidence`. It
            is not called for a step that lacks this.
        requires: The field of `Setup` without which it cannot run at all.
        needs: Why it has not run, as long as it has given fewer verdicts than `verdicts_needed`.
        settles_one_batch: It runs under `check` too.
        sees_nonfinite: It is also shown the first step with NaN, and steps that are skipped.
        stops_at_warning: After its first warning it has no more to say.
        is_per_optimizer: Each optimizer has an instance of its own. Otherwise one sees the steps of all.
    """

    id: ClassVar[str]
    reads: ClassVar[str | None] = None
    requires: ClassVar[str | None] = None
    needs: ClassVar[str] = "needs a step with finite gradients"
    verdicts_needed: ClassVar[int] = 1
    settles_one_batch: ClassVar[bool] = False
    sees_nonfinite: ClassVar[bool] = False
    stops_at_warning: ClassVar[bool] = False
    is_per_optimizer: ClassVar[bool] = True

    setup: Setup = field(metadata=NOT_SAVED)
    losses: LossHistory = field(metadata=NOT_SAVED)
    runaway: RunawayRate = field(metadata=NOT_SAVED)

    def __init_subclass__(cls) -> None:
        dataclass(cls)

    def judge(self, seen: Observation, /, *evidence: Any, **_: Any) -> Reports:
        raise NotImplementedError

    def judge_event(self, event: Event) -> Reports:
        """For what happens outside a step."""
        return None

    def grade(self, report: Report, seen: Observation) -> str | None:
        """The severity, if it depends on which subjects have outlasted the patience."""
        return report.severity

    def explain(self, report: Report, seen: Observation) -> Report:
        """Add facts that are costly, or that depend on those subjects. Only called when words are needed."""
        return report
