"""Checks that time and memory grow no faster than the work, at ten times the usual size."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import shm
from amdinfer_client import HttpClient, InferenceStage
from benchmarks.harness import Report, interleave
from benchmarks.peers.processes import Tree
from tests.support.exactness import TRANSPORTS
from tests.support.faulty import descendants
from tests.support.observe import status_bytes
from tests.support.probe_models import add_worker
from tests.support.raw_lane import RawClient, inline_frame, next_reply
from tests.support.triton import RunningServer

FACTOR = 10
AT_MOST = 20
"""Twice linear, as the larger size may fall out of the CPU's caches. Quadratic growth would give 100."""
USUAL_ELEMENTS = 3 * 224 * 224
USUAL_MODELS, USUAL_CALLERS, USUAL_TENSORS = 10, 32, 12
_NOISE_BYTES = 1 << 20
_ONE = np.ones(1, np.float32)

Job = Callable[[], object]


def _request(client: HttpClient, transport: str, scale: int) -> Job:
    return partial(client.infer, "probe", {"x": np.ones(USUAL_ELEMENTS * scale, np.float32)}, transport)


def _tensors(client: HttpClient, transport: str, scale: int) -> Job:
    inputs = {f"t{number}": np.ones(256, np.float32) for number in range(USUAL_TENSORS * scale)}
    return partial(client.infer, f"wide{scale}", inputs, transport)


def _callers(address: str, stack: contextlib.ExitStack, transport: str, scale: int) -> Job:
    """Threads of this process. Each wakes every 5 ms while it waits for the GIL, so more cost more each."""
    count = USUAL_CALLERS * scale
    client = stack.enter_context(HttpClient(address, parallelism=count))
    threads, together = stack.enter_context(ThreadPoolExecutor(count)), threading.Barrier(count)

    def caller(_: int) -> None:
        together.wait()
        for _ in range(5):
            assert client.infer("probe", {"x": _ONE}, transport)["y"] == 2

    return lambda: list(threads.map(caller, range(count)))


def _stream(client: HttpClient, scale: int) -> Job:
    stage = InferenceStage(client, "probe")
    return lambda: sum(1 for _ in stage.map({"x": _ONE} for _ in range(1000 * scale)))


def _split(client: HttpClient, scale: int) -> Job:
    return partial(InferenceStage(client, "rows"), {"x": np.ones((256 * scale, 128), np.float32)})


def _lanes(raw: RawClient, stack: contextlib.ExitStack, scale: int) -> Job:
    lanes, frame = [stack.enter_context(raw.lane()) for _ in range(32 * scale)], inline_frame(_ONE)

    def one_frame_on_each() -> None:
        for lane in lanes:
            lane.sendall(frame)
        for lane in lanes:
            next_reply(lane)

    return one_frame_on_each


def _blocks(scale: int) -> Job:
    def allocate_among_holes() -> object:
        held = [shm.empty(4096, np.uint8) for _ in range(500 * scale)][::2]
        return held, [shm.empty(8192, np.uint8) for _ in held]

    return allocate_among_holes


def _cases(server: RunningServer, client: HttpClient) -> Iterator[tuple[str, Callable[[int], Job]]]:
    for transport in TRANSPORTS:
        yield f"a 0.6 MB tensor, {transport}", partial(_request, client, transport)
        yield f"{USUAL_TENSORS} tensors, {transport}", partial(_tensors, client, transport)
        with contextlib.ExitStack() as stack:
            yield f"{USUAL_CALLERS} callers, {transport}", partial(_callers, server.http, stack, transport)
    yield "1,000 items through a stage", partial(_stream, client)
    yield "256 rows split and rejoined", partial(_split, client)
    with contextlib.ExitStack() as stack:
        yield "32 busy lanes", partial(_lanes, RawClient(server, "probe"), stack)
    yield "500 live arrays", _blocks


def _peak_bytes(job: Job, server_pids: list[int]) -> int:
    """What the job adds at its peak: this process's heap, and all that is resident in the server."""
    for pid in server_pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before = sum(status_bytes(pid, "VmRSS") for pid in server_pids)
    tracemalloc.start()
    try:
        job()
        here = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return here + max(sum(status_bytes(pid, "VmHWM") for pid in server_pids) - before, 0)


def _models(scale: int) -> dict[str, float]:
    names = [f"model{number}" for number in range(USUAL_MODELS * scale)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            add_worker(Path(folder), name, "AddOne")
        start = time.perf_counter()
        with RunningServer(folder) as server, HttpClient(server.http) as client:
            ready = time.perf_counter()
            for name in names:
                assert client.infer(name, {"x": _ONE})["y"] == 2
            answered, tree = time.perf_counter(), Tree(server.pid)
            tree.refresh()
            time.sleep(1)
            before = tree.cpu_seconds()
            time.sleep(2)
            return {
                "seconds to ready": ready - start,
                "seconds for a first call to each": answered - ready,
                "percent of a core when idle": (tree.cpu_seconds() - before) * 50,
                "MiB": tree.peak_bytes() / 2**20,
            }


def _grow_models(report: Report) -> None:
    usual, tenfold = _models(1), _models(FACTOR)
    for name in usual:
        report.row(f"{USUAL_MODELS} models: {name}", f"{usual[name]:10.2f}, then {tenfold[name]:.2f}")
        report.target(f"{USUAL_MODELS} models, {name}", tenfold[name] / usual[name], at_most=AT_MOST)


def _grow_work(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        add_worker(Path(folder), "probe", "AddOne")
        add_worker(Path(folder), "rows", "Rows")
        for scale in (1, FACTOR):
            tensors = "".join(
                f'{side} {{name: "t{number}" data_type: TYPE_FP32 dims: -1}}\n'
                for side in ("input", "output")
                for number in range(USUAL_TENSORS * scale)
            )
            add_worker(Path(folder), f"wide{scale}", "Mirror", tensors)
        server = stack.enter_context(RunningServer(folder))
        pids = descendants(server.pid)
        for name, make in _cases(server, stack.enter_context(HttpClient(server.http))):
            jobs = {"usual": make(1), "tenfold": make(FACTOR)}
            usual, tenfold = (_peak_bytes(job, pids) for job in jobs.values())
            timings = interleave(jobs, seconds=0.25, rounds=3)
            report.rows(name, timings)
            report.row(f"{name}: memory added", f"{usual / 2**20:10.1f} MiB, then {tenfold / 2**20:.1f}")
            report.target(
                f"{name}, time", timings["tenfold"].median / timings["usual"].median, at_most=AT_MOST
            )
            report.target(f"{name}, memory", tenfold / max(usual, _NOISE_BYTES), at_most=AT_MOST)


def main() -> int:
    report = Report(f"Growth at {FACTOR} times the size")
    _grow_work(report)
    _grow_models(report)
    report.print()
    return report.missed


if __name__ == "__main__":
    raise SystemExit(main() > 0)
