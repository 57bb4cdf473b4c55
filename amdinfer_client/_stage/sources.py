"""Reads iterables into a flow, and gives its outcomes as a generator."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from amdinfer_client._stage.binding import thread_settings
from amdinfer_client._stage.errors import DroppedError
from amdinfer_client._stage.flow import Flow, reading_for
from amdinfer_client._stage.intake import inherit
from amdinfer_client._stage.items import Item, Room, Work
from amdinfer_client._stage.waker import QueueWaker, Waker
from shm.interruptible import start_thread
from shm.limits import INLINE_BYTES

Via = Callable[[Any], Any]
_ndarray = np.ndarray
_TURN_SECONDS = 0.0002
"""The longest that a flow stands back for its reader, whose source may block."""
_QUICK_SECONDS = 0.001
"""A reader that has had no turn for so long asks to be woken as soon as there is room."""
_PARTING_SECONDS = 0.5
"""How long a closing stream waits for a producer that is in the middle of an item."""
_ON_A_THREAD = (
    "The stage read this source on a thread of its own. Open what it needs inside the generator. "
    "For a lone source, on a stage that drops nothing, you can pass live=False to map instead."
)


class Source:
    """One iterable's place in a flow. `unfinished` is shared by all the sources of that flow."""

    def __init__(
        self, flow: Flow, unfinished: set[Source], wake: Callable[[], object], changes_thread: bool = True
    ) -> None:
        self.flow = flow
        self.room = Room(wake)
        self.capacity = flow.intake.capacity
        self._backlog = flow.backlog
        self._unfinished = unfinished
        self._changes_thread = changes_thread
        self._count = 0
        self._carrier: Work | None = None
        self._carried: list[tuple[str, np.dtype, tuple[int, ...]]] = []
        """The inputs that an item needs to ride with the carrier."""
        self._rows = self._seats = 0
        """The weight of a rider, and how many more fit in the carrier's request."""
        unfinished.add(self)
        flow.on_halt.append(wake)

    def is_full(self) -> bool:
        room = self.room
        if room.taken - room.returned < self.capacity or self._backlog.is_sealed:
            return False
        self.capacity = self.flow.intake.capacity  # It grows once the model's batch size is known.
        return room.taken - room.returned >= self.capacity

    def must_wait(self) -> bool:
        """If true, `wake` will be called."""
        return self.is_full() and self.room.must_wait(self.capacity)

    def admit(self, given: Any) -> None:
        """A small item that is like the one before rides with the carrier, while that still waits."""
        if (carrier := self._carrier) is None:
            return self._admit_as_work(given)
        now = monotonic()
        if type(given) is Item and given.key is None and not given.last:
            rider: tuple[Any, ...] = given.context, given.source, now, given._born or now
            inputs = given.inputs
        else:
            rider, inputs = (None, None, now, now), given
        if type(inputs) is not dict or len(inputs) != len(self._carried):
            return self._admit_as_work(given)
        for name, dtype, shape in self._carried:
            array = inputs.get(name)
            if type(array) is not _ndarray or array.dtype is not dtype or array.shape != shape:
                return self._admit_as_work(given)
            rider += (array.tobytes(),)
        if not self._backlog.add_rider(carrier, rider, self._rows):
            return self._admit_as_work(given)
        self._count += 1
        self.room.taken += self._rows
        self._seats -= 1
        if not self._seats:
            self._carrier = None
        return None

    def _admit_as_work(self, given: Any) -> None:
        intake = self.flow.intake
        work = intake.open(given, self._count, self, self._changes_thread)
        self._count += 1
        if not intake.sheds:
            work.room = self.room
            self.room.taken += work.weight
            if intake.max_delay is not None:
                self._take_as_carrier(work, given.inputs if type(given) is Item else given)
        self.flow.admit(work)

    def end(self, error: BaseException | None = None) -> None:
        self._unfinished.discard(self)
        if error is not None and not self.flow.backlog.is_sealed:
            self.flow.finish(error)
        elif not self._unfinished:
            self.flow.seal()

    def _take_as_carrier(self, work: Work, inputs: Any) -> None:
        self._carrier, arrays = None, work.inputs.values() if work.outcome is None else ()
        seats = self.flow.intake.batcher.limit // work.weight - 1
        if (
            arrays
            and seats > 0
            and type(inputs) is dict
            and work.form.kind
            and not work.sequence
            and all(
                type(a) is _ndarray and a.nbytes <= INLINE_BYTES and not a.dtype.hasobject for a in arrays
            )
        ):
            self._carrier, self._rows, self._seats = work, work.weight, seats
            self._carried = [(name, a.dtype, a.shape) for name, a in zip(inputs, arrays, strict=True)]
            work.riders, work.takes_riders = [], True


