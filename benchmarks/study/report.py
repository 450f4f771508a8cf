"""What the study prints."""

from collections import Counter

from .trials import FALSE_ALARM, MISSED, NOT_APPLICABLE, RIGHT

MODEL_ROW = "{:44}{:15}{:21}{:14}{:6}{}"
FAULT_ROW = "{:26}{:10}{:8}{}"


def print_header():
    print(MODEL_ROW.format("Model", "healthy", "loss", "faults right", "n/a", "seconds"))


def print_skipped(model):
    print(f"{model.name:44}skipped: cannot find {', '.join(model.missing)}")


def print_model(healthy, faulty, seconds, messages):
    """A model's row, and under it each run that needs a look."""
    counts = Counter(trial.status for trial in faulty)
    loss = "{:.3g} to {:.3g}".format(*healthy.outcome.probe.first_and_last_loss())
    cells = healthy.model.name, healthy.status, loss, score(counts), counts[NOT_APPLICABLE], round(seconds)
    print(MODEL_ROW.format(*map(str, cells)))
    print_healthy(healthy, messages)
    for trial in faulty:
        if messages or trial.status == MISSED:
            print_faulty(trial, messages)
    print(end="", flush=True)


def print_healthy(healthy, messages):
    for finding in healthy.true_findings:
        print(f"    true finding: {describe(finding, messages)}")
    for finding in healthy.false_alarms:
        print(f"    {FALSE_ALARM}: {describe(finding, messages)}")
    for finding in healthy.outcome.notes if messages else ():
        print(f"    {describe(finding, messages)}")
    print_mishaps(healthy.outcome)


def print_faulty(trial, messages):
    found = [describe(finding, messages) for finding in trial.outcome.findings] or ["nothing found"]
    start, separator = ("\n        ",) * 2 if messages else (" ", "; ")
    print(f"    {trial.status}: {trial.fault}:{start}{separator.join(found)}")
    print_mishaps(trial.outcome)


def print_mishaps(outcome):
    for warning in outcome.other_warnings:
        print(f"        warned: {warning}")
    if outcome.crash:
        print(f"        crashed: {outcome.crash}")


def print_totals(healthy, faulty):
    """From the status of each healthy run, and the fault's name and the status of each faulty one."""
    print("\n" + FAULT_ROW.format("Fault", "right", "share", "n/a"))
    for name in dict.fromkeys(name for name, _ in faulty):
        print_total(name, Counter(status for kind, status in faulty if kind == name))
    print_total("All faults", Counter(status for _, status in faulty))
    counts = ", ".join(f"{status} {count}" for status, count in Counter(healthy).most_common())
    print(f"\nHealthy runs, {len(healthy)} in all: {counts}")


def print_total(name, counts):
    planted = counts[RIGHT] + counts[MISSED]
    share = f"{counts[RIGHT] / planted:.1%}" if planted else "-"
    print(FAULT_ROW.format(name, score(counts), share, counts[NOT_APPLICABLE]))


def score(counts):
    return f"{counts[RIGHT]}/{counts[RIGHT] + counts[MISSED]}"


def describe(finding, messages):
    text = f"{finding.rule} {finding.severity} {finding.name!r} at step {finding.first_step}"
    return f"{text}: {finding.message}" if messages else text
