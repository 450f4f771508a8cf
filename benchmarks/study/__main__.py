"""Plant faults into models that we did not write, and count how often the verdict is right.

python -m benchmarks.study [--set tuning|held-out] [--only TEXT] [--fault TEXT] [--seed N] [--messages]

It needs the packages in requirements.txt. Do not tune a rule on the held-out set: run that once, last.
"""

import argparse
import time

import torch

from . import FAULTS, SETS, report, run_fault, run_healthy


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__.splitlines()[0])
    parser.add_argument("--set", choices=SETS, default="tuning")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the models with this in their name")
    parser.add_argument("--skip", metavar="TEXT", help="leave out the models with this in their name")
    parser.add_argument(
        "--fault",
        default="",
        metavar="TEXT",
        help="plant the faults with this in their name or rule, or none",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--messages", action="store_true", help="print every run's findings in full")
    return parser.parse_args()


def has(text, *names):
    return text is not None and any(text.lower() in name.lower() for name in names)


def main():
    arguments = parse_arguments()
    models = [
        m for m in SETS[arguments.set] if has(arguments.only, m.name) and not has(arguments.skip, m.name)
    ]
    kinds = [kind for name, kind in FAULTS.items() if has(arguments.fault, name, kind.rule)]
    if not models:
        raise SystemExit(f"No model matches. Choose from {', '.join(m.name for m in SETS[arguments.set])}.")
    if not kinds and arguments.fault != "none":
        raise SystemExit(f"No fault matches {arguments.fault!r}. Choose from {', '.join(FAULTS)}, or none.")

    torch.set_num_threads(1)
    report.print_header()
    all_healthy, all_faulty = [], []
    for model in models:
        if model.missing:
            report.print_skipped(model)
            continue
        start = time.perf_counter()
        healthy = run_healthy(model, arguments.seed)
        faulty = [run_fault(healthy, kind) for kind in kinds if healthy.takes_faults]
        report.print_model(healthy, faulty, time.perf_counter() - start, arguments.messages)
        all_healthy.append(healthy.status)
        all_faulty += [(trial.fault.name, trial.status) for trial in faulty]
    report.print_totals(all_healthy, all_faulty)


if __name__ == "__main__":
    main()
