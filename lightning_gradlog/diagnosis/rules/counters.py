"""Rules for the step counts of the loop, the optimizer and the scheduler, which should agree."""

from ..evidence import Observation
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..summaries import Counts

_FEWEST_STEPS = 10


class LostState(Rule):
    """A count has started again. Within a run, some methods mean that; at a resume, it is a loss."""

    id = "lost_state"
    reads = "counts"
    requires = "optimizers"
    needs = "needs an optimizer that counts its steps, as Adam does, or a scheduler"
    OPTIMIZER = Cause(
        "The optimizer's state has started again{occasion}: at step {step} it counts {count:#step}, after "
        "{before} or more. Its moments are lost, and the first steps without them can throw the model back.",
        "Unless that is meant, keep the one optimizer, and save and load its state_dict() with the weights.",
    )
    SCHEDULER = Cause(
        "The scheduler has started again{occasion}: at step {step} it counts {count:#step}, where the run "
        "had come to {before}. So the learning rate repeats its schedule.",
        "Unless that is meant, save and load the scheduler's state_dict() with the optimizer's.",
    )
    REPLACED = Cause(
        "At step {step}, a third optimizer has taken over the same parameters. Each starts without moments.",
        "Unless the run has stages, make the optimizer once, before the loop.",
        severity="note",
    )

    # The counts at the last check, which a checkpoint brings along.
    optimizer: int | None = None
    scheduler: int | None = None
    _has_seen_optimizer: bool = False
    _has_seen_scheduler: bool = False

    def judge(self, seen: Observation, counts: Counts) -> Reports:
        if self.optimizer is None:  # The other counts tell how far a run without our state has come.
            self.optimizer = max(counts.loop if counts.is_alone else 0, counts.scheduler or 0)
            if counts.predecessors == 2:  # A second one is an ordinary stage of fine-tuning.
                return [Report(self.REPLACED)]
        if counts.optimizer is None and counts.scheduler is None:
            return None
        return self._judge_optimizer(counts) + self._judge_scheduler(counts)

    def _judge_optimizer(self, counts: Counts) -> list[Report]:
        if counts.optimizer is None:
            return []
        before, is_at_start = self.optimizer or 0, not self._has_seen_optimizer
        self.optimizer, self._has_seen_optimizer = counts.optimizer, True
        # It counts fewer steps than the loop if some were skipped.
        if before < _FEWEST_STEPS or 2 * counts.optimizer >= before:
            return []
        since_resume = counts.since_resume if is_at_start else None
        return [_restart(self.OPTIMIZER, counts.optimizer, before, since_resume)]

    def _judge_scheduler(self, counts: Counts) -> list[Report]:
        if counts.scheduler is None:
            return []
        before, is_at_start = self.scheduler, not self._has_seen_scheduler
        self.scheduler, self._has_seen_scheduler = counts.scheduler, True
        if before is None and counts.scheduler == 0 and (counts.optimizer or 0) >= _FEWEST_STEPS:
            return [_restart(self.SCHEDULER, 0, counts.optimizer or 0, since_resume=None)]
        if before is None or counts.scheduler >= before:
            return []
        since_resume = counts.since_resume if is_at_start else None
        return [_restart(self.SCHEDULER, counts.scheduler, before, since_resume)]


def _restart(cause: Cause, count: int, before: int, since_resume: int | None) -> Report:
    is_at_resume = since_resume is not None and count <= since_resume
    facts = {"count": count, "before": before, "occasion": " at the resume" if is_at_resume else ""}
    return Report(cause, facts=facts, severity="warning" if is_at_resume else "note")


class SchedulerPace(Rule):
    """The scheduler steps more or less often than it seems to be made for."""

    id = "scheduler"
    reads = "counts"
    requires = "optimizers"
    needs = "needs one of torch's schedulers"
    IDLE = Cause(
        "The scheduler has taken no step by {when}, so the learning rate has not changed.",
        "Unless its first epoch is not over yet, call its step().",
        severity="note",
        ending=WITHDRAWN,
    )
    TOO_OFTEN = Cause(
        "The scheduler takes {pace:.2g} steps for each of the optimizer's.",
        "Unless its length allows for that, step it only when the optimizer steps, and not for each "
        "micro-batch.",
        severity="note",
        patience=2,
    )
    TOO_RARELY = Cause(
        "The schedule is {counts.planned} steps long, but had taken only {counts.scheduler} by step {step}.",
        "If its length is in steps and not in epochs, step it after each step of the optimizer. In "
        'Lightning, give "interval": "step".',
        severity="note",
        at_end=1,
    )
    PAST_ITS_END = Cause(
        "The schedule is {counts.planned} steps long, but has taken {counts.scheduler} by step {step}. Past "
        "its end, the learning rate stays at its lowest or rises again.",
        "If its length is in epochs, step it once an epoch.",
        severity="note",
    )
    FAR = 1.5
    STEPS_FOR_AN_EPOCH = 100
    RARELY = 0.2
    LIKE_THE_RUNS_LENGTH = (1 / 3, 2)

    has_rate_changed: bool = False  # A scheduler that is given fractions of an epoch counts whole ones.
    _last: Counts | None = None

    def judge(self, seen: Observation, counts: Counts) -> Reports:
        if counts.scheduler is None:
            return None
        last, self._last = self._last, counts
        batches, facts = seen.evidence.batches, {"counts": counts}
        is_overdue = batches.epoch > 1 if batches else counts.loop >= self.STEPS_FOR_AN_EPOCH
        self.has_rate_changed |= last is not None and last.rate != counts.rate
        if counts.scheduler == 0 and is_overdue and not self.has_rate_changed:
            return [Report(self.IDLE)]
        if last and last.scheduler is not None and counts.loop > last.loop:
            pace = (counts.scheduler - last.scheduler) / (counts.loop - last.loop)
            if pace > self.FAR and pace != counts.ranks:  # Accelerate steps it once for each rank.
                return [Report(self.TOO_OFTEN, facts={"pace": pace})]
        if not counts.planned:
            return []
        if counts.scheduler > self.FAR * counts.planned:
            return [Report(self.PAST_ITS_END, facts=facts)]
        least, most = self.LIKE_THE_RUNS_LENGTH
        if least < counts.loop / counts.planned < most and counts.scheduler < self.RARELY * counts.loop:
            return [Report(self.TOO_RARELY, facts=facts, waits=True)]
        return []
