"""A client process, in which each caller is a thread that sends its next request when it has an answer."""

from __future__ import annotations

import array
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.harness import wait_until_idle
from benchmarks.peers.answers import STAMPS, Expected
from benchmarks.peers.environments import PeerError
from benchmarks.peers.processes import Tree
from benchmarks.peers.results import Turn
from benchmarks.peers.rivals import RIVALS
from benchmarks.peers.servers.model import Plan
from benchmarks.peers.workloads import WORKLOADS

_TURN_LIMIT_SECONDS = 120
# A new process for each measurement keeps their memory apart, and a fork starts it in milliseconds.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "onnxruntime"])


class Load:
    def __init__(self, rival: str, workload: str, plan: Plan, callers: int, answers: list[Expected]) -> None:
        self._pipe, theirs = _FORKS.Pipe()
        self._process = _FORKS.Process(target=_serve, args=(theirs, rival, workload, plan, callers, answers))
        self._process.start()
        theirs.close()
        assert self._process.pid
        self.tree = Tree(self._process.pid)

    def turn(self, seconds: float) -> Turn:
        """Each caller sends requests for this long, and at least one. The first turn also connects."""
        try:
            self._pipe.send(seconds)
            if not self._pipe.poll(seconds + _TURN_LIMIT_SECONDS):
                raise PeerError(f"no answer within {_TURN_LIMIT_SECONDS} s")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise PeerError("the client process died") from None
        if isinstance(reply, str):
            raise PeerError(reply)
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


class _Thread:
    def __init__(
        self, number: int, rival: str, workload: str, plan: Plan, answers: Sequence[Expected]
    ) -> None:
        if RIVALS[rival].echoes:
            each = WORKLOADS[workload]
            answers = replace(each, model=replace(each.model, formula=np.copy)).answers(np.copy)
        self._requests = itertools.cycle(zip(STAMPS, answers, strict=True))
        for _ in range(number):
            next(self._requests)
        self.executor = ThreadPoolExecutor(1)
        self._caller = self.executor.submit(RIVALS[rival].connect, plan, WORKLOADS[workload]).result()
        self._first = next(iter(self._caller.inputs.values())).reshape(-1)

    def run(self, start: threading.Barrier, stop: list[float], whole: bool) -> Sequence[float]:
        call, first, clock, latencies = self._caller.call, self._first, time.perf_counter, array.array("d")
        check = Expected.check_whole if whole else Expected.check
        start.wait()
        for stamp, expected in self._requests:
            first[0] = stamp
            sent = clock()
            answer = call()
            answered = clock()
            latencies.append(answered - sent)
            check(expected, answer)
            del answer
            if answered >= stop[0]:
                break
        return latencies


def _serve(
    pipe: Connection, rival: str, workload: str, plan: Plan, callers: int, answers: list[Expected]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver ends us.
    try:
        if confinement := RIVALS[rival].confinement:
            os.environ.update(confinement.variables)
            confinement.enter(plan.http_port)
        seconds = pipe.recv()
        threads = [_Thread(number, rival, workload, plan, answers) for number in range(callers)]
        pipe.send(_turn(threads, seconds, whole=True))
        while True:
            pipe.send(_turn(threads, pipe.recv(), whole=False))
    except EOFError:
        return
    except Exception as error:  # Each client library has errors of its own.
        pipe.send(f"{type(error).__name__}: {error}")


def _turn(threads: Sequence[_Thread], seconds: float, whole: bool) -> Turn:
    began, cpu, stop = 0.0, 0.0, [0.0]

    def begin() -> None:
        nonlocal began, cpu
        began, cpu = time.perf_counter(), time.process_time()
        stop[0] = began + seconds

    start = threading.Barrier(len(threads), begin)
    running = [thread.executor.submit(thread.run, start, stop, whole) for thread in threads]
    each = [future.result() for future in running]
    elapsed, cpu = time.perf_counter() - began, time.process_time() - cpu
    if seconds:
        wait_until_idle()
    return Turn(array.array("d", itertools.chain(*each)), elapsed, cpu)
