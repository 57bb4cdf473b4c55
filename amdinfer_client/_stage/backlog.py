"""The items that wait for the model: a line for each source, served in turns."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from math import inf
from time import monotonic
from typing import Any

from amdinfer_client._stage.items import Work

_IDLE_LINES = 1024
REPLACED = "a newer item of its source replaced it"
EXPIRED = "it grew older than max_age before the model was free"


class Backlog:
    """Any thread adds, and one takes. `drop` is told of each item that overload removes, and why."""

    def __init__(
        self,
        keeps_latest: bool,
        max_age: float | None,
        drop: Callable[[Work, str], object],
        wake: Callable[[], object],
    ) -> None:
        self.weight = 0
        self.is_sealed = False
        self._keeps_latest = keeps_latest
        self._max_age = max_age
        self._sheds = keeps_latest or max_age is not None
        self._drop = drop
        self._wake = wake
        self.wanted = inf
        """The weight at which to wake the taker."""
        self._lock = threading.Lock()
        self._lines: dict[Hashable, deque[Work]] = {}
        """The next to be served is first. One that only drops have emptied keeps its place."""

    def __len__(self) -> int:
        return sum(1 + len(work.riders) for line in list(self._lines.values()) for work in list(line))

    def add(self, work: Work) -> bool:
        """False if it is sealed."""
        dropped: Any = ()
        with self._lock:
            if self.is_sealed:
                return False
            if (line := self._lines.get(work.line)) is None:
                line = self._lines[work.line] = deque()
            if self._sheds:
                dropped = []
                # The items that a chain made from one result were born together, and stay together.
                while self._keeps_latest and line and line[0].born < work.born:
                    dropped.append((self._pop(line), REPLACED))
                dropped += self._expire(line, work.since)
            # An interrupt comes only at a call, so in this order it leaves the taker in step.
            self.weight += work.weight
            line.append(work)
            if self.weight >= self.wanted:
                self._wake()
                self.wanted = inf
        for old, cause in dropped:
            self._drop(old, cause)
        return True

    def add_rider(self, work: Work, rider: tuple[Any, ...], weight: int) -> bool:
        """False if `work` has left."""
        with self._lock:
            if not work.takes_riders or self.is_sealed:
                return False
            work.riders.append(rider)
            work.weight += weight
            self.weight += weight
            if self.weight >= self.wanted:
                self.wanted = inf
                self._wake()
        return True

    def take(self, weight: int) -> list[Work]:
        """Items of up to this weight, one of each line in turn."""
        taken: list[Work] = []
        dropped = []
        with self._lock:
            lines = self._lines
            if len(lines) == 1 and self.weight <= weight and not self._sheds:
                taken += lines.popitem()[1]
                taken[-1].takes_riders, self.weight = False, 0
                return taken
            if self._max_age is not None:
                for name, line in list(lines.items()):
                    dropped += self._expire(line, monotonic())
                    if not line and len(lines) > _IDLE_LINES:
                        del lines[name]
            left = weight
            while left > 0 and (turns := [(name, line) for name, line in lines.items() if line]):
                for name, line in turns:
                    if left <= 0 or (taken and line[0].weight > left):
                        left = 0
                        break
                    while True:
                        taken.append(work := line.popleft())
                        work.takes_riders = False
                        left -= work.weight
                        self.weight -= work.weight
                        if len(turns) > 1 or not line or line[0].weight > left:
                            break
                    del lines[name]
                    if line:
                        lines[name] = line
        for old, cause in dropped:
            self._drop(old, cause)
        return taken

    def oldest(self) -> float:
        """When the item that has waited longest came."""
        with self._lock:
            return min((line[0].since for line in self._lines.values() if line), default=inf)

    def wake_at(self, weight: float) -> bool:
        """Have `wake` called once this much waits. False if it does already."""
        with self._lock:
            self.wanted = weight if self.weight < weight else inf
            return self.weight < weight

    def clear(self) -> list[Work]:
        with self._lock:
            lines, self._lines, self.weight, self.is_sealed = self._lines, {}, 0, True
        return [work for line in lines.values() for work in line]

    def _pop(self, line: deque[Work]) -> Work:
        self.weight -= line[0].weight
        return line.popleft()

    def _expire(self, line: deque[Work], now: float) -> list[tuple[Work, str]]:
        expired = []
        while self._max_age is not None and line and now - line[0].born > self._max_age:
            expired.append((self._pop(line), EXPIRED))
        return expired
