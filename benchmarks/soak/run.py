"""Starts the server and the clients, disturbs them, and gathers the evidence."""

from __future__ import annotations

import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.soak.client import MODELS, ROLLED_MODEL, TIMEOUT, habits
from benchmarks.soak.ledger import Ledger, State
from benchmarks.soak.rollouts import Rollouts, write_version
from benchmarks.soak.strangers import Strangers
from tests.support.faulty import workspace_of
from tests.support.front_door import gateways
from tests.support.observe import dead_pools, footprint, memfds
from tests.support.triton import CHECKOUT, RunningServer, wait_until

FAULTS = ("WRONG", "SENT", "ran twice", "answered without a run", "ran although said not to")
_OVERTIME_SECONDS = 60
_SAMPLE_SECONDS = 2.0
_COOLING_SECONDS = 120
"""An idle gateway keeps its memory for 30 s, and its lanes for 60."""


@dataclass
class Outcome:
    requests: Counter[str] = field(default_factory=Counter)
    answered: Counter[str] = field(default_factory=Counter)
    """By transport."""
    kills: Counter[str] = field(default_factory=Counter)
    rollouts: Counter[str] = field(default_factory=Counter)
    triton_restarts: int = 0
    zombies: int = 0
    rude_calls: int = 0
    problems: list[str] = field(default_factory=list)
    samples: dict[str, list[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(list))
    """The `footprint` of each process that is never killed."""

    def growth(self, process: str) -> tuple[float, ...]:
        """From the median of the second quarter of the run to that of the last."""
        samples = self.samples[process]
        quarter = max(len(samples) // 4, 1)
        early, late = samples[quarter : 2 * quarter] or samples, samples[-quarter:]
        columns = zip(zip(*early, strict=True), zip(*late, strict=True), strict=True)
        return tuple(statistics.median(after) - statistics.median(before) for before, after in columns)


class Soak:
    """The `spared` model and two clients in seven are never killed, so their memory shows leaks."""

    def __init__(self, folder: Path, clients: int, pause: float = 0.1, seed: int = 0) -> None:
        self._folder, self._seats, self._pause = folder, clients, pause
        self._chance = random.Random(seed)
        self._ledger = Ledger(folder, clients)
        self._clients: dict[int, subprocess.Popen[bytes]] = {}
        self._outcome = Outcome()

    def run(
        self, seconds: float, kill_every: float, roll_every: float, spare_workers: bool = False
    ) -> Outcome:
        flags = ("--restart-limit=1000000", f"--state-dir={self._folder / 'state'}", "--gateway=true")
        with RunningServer(repository := self._repository(), *flags) as self._server:
            seed = self._chance.getrandbits(32)
            rollouts = Rollouts(repository / ROLLED_MODEL, self._server.http, self._ledger, roll_every, seed)
            strangers = Strangers(self._server.http, seed)
            try:
                for seat in range(self._seats):
                    self._start(seat)
                self._wait_for_answers("at the start")
                rollouts.start()
                strangers.start()
                is_varied = partial(self._has_seen_each_fault, rollouts, strangers, spare_workers)
                self._disturb(seconds, kill_every, spare_workers, is_varied)
                rollouts.is_over.set()
                strangers.is_over.set()
                rollouts.join()
                self._wait_for_answers("after the last kill")
                self._outcome.zombies = len(dead_pools(self._server.triton_pid))
                self._finish()
            except AssertionError as timeout:
                self._outcome.problems.append(str(timeout))
            finally:
                rollouts.is_over.set()
                strangers.is_over.set()
                for client in self._clients.values():
                    client.kill()
                    client.wait()
                (self._folder / "server.log").write_text(self._server.log())
        self._outcome.rollouts, self._outcome.rude_calls = rollouts.done, strangers.calls
        self._outcome.problems += rollouts.problems
        for seat in range(self._seats):
            counts = self._ledger.tally(seat)
            self._outcome.requests.update(counts)
            self._outcome.answered[habits(seat)[1]] += counts["ANSWERED"]
        self._outcome.problems += (self._folder / "clients.log").read_text().splitlines()
        return self._outcome

    def _repository(self) -> Path:
        runs = json.dumps(str(self._ledger.runs_file), ensure_ascii=False)
        for name, config in MODELS.items():
            write_version(folder := self._folder / "repository" / name, 1)
            (folder / "config.pbtxt").write_text(
                f'backend: "python" {config} instance_group [{{kind: KIND_CPU, count: 2}}]\n'
                f'parameters {{key: "runs" value {{string_value: {runs}}}}}\n'
            )
        return self._folder / "repository"

    def _start(self, seat: int) -> None:
        settings = json.dumps([seat, self._seats, self._server.http, self._server.grpc, self._pause])
        with (self._folder / "clients.log").open("a") as log:
            command = [sys.executable, "-m", "benchmarks.soak.client", str(self._folder), settings]
            self._clients[seat] = subprocess.Popen(command, stderr=log, cwd=CHECKOUT)

    def _wait_for_answers(self, when: str) -> None:
        marks = {seat: self._ledger.used(seat) for seat in self._clients}
        for seat, mark in marks.items():
            states = self._ledger.states[seat, mark : mark + 100_000]
            what = f"an answer to client {seat} {habits(seat)} {when}"
            wait_until(partial(_has_verdict, states), 2 * TIMEOUT, what)

    def _has_seen_each_fault(self, rollouts: Rollouts, strangers: Strangers, spare_workers: bool) -> bool:
        requests = sum(map(self._ledger.tally, range(self._seats)), Counter[str]())
        victims = ("clients",) if spare_workers else ("clients", "workers", "gateways")
        return all(self._outcome.kills[kind] for kind in victims) and all(
            (rollouts.done, strangers.calls, requests["TIMED_OUT"], requests["INTERRUPTED"])
        )

    def _disturb(
        self, seconds: float, kill_every: float, spare_workers: bool, is_varied: Callable[[], bool]
    ) -> None:
        """For `seconds`, and on a host too busy to cause each kind of fault by then, until it has."""
        started = next_sample = time.monotonic()
        next_kill, triton = started + kill_every / 2, self._server.triton_pid
        while (now := time.monotonic()) < started + seconds or (
            now < started + seconds + _OVERTIME_SECONDS and not is_varied()
        ):
            # Only early on, so that the rest of the run shows whether it leaks.
            if not spare_workers and not self._outcome.kills["gateways"] and now > started + seconds / 8:
                self._chance.choice(gateways(self._server)).kill()
                self._outcome.kills["gateways"] += 1
            if now >= next_kill:
                next_kill = now + kill_every * self._chance.uniform(0.5, 1.5)
                # Clients come back sooner than workers, so they can be killed more often.
                (
                    self._kill_client
                    if spare_workers or self._outcome.kills.total() % 3
                    else self._kill_worker
                )()
            if now >= next_sample:
                next_sample = now + _SAMPLE_SECONDS
                before, triton = triton, self._server.triton_pid
                self._outcome.triton_restarts += triton != before
                self._sample(triton)
            time.sleep(0.05)

    def _kill_worker(self) -> None:
        workers = self._server.worker_pids(model := self._chance.choice(_MORTAL_MODELS))
        if model == ROLLED_MODEL:  # One that dies as it starts takes Triton along, which would hide leaks.
            pulses = workspace_of(self._server.triton_pid) / "pulses"
            workers = [pid for pid in workers if (pulses / str(pid)).exists()]
        if workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(self._chance.choice(workers)).kill()
                self._outcome.kills["workers"] += 1

    def _kill_client(self) -> None:
        seat = self._chance.choice([seat for seat in self._clients if not _is_spared(seat)])
        client = self._clients[seat]
        if client.poll() is not None:
            self._outcome.problems.append(f"client {seat} ended by itself with status {client.returncode}")
        client.kill()
        client.wait()
        self._ledger.orphan(seat)
        self._outcome.kills["clients"] += 1
        self._start(seat)

    def _sample(self, triton: int) -> None:
        watched = {"supervisor": self._server.pid, "Triton": triton}
        watched |= {
            f"spared worker {n}": pid for n, pid in enumerate(sorted(self._server.worker_pids("spared")))
        }
        watched |= {
            f"client {seat}": client.pid for seat, client in self._clients.items() if _is_spared(seat)
        }
        watched |= {f"gateway {n}": each.pid for n, each in enumerate(gateways(self._server))}
        for name, pid in watched.items():
            with contextlib.suppress(OSError, TypeError, psutil.Error):  # It has just ended.
                self._outcome.samples[name].append(footprint(pid))

    def _finish(self) -> None:
        (self._folder / "stop").touch()
        for seat, client in self._clients.items():
            wait_until(lambda client=client: client.poll() is not None, 2 * TIMEOUT, f"client {seat} to end")
            if client.returncode:
                self._outcome.problems.append(f"client {seat} ended with status {client.returncode}")
        workers = [pid for model in MODELS for pid in self._server.worker_pids(model)]
        fronts = [gateway.pid for gateway in gateways(self._server)]
        wait_until(lambda: _regions(workers) <= _regions(fronts), what="the clients' regions to be unmapped")
        wait_until(lambda: not _regions(workers), _COOLING_SECONDS, "the gateway's regions to be unmapped")


_MORTAL_MODELS = [model for model in MODELS if model != "spared"]


def _regions(pids: list[int]) -> set[str]:
    found: set[str] = set()
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A rollout has replaced it.
            found |= memfds(pid)
    return found


def _has_verdict(states: np.ndarray) -> bool:
    return bool((states == State.ANSWERED.value).any() or (states == State.WRONG.value).any())


def _is_spared(seat: int) -> bool:
    return seat % 7 in (0, 1)
