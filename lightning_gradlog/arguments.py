"""The subcommands of `gradlog`, and their flags."""

import argparse
import math
import re
from typing import Any, NoReturn

from .version import __version__

_CHECK_HELP = "exit with 1 if a run has a warning or an error, ended early, or was not checked"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message.rstrip('.')}. See '{self.prog} --help'.")


def parser() -> argparse.ArgumentParser:
    main = _Parser(prog="gradlog", description="Look at a gradient log.", allow_abbrev=False)
    main.add_argument("--version", action="version", version=f"gradlog {__version__}")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, text: str, *paths: str) -> argparse.ArgumentParser:
        """A command that is given the `paths` of logs takes the filters too."""
        sub = commands.add_parser(name, help=text, description=f"{text.capitalize()}.", allow_abbrev=False)
        for path in paths:
            sub.add_argument(path, metavar=path.upper(), help="a log's folder or CSV file")
        if paths:
            _add_filters(sub)
        return sub

    show = add("show", "print the findings and the layer table", "path")
    show.add_argument("--json", action="store_true", help="print JSON instead of text")
    show.add_argument("--check", action="store_true", help=_CHECK_HELP)
    show.add_argument("--all", action="store_true", help="list the checks, and every layer of a large model")

    _add_run_options(add("run", "run a training script with logging on, and without an edit"))

    runs = add("runs", "list all logs under a folder, with their verdicts")
    runs.add_argument("path", metavar="PATH", help="a folder such as lightning_logs")
    runs.add_argument("--check", action="store_true", help=_CHECK_HELP)
    form = runs.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of text")
    form.add_argument("-o", "--output", metavar="FILE", help="write an .xlsx, .csv, .tsv or .parquet file")
    _add_ignore(runs)

    export = add("export", "write a workbook, a web page, a table or a whole tensor", "path")
    export.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="an .xlsx, .html, .csv, .tsv or .parquet file"
    )
    export.add_argument(
        "--stat", action="append", default=[], help="a statistic, such as rms; may be repeated"
    )
    export.add_argument("--sep", metavar="SIGN", help="what separates the cells of a CSV file, or 'tab'")
    export.add_argument("--decimal", choices=[".", ","], metavar="SIGN", help="the decimal mark: . or ,")
    export.add_argument("--tensor", metavar="NAME", help="write this saved tensor as a matrix")
    export.add_argument("--step", type=int, metavar="N", help="the step of --tensor (default: its last)")

    plot = add("plot", "draw the layers by depth and over time", "path")
    plot.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png, .svg or .pdf file")

    compare = add("compare", "tell what differs between two runs, and where they part", "a", "b")
    compare.add_argument("--all", action="store_true", help="list every setting and layer that differs")
    compare.add_argument("-o", "--output", metavar="FILE", help="write an .html page with both runs")
    compare.add_argument(
        "--tolerance",
        type=_tolerance,
        default=1e-4,
        metavar="SHARE",
        help="the largest difference that counts as none, relative to the RMS (default: 1e-4)",
    )
    return main


def _add_run_options(run: argparse.ArgumentParser) -> None:
    run.add_argument("--include", action="append", metavar="PATTERN", help="only these layers")
    run.add_argument("--exclude", action="append", metavar="PATTERN", help="not these layers")
    run.add_argument("--track", action="append", metavar="KIND", help="such as grad or update")
    run.add_argument("--stats", action="append", metavar="STAT", help="such as histogram")
    run.add_argument(
        "--split", action="append", type=_split, metavar="PATTERN=HOW", help="such as q_proj=heads"
    )
    run.add_argument("--every-n-steps", type=_interval, metavar="N", help="how often to sample")
    run.add_argument("--flush-every-n-steps", type=_interval, metavar="N", help="how often to write")
    run.add_argument("--dirpath", metavar="FOLDER", help="where to write")
    run.add_argument("--name", help="the stem of the files")
    run.add_argument("--on-nonfinite", choices=["warn", "raise", "skip"], help="what to do about NaN or inf")
    run.add_argument("--on-spike", choices=["note", "skip"], help="what to do about a spike")
    run.add_argument("--capture", action="store_true", help="save bad steps, and name their examples")
    run.add_argument("--ignore", action="append", metavar="RULE[:PATTERN]", help="accept these findings")
    run.add_argument("--save-tensors", action="append", metavar="PATTERN", help="save these whole")
    run.add_argument("--no-excel", dest="excel", action="store_false", help="write no workbook")
    run.add_argument("--no-guard", dest="guard", action="store_false", help="look only at samples")
    run.add_argument("--verbose", action="store_true", help="print a line for each sample")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")


def _split(text: str) -> tuple[str, Any]:
    match = re.fullmatch(r"(.+)=(?:heads|(-?\d+)(?:,([1-9]\d*))?)", text)
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like q_proj=heads, codebook=0 or in_proj_weight=0,3"
        )
    pattern, dim, number = match.groups()
    if dim is None:
        return pattern, "heads"
    return pattern, (int(dim), int(number)) if number else int(dim)


def _interval(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of steps, 1 or more")
    return int(text)


def _add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters (all but --steps may be repeated)")
    group.add_argument("--include", action="append", default=[], metavar="PATTERN", help="only these names")
    group.add_argument("--exclude", action="append", default=[], metavar="PATTERN", help="not these names")
    group.add_argument("--kind", action="append", default=[], help="only this kind, such as grad or output")
    _add_ignore(group)
    group.add_argument(
        "--steps", type=_steps, metavar="FIRST:LAST", help="such as 100:500, 100:, :500 or 100"
    )


def _add_ignore(parser: Any) -> None:
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="RULE[:PATTERN]", help="accept these findings"
    )


def _steps(text: str) -> tuple[float, float]:
    match = re.fullmatch(r"(\d*):(\d*)|(\d+)", text)
    if match:
        first, last = (match[3], match[3]) if match[3] else (match[1], match[2])
        if float(first or 0) <= float(last or "inf"):
            return float(first or 0), float(last or "inf")
    raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps such as 100:500, 100:, :500 or 100")


def _tolerance(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1, such as 0.01")
    return share
