"""Starts a server for each rival, and has the rivals take turns at each workload."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.peers.answers import Expected
from benchmarks.peers.confinement import NotPermitted
from benchmarks.peers.environments import PeerError
from benchmarks.peers.launch import Server
from benchmarks.peers.load import Load
from benchmarks.peers.results import FAILED, NO_RIGHT, Cell, Figures, Turn
from benchmarks.peers.rivals import Rival
from benchmarks.peers.servers.model import Plan
from benchmarks.peers.workloads import BATCHED, SPREAD, Model, Workload
from tests.support.triton import free_port

_BATCH = 32
_WARM_SECONDS = 0.03
_SHORTER_ALONE = 4
_CLOSE_PAIR = ("lane", "in-process")
"""On a real network these two are compared to within 3%, which takes more requests. A turn must also
last several requests of each caller, or the wait for the last one counts for too much."""


def plan_for(model: Model, path: Path, tuning: str) -> Plan:
    workers, threads = (len(os.sched_getaffinity(0)), 1) if tuning == SPREAD else (1, 0)
    batch = _BATCH if tuning == BATCHED else 1
    return Plan(str(path), model.inputs, model.output, workers, threads, batch, free_port(), free_port())


class Entrant:
    """A rival with a server of its own, so that no other row's memory is counted against it."""

    def __init__(self, rival: Rival, plan: Plan) -> None:
        self.rival = rival
        self.turns: list[Turn] = []
        self.error, self.missing = "", FAILED
        self._plan = plan
        self._server: Server | None = None
        self._load: Load | None = None
        self._ready = self._is_quick = False
        self._idle_bytes = 0

    def start(self) -> None:
        """Also after a failure, which then costs only the cell in which it happened."""
        self.turns, self.error = [], ""
        if self.rival.server and not self._server:
            with self._reporting():
                if self.rival.confinement:
                    self.rival.confinement.prepare(self._plan.http_port)
                self._server = Server(self.rival.server, self._plan, self.rival.confinement)
                self._ready = False

    def wait_until_ready(self) -> None:
        if self._server and not self._ready:
            with self._reporting():
                self._server.wait_until_ready()
                self._ready = True

    def warm_up(self, workload: Workload, callers: int, answers: list[Expected]) -> None:
        if self.error:
            return
        with self._reporting():
            if self._server:
                self._server.tree.reset_peak()
                self._idle_bytes = self._server.tree.peak_bytes()
            self._load = Load(self.rival.name, workload.name, self._plan, callers, answers)
            first = self._load.turn(0)
            if first.elapsed < 30 * _WARM_SECONDS:
                first = self._load.turn(_WARM_SECONDS)
            self._is_quick = first.elapsed < 5 * _WARM_SECONDS
            if self._server:
                self._server.tree.refresh()

    def take_turn(self, seconds: float) -> None:
        if self._load:
            with self._reporting():
                if self._is_quick:  # The other rivals have left its caches cold and its threads asleep.
                    self._load.turn(0)
                before = self._server_cpu()
                turn = self._load.turn(seconds)
                self.turns.append(turn._replace(server_cpu=self._server_cpu() - before))

    def has_had(self, seconds: float, requests: float) -> bool:
        """A turn lasts until every caller is answered, which can be far longer than was meant."""
        answered = sum(len(turn.latencies) for turn in self.turns)
        return answered >= requests and sum(turn.elapsed for turn in self.turns) >= seconds

    def finish(self) -> Figures | None:
        if not self._load:
            return None
        of_server = self._server.tree.peak_bytes() if self._server else 0
        figures = Figures.of(
            self.turns, self._load.tree.peak_bytes() + of_server, of_server - self._idle_bytes
        )
        with self._reporting():
            self._load.close()
            self._load = None
            if self.rival.release:
                self.rival.release(self._plan)
        return figures

    def close(self) -> None:
        for each in (self._load, self._server):
            if each:
                each.close()
        self._load = self._server = None
        if self.rival.confinement:
            self.rival.confinement.remove(self._plan.http_port)

    def _server_cpu(self) -> float:
        return self._server.tree.cpu_seconds() if self._server else 0.0

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except NotPermitted as error:
            self.error, self.missing = str(error), NO_RIGHT
        except Exception as error:  # Whatever a peer does, the others are still measured.
            self.error = str(error) if isinstance(error, PeerError) else repr(error)
            if self._server and self._ready:
                self.error += f"; the server's log ends: {self._server.log_tail()}"
            self.close()


def compete(
    entrants: Sequence[Entrant],
    workload: Workload,
    callers: int,
    tuning: str,
    answers: list[Expected],
    effort: float,
) -> list[Cell]:
    _start(entrants)
    for entrant in entrants:
        entrant.warm_up(workload, callers, answers)
    # One caller takes many short turns, which evens out noise. A crowd needs longer ones to get going.
    usual_rounds = workload.rounds * (_SHORTER_ALONE if callers == 1 else 1)
    rounds, turn_seconds = max(round(usual_rounds * effort), 1), workload.seconds / usual_rounds
    enough_seconds, enough_requests = 2 * rounds * turn_seconds, 2 * effort * max(callers // 2, 2)
    for done in range(rounds):
        share = (done + 1) / rounds
        # Back and forth, so that a drift in the machine's speed favours neither end.
        for entrant in entrants[:: -1 if done % 2 else 1]:
            if workload.model.formula is None and entrant.rival.name in _CLOSE_PAIR:
                entrant.take_turn(turn_seconds * max(callers, 4))
            elif not entrant.has_had(enough_seconds * share, enough_requests * share):
                entrant.take_turn(turn_seconds)
    cells = []
    for entrant in entrants:
        figures = entrant.finish()
        missing = "" if figures else entrant.missing
        cells.append(
            Cell(workload.name, callers, entrant.rival.name, tuning, figures, missing, entrant.error)
        )
    return cells


def _start(entrants: Sequence[Entrant]) -> None:
    """A few at a time: PyTriton gives up on its own start if it is starved."""
    at_once = len(os.sched_getaffinity(0)) + 1
    for place, entrant in enumerate(entrants):
        if place >= at_once:
            entrants[place - at_once].wait_until_ready()
        entrant.start()
    for entrant in entrants:
        entrant.wait_until_ready()
