"""Benchmarks amdinfer-triton beside in-process onnxruntime and other model servers, on the same ONNX models.

The rivals take turns within one run, and every answer is checked. The first run installs each peer from PyPI
into an environment of its own. Exits with 1 if a rival failed; a missed target is only reported.
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import os
import signal
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil
from tqdm import tqdm

from benchmarks.harness import machine
from benchmarks.peers import chart, tables
from benchmarks.peers.contest import Entrant, compete, plan_for
from benchmarks.peers.environments import REQUIREMENTS
from benchmarks.peers.launch import NO_TELEMETRY
from benchmarks.peers.results import FAILED, Cell, Results
from benchmarks.peers.rivals import RIVALS, Rival
from benchmarks.peers.schedule import Stage, left_out, stages
from benchmarks.peers.servers.model import open_session
from benchmarks.peers.targets import callers_text
from benchmarks.peers.workloads import SINGLE, TUNINGS, WORKLOADS

_MEMORY_SHARE = 0.7


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    results = options.redraw or _measure(options)
    (options.output / "peers.md").write_text(tables.summary(results), encoding="utf-8")
    (options.output / "peers-details.md").write_text(tables.details(results), encoding="utf-8")
    chart.draw(results, options.output / "peers.svg")
    print(f"{tables.summary(results)}\nEvery figure, and the chart: {options.output}")
    return 1 if results.failures else 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    for flag, known in (("--workloads", WORKLOADS), ("--peers", RIVALS)):
        add(flag, nargs="+", default=["*"], metavar="NAME", help=f"or patterns, of: {', '.join(known)}")
    add("--callers", nargs="+", type=int, default=[1, 8, 32], metavar="N", help="default: 1 8 32")
    add(
        "--tunings",
        nargs="+",
        choices=TUNINGS,
        default=[],
        help="to try with several callers; the best counts",
    )
    add("--effort", type=float, default=1.0, help="multiplies the number of rounds (default: 1)")
    add("--thorough", action="store_true", help="also measure the slowest cells, which takes far longer")
    add("--output", type=Path, default=Path("build/peers"), metavar="FOLDER", help="default: build/peers")
    add("--redraw", type=Path, metavar="JSON", help="measure nothing; report on an earlier run's peers.json")
    options = parser.parse_args(argv)
    if not (min(options.callers) >= 1 and max(options.callers) <= 256 and 0 < options.effort <= 1000):
        parser.error("--callers takes 1 to 256, and --effort a number above 0, up to 1000")
    try:
        options.workloads = _select(options.workloads, WORKLOADS)
        options.peers = _select(options.peers, RIVALS)
    except LookupError as error:
        parser.error(str(error))
    try:
        options.redraw = options.redraw and Results.from_json(options.redraw.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot read {options.redraw} as the results of a run: {error}")
    return options


def _select(patterns: Sequence[str], known: Iterable[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(known, pattern.lower()):
            raise LookupError(f"nothing is named {pattern!r}; choose from {', '.join(known)}")
    return [name for name in known if any(fnmatch.fnmatch(name, pattern.lower()) for pattern in patterns)]


def _measure(options: argparse.Namespace) -> Results:
    os.environ.update(NO_TELEMETRY)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that the servers are ended.
    workloads, rivals = (
        [WORKLOADS[name] for name in options.workloads],
        [RIVALS[name] for name in options.peers],
    )
    results = Results(
        _about(rivals),
        {each.name: each.title for each in workloads},
        {each.name: each.title for each in rivals},
        {each.name: each.side for each in rivals},
    )
    planned = stages(workloads, sorted(set(options.callers)), options.tunings)
    memory, began = psutil.virtual_memory().available * _MEMORY_SHARE, time.monotonic()
    with tqdm(
        total=sum(len(stage.heats) for stage in planned), bar_format="{n}/{total} {elapsed} {desc}"
    ) as bar:
        for stage in planned:
            taking_part = list(filter(stage.takes, rivals))
            with contextlib.closing(_run_stage(stage, taking_part, memory, options, bar)) as heats:
                for cells in heats:
                    results.cells += cells
                    results.about["Run time"] = f"{time.monotonic() - began:.0f} s"
                    # After each heat, so that an interrupted run can still be redrawn.
                    (options.output / "peers.json").write_text(results.to_json(), encoding="utf-8")
    return results


def _run_stage(
    stage: Stage, rivals: Sequence[Rival], memory: float, options: argparse.Namespace, bar: tqdm
) -> Generator[list[Cell], None, None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        path = stage.model.write(stage.model, Path(folder))
        reference = open_session(plan_for(stage.model, path, SINGLE))
        answers = cache(lambda name: WORKLOADS[name].answers(lambda inputs: reference.run(None, inputs)[0]))
        entrants = [Entrant(rival, plan_for(stage.model, path, stage.tuning)) for rival in rivals]
        for entrant in entrants:
            running.callback(entrant.close)
        for heat in stage.heats:
            workload, callers = heat
            bar.set_description_str(f"{workload.title}, {callers_text(callers)}, {stage.tuning}")
            absent = left_out(heat, rivals, memory, options.thorough)
            cells = [
                Cell(workload.name, callers, name, stage.tuning, None, why) for name, why in absent.items()
            ]
            present = [
                each
                for each in entrants
                if each.rival.name not in absent and callers <= each.rival.most_callers
            ]
            cells += compete(present, workload, callers, stage.tuning, answers(workload.name), options.effort)
            for entrant in present:
                if entrant.error and entrant.missing == FAILED:
                    bar.write(f"{entrant.rival.title} FAILED: {entrant.error}", file=sys.stderr)
            bar.update()
            yield cells


def _about(rivals: Sequence[Rival]) -> dict[str, str]:
    here = (f"{name} {version(name)}" for name in ("amdinfer-triton", "onnxruntime", "tritonclient"))
    peers = (
        REQUIREMENTS[each.server][0].replace("==", " ") for each in rivals if each.server in REQUIREMENTS
    )
    return {
        "Machine": f"{machine()}, {psutil.virtual_memory().total / 1e9:.0f} GB",
        "Load average before the run": f"{os.getloadavg()[0]:.1f}",
        "Versions": ", ".join(dict.fromkeys([*here, *peers])),
    }


if __name__ == "__main__":
    sys.exit(main())
