"""What goes through a stage: the user's item, the stage's record of it, and the requests that carry it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from math import inf
from time import monotonic
from typing import Any

Arrays = dict[str, Any]


class Item:
    """Inputs, with what the stage should know of them. Only the inputs are sent.

    `context` comes back on the result or the error. `source` says whose item it is, for fairness and for
    `overload="latest"`. Items with one `key` are one Triton sequence, which `last` ends.
    """

    __slots__ = ("_born", "context", "inputs", "key", "last", "source")

    def __init__(
        self,
        inputs: Mapping[str, Any],
        context: Any = None,
        *,
        source: Hashable = None,
        key: Hashable = None,
        last: bool = False,
    ) -> None:
        self.inputs = inputs
        self.context = context
        self.source = source
        self.key = key
        self.last = last
        self._born = 0.0


class Room:
    """How much of a source's input the stage holds. One thread takes and one gives back: no lock."""

    __slots__ = ("is_awaited", "returned", "taken", "wake")

    def __init__(self, wake: Callable[[], object]) -> None:
        self.taken = self.returned = 0
        self.wake = wake
        self.is_awaited = False

    def must_wait(self, capacity: int) -> bool:
        """If true, `wake` will be called."""
        if self.taken - self.returned < capacity:
            return False
        self.is_awaited = True
        return self.taken - self.returned >= capacity

    def give_back(self, weight: int) -> None:
        self.returned += weight
        if self.is_awaited:
            self.is_awaited = False
            self.wake()


class Job:
    """One request: a part of an item, several gathered, or an item that needs reshaping."""

    __slots__ = ("expires", "inputs", "last", "part", "sequence", "works")

    def __init__(self, works: list[Work], inputs: Arrays, part: int | None = None) -> None:
        self.works: list[Work] | None = works
        self.inputs = inputs
        self.part = part
        self.expires = inf
        self.sequence: Any = works[0].sequence
        self.last: bool = works[0].last

    def items(self) -> list[Any]:
        return self.works or [self]


class Work(Job):
    """One item, from its arrival until its outcome is taken. Most are their own request, with no `works`."""

    __slots__ = (
        *("born", "context", "form", "future", "index", "later_results", "line", "outcome", "parts"),
        *("riders", "room", "since", "slot", "source", "takes_riders", "unanswered", "weight"),
    )
    room: Room
    parts: list[Any]

    def __init__(self, index: int, line: Hashable) -> None:
        self.index = index
        self.line = line
        """The queue in which it waits."""
        self.since = self.born = monotonic()
        """When it reached this stage, and when it or what it was made from reached the first of its chain."""
        self.weight = 1
        """Its share of a request: its rows if the stage gathers, and otherwise 1."""
        self.context: Any = None
        self.source: Hashable = None
        self.form: Any = None
        self.slot: Any = None
        self.future: Future[Any] | None = None
        self.outcome: Any = None
        """A Result or an exception."""
        self.riders: Any = ()
        """The small items of its form that came straight after it, to be gathered with it. Each is only a
        tuple of its context, source, `since`, `born` and the bytes of each input, which costs far less."""
        self.later_results: Iterable[Any] = ()
        """Those of the riders."""
        self.takes_riders = self.last = False
        self.works = self.part = self.sequence = None
        self.expires = inf
        self.unanswered = 0
