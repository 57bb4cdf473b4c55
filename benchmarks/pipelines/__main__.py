"""Three live pipelines and their rivals. Ten minutes of cameras: `cameras --camera-seconds 600 --alone`."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import Report
from benchmarks.peers.environments import PeerError
from benchmarks.pipelines import cameras, dora, handover, records
from tests.support.triton import RunningServer

JOBS = {"cameras": cameras, "records": records, "handover": handover}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default: all")
    parser.add_argument("--seconds", type=float, default=3, help="for each rival")
    parser.add_argument("--camera-seconds", type=float, default=10, help="for the stage's cameras")
    parser.add_argument("--alone", action="store_true", help="run the cameras without their rivals")
    parser.add_argument("--dora", action="store_true", help="install dora-rs from PyPI, and run it too")
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"no such job: {', '.join(unknown)}")
    report = Report("Pipelines")
    with tempfile.TemporaryDirectory() as folder:
        cameras.add_model(Path(folder))
        records.add_model(Path(folder))
        with RunningServer(folder) as server:
            for name in options.jobs or JOBS:
                JOBS[name].run(report, server, Path(folder), options)
                if options.dora:
                    try:
                        dora.run(report, name, Path(folder), options.seconds)
                    except PeerError as error:
                        report.row(f"{name}: dora-rs", f"did not run: {error}")
    report.print()


if __name__ == "__main__":
    main()
