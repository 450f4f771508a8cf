"""One training of one model, and what the monitor said of it."""

import io
import logging
import tempfile
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import seed_everything

from lightning_gradlog import GradientMonitor, GradlogWarning, read

from .callback import Freeze, StopAfter
from .probe import Probe


@dataclass
class Outcome:
    probe: Probe
    findings: list
    warnings: list
    crash: str | None

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def notes(self):
        return [finding for finding in self.findings if finding.severity == "note"]

    @property
    def other_warnings(self):
        """Warnings that belong to no finding: one that was withdrawn, or a recording that stopped."""
        return [text for text in self.warnings if not any(f"[{f.rule}]" in text for f in self.findings)]


def train(model, callback, *, steps, seed, frozen=(), monitored=True):
    """Train with `callback` ahead of the monitor, so that the monitor takes a fault for the model's own."""
    probe, crash = Probe(), None
    with tempfile.TemporaryDirectory() as folder, silenced() as caught:
        callbacks = [StopAfter(steps), Freeze(frozen), probe, callback]
        if monitored:
            callbacks.append(GradientMonitor(dirpath=folder, excel=False))
        seed_everything(seed)
        try:
            model.fit(callbacks, seed)
        except Exception as error:  # Some models refuse a NaN, and a fault can cut the loss off.
            crash = f"{type(error).__name__}: {error}".splitlines()[0][:100]
        # Not `monitor.run`, since neuralforecast trains with a copy of the monitor.
        findings = list(read(folder).findings.itertuples()) if any(Path(folder).glob("*.csv")) else []
    told = [str(warning.message) for warning in caught if issubclass(warning.category, GradlogWarning)]
    return Outcome(probe, findings, told, crash)


@contextmanager
def silenced():
    """Drop what the libraries print and log, and collect their warnings."""
    logging.disable(logging.WARNING)
    try:
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", GradlogWarning)
            yield caught
    finally:
        logging.disable(logging.NOTSET)
