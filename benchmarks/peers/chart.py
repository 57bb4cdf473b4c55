"""One chart: the median time of a request for every rival, on the workloads that tell most."""

from __future__ import annotations

from pathlib import Path

from benchmarks.peers.results import ASIDE, LIMIT, OURS, PEER, Results
from benchmarks.peers.rivals import RIVALS
from benchmarks.peers.tables import number
from benchmarks.peers.targets import callers_text

_PREFERRED = ("echo", "touch-19mb", "read-19mb", "frames", "minilm-16", "resnet50")
_COLUMNS = 3
_COLOURS = {LIMIT: "#777777", OURS: "#0072b2", PEER: "#e69f00", ASIDE: "#56b4e9"}


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    workloads = [name for name in _PREFERRED if name in results.workloads]
    workloads = workloads or list(results.workloads)[: len(_PREFERRED)]
    callers = results.callers[0]
    rivals = {name: title for name, title in results.rivals.items() if not RIVALS[name].model}
    if not rivals:
        return
    columns = min(len(workloads), _COLUMNS)
    rows = -(-len(workloads) // columns)
    # Text stays text, which keeps an SVG small.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "peers", "font.size": 9}):
        size = (2 + 2.6 * columns, 0.5 + rows * (0.45 + 0.2 * len(rivals)))
        figure = Figure(size, layout="constrained")
        panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
        for panel, workload in zip(panels, workloads, strict=False):
            cells = [results.best(workload, callers, [rival]) for rival in rivals]
            times = [cell.figures.median_ms if cell and cell.figures else 0 for cell in cells]
            colours = [_COLOURS[results.sides[rival]] for rival in rivals]
            bars = panel.barh(list(rivals.values()), times, 0.75, color=colours)
            labels = [
                number(time) if time else cell.missing if cell else ""
                for time, cell in zip(times, cells, strict=True)
            ]
            panel.bar_label(bars, labels, padding=3)
            panel.set_title(results.workloads[workload], loc="left", fontsize=10, fontweight="bold")
            panel.set(xlim=(0, 1.25 * max(times) or 1), ylim=(len(times) - 0.5, -0.5), xticks=[])
            panel.tick_params(left=False)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        for panel in panels[len(workloads) :]:
            panel.remove()
        figure.suptitle(f"Median ms, {callers_text(callers)}; shorter is better", fontsize=11)
        figure.savefig(path, metadata={"Date": None})
