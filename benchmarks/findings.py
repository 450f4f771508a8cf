"""Run the sick and the healthy trainings at default settings, and count what the rules get right.

python -m benchmarks.findings [--seeds N] [--first-seed N] [--only TEXT] [--messages]
"""

import argparse
import logging
from collections import Counter
from importlib.util import find_spec

from benchmarks.timing import quietly
from benchmarks.trainings.healthy import HEALTHY
from benchmarks.trainings.sick import SICK


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the trainings with this in their name")
    parser.add_argument("--messages", action="store_true", help="print the warnings of each run")
    return parser.parse_args()


def summary(outcomes):
    """Each rule that fired, with the number of runs in which it did."""
    fired = Counter(
        label
        for outcome in outcomes
        for label in dict.fromkeys(f"{found.rule} {found.severity}" for found in outcome.findings)
    )
    return ", ".join(f"{label} ({runs})" for label, runs in fired.items()) or "-"


def study(title, trainings, seeds, messages):
    """Print a row for each training, and return how many runs passed."""
    print(f"\n{title:38}{'passed':8}{'warnings':10}{'last loss':11}findings (runs)")
    total = 0
    for name, training in trainings.items():
        with quietly():
            outcomes = [training.run(seed) for seed in seeds]
        passed = sum(map(training.passes, outcomes))
        total += passed
        most = max(len(outcome.warnings) for outcome in outcomes)
        share, loss = f"{passed}/{len(seeds)}", outcomes[-1].last_loss
        print(f"{name:38}{share:8}{most:<10}{loss:<11.3g}{summary(outcomes)}", flush=True)
        for seed, outcome in zip(seeds, outcomes, strict=True):
            if messages or not training.passes(outcome):
                for warning in outcome.warnings:
                    print(f"    seed {seed}: {warning}")
    return total


def main():
    arguments = parse_arguments()
    logging.disable(logging.WARNING)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    sick, healthy = ({n: t for n, t in group.items() if arguments.only in n} for group in (SICK, HEALTHY))
    if not find_spec("transformers") and healthy.pop("pretrained transformer", None):
        print("Skipping the pretrained transformer. For it, run: pip install transformers")
    named = study("Sick", sick, seeds, arguments.messages)
    quiet = study("Healthy", healthy, seeds, arguments.messages)
    print(f"\nSick runs with their cause named, in at most 3 warnings: {named} of {len(sick) * len(seeds)}")
    print(f"Healthy runs without a warning or an error: {quiet} of {len(healthy) * len(seeds)}")


if __name__ == "__main__":
    main()
