"""What goes through a stage: the user's item, the stage's record of it, and the requests that carry it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from math import inf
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


class Work:
    """One item, from its arrival until its outcome is taken. The defaults suit most items."""

    index: int
    line: Hashable
    """The queue in which it waits."""
    since: float
    born: float
    """When it, or what it was made from, reached the first stage of its chain."""
    room: Room
    arrays: Arrays
    form: Any = None
    weight = 1
    """Its share of a request: its rows if the stage gathers, and otherwise 1."""
    context: Any = None
    source: Hashable = None
    slot: Any = None
    sequence: Any = None
    last = False
    future: Future[Any] | None = None
    parts: list[Any]
    unanswered = 0
    outcome: Any = None
    """A Result or an exception."""
    riders: Any = ()
    """The items of the same form that came straight after it, to be gathered with it. Each is only a tuple
    of its context, source, `since`, `born` and the bytes of each input: a Work would cost twice as much."""
    takes_riders = False
    later_results: Any = ()
    """Those of the riders."""


class Job:
    """One request: an item, a part of one, or several gathered."""

    __slots__ = ("expires", "inputs", "part", "works")

    def __init__(self, works: list[Work], inputs: Arrays, part: int | None = None) -> None:
        self.works = works
        self.inputs = inputs
        self.part = part
        self.expires = inf
