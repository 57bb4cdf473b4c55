"""`python -m benchmarks.soak`: exits with 1 on a wrong answer, a hang, a second run or a leak."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Report
from benchmarks.soak.ledger import State
from benchmarks.soak.run import FAULTS, Outcome, Soak


def report_on(outcome: Outcome, title: str, spare_workers: bool) -> Report:
    report = Report(title)
    for kind, count in outcome.kills.items():
        report.row(f"{kind} killed", f"{count:,}")
    report.row("calls that were cut short or left", f"{outcome.rude_calls:,}")
    report.row("restarts of Triton", f"{outcome.triton_restarts}")
    for kind, count in outcome.rollouts.items():
        report.row(kind, f"{count:,}")
    for state in sorted(set(State) - {State.UNUSED, State.SENT, State.WRONG}):
        report.row(f"requests {state.name.lower().replace('_', ' ')}", f"{outcome.requests[state.name]:,}")
    for transport, count in outcome.answered.items():
        report.row(f"answered on {transport}", f"{count:,}")
    growth = {name: outcome.growth(name) for name in outcome.samples}
    for name, (private, mappings, files) in growth.items():
        report.row(
            f"growth of {name}", f"{private / 2**20:+6.1f} MiB {mappings:+5.0f} regions {files:+5.0f} files"
        )
    names = {"WRONG": "had a wrong outcome", "SENT": "had no outcome"}
    for fault in FAULTS:
        report.target(f"requests that {names.get(fault, fault)}", outcome.requests[fault], at_most=0)
    if spare_workers:  # Then only a rollout could have failed one.
        report.target(
            "requests that failed", outcome.requests["FAILED"] + outcome.requests["NOT_RUN"], at_most=0
        )
    report.target("other problems", len(outcome.problems), at_most=0)
    if growth:
        report.row("dead workers that Triton holds at the end", f"{outcome.zombies}")
        private, mappings, files = map(max, zip(*growth.values(), strict=True))
        report.target("most growth of a process's memory, MiB", private / 2**20, at_most=16)
        report.target("most growth in regions", mappings, at_most=8)
        report.target("most growth in open files", files, at_most=24)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=32, help="3 or more (default: %(default)s)")
    parser.add_argument("--kill-every", type=float, default=5, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument(
        "--roll-every", type=float, default=10, metavar="SECONDS", help="default: %(default)s"
    )
    parser.add_argument(
        "--pause", type=float, default=0.1, metavar="SECONDS", help="between a client's bursts"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spare-workers", action="store_true", help="kill only clients")
    args = parser.parse_args()
    if args.clients < 3:
        parser.error("--clients must be 3 or more, as the first two are never killed")
    folder = Path(tempfile.mkdtemp(prefix="amdinfer-soak-"))
    outcome = Soak(folder, args.clients, args.pause, args.seed).run(
        args.seconds, args.kill_every, args.roll_every, args.spare_workers
    )
    report = report_on(outcome, f"Soak: {args.clients} clients for {args.seconds:g} s", args.spare_workers)
    report.print()
    if report.missed:
        print(*outcome.problems[:20], f"The logs are in {folder}", sep="\n")
    else:
        shutil.rmtree(folder)
    return bool(report.missed)


if __name__ == "__main__":
    sys.exit(main())
