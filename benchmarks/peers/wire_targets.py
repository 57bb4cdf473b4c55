"""The targets for callers that get only the wire, which the gateway serves."""

from __future__ import annotations

from benchmarks.peers.results import LIMIT, PEER, Results
from benchmarks.peers.targets import VISIBLE_BELOW, Verdict, callers_text, place_of
from benchmarks.peers.workloads import WORKLOADS

_OTHERS = ("mlserver", "litserve", "mosec")
HTTP_PAIRS = {
    "minimal clients": ("our-http-bare", ("triton-http-bare", *_OTHERS)),
    "tritonclient": ("our-http-stock", ("triton-http", *_OTHERS)),
}
"""Our row, and the peers that it is held against. Those with no client of their own keep the minimal one."""
_WELL_AHEAD = ("echo", "touch-0.6mb", "read-0.6mb", "inout-0.6mb")
_LARGE = "inout-19mb"
_ON_LARGE = [
    ("HTTP over Triton's, minimal clients", "our-http-bare", "triton-http-bare", 3),
    ("HTTP over Triton's, tritonclient", "our-http-stock", "triton-http", 3),
    ("gRPC over Triton's, minimal clients", "our-grpc", "triton-grpc-bare", 2),
    ("gRPC over Triton's, tritonclient", "our-grpc-stock", "triton-grpc", 2),
    ("HTTP over a bare TCP echo", "our-http-bare", "tcp-echo", 1 / 1.5),
]


def speed_over(
    results: Results, ours: str, others: tuple[str, ...], workload: str, callers: int
) -> float | None:
    mine, other = (results.best(workload, callers, rivals) for rivals in ([ours], others))
    is_measured = mine and (mine.figures or mine in results.failures) and other and other.speed
    return mine.speed / other.speed if mine and other and is_measured else None


def wire_verdicts(results: Results) -> list[Verdict]:
    found = []
    for clients, (ours, peers) in HTTP_PAIRS.items():
        if ours in results.rivals:
            leads = _leads(results, ours, peers)
            small = [lead for lead in leads if lead[1] in _WELL_AHEAD]
            found.append(_least(results, f"HTTP leads wherever serving cost is visible, {clients}", 1, leads))
            found.append(_least(results, f"HTTP over the best peer at 4 B and 0.6 MB, {clients}", 1.5, small))
    if _LARGE in results.workloads and 1 in results.callers:
        for label, ours, other, goal in _ON_LARGE:
            if other in results.rivals:
                ratio = speed_over(results, ours, (other,), _LARGE, 1)
                found.append(Verdict(f"{label}: {place_of(results, _LARGE, 1)}", round(goal, 3), ratio))
        if (cell := results.best(_LARGE, 1, ["our-http-bare"])) and cell.figures:
            growth = cell.figures.server_growth_mb
            label = "Two bodies over the server's growth in memory, with a tenth to spare"
            found.append(Verdict(label, 0.9, WORKLOADS[_LARGE].nbytes / 1e6 / growth, f"{growth:.1f} MB"))
    for workload in results.workloads:
        if workload.startswith("touch") and "reference-direct" in results.rivals:
            ratio = speed_over(results, "reference", ("reference-direct",), workload, 1)
            found.append(
                Verdict(
                    f"By reference over the same with no gateway: {place_of(results, workload, 1)}", 2, ratio
                )
            )
    return found


def _leads(results: Results, ours: str, peers: tuple[str, ...]) -> list[tuple[float, str, int]]:
    leads = []
    for workload in results.workloads:
        for callers in results.callers:
            peer = results.best(workload, callers, peers)
            limit = results.best(workload, callers, results.on_side(LIMIT))
            is_hidden = peer and limit and limit.speed and peer.speed >= VISIBLE_BELOW * limit.speed
            if not is_hidden and (ratio := speed_over(results, ours, peers, workload, callers)) is not None:
                leads.append((ratio, workload, callers))
    return leads


def _least(results: Results, label: str, goal: float, leads: list[tuple[float, str, int]]) -> Verdict:
    if not leads:
        return Verdict(label, goal, None)
    ratio, workload, callers = min(leads)
    note = f"met in {sum(lead[0] >= goal for lead in leads)} of {len(leads)}; "
    note += f"least: {results.workloads[workload]}, {callers_text(callers)}"
    failed = any(results.sides[cell.rival] == PEER for cell in results.failures)
    return Verdict(label, goal, ratio, note + "; some peers failed" * failed)
