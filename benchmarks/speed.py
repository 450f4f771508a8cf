"""All speed and memory figures, ours beside the peers': python -m benchmarks.speed [PART ...]

docs/reference/performance.md names the parts, and holds the figures.
"""

import logging
import os
import platform
import sys
import tempfile
import warnings

import torch

from benchmarks import logs, long_runs, overhead, pauses, steps

ONCE = {"memory": steps.report_memory, "logs": logs.report, "pauses": pauses.report}
ONCE |= {"million": long_runs.report, "page": long_runs.report_page}


def main(parts):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    default = torch.get_num_threads()
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"{platform.machine()}, {os.cpu_count()} cores, {software}")
    for part, report in (("steps", steps.report), ("training", overhead.report)):
        for threads in sorted({1, default}) if part in parts else ():
            torch.set_num_threads(threads)
            report(threads)
    for part, report in ONCE.items():
        if part in parts:
            report()


if __name__ == "__main__":
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(sys.argv[1:] or ["steps", "training", *ONCE])
        os.chdir(home)
