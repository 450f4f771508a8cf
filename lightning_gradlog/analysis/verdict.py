"""What there is to say about a log in words, for the workbook and the terminal alike."""

from collections import Counter

import numpy as np

from ..notices import counted, coverage
from ..schema import ROWS
from ..storage.contents import LogContents
from .grid import Grid

_STATES = {
    "running": "The run had not ended when this was written.",
    "finished": "The run finished.",
    "failed": "The run ended with an exception.",
}


def is_alarming(log: LogContents) -> bool:
    return any(finding.severity != "note" for finding in log.metadata.findings)


def was_checked(log: LogContents) -> bool:
    has_run = any(check.ran for check in log.metadata.checks) and not (ROWS in log.tables and log.rows.empty)
    return bool(log.metadata.findings) or has_run


def is_all_clear(log: LogContents) -> bool:
    """Whether the run was watched to its end, and nothing but notes came of it."""
    return was_checked(log) and not is_alarming(log) and log.metadata.state == "finished"


def tally(log: LogContents) -> str:
    """`1 error, 2 warnings`; or that there is nothing to report, with what that covers."""
    metadata, counts = log.metadata, Counter(finding.severity for finding in log.metadata.findings)
    if not was_checked(log):
        text = "Not checked"
    elif counts:
        text = ", ".join(counted(number, severity) for severity, number in counts.items())
    elif metadata.state == "failed":
        text = f"No verdict: {'the recording stopped' if metadata.stopped_by else 'the run failed'}"
    else:
        text = ("Nothing found" if metadata.state == "finished" else "No findings so far") + _coverage(log)
    return text + (f" ({len(metadata.ignored)} ignored)" if metadata.ignored else "")


def _coverage(log: LogContents) -> str:
    parameters, selected = log.metadata.parameters, log.metadata.selected
    if selected is None:  # Release 0.1 did not count them.
        selected = sum(record["status"] not in ("unmonitored", "frozen", "no_grad") for record in parameters)
    frozen = sum(not record["requires_grad"] for record in parameters)
    selected = min(selected, len(parameters) - frozen or selected)  # Earlier logs counted frozen ones too.
    return f" in {coverage(selected, len(parameters), frozen, 'tensor')}" if parameters else ""


def headline(log: LogContents) -> str:
    """The verdict and the rules behind it."""
    rules = ", ".join(dict.fromkeys(finding.rule for finding in log.metadata.findings))
    return f"{tally(log)}: {rules}" if rules else tally(log)


def brief(log: LogContents) -> str:
    """For one cell of a table: the rules of the warnings and errors, or why there are none."""
    rules = dict.fromkeys(finding.rule for finding in log.metadata.findings if finding.severity != "note")
    if rules or not was_checked(log):
        return ", ".join(rules) or "not checked"
    return {"finished": "nothing wrong", "failed": "no verdict"}.get(
        log.metadata.state or "", "nothing so far"
    )


def checks(log: LogContents) -> list[tuple[str, str]]:
    """What was checked and what could not be, each as a label and a sentence."""
    if not log.metadata.exists:
        return [("Could not run", "All checks: findings are kept in the log's JSON file, which is missing.")]
    lines = []
    if ignored := [f"{f.rule} ({f.name})" if f.name else f.rule for f in log.metadata.ignored]:
        lines.append(("Ignored", ", ".join(dict.fromkeys(ignored)) + "."))
    if ran := [check.rule for check in log.metadata.checks if check.ran]:
        lines.append(("Checks that ran", ", ".join(ran) + "."))
    reasons: dict[str, list[str]] = {}
    for check in log.metadata.checks:
        if not check.ran:
            reasons.setdefault(check.reason.rstrip("."), []).append(check.rule)
    if reasons:
        lines.append(("Could not run", " ".join(f"{', '.join(ids)}: {why}." for why, ids in reasons.items())))
    return lines


def sampled_steps(grids: dict[str, Grid]) -> list[int]:
    return np.unique(np.concatenate([grid.steps for grid in grids.values()])).tolist() if grids else []


def extent(log: LogContents, grids: dict[str, Grid]) -> str:
    """How much the log holds, and how the run stands."""
    steps = sampled_steps(grids)
    sentences = ["The log has no rows."]
    if steps:
        tensors = counted(len({name for grid in grids.values() for name in grid.names}), "tensor")
        span = f"{len(steps):,} steps from {steps[0]:,} to " if len(steps) > 1 else "step "
        sentences = [f"{tensors} ({', '.join(grids)}) at {span}{steps[-1]:,}."]
    if "grad" in grids and (skipped := len(grids["grad"].overflow_steps)):
        sentences.append(f"The loss scaler skipped {skipped:,} of those steps; the figures leave them out.")
    if log.metadata.stopped_by:
        return " ".join([*sentences, f"The recording stopped before the run did: {log.metadata.stopped_by}"])
    return " ".join([*sentences, _STATES.get(log.metadata.state or "", "")]).rstrip()


def caveats(log: LogContents, grids: dict[str, Grid]) -> list[tuple[str, str]]:
    """Why the figures may not cover the whole run, each as a label and a sentence."""
    lines = []
    if dropped := log.metadata.dropped_rows:
        reason = "because the log could not be written for too long"
        lines.append(("Rows lost", f"{counted(dropped, 'row')} had to be dropped, {reason}."))
    if missing := log.metadata.dropped_tensor_files:
        lines.append(
            ("Tensors missing", f"The saved tensors of {counted(missing, 'step')} could not be written.")
        )
    kept = len(sampled_steps(grids))
    if (logged := log.steps_logged or 0) > kept:
        text = (
            f"This workbook keeps {kept:,} of the {logged:,} logged steps, and the figures here are over the "
            "kept steps. The CSV file has them all, and `gradlog export` writes everything."
        )
        lines.append(("Thinned", text))
    if not log.has_all_steps:
        text = "The sheet Steps keeps the lowest and highest norms and losses of each range of steps."
        lines.append(("Steps thinned", f"{text} The file that ends in .steps.csv has them all."))
    return lines
