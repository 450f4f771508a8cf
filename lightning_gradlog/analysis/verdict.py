"""What there is to say about a run in words, for every view and for the console."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..notices import counted, coverage
from ..schema import ROWS, STEPS
from ..storage import files
from ..storage.contents import LogContents
from ..storage.metadata import Metadata
from .samples import Samples


class Remark(NamedTuple):
    """A line above the data. Its `tone` is a severity, `answer`, or `aside`."""

    label: str
    text: str
    tone: str


@dataclass(frozen=True)
class Verdict:
    """Whether all is well with a run, in the length that each view has room for."""

    metadata: Metadata
    has_rows: bool

    @classmethod
    def of(cls, log: LogContents) -> "Verdict":
        """Of a log whose rows were not read, the JSON file knows the last."""
        if ROWS in log.tables:
            return cls(log.metadata, not log.rows.empty)
        return cls(log.metadata, log.metadata.last_lines.get(ROWS.suffix, "0")[:1].isdigit())

    @property
    def alarms(self) -> list[str]:
        """The rules that gave a warning or an error."""
        rules = (finding.rule for finding in self.metadata.findings if finding.severity != "note")
        return list(dict.fromkeys(rules))

    @property
    def was_checked(self) -> bool:
        has_run = self.has_rows and any(check.ran for check in self.metadata.checks)
        return has_run or bool(self.metadata.findings)

    @property
    def early_end(self) -> str | None:
        """Why the log does not reach the end of its run."""
        if self.metadata.state in (None, "running", "finished"):
            return None
        if self.metadata.stopped_by:
            return "the recording stopped"
        return "the run was killed" if self.metadata.state == "killed" else "the run failed"

    @property
    def objection(self) -> str | None:
        """Why `--check` fails, if it does."""
        if self.alarms:
            return f"found {', '.join(self.alarms)}"
        return self.early_end or (None if self.was_checked else "no check has run")

    @property
    def tone(self) -> str:
        """The gravest severity, or `good` for a run that passes and has finished."""
        if self.alarms:
            return self.metadata.findings[0].severity
        return "good" if self.metadata.state == "finished" and not self.objection else "note"

    @property
    def title(self) -> str:
        """`1 error, 2 warnings`; or that there is nothing to report, with what that covers."""
        counts = Counter(finding.severity for finding in self.metadata.findings)
        if counts:
            text = ", ".join(counted(number, severity) for severity, number in counts.items())
        elif self.early_end:
            text = f"No verdict: {self.early_end}"
        elif not self.was_checked:
            text = "Not checked"
        elif self.metadata.state == "finished":
            text = f"Nothing found{self._coverage}"
        else:
            text = f"No findings so far{self._coverage}"
        return text + self._ignored

    @property
    def headline(self) -> str:
        """The title and the rules behind it."""
        rules = ", ".join(dict.fromkeys(finding.rule for finding in self.metadata.findings))
        return f"{self.title}: {rules}" if rules else self.title

    @property
    def brief(self) -> str:
        """For one cell of a table."""
        if self.alarms:
            return ", ".join(self.alarms)
        if self.objection:
            return "no verdict" if self.early_end else "not checked"
        return "nothing found" if self.metadata.state == "finished" else "nothing so far"

    @property
    def closing_words(self) -> str:
        """For the console, at the end of a run."""
        found = [f"{f.rule} (a note)" if f.severity == "note" else f.rule for f in self.metadata.findings]
        if found:
            text = f"found {', '.join(dict.fromkeys(found))}"
        elif self.early_end:
            text = f"no verdict, as {self.early_end}"
        else:
            text = "nothing found" if self.was_checked else "nothing checked"
        return text + self._ignored

    @property
    def check_count(self) -> str:
        if not self.metadata.exists:
            return "No check is known: findings are kept in the log's JSON file, which is missing."
        checks = self.metadata.checks
        return f"{sum(check.ran for check in checks)} of {counted(len(checks), 'check')} ran."

    @property
    def check_lists(self) -> dict[str, str]:
        """The checks that ran, and why the others could not."""
        ran = ", ".join(check.rule for check in self.metadata.checks if check.ran)
        by_reason: dict[str, list[str]] = {}
        for check in self.metadata.checks:
            if not check.ran:
                by_reason.setdefault(check.reason.rstrip("."), []).append(check.rule)
        others = " ".join(f"{', '.join(rules)}: {reason}." for reason, rules in by_reason.items())
        lists = {"Checks that ran": ran and f"{ran}.", "Could not run": others}
        return {label: text for label, text in lists.items() if text}

    @property
    def _ignored(self) -> str:
        return f" ({len(self.metadata.ignored)} ignored)" if self.metadata.ignored else ""

    @property
    def _coverage(self) -> str:
        parameters, selected = self.metadata.parameters, self.metadata.selected
        if not parameters:
            return ""
        if selected is None:  # Release 0.1 did not count them.
            selected = sum(each["status"] not in ("unmonitored", "frozen", "no_grad") for each in parameters)
        frozen = sum(not each["requires_grad"] for each in parameters)
        if frozen < len(parameters):  # Earlier logs counted frozen ones too.
            selected = min(selected, len(parameters) - frozen)
        return f" in {coverage(selected, len(parameters), frozen, 'tensor')}"


def last_loss(log: LogContents) -> float | None:
    """Of the first optimizer that has stepped. A log of release 0.1 has only that of its last sample."""
    if log.metadata.tallies:
        return next((tally.last_loss for tally in log.metadata.tallies if tally.steps), None)
    losses = log.scalars.loc[log.scalars["name"] == "loss", "value"]
    return float(losses.iloc[-1]) if len(losses) else None


def extent(samples: Samples) -> str:
    """How much the log holds, and how the run stands."""
    log, grids, steps = samples.log, samples.grids, samples.steps
    sentences = ["The log has no rows."]
    if steps:
        tensors = counted(len({name for grid in grids.values() for name in grid.names}), "tensor")
        span = f"{len(steps):,} steps from {steps[0]:,} to " if len(steps) > 1 else "step "
        sentences = [f"{tensors} ({', '.join(grids)}) at {span}{steps[-1]:,}."]
    skipped = len(samples.gradient_steps("overflow"))
    if "skip" in (log.metadata.settings.get("on_nonfinite"), log.metadata.settings.get("on_spike")):
        tallies = log.metadata.tallies
        skipped, taken = sum(each.skipped for each in tallies), sum(each.steps for each in tallies)
        left_out = "; the figures leave them out" if skipped else ""
        sentences.append(f"Skipped: {skipped:,} of {counted(taken, 'step')}{left_out}.")
    elif skipped:
        sentences.append(f"The loss scaler skipped {skipped:,} of those steps; the figures leave them out.")
    if log.metadata.state:
        sentences.append(_state(log, steps))
    return " ".join(sentences)


def _state(log: LogContents, sampled: list[int]) -> str:
    metadata = log.metadata
    if metadata.stopped_by:
        return f"The recording stopped before the run did: {files.without_credentials(metadata.stopped_by)}"
    last = max([(metadata.steps or 0) - 1, *sampled[-1:], *log.table(STEPS)["global_step"].tail(1)])
    reach = f" The log reaches step {last:,}." if last >= 0 else ""
    sentences = {
        "finished": "The run finished.",
        "running": f"The run had not ended when this was written.{reach}",
        "killed": f"The run was killed.{reach}",
        "failed": f"The run ended with an exception.{reach}",
    }
    return sentences.get(metadata.state or "", f"The run ended early.{reach}")


def remarks(samples: Samples) -> list[Remark]:
    """The findings, and why the figures may not cover the whole run."""
    log, metadata = samples.log, samples.log.metadata
    lines = [Remark(f"{f.severity.capitalize()}: {f.rule}", f.message, f.severity) for f in metadata.findings]
    if log.is_excerpt:
        text = "The verdict and the findings are of the whole run. So is any answer that says so."
        lines.append(Remark("Some steps only", text, "aside"))
    if metadata.dropped_rows:
        text = f"{counted(metadata.dropped_rows, 'row')} had to be dropped"
        lines.append(Remark("Rows lost", f"{text}, as the log could not be written for too long.", "warning"))
    if metadata.dropped_tensor_files:
        text = f"The saved tensors of {counted(metadata.dropped_tensor_files, 'step')} could not be written."
        lines.append(Remark("Tensors missing", text, "warning"))
    kept = len(samples.steps)
    if (log.steps_logged or 0) > kept:
        text = (
            f"This workbook keeps {kept:,} of the {log.steps_logged:,} logged steps, and the figures here "
            "are over the kept steps. The CSV file has them all, and `gradlog export` writes everything."
        )
        lines.append(Remark("Thinned", text, "warning"))
    if not log.has_all_steps:
        text = "The sheet Steps keeps the lowest and highest norms and losses of each range of steps."
        lines.append(Remark("Steps thinned", f"{text} The .steps.csv file has them all.", "warning"))
    if metadata.ignored:
        ignored = dict.fromkeys(f"{f.rule} ({f.name})" if f.name else f.rule for f in metadata.ignored)
        lines.append(Remark("Ignored", ", ".join(ignored) + ".", "aside"))
    return lines
