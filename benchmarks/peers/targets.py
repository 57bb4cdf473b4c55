"""The project's speed targets that concern peers and in-process onnxruntime, each met or missed."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.peers.results import FAILED, LIMIT, NO_MEMORY, NO_TIME, PEER, Results

LANE = "lane"
MET, MISSED, UNKNOWN = "met", "MISSED", "not measured"
VISIBLE_BELOW = 0.9
"""Serving cost is visible where the best peer has less than this share of in-process speed."""
_LEADS = {("echo", 1): 10, ("echo", 32): 4, ("touch-19mb", 1): 60, ("read-19mb", 1): 3}
_NEAR_LIMIT = {
    ("frames", 1): 0.5,
    ("read-19mb", 8): 0.85,
    ("minilm-16", 1): 0.98,
    **{(name, callers): 0.97 for name in ("resnet50", "minilm") for callers in (1, 32)},
}
"""Both are by workload and number of callers."""


class Verdict(NamedTuple):
    label: str
    goal: float
    ratio: float | None
    note: str = ""

    @property
    def outcome(self) -> str:
        if self.ratio is None:
            return UNKNOWN
        return MET if self.ratio >= self.goal else MISSED


def lane_against(results: Results, side: str, workload: str, callers: int) -> tuple[float, str] | None:
    """The lane's speed over that of the best rival on `side`, and that rival's title."""
    lane = results.best(workload, callers, [LANE])
    other = results.best(workload, callers, results.on_side(side))
    if not (lane and lane.speed and other and other.speed):
        return None
    return lane.speed / other.speed, results.rivals[other.rival]


def verdicts(results: Results) -> list[Verdict]:
    """Only for the workloads and numbers of callers that were asked for."""
    wanted = [
        *((PEER, *place, goal) for place, goal in _LEADS.items()),
        *((LIMIT, *place, goal) for place, goal in _NEAR_LIMIT.items()),
    ]
    found = []
    for side, workload, callers, goal in wanted:
        if workload in results.workloads and callers in results.callers:
            against = "the best peer" if side == PEER else "in-process"
            label = f"Lane over {against}: {place_of(results, workload, callers)}"
            ratio, rival = lane_against(results, side, workload, callers) or (None, "")
            note = _joined(rival if side == PEER else "", _absent(results, side, workload, callers))
            found.append(Verdict(label, goal, ratio, note))
    return [*found, _leads_everywhere(results)]


def _leads_everywhere(results: Results) -> Verdict:
    label = "Lane leads every peer wherever serving cost is visible"
    leads = []
    for workload in results.workloads:
        for callers in results.callers:
            peer = results.best(workload, callers, results.on_side(PEER))
            limit = results.best(workload, callers, results.on_side(LIMIT))
            lane = results.best(workload, callers, [LANE])
            if not (lane and peer and peer.speed) or lane.missing in (NO_MEMORY, NO_TIME):
                continue
            if not (limit and limit.speed) or peer.speed < VISIBLE_BELOW * limit.speed:
                place = f"{place_of(results, workload, callers)}, against {results.rivals[peer.rival]}"
                leads.append((lane.speed / peer.speed, place))  # A lane that failed has lost.
    if not leads:
        return Verdict(label, 1, None)
    least, place = min(leads)
    won = sum(ratio >= 1 for ratio, _ in leads)
    failed = any(results.sides[cell.rival] == PEER for cell in results.failures)
    note = _joined(
        f"leads in {won} of {len(leads)}", f"least: {place}", "some peers failed" if failed else ""
    )
    return Verdict(label, 1, least, note)


def _absent(results: Results, side: str, workload: str, callers: int) -> str:
    cells = (results.best(workload, callers, [rival]) for rival in results.on_side(side))
    failed = [results.rivals[cell.rival] for cell in cells if cell and cell.missing == FAILED]
    return f"failed: {' and '.join(failed)}" if failed else ""


def place_of(results: Results, workload: str, callers: int) -> str:
    return f"{results.workloads[workload]}, {callers_text(callers)}"


def callers_text(callers: int) -> str:
    return "1 caller" if callers == 1 else f"{callers} callers"


def _joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))
