"""Loads one config after another on a private server, and finds the most that each does within a p99."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from amdinfer_client import Client, NativeClient, Server
from amdinfer_client.admin import Admin, Signature
from amdinfer_server.cli.bench.measure import Summary, agree, measure
from amdinfer_server.cli.bench.model_folder import Change, ModelFolder
from amdinfer_server.cli.bench.workload import Workload
from amdinfer_server.errors import ServerError
from amdinfer_server.progress import waiting

MARGIN = 1.05
"""A smaller gain may be noise."""


@dataclass(frozen=True)
class Goal:
    p99_ms: float
    callers: Sequence[int]
    """To try, in rising order."""
    transport: str
    seconds: float
    """For each number of callers."""
    deadline: float
    """By `time.monotonic`."""
    version: str = ""

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def is_out_of_time(self) -> bool:
        """Whether another measurement would pass the deadline."""
        return self.seconds_left < self.seconds


@dataclass(frozen=True)
class Trial:
    change: Change
    signature: Signature
    callers: int
    summary: Summary
    is_within_p99: bool

    def beats(self, other: Trial) -> bool:
        if self.is_within_p99 != other.is_within_p99:
            return self.is_within_p99
        if self.is_within_p99:
            return self.summary.requests_per_second > MARGIN * other.summary.requests_per_second
        return self.summary.p99_ms < other.summary.p99_ms


Prepare = Callable[[Client, str], Workload]
"""Makes the request for a model of that name."""


class Trials:
    def __init__(
        self, model: ModelFolder, config: Path, server: Server, goal: Goal, prepare: Prepare
    ) -> None:
        self._model, self._config, self._server = model, config, server
        self._goal, self._prepare = goal, prepare
        self._first: Workload | None = None
        self._expected: Mapping[str, np.ndarray] | None = None

    @property
    def rows(self) -> int:
        """In the request, once a model that batches has run."""
        assert self._first
        return max(1, len(next(iter(self._first.arrays.values()))))

    def run(self, change: Change, timeout: float) -> Trial:
        self._config.write_text(change.applied_to(self._model.text), encoding="utf-8")
        name, timeout = self._model.path.name, min(timeout, max(self._goal.seconds_left, self._goal.seconds))
        with NativeClient(self._server, timeout=timeout) as client:
            admin = Admin(client)
            with waiting(f"loading {name}"):
                admin.control.model_load(name, {}, timeout, self._goal.version, bool(self._goal.version))
            try:
                return self._best_load(change, self._checked_workload(client, admin))
            finally:
                # So that two configs never hold memory together.
                admin.control.model_unload(name, timeout)

    def _checked_workload(self, client: Client, admin: Admin) -> Workload:
        if (first := self._first) is None:  # Standard input can be read only once.
            self._first = self._prepare(client, self._model.path.name)
            return self._first
        signature = admin.signature(first.signature.name, first.signature.version)
        workload = Workload(client, signature, first.arrays, first.parameters)
        if self._expected and not agree(self._expected, workload.call(self._goal.transport)):
            raise ServerError("it gave another answer than the present config")
        return workload

    def _best_load(self, change: Change, workload: Workload) -> Trial:
        """Adds callers until the p99 is passed, or twice in a row they bring nothing."""
        goal, best, idle_steps = self._goal, None, 0
        for callers in goal.callers:
            timings, refusals = measure(workload, [goal.transport], goal.seconds, callers, goal.seconds)
            if not timings:
                raise ServerError(refusals[goal.transport])
            summary = timings[0].summary()
            trial = Trial(change, workload.signature, callers, summary, summary.p99_ms <= goal.p99_ms)
            best, idle_steps = (trial, 0) if best is None or trial.beats(best) else (best, idle_steps + 1)
            if not trial.is_within_p99 or idle_steps == 2 or goal.is_out_of_time:
                break
        if workload is self._first:
            once, again = ({n: a.copy() for n, a in workload.call(goal.transport).items()} for _ in range(2))
            self._expected = once if agree(once, again) else None  # The model may be random.
        assert best
        return best


@contextmanager
def private_trials(model: ModelFolder, goal: Goal, prepare: Prepare) -> Iterator[Trials]:
    """The server opens no port, and sees only links to the model's files."""
    with (
        tempfile.TemporaryDirectory(prefix="amdinfer-tune-") as repository,
        Server(allow_dirs=[model.path.parent]) as server,
    ):
        config = model.link_into(Path(repository))
        with waiting("starting Triton"):
            server.setModelRepository(repository)
        yield Trials(model, config, server, goal, prepare)
