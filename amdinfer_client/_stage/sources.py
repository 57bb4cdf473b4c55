"""Reads iterables into a flow, and gives its outcomes as a generator."""

from __future__ import annotations

import contextvars
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from amdinfer_client._stage.errors import DroppedError
from amdinfer_client._stage.flow import Flow, reading_for
from amdinfer_client._stage.intake import inherit
from amdinfer_client._stage.items import Item, Room, Work
from shm.limits import INLINE_BYTES

Via = Callable[[Any], Any]
_ndarray = np.ndarray
_PARTING_SECONDS = 0.5
"""How long a closing stream waits for a producer that is in the middle of an item."""


class Source:
    """One iterable's place in a flow. `unfinished` is shared by all the sources of that flow."""

    def __init__(self, flow: Flow, unfinished: set[Source], wake: Callable[[], object]) -> None:
        self.flow = flow
        self.room = Room(wake)
        self._unfinished = unfinished
        self._count = 0
        self._capacity = flow.intake.capacity
        self._carrier: Work | None = None
        self._carried: list[tuple[str, np.dtype, tuple[int, ...]]] = []
        """The inputs that an item needs to ride with the carrier."""
        unfinished.add(self)
        flow.on_halt.append(wake)

    def must_wait(self) -> bool:
        room, flow = self.room, self.flow
        if room.taken - room.returned < self._capacity or flow.backlog.is_sealed:
            return False
        self._capacity = flow.intake.capacity  # It grows once the model's batch size is known.
        return room.must_wait(self._capacity)

    def admit(self, given: Any, changes_thread: bool = True) -> None:
        if self._carrier and self._ride(self._carrier, given):
            return
        intake = self.flow.intake
        work = intake.open(given, self._count, self, changes_thread)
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
        self._carrier = None
        if type(inputs) is dict and work.outcome is None and work.form.kind and not work.sequence:
            arrays = work.arrays.values()
            if all(
                type(a) is _ndarray and a.nbytes <= INLINE_BYTES and not a.dtype.hasobject for a in arrays
            ):
                self._carrier, work.riders, work.takes_riders = work, [], True
                self._carried = [(name, a.dtype, a.shape) for name, a in zip(inputs, arrays, strict=True)]

    def _ride(self, carrier: Work, given: Any) -> bool:
        """The short way for a small item that is like the one before. False if it must take the long one."""
        now = monotonic()
        if type(given) is Item and given.key is None and not given.last:
            rider: tuple[Any, ...] = given.context, given.source, now, given._born or now
            given = given.inputs
        else:
            rider = None, None, now, now
        if type(given) is not dict or len(given) != len(self._carried):
            return False
        for name, dtype, shape in self._carried:
            array = given.get(name)
            if type(array) is not _ndarray or array.dtype is not dtype or array.shape != shape:
                return False
            rider += (array.tobytes(),)
        rows, flow = carrier.form.rows, self.flow
        if carrier.weight + rows > flow.intake.batcher.limit or not flow.backlog.add_rider(
            carrier, rider, rows
        ):
            return False
        self._count += 1
        self.room.taken += rows
        return True


def readers(
    flow: Flow, iterables: Iterable[Iterable[Any]], unfinished: set[Source]
) -> list[threading.Thread]:
    """A thread for each, yet to be started. They are daemons, so a quiet source cannot keep the process."""
    threads = []
    for iterable in iterables:
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        work = _read, Source(flow, unfinished, partial(woken.put, None)), iterable, woken
        run = contextvars.copy_context().run
        threads.append(threading.Thread(target=run, args=work, name="inference-source", daemon=True))
    return threads


def _read(source: Source, iterable: Iterable[Any], woken: queue.SimpleQueue[None]) -> None:
    backlog, must_wait, admit = source.flow.backlog, source.must_wait, source.admit
    reading_for.set(source.flow)
    try:
        for given in iterable:
            admit(given)
            del given  # A quiet source must not keep its last frame.
            while must_wait():
                woken.get()
            if backlog.is_sealed:
                break
    except BaseException as error:
        source.end(error)
    else:
        source.end()


def _read_here(source: Source, items: Iterator[Any], all_at_hand: bool) -> bool:
    """True if more could be read at once."""
    backlog = source.flow.backlog
    while not (backlog.is_sealed or source.must_wait()):
        try:
            source.admit(next(items), changes_thread=False)
        except StopIteration:
            source.end()
        except Exception as error:
            source.end(error)
        else:
            if not all_at_hand:
                return not source.must_wait()
    return False


def run(
    new_flow: Callable[[], Flow], iterables: Sequence[Any], live: bool, yields_errors: bool
) -> Generator[Any, None, None]:
    """Unless `live`, the one iterable is read on the consumer's thread."""
    flow, threads, read = new_flow(), [], None
    try:
        if live:
            threads = readers(flow, iterables, set())
        else:
            at_hand = type(iterables[0]) in (list, tuple)
            read = partial(_read_here, Source(flow, set(), int), iter(iterables[0]), at_hand)
        del iterables
        for thread in threads:
            thread.start()
        outcomes = flow.outcomes(read)
        try:
            for work in outcomes:
                outcome, work.outcome = work.outcome, None
                if not isinstance(outcome, Exception) or is_shown(work, outcome, yields_errors):
                    yield outcome
                yield from work.later_results
                work.room.give_back(work.weight)
        finally:
            outcomes.close()
        if flow.error and not flow.is_stopped:
            raise flow.error
    except BaseException:
        flow.stop()
        raise
    finally:
        flow.close()
        outcome = flow.error = None  # The traceback of either holds this frame.
        part_from(threads)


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


def part_from(threads: list[threading.Thread]) -> None:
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
    parent = Work()
    parent.born = monotonic()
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
