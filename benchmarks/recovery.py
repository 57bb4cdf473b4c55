"""How soon a small worker answers again after it is killed, and what its callers and its neighbour lose."""

from __future__ import annotations

import os
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from amdinfer_client import HttpClient
from benchmarks.harness import Report
from tests.support.callers import outcome_of
from tests.support.faulty import add_faulty, call
from tests.support.observe import metric
from tests.support.triton import RunningServer, wait_until

ROUNDS = 5
CALLERS = 16


def one_kill(server: RunningServer, client: HttpClient, callers: int) -> tuple[float, int, int]:
    """Seconds to the successor's first answer, and the failed calls to that model and to the other."""
    victim, stop = call(client, "small"), threading.Event()
    restarts = metric(server, "amdinfer_worker_restarts_total", model="small")
    answers: list[float] = []

    def has_failed(model: str) -> bool:
        outcome = outcome_of(call, client, model)
        if model == "small" and isinstance(outcome, int) and outcome != victim:
            answers.append(time.perf_counter())
        return isinstance(outcome, Exception)

    def keep_calling(model: str) -> int:
        return sum(has_failed(model) for _ in iter(lambda: stop.wait(0.02), True))

    with ThreadPoolExecutor(callers + 32) as threads:
        other: Future[int] = threads.submit(keep_calling, "other")
        own = [threads.submit(keep_calling, "small") for _ in range(callers)]
        time.sleep(0.3)
        killed = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        try:
            while (
                not answers and time.perf_counter() < killed + 30
            ):  # Newcomers, as the others may be waiting.
                time.sleep(0.05)
                threads.submit(has_failed, "small")
            wait_until(lambda: metric(server, "amdinfer_worker_restarts_total", model="small") > restarts)
        finally:
            stop.set()
    return min(answers) - killed, sum(each.result() for each in own), other.result()


def main() -> None:
    report = Report(f"A small worker is killed under HTTP callers, median of {ROUNDS}")
    for callers in (CALLERS, 1):
        rounds = []
        with tempfile.TemporaryDirectory() as repository:
            add_faulty(repository, "small")
            add_faulty(repository, "other")
            for _ in range(ROUNDS):  # A new server each time, since restarts in a row are spaced out.
                with RunningServer(repository) as server, HttpClient(server.http, transport="wire") as client:
                    rounds.append(one_kill(server, client, callers))
        seconds, own, other = zip(*rounds, strict=True)
        median = statistics.median(seconds)
        report.row(f"{callers} calling", f"{median:5.2f} s to an answer   {statistics.median(own):g} failed")
        report.target(f"failed calls to the other model, {callers} calling", sum(other), at_most=0)
        report.target(f"seconds until it answers again, {callers} calling", median, at_most=1)
    report.print()


if __name__ == "__main__":
    main()
