"""The `gradlog` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from .arguments import parser
from .notices import GradlogWarning, import_extra, say

if TYPE_CHECKING:
    from .storage.contents import LogContents

_FOUND, _MISTAKE, _INTERRUPTED = 1, 2, 130
_MISTAKES = (ValueError, OSError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 0, 1 if `--check` finds a problem, 2 for a mistake."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", GradlogWarning)
        warnings.showwarning = lambda message, *_: _complain("warning", message)
        try:
            options = parser().parse_args(argv)
            return _COMMANDS[options.command](options) or 0
        except SystemExit as stop:  # argparse has printed the help or the version.
            return int(stop.code or 0)
        except _MISTAKES as error:
            _complain("error", error)
            return _MISTAKE
        except KeyboardInterrupt:
            return _INTERRUPTED
        finally:
            _flush()


def _show(options: argparse.Namespace) -> int:
    from .report import show

    log = _open(options.path, options, only_rms=True)
    say(show.as_json(log) if options.json else show.as_text(log, in_full=options.all))
    return _check([log]) if options.check else 0


def _run(options: argparse.Namespace) -> int:
    from .diagnosis.ignore import parse_ignore
    from .diagnosis.rules import RULES
    from .launch.command import run_script
    from .schema import EXTRA_STATS, KINDS, STATS

    given = {name: value for name, value in vars(options).items() if value is not None}
    del given["command"]
    module, script = given.pop("module", None), given.pop("script")
    if not (module or script):
        raise ValueError("Name the script to run, as in 'gradlog run train.py', or a module with -m.")
    if not module and not os.path.exists(script[0]):
        raise ValueError(f"There is no script {script[0]!r}. For a module, use -m.")
    for option, allowed in (("track", KINDS), ("stats", STATS + EXTRA_STATS)):
        for value in set(given.get(option, ())) - set(allowed):
            raise ValueError(f"--{option} cannot be {value!r}. Choose from {', '.join(allowed)}.")
    skips = "skip" in (given.get("on_nonfinite"), given.get("on_spike"))
    if (skips or given["capture"]) and not given["guard"]:
        raise ValueError("Skipping and --capture need the guard to see every step. Remove --no-guard.")
    parse_ignore(given.get("ignore"), [rule.id for rule in RULES], "--ignore")
    if "split" in given:
        given["split"] = dict(given["split"])
    if "dirpath" in given and "://" not in given["dirpath"]:
        given["dirpath"] = os.path.abspath(given["dirpath"])  # The script may change its folder.
    return run_script(["-m", *module, *script] if module else script, given)


def _check(logs: Iterable["LogContents"]) -> int:
    """Findings speak for themselves. Any other reason to fail is told."""
    from .analysis.verdict import Verdict

    code = 0
    for log in logs:
        verdict = Verdict.of(log)
        if verdict.objection:
            code = _FOUND
            if not verdict.alarms:
                _complain("check failed", f"{log.path}: {verdict.objection}.")
    return code


def _export(options: argparse.Namespace) -> None:
    from .analysis.samples import Samples
    from .report import export
    from .report.page.write import write_page
    from .report.tensors import as_table
    from .report.workbook.data_sheets import wide_sheets
    from .report.workbook.write import write_workbook
    from .report.workbook.xlsx.book import write_book
    from .schema import DEFAULT_STATS
    from .storage import files

    path = files.normalize(options.output)
    suffix, delimiters = export.suffix_of(path), export.delimiters_for(path, options.sep, options.decimal)
    _check_export_options(options, suffix)
    log = _open(options.path, None if options.tensor else options)
    samples = Samples(log)
    for stat in options.stat:
        samples.check_stat(stat)
    export.refuse_to_overwrite_a_log(path, log.location)
    with _writing(options.output) as file:
        if options.tensor:
            kind = options.kind[0] if options.kind else "grad"
            title, wide, digits = as_table(options.tensor, log.tensor(options.tensor, options.step, kind))
            if delimiters:
                export.write_delimited(file, title, wide, digits, delimiters)
            else:
                write_book(file, wide_sheets(f"{kind} {options.tensor}", wide, digits, title=title))
        elif delimiters:
            wide = export.side_by_side(samples, options.kind, options.stat)
            export.write_delimited(file, "global_step", wide, "%.9g", delimiters)
        elif suffix == ".html":
            write_page(log, file)
        elif suffix == ".parquet":
            export.write_parquet(file, log.rows, options.stat)
        else:
            write_workbook(log, file, options.stat or log.metadata.settings.get("stats") or DEFAULT_STATS)


def _check_export_options(options: argparse.Namespace, suffix: str) -> None:
    from .schema import STATS

    if suffix in (".html", ".parquet") and options.tensor is not None:
        raise ValueError("--tensor writes a table. End the file's name in .xlsx, .csv or .tsv.")
    for stat in options.stat:
        if suffix == ".html" or (suffix == ".parquet" and stat not in STATS):
            raise ValueError(f"A {suffix} file cannot be given --stat {stat}. Drop it, or write .xlsx.")
    if options.tensor is None:
        if options.step is not None:
            raise ValueError(
                f"--step goes with --tensor. For the rows of one step, use --steps {options.step}."
            )
    elif options.include or options.exclude or options.steps or options.stat or len(options.kind) > 1:
        raise ValueError("--tensor writes one whole tensor. Choose it with --step and one --kind only.")


def _runs(options: argparse.Namespace) -> int:
    from .report import export, runs as report
    from .runs import as_frame, open_runs, run_records
    from .storage import files

    folder = files.normalize(options.path)
    with _reading(folder):
        logs = open_runs(folder, options.ignore)
    runs = run_records(logs)
    if options.output:
        export.refuse_to_overwrite_a_log(files.normalize(options.output))
        with _writing(options.output) as file:
            export.write_runs(file, as_frame(runs), options.output)
    else:
        say(report.as_json(runs) if options.json else report.as_text(runs, folder))
    return _check(logs.values()) if options.check else 0


def _plot(options: argparse.Namespace) -> None:
    import_extra("matplotlib", "plot")
    from .report import plots

    if not options.output.lower().endswith(plots.FORMATS):
        raise ValueError(f"Cannot tell the format of {options.output}. End its name in .png, .svg or .pdf.")
    if len(options.kind) > 1:
        raise ValueError("A plot shows one kind. Give --kind once, and run the command again for another.")
    figure = plots.draw(_open(options.path, options))
    with _writing(options.output) as file:
        plots.save(figure, file, options.output.rpartition(".")[2].lower())


def _compare(options: argparse.Namespace) -> None:
    from .analysis.compare import compare
    from .analysis.overview import Overview
    from .report.compare import as_text
    from .report.page.write import write_comparison

    if options.output is not None and not options.output.lower().endswith(".html"):
        raise ValueError(f"A comparison is written as a web page. End the name {options.output} in .html.")
    a, b = Overview(_open(options.a, options)), Overview(_open(options.b, options))
    comparison = compare(a, b, options.tolerance)
    if options.output is None:
        say(as_text(comparison, in_full=options.all))
    else:
        with _writing(options.output) as file:
            write_comparison(comparison, file)


def _open(path: str, filters: argparse.Namespace | None, *, only_rms: bool = False) -> "LogContents":
    from .analysis.filters import narrowed
    from .runs import accepting
    from .storage.files import normalize
    from .storage.reader import locate, open_log

    path = normalize(path)
    with _reading(path):
        log = open_log(*locate(path), only_rms=only_rms)
    if filters is None:
        return log
    [log] = accepting([log], filters.ignore)
    return narrowed(log, filters.include, filters.exclude, filters.kind, filters.steps)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """The clients of object stores have exceptions of their own, for missing credentials and the like."""
    from .storage import files

    with files.Attempt() as attempt:
        yield
    error = attempt.error
    if error and files.is_remote(path) and not isinstance(error, _MISTAKES):
        raise OSError(f"Cannot read {path}: {error}. Check the address and your credentials.") from error
    if error:
        raise error


@contextmanager
def _writing(path: str) -> Iterator[BinaryIO]:
    """The file appears whole or not at all."""
    from .storage import files

    try:
        with files.replacing(files.normalize(path)) as file:
            yield file
    except OSError as error:
        fix = "Close it if it is open in another program, or choose another place."
        raise OSError(f"Cannot write {path}: {error.strerror or error}. {fix}") from error
    say(f"Wrote {path}")


def _complain(level: str, message: object) -> None:
    print(f"gradlog: {level}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _flush() -> None:
    """After `gradlog show | head`, keep Python from reporting the closed pipe as it exits."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


_COMMANDS: dict[str, Callable[[argparse.Namespace], int | None]] = {
    "show": _show,
    "run": _run,
    "runs": _runs,
    "export": _export,
    "plot": _plot,
    "compare": _compare,
}
