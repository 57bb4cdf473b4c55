"""One client of the soak. It checks every answer, and writes each request's outcome in the ledger."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shm
from amdinfer_client import GrpcClient, HttpClient, InferenceStage, _errors
from benchmarks.soak.ledger import SEAT_REQUESTS, Ledger, State
from benchmarks.soak.model import SLOW_EVERY

MODELS = {"single": "", "batched": "max_batch_size: 8", "spared": "max_batch_size: 8"}
ROLLED_MODEL = "batched"
TRANSPORTS = ("lane", "reference", "wire", "triton-shm", "auto")
STYLES = ("calls", "stage", "async stage")
TIMEOUT = 90.0
"""A request that takes this long has hung."""
_LENGTHS = (2, 2, 64, 64, 4000, 20_000, 100_000)
_BURST = 24
_GIVEN_UP_BURSTS = 0.1


def habits(seat: int) -> tuple[str, str, str, str]:
    """A protocol, a transport, a style and a model. Thirty seats have every mix of the first three."""
    return (
        ("http", "grpc")[seat % 2],
        TRANSPORTS[seat % 5],
        STYLES[seat % 3],
        list(MODELS)[(seat + seat // 3) % 3],
    )


class Caller:
    def __init__(self, folder: Path, seat: int, seats: int, http: str, grpc: str, pause: float) -> None:
        protocol, transport, self._style, self._model = habits(seat)
        kind, address = (HttpClient, http) if protocol == "http" else (GrpcClient, grpc)
        self._client = kind(address, transport=transport, timeout=TIMEOUT)
        self._stage = InferenceStage(self._client, self._model, max_in_flight=4, errors="yield")
        ledger = Ledger(folder, seats)
        self._seat, self._states, self._pause = seat, ledger.states[seat], pause
        self._numbers = itertools.count(ledger.used(seat))
        self._stop = folder / "stop"
        self._chance = random.Random(f"{seat} {ledger.used(seat)}")
        self._ledger = ledger
        self._waiting: deque[tuple[int, np.ndarray, int]] = deque()
        self._held: deque[tuple[int, np.ndarray, np.ndarray]] = deque(maxlen=8)
        self._may_interrupt = False
        signal.signal(signal.SIGALRM, self._interrupt)

    def run(self) -> None:
        parent = os.getppid()
        while not self._stop.exists() and os.getppid() == parent:
            if self._style == "calls":
                for inputs in self._burst():
                    self._settle(self._call(inputs))
            elif self._chance.random() < _GIVEN_UP_BURSTS:
                self._give_up_a_burst()
            elif self._style == "stage":
                for outcome in self._stage.map(self._burst()):
                    self._settle(outcome)
            else:
                asyncio.run(self._map_async(self._burst(), self._settle))
            time.sleep(self._pause)
        self._client.close()

    async def _map_async(self, items: Iterable[Any], take: Callable[[Any], None]) -> None:
        async with contextlib.aclosing(self._stage.map_async(items)) as outcomes:
            async for outcome in outcomes:
                take(outcome)

    def _call(self, inputs: dict[str, np.ndarray]) -> Any:
        place = int(inputs["x"][0, 0]) % SLOW_EVERY
        call = partial(self._client.infer, self._model, inputs)
        try:
            if place < 2:
                return call(timeout=self._chance.uniform(0.001, 0.008))
            return self._interrupted(call, 0.002) if place == 10 else call()
        except _errors.TimeoutError as error:
            return State.TIMED_OUT if place < 2 else error
        except Exception as error:
            time.sleep(0.05)
            return error

    def _give_up_a_burst(self) -> None:
        items, outcomes = list(self._burst()), list[Any]()
        if self._style == "stage":
            self._interrupted(lambda: outcomes.extend(self._stage.map(items)), 0.02)
        else:
            with contextlib.suppress(asyncio.TimeoutError):
                work = self._map_async(items, outcomes.append)
                asyncio.run(asyncio.wait_for(work, self._chance.uniform(0, 0.02)))
        for outcome in outcomes + [State.INTERRUPTED] * (len(items) - len(outcomes)):
            self._settle(outcome)

    def _interrupted(self, work: Callable[[], Any], within: float) -> Any:
        """Ctrl-C comes at a random moment, unless the work is done by then."""
        try:
            try:
                self._may_interrupt = True
                signal.setitimer(signal.ITIMER_REAL, self._chance.uniform(1e-5, within))
                return work()
            finally:
                self._may_interrupt = False
        except KeyboardInterrupt:
            return State.INTERRUPTED

    def _interrupt(self, *_: object) -> None:
        if self._may_interrupt:
            self._may_interrupt = False
            raise KeyboardInterrupt

    def _burst(self) -> Iterator[dict[str, np.ndarray]]:
        for number in itertools.islice(self._numbers, _BURST):
            length = self._chance.choice(_LENGTHS)
            x = self._chance.choice((np.empty, shm.empty))((1, length), np.int64)
            x[0] = np.arange(length) + self._seat * SEAT_REQUESTS + number
            if self._chance.random() < 0.02:
                x[0, 1] = -1
            self._waiting.append((number, x, self._ledger.rollouts_ended()))
            self._states[number] = State.SENT
            yield {"x": x}

    def _settle(self, outcome: Any) -> None:
        number, x, rollouts = self._waiting.popleft()
        due = self._ledger.versions_since(rollouts) if self._model == ROLLED_MODEL else [1]
        state = _judge(outcome, x, due)
        if state == State.WRONG or self._states[number] != State.SENT:
            version = getattr(outcome, "version", "")
            return self._complain(number, f"version {version!r} of {due}: {outcome!r}")
        self._states[number] = state
        if state == State.ANSWERED:
            # A result must stay as it is for as long as it is held, whatever dies meanwhile.
            if len(self._held) == self._held.maxlen:
                earlier, expected, kept = self._held[0]
                if not np.array_equal(kept, expected):
                    self._complain(earlier, "its result changed while it was held")
            self._held.append((number, outcome["y"].copy(), outcome["y"]))

    def _complain(self, number: int, what: str) -> None:
        self._states[number] = State.WRONG
        print(f"client {self._seat} {habits(self._seat)}, request {number}: {what:.500}", file=sys.stderr)


def _judge(outcome: Any, x: np.ndarray, due: list[int]) -> State:
    """An answer must be that of the version which it names, and that version must have been due."""
    is_bad = x[0, 1] < 0
    if isinstance(outcome, State):
        return outcome
    if isinstance(outcome, _errors.ModelNotFoundError):
        return State.NOT_RUN
    if isinstance(outcome, _errors.ConnectionError):
        return State.FAILED if outcome.may_have_run else State.NOT_RUN
    if isinstance(outcome, Exception):
        return State.REFUSED if is_bad and "bad on purpose" in str(outcome) else State.WRONG
    is_right = outcome.version in map(str, due) and np.array_equal(outcome["y"], 3 * x + int(outcome.version))
    return State.ANSWERED if is_right and not is_bad else State.WRONG


if __name__ == "__main__":
    Caller(Path(sys.argv[1]), *json.loads(sys.argv[2])).run()
