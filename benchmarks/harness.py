"""Times rivals in turns, so that a noisy moment costs them all alike, and prints what it found."""

from __future__ import annotations

import os
import platform
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_ROUNDS = 10
_PONG = """
import socket, sys
peer = socket.socket(fileno=int(sys.argv[1]))
while data := peer.recv(64):
    peer.send(data)
"""


class Timing(NamedTuple):
    median: float
    """Seconds, like `p99`."""
    p99: float
    per_second: float

    @classmethod
    def of(cls, samples: list[float]) -> Timing:
        ordered = sorted(samples)
        return cls(statistics.median(ordered), ordered[int(len(ordered) * 0.99)], len(ordered) / sum(ordered))


def interleave(
    rivals: Mapping[str, Callable[[], object]], seconds: float = 1.0, rounds: int = _ROUNDS
) -> dict[str, Timing]:
    """Call each rival for about `seconds` in all, and at least once a round, after two warm-up calls."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for call in rivals.values():
        call()
        call()
    clock = time.perf_counter
    for _ in range(rounds):
        for name, call in rivals.items():
            taken, end = samples[name], 0.0
            wait_until_idle()
            stop = clock() + seconds / rounds
            while end < stop:
                start = clock()
                call()
                end = clock()
                taken.append(end - start)
    return {name: Timing.of(taken) for name, taken in samples.items()}


def wait_until_idle() -> None:
    """onnxruntime's threads spin on after a run, on the cores that the next rival needs."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


@contextmanager
def bare_ping_pong() -> Iterator[Callable[[], object]]:
    """One round trip of four bytes between two Python processes on a Unix socket."""
    near, far = socket.socketpair()
    with subprocess.Popen([sys.executable, "-c", _PONG, str(far.fileno())], pass_fds=[far.fileno()]), near:
        far.close()

        def ping() -> bytes:
            near.send(b"ping")
            return near.recv(64)

        yield ping


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    return f"{cpu}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"


class Report:
    def __init__(self, title: str) -> None:
        self._title = title
        self._rows: list[str] = []
        self._targets: list[str] = []
        self.missed = 0

    def row(self, label: str, figure: Timing | float | str) -> None:
        if isinstance(figure, Timing):
            median, p99 = figure.median * 1e3, figure.p99 * 1e3
            figure = f"{median:10.4f} ms   p99 {p99:10.4f} ms {figure.per_second:10.1f}/s"
        self._rows.append(f"  {label:58}{figure}")

    def rows(self, prefix: str, timings: Mapping[str, Timing]) -> None:
        for name, timing in timings.items():
            self.row(f"{prefix}: {name}", timing)

    def target(
        self, label: str, measured: float, *, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        met = (at_least is None or measured >= at_least) and (at_most is None or measured <= at_most)
        self.missed += not met
        goal = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
        self._targets.append(f"  {'met   ' if met else 'MISSED'} {label}: {measured:.3g} ({goal})")

    def print(self) -> None:
        print("\n".join([f"{self._title} ({machine()})", *self._rows, *self._targets]), flush=True)
