"""What all the streams of a stage share: its options, and how an item enters and leaves."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from amdinfer_client._routing import Result
from amdinfer_client._routing.result import LANE, REFERENCE
from amdinfer_client._stage.batches import Batcher
from amdinfer_client._stage.errors import DroppedError
from amdinfer_client._stage.items import Item, Job, Work
from amdinfer_client._stage.meter import Meter
from amdinfer_client._stage.sender import Sender
from amdinfer_client._stage.sequences import Sequences
from amdinfer_client._stage.slots import Slot
from shm.limits import INLINE_BYTES

USUAL_IN_FLIGHT, MAX_IN_FLIGHT = 8, 256
_OUTCOMES = Result, Exception
_NOTHING: dict[str, Any] = {}


@dataclass
class Intake:
    sender: Sender
    batcher: Batcher
    meter: Meter
    max_in_flight: int | None
    max_delay: float | None
    keeps_latest: bool
    max_age: float | None
    on_drop: Callable[[DroppedError], object] | None
    _sequences: Sequences = field(default_factory=Sequences)

    def __post_init__(self) -> None:
        self.sheds = self.keeps_latest or self.max_age is not None

    @property
    def window(self) -> int:
        """The most requests in flight. One that waits in the worker can no longer be dropped."""
        if self.max_in_flight or not self.sheds:
            return self.max_in_flight or USUAL_IN_FLIGHT
        return self.sender.known.instances if self.sender.known else 1

    @property
    def request_weight(self) -> int:
        return 1 if self.max_delay is None else self.batcher.limit or 1

    @property
    def capacity(self) -> int:
        """The weight that the stage takes from one source before it makes that wait."""
        return self.window * self.request_weight

    def open(self, given: Any, index: int, line: Hashable, changes_thread: bool = True) -> Work:
        """Never raises for a bad item: that becomes its outcome."""
        work, key = Work(index, line), None
        if type(given) is not dict:
            if isinstance(given, Item):
                work.context, work.source, work.born = given.context, given.source, given._born or work.born
                key, work.last, given = given.key, given.last, given.inputs
            if isinstance(given, _OUTCOMES):  # An earlier stage's.
                inherit(work, given)
                if isinstance(given, Exception):
                    work.outcome = given
                    return work
            elif type(given) is Slot:
                work.slot = given
        try:
            signature = self.sender.known or self.sender.signature()
            self.batcher.prepare(work, given, signature)
            if work.form.device is not None and changes_thread:
                from shm.cuda.memory import finish_queued_work

                finish_queued_work(work.form.device)  # The thread that sends has another current stream.
            if key is not None or work.last:
                work.sequence = self._sequences.of(key, work.last, signature)
            if self.sheds:
                work.line = line_of(key, work.source, line)
        except Exception as error:
            self.meter.count(failed=1)
            work.outcome = error
        return work

    def call(self, work: Work, check: Callable[[], object]) -> None:
        """Settle an item that is its own request, on this thread."""
        try:
            answer = self.sender.run(self.sender.request(work.inputs), check)
            self.count_copies(work, answer)
            settle(work, self.batcher.own_result(work, answer))
        except Exception as error:
            self.meter.count(failed=1)
            settle(work, error)
        else:
            self.meter.complete([monotonic() - work.since])

    def count_copies(self, job: Job, answer: Result) -> None:
        if answer.transport not in (LANE, REFERENCE):
            self.meter.count(copies=sum(array.nbytes > INLINE_BYTES for array in job.inputs.values()))
        elif "was copied" in answer.reason:
            self.meter.count(copies=1)

    def report_drop(self, work: Work, cause: str) -> None:
        self.meter.count(dropped=1)
        error = DroppedError(f"the item was dropped: {cause}")
        settle(work, error)
        if self.on_drop:
            try:
                self.on_drop(error)
            except Exception:
                logging.getLogger("amdinfer").exception(
                    "a stage's on_drop raised an error; the stage goes on"
                )


def line_of(key: Hashable, source: Hashable, otherwise: Hashable) -> Hashable:
    """A key's items share one line, which keeps them in order. Raises TypeError if it cannot be hashed."""
    line = ("key", key) if key is not None else ("source", source) if source is not None else otherwise
    hash(line)
    return line


def inherit(work: Work, outcome: Any) -> None:
    """What a stage's result or error passes on to the next stage."""
    if work.context is None:
        work.context = getattr(outcome, "context", None)
    if work.source is None:
        work.source = getattr(outcome, "source", None)
    work.born = getattr(outcome, "_born", work.born)


def settle(work: Work, outcome: Any) -> None:
    outcome.index = work.index
    outcome._born = work.born
    outcome.context = work.context
    outcome.source = work.source
    work.outcome = outcome
    work.inputs = _NOTHING
    if work.slot is not None:
        work.slot.release()
        work.slot = None
