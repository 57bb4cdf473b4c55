"""Shared files: how often each request ran, what its client saw, and which version was due when."""

from __future__ import annotations

from collections import Counter
from enum import IntEnum
from pathlib import Path

import numpy as np

SEAT_REQUESTS = 1 << 23
"""The numbers for one client and those that replace it."""


class State(IntEnum):
    UNUSED = 0
    SENT = 1
    ANSWERED = 2
    REFUSED = 3
    """It was bad on purpose."""
    FAILED = 4
    """A dead worker or server cost it."""
    NOT_RUN = 5
    """It failed, and the error said that it had not run."""
    ORPHANED = 6
    """Its client was killed."""
    WRONG = 7
    """A wrong answer, a second outcome, a hang, or an error of an unexpected kind."""
    TIMED_OUT = 8
    """It was given too little time on purpose."""
    INTERRUPTED = 9
    """By KeyboardInterrupt, or by the cancelling of its task."""


class Ledger:
    def __init__(self, folder: Path, seats: int) -> None:
        self.runs_file = folder / "runs"
        mode = "r+" if self.runs_file.exists() else "w+"
        self.runs = np.memmap(self.runs_file, np.uint8, mode, shape=(seats, SEAT_REQUESTS))  # type: ignore[call-overload]
        self.states = np.memmap(folder / "states", np.uint8, mode, shape=self.runs.shape)  # type: ignore[call-overload]
        self._rollouts = np.memmap(folder / "rollouts", np.int64, mode, shape=(1 << 20,))  # type: ignore[call-overload]
        self._begun, self._ended, self._versions = self._rollouts[:1], self._rollouts[1:2], self._rollouts[2:]
        self._versions[0] = 1

    def begin_rollout(self, version: int) -> None:
        self._versions[self._begun[0] + 1] = version
        self._begun[0] += 1

    def end_rollout(self) -> None:
        self._ended[0] += 1

    def rollouts_ended(self) -> int:
        return int(self._ended[0])

    def versions_since(self, rollouts_ended: int) -> list[int]:
        """Those that may answer a request which was sent at that count."""
        return self._versions[rollouts_ended : self._begun[0] + 1].tolist()

    def used(self, seat: int) -> int:
        """The numbers are taken in order, so this is a binary search."""
        low, high = 0, SEAT_REQUESTS
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.states[seat, middle] else (low, middle)
        return low

    def orphan(self, seat: int) -> None:
        states = self.states[seat, : self.used(seat)]
        states[states == State.SENT] = State.ORPHANED

    def tally(self, seat: int) -> Counter[str]:
        used = self.used(seat)
        states, runs = self.states[seat, :used], self.runs[seat, :used]
        counts = Counter({state.name: int((states == state).sum()) for state in State})
        counts["ran twice"] = int((runs > 1).sum())
        counts["answered without a run"] = int(((states == State.ANSWERED) & (runs == 0)).sum())
        counts["ran although said not to"] = int(((states == State.NOT_RUN) & (runs > 0)).sum())
        return counts
