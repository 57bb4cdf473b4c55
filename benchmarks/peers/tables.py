"""The results as Markdown: a summary for a docs page, and every figure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benchmarks.peers.limit_targets import limit_verdicts
from benchmarks.peers.results import (
    FAILED,
    LIMIT,
    NO_MEMORY,
    NO_RIGHT,
    NO_TIME,
    OURS,
    PEER,
    Cell,
    Figures,
    Results,
)
from benchmarks.peers.targets import callers_text, lane_against, verdicts
from benchmarks.peers.wire_targets import HTTP_PAIRS, speed_over, wire_verdicts

_MARKS = {NO_MEMORY: "(memory)", NO_TIME: "(time)", NO_RIGHT: "(not permitted)", FAILED: "FAILED"}
_LEGEND = {
    NO_MEMORY: "left out, as it would not fit in memory beside the others",
    NO_TIME: "left out to keep the run short; `--thorough` measures it",
    NO_RIGHT: "left out, as this user cannot make a cgroup",
    FAILED: "see the failures",
}
_FEW = 100

Measure = Callable[[Figures], str]


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:f}".rstrip("0").rstrip(".")


def _median(figures: Figures) -> str:
    return number(figures.median_ms)


def _median_and_p99(figures: Figures) -> str:
    return f"{_median(figures)} / {_p99(figures)}"


def _p99(figures: Figures) -> str:
    return number(figures.p99_ms) + ("†" if figures.requests < _FEW else "")


def _throughput(figures: Figures) -> str:
    return number(figures.per_second)


_MEASURES: dict[str, Measure] = {
    "median, ms": _median,
    f"p99, ms († the slowest of fewer than {_FEW} requests)": _p99,
    "requests a second": _throughput,
    "CPU ms for each request, client and server": lambda figures: number(figures.cpu_ms),
    "peak memory, MB, client and server": lambda figures: number(figures.peak_mb),
}


def summary(results: Results) -> str:
    parts = [*_preamble(results), "## Targets", _targets(results)]
    for callers in results.callers:
        unit, measure = (
            ("median / p99, ms", _median_and_p99) if callers == 1 else ("requests a second", _throughput)
        )
        parts += [f"## {callers_text(callers)}: {unit}", _beside_best_peer(results, callers, measure)]
        if pairs := {name: pair for name, pair in HTTP_PAIRS.items() if pair[0] in results.rivals}:
            parts.append(_over_http(results, pairs, callers, measure))
    return "\n\n".join([*parts, *_notes(results)]) + "\n"


def details(results: Results) -> str:
    parts = _preamble(results)
    for callers in results.callers:
        for unit, measure in _MEASURES.items():
            rows = [
                [title, *(_shown(results.best(name, callers, [rival]), measure) for rival in results.rivals)]
                for name, title in results.workloads.items()
            ]
            parts += [f"## {callers_text(callers)}: {unit}", _table(["", *results.rivals.values()], rows)]
    return "\n\n".join([*parts, *_notes(results)]) + "\n"


def _preamble(results: Results) -> list[str]:
    about = "\n".join(f"- {name}: {value}" for name, value in results.about.items())
    return ["# amdinfer-triton beside other servers", about]


def _targets(results: Results) -> str:
    rows = [
        [
            each.label,
            f"{each.goal:g}",
            "" if each.ratio is None else number(each.ratio),
            each.outcome,
            each.note,
        ]
        for each in [*verdicts(results), *limit_verdicts(results), *wire_verdicts(results)]
    ]
    return _table(["Target", "At least", "Measured", "Result", "Note"], rows, figures=range(1, 3))


def _beside_best_peer(results: Results, callers: int, measure: Measure) -> str:
    shown = [rival for rival in results.rivals if results.sides[rival] in (LIMIT, OURS)]
    rows = []
    for name, title in results.workloads.items():
        peer = results.best(name, callers, results.on_side(PEER))
        lead = lane_against(results, PEER, name, callers)
        share = lane_against(results, LIMIT, name, callers)
        rows.append(
            [
                title,
                *(_shown(results.best(name, callers, [rival]), measure) for rival in shown),
                _shown(peer, measure) + (f" ({results.rivals[peer.rival]})" if peer and peer.figures else ""),
                f"{number(lead[0])}x" if lead else "",
                f"{number(share[0] * 100)}%" if share else "",
            ]
        )
    head = [
        "",
        *(results.rivals[rival] for rival in shown),
        "Best peer",
        "Lane / best peer",
        "Lane / in-process",
    ]
    return _table(head, rows)


def _over_http(results: Results, pairs: Mapping[str, Any], callers: int, measure: Measure) -> str:
    rows = []
    for name, title in results.workloads.items():
        rows.append([title])
        for ours, peers in pairs.values():
            peer, lead = results.best(name, callers, peers), speed_over(results, ours, peers, name, callers)
            rows[-1] += [
                _shown(results.best(name, callers, [ours]), measure),
                _shown(peer, measure) + (f" ({results.rivals[peer.rival]})" if peer and peer.figures else ""),
                "" if lead is None else f"{number(lead)}x",
            ]
    return _table(
        ["", *(text for name in pairs for text in (f"Our HTTP, {name}", "Best peer", "Lead"))], rows
    )


def _shown(cell: Cell | None, measure: Measure) -> str:
    if cell is None:
        return ""
    return measure(cell.figures) if cell.figures else _MARKS[cell.missing]


def _notes(results: Results) -> list[str]:
    used = {cell.missing for cell in results.cells}
    notes = [f"{_MARKS[why]}: {text}." for why, text in _LEGEND.items() if why in used]
    if used & {NO_MEMORY, NO_TIME}:
        notes.append("Where cells are left out, the best peer is the best of those that were measured.")
    places: dict[tuple[str, str], list[str]] = {}
    for cell in results.failures:
        cause = " ".join(cell.detail.split())[:300].replace("`", "'")
        places.setdefault((cell.rival, cause), []).append(f"{cell.workload} x {cell.callers}, {cell.tuning}")
    if places:
        lines = (
            f"- {results.rivals[rival]} ({'; '.join(at)}): `{cause}`" for (rival, cause), at in places.items()
        )
        notes += ["## Failures", "\n".join(lines)]
    return notes


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], figures: range = range(1, 100)) -> str:
    rule = ["--:" if column in figures else "---" for column in range(len(head))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))