class Reader(threading.Thread):
    """Reads one iterable. It is a daemon, so a quiet source cannot keep the process.

    In a quick stream it takes turns with the flow's thread. Side by side, the two would pass the
    interpreter's lock to and fro for every item, which costs more than the item.
    """

    def __init__(
        self, flow: Flow, iterable: Iterable[Any], unfinished: set[Source], takes_turns: bool = False
    ) -> None:
        work = self._read, iterable, thread_settings()
        super().__init__(None, contextvars.copy_context().run, "inference-source", work, daemon=True)
        self._waker = Waker() if takes_turns else QueueWaker()
        self._source = Source(flow, unfinished, self._waker.wake)
        self._takes_turns = takes_turns
        self._wants_turn = False
        self._in_turn = threading.Lock()

    def give_turn(self) -> bool:
        """For the flow's thread, as its `read`."""
        if self._wants_turn and not self._source.is_full():
            self._wants_turn = False
            self._in_turn.acquire(False)
            self._waker.make_way()
            self._in_turn.acquire(True, _TURN_SECONDS)
        return False

    def _read(self, iterable: Iterable[Any], settings: list[Any]) -> None:
        source = self._source
        backlog, room, admit = source.flow.backlog, source.room, source.admit
        reading_for.set(source.flow)
        try:
            with closing(self._waker), ExitStack() as entered:
                for setting in settings:
                    entered.enter_context(setting)
                for given in iterable:
                    admit(given)
                    del given  # A quiet source must not keep its last frame.
                    if room.taken - room.returned >= source.capacity:
                        self._wait_for_room()
                    if backlog.is_sealed:
                        break
        except BaseException as error:
            if any(type(words) is str and "thread" in words.lower() for words in error.args):
                notes = vars(error).setdefault("__notes__", [])
                notes += {_ON_A_THREAD} - set(notes)  # Once, however long the chain.
            source.end(error)
        else:
            source.end()

    def _wait_for_room(self) -> None:
        if self._takes_turns and self._source.is_full():
            self._wants_turn = True
            if self._in_turn.locked():
                self._in_turn.release()
            self._waker.wait(_QUICK_SECONDS)
            self._wants_turn = False
        while self._source.must_wait():
            self._waker.wait()


def _read_here(source: Source, items: Iterator[Any], all_at_hand: bool) -> bool:
    """True if more could be read at once."""
    backlog = source.flow.backlog
    while not (backlog.is_sealed or source.is_full()):
        try:
            source.admit(next(items))
        except StopIteration:
            source.end()
        except Exception as error:
            source.end(error)
        else:
            if not all_at_hand:
                return not source.is_full()
    return False


def run(
    new_flow: Callable[[], Flow], iterables: Sequence[Any], live: bool, yields_errors: bool
) -> Generator[Any, None, None]:
    """Unless `live`, the one iterable is read on the consumer's thread."""
    flow, readers = new_flow(), []
    unfinished: set[Source] = set()
    read: Callable[[], bool]
    try:
        if live:
            readers = [Reader(flow, each, unfinished, len(iterables) == 1) for each in iterables]
            read = readers[0].give_turn
        else:
            at_hand = type(iterables[0]) in (list, tuple)
            read = partial(_read_here, Source(flow, unfinished, int, False), iter(iterables[0]), at_hand)
        del iterables
        for reader in readers:
            start_thread(reader)
        with closing(flow.outcomes(read)) as outcomes:
            for work in outcomes:
                outcome, work.outcome = work.outcome, None
                if not isinstance(outcome, Exception) or is_shown(work, outcome, yields_errors):
                    yield outcome
                if work.riders:
                    yield from work.later_results
                work.room.give_back(work.weight)
        if flow.error and not flow.is_stopped:
            raise flow.error
    except BaseException:
        flow.stop()
        raise
    finally:
        flow.close()
        outcome = flow.error = None  # The traceback of either holds this frame.
        _part_from(readers)


def is_shown(work: Work, error: Exception, yields_errors: bool) -> bool:
    """Whether to yield the error. Raises it if the stream is to end with it."""
    if isinstance(error, DroppedError) and work.form is not None:
        return False
    if not yields_errors:
        try:
            raise error
        finally:
            del error
    return True


def _part_from(threads: list[Reader]) -> None:
    end = monotonic() + _PARTING_SECONDS
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(max(end - monotonic(), 0))


def through(via: Via, iterable: Iterable[Any]) -> Iterator[Any]:
    for given in iterable:
        yield from items_from(via, given)
        del given


def items_from(via: Via, given: Any) -> Iterator[Any]:
    """What `via` makes of an earlier stage's outcome. An error passes it by; its own becomes an item's."""
    if isinstance(given, Exception):
        yield given
        return
    parent = Work(0, None)
    inherit(parent, given)

    def child(made: Any) -> Item:
        own = made if isinstance(made, Item) else Item(made)
        context = parent.context if own.context is None else own.context
        source = parent.source if own.source is None else own.source
        item = Item(own.inputs, context, source=source, key=own.key, last=own.last)
        item._born = parent.born
        return item

    try:
        made = via(given)
        yield from map(child, [made] if isinstance(made, Mapping | Item) else () if made is None else made)
    except Exception as error:
        yield child(error)
