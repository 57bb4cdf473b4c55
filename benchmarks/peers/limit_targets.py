"""The targets that hold the lane against what no server can beat, and against itself when confined."""

from __future__ import annotations

from benchmarks.peers.confinement import ONE_CORE, QUOTA
from benchmarks.peers.results import Figures, Results
from benchmarks.peers.targets import LANE, Verdict, place_of
from benchmarks.peers.wire_targets import speed_over

_MORE_MEMORY_MB = 25


def limit_verdicts(results: Results) -> list[Verdict]:
    def echo(rival: str) -> Figures | None:
        cell = results.best("echo", 1, [rival])
        return cell.figures if cell else None

    found = []
    lane, model, socket, stock = map(echo, (LANE, "in-process", "ping-pong", "triton-shm"))
    if lane and model and socket:
        label = f"A socket ping-pong over the lane less the model: {place_of(results, 'echo', 1)}"
        found.append(Verdict(label, 1, socket.median_ms / (lane.median_ms - model.median_ms)))
    if lane and stock:
        label = f"Stock Triton's memory and {_MORE_MEMORY_MB} MB, over ours"
        note = f"ours takes {lane.peak_mb - stock.peak_mb:.0f} MB more"
        found.append(Verdict(label, 1, (stock.peak_mb + _MORE_MEMORY_MB) / lane.peak_mb, note))
    for kind in (ONE_CORE, QUOTA):
        for callers in results.callers:
            if ratio := speed_over(results, f"lane-{kind}", (f"lane-{kind}-asleep",), "echo", callers):
                label = f"{results.rivals[f'lane-{kind}']}, over never spinning"
                note = "spinning turns itself off; " * (kind == QUOTA) + "two equal rivals differ by a tenth"
                found.append(Verdict(f"{label}: {place_of(results, 'echo', callers)}", 0.9, ratio, note))
    return found
