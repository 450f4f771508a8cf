"""All speed and memory figures, ours beside the peers': python -m benchmarks.speed [PART ...]

The parts are steps, training, memory, logs and pauses. docs/reference/performance.md holds the figures.
"""

import logging
import os
import platform
import sys
import tempfile
import warnings

import torch

from benchmarks import logs, overhead, pauses, steps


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
    if "memory" in parts:
        steps.report_memory()
    if "logs" in parts:
        logs.report()
    if "pauses" in parts:
        pauses.report()


if __name__ == "__main__":
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(sys.argv[1:] or ["steps", "training", "memory", "logs", "pauses"])
        os.chdir(home)
