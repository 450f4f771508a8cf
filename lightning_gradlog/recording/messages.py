"""What a run prints and warns of. Only rank 0 does."""

from collections.abc import Iterable

from ..diagnosis.ignore import entries_for
from ..model.selection import Selection
from ..notices import counted, coverage, say, warn
from ..options import Options
from ..report.live import console_line
from ..schema import Finding, Statistics, sheet_stats
from ..step.signal import Signal
from ..step.step import Step
from ..storage.metadata import Metadata

# What has given nothing in so many samples is reported. A routed module may miss a few.
_SAMPLES_OF_PATIENCE = 5


class Messages:
    """The console lines and warnings of one run, from its greeting to its last word."""

    def __init__(self, options: Options, selection: Selection, *, is_rank_zero: bool) -> None:
        self._options, self._idle = options, selection.idle
        self._say = say if is_rank_zero else _ignore
        self._warn = warn if is_rank_zero else _ignore
        self._samples = 0
        self._has_reported_silence = False
        self._selected = _in_words(selection)

    def greet(self, every_n_steps: int, paths: str) -> None:
        for sentence in self._idle:
            self._warn(sentence)
        every = "every step" if every_n_steps == 1 else f"every {every_n_steps:,} steps"
        self._say(f"gradlog: recording {self._selected} {every} in {paths}")

    def announce(self, step: Step, signals: Iterable[Signal]) -> None:
        """For a recorded step."""
        if self._options.verbose:
            first = next((rows for rows in step.rows if isinstance(rows, Statistics)), None)
            self._say(console_line(step.number, step.scalars, first, sheet_stats(self._options.stats)))
        self._samples += step.is_due
        if self._samples == _SAMPLES_OF_PATIENCE:
            self.report_silence(signals)

    def report_silence(self, signals: Iterable[Signal]) -> None:
        """Say once what was asked for and has given nothing."""
        if self._samples and not self._has_reported_silence:
            self._has_reported_silence = True
            for sentence in filter(None, (signal.why_silent(self._samples) for signal in signals)):
                self._warn(sentence)

    def warn_of(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            entries = entries_for(finding)
            accept = f" To accept this, pass ignore={entries[0] if len(entries) == 1 else entries!r}."
            self._warn(f"[{finding.rule}] {finding.message}{'' if finding.rule == 'nonfinite' else accept}")

    def sum_up(self, selection: Selection, metadata: Metadata, failed: bool, paths: str) -> None:
        found = dict.fromkeys(
            f.rule + (" (a note)" if f.severity == "note" else "") for f in metadata.findings
        )
        verdict = f"found {', '.join(found)}" if found else "nothing found"
        if not found and failed:
            verdict = f"no verdict, as {'the recording stopped' if metadata.stopped_by else 'the run failed'}"
        elif not found and not (self._samples and any(check.ran for check in metadata.checks)):
            verdict = "nothing checked"
        verdict += f" ({len(metadata.ignored)} ignored)" if metadata.ignored else ""
        self._say(
            f"gradlog: {counted(self._samples, 'sample')} of {_in_words(selection)}, {verdict}. See {paths}"
        )


def _in_words(selection: Selection) -> str:
    tensors = selection.inventory.tensors
    frozen = sum(not tensor.requires_grad for tensor in tensors)
    modules = f" and {counted(len(selection.modules), 'module')}" if selection.modules else ""
    return coverage(selection.count(), len(tensors), frozen, "parameter tensor") + modules


def _ignore(_: str) -> None:
    pass
