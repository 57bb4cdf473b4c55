"""One stream through a stage: takes items from the backlog while the model has room, and gives outcomes."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Generator
from contextvars import ContextVar
from math import inf
from time import monotonic
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._routing import Result
from amdinfer_client._routing.result import LANE
from amdinfer_client._stage.backlog import EXPIRED, Backlog
from amdinfer_client._stage.batches import dismount
from amdinfer_client._stage.errors import DroppedError, StageClosedError
from amdinfer_client._stage.intake import MAX_IN_FLIGHT, Intake, settle
from amdinfer_client._stage.items import Job, Room, Work
from amdinfer_client._stage.pipeline import Pipeline
from amdinfer_client._stage.waker import Waker

_LOOK_SECONDS = 0.0005
"""How often to look for answers while a source on the same thread has more to give."""
_NO_ITEMS_FAULT = (errors.ConnectionError, errors.TimeoutError, errors.ModelNotFoundError)

reading_for: ContextVar[Flow | None] = ContextVar("reading_for", default=None)
"""The flow whose source is being read. A flow that starts there is an earlier stage of its chain."""


class Flow:
    """One thread runs `outcomes`. Any thread may `admit`, `finish` or `stop`.

    Whoever takes an outcome gives its room back afterwards.
    """

    def __init__(
        self,
        intake: Intake,
        ordered: bool,
        on_drop: Callable[[Work], object] | None = None,
        in_chain: bool = True,
    ) -> None:
        self.intake = intake
        self.error: BaseException | None = None
        """A source's own, to be raised after the outcomes of the items before it."""
        self.on_halt: list[Callable[[], object]] = []
        self.is_stopped = False
        self._ordered = ordered
        self._on_drop = on_drop
        self._waker = Waker()
        self.backlog = Backlog(intake.keeps_latest, intake.max_age, self._drop, self._waker.wake)
        self._room = Room(self._waker.wake)
        """Where no source waits for room, this bounds the outcomes that wait for the consumer."""
        self._jobs: deque[Job] = deque()
        self._in_flight = 0
        self._latencies: list[float] = []
        self._running: set[Work] = set()
        self._out: deque[Work] = deque()
        self._earlier: set[Flow] = set()
        self._later = reading_for.get() if in_chain else None
        if self._later:
            self._later._earlier.add(self)

    @property
    def depth(self) -> int:
        return len(self.backlog) + sum(1 + len(work.riders) for work in list(self._running))

    def admit(self, work: Work) -> bool:
        """False if the flow takes no more."""
        if self.backlog.add(work):
            return True
        settle(work, StageClosedError("the stage is closed"))
        return False

    def seal(self) -> None:
        """No more items will come."""
        self.backlog.is_sealed = True
        self._waker.wake()

    def finish(self, error: BaseException | None = None) -> None:
        """Take no more items, here or in the earlier stages of the chain. Those taken get their outcomes."""
        self.error = self.error or error
        self.seal()
        for halt in self.on_halt:
            halt()
        for flow in list(self._earlier):
            flow.stop()

    def stop(self) -> None:
        self.is_stopped = True
        self.finish()

    def outcomes(self, read: Callable[[], bool] | None = None) -> Generator[Work, None, None]:
        """`read` gives a lone source its turn before each wait, and says if it has more to give at once."""
        backlog, out, latencies = self.backlog, self._out, self._latencies
        pipeline = Pipeline(self.intake.sender, self.intake.max_in_flight or MAX_IN_FLIGHT, self._waker)
        answers, looked = pipeline.answers, 0.0
        try:
            while not self.is_stopped:
                has_more = read is not None and read()
                was_sealed = backlog.is_sealed
                due, wanted = self._dispatch(pipeline)
                if not (out and out[0].outcome is not None):
                    if was_sealed and not (backlog.weight or self._running):
                        break
                    if has_more:
                        if (now := monotonic()) > looked + _LOOK_SECONDS:
                            looked = now
                            pipeline.wait(0)
                    elif backlog.wake_at(wanted) and not answers:
                        pipeline.wait(due)
                        backlog.wanted = inf
                while answers:
                    self._take_answer(*answers.popleft())
                if latencies:
                    self.intake.meter.complete(latencies)
                    latencies.clear()
                wanted = 1
                while out and out[0].outcome is not None and not self.is_stopped:
                    # The model works on while a slow consumer does.
                    if backlog.weight >= wanted or self._jobs:
                        _, wanted = self._dispatch(pipeline)
                    yield out.popleft()
        finally:
            pipeline.close()

    def close(self) -> list[Work]:
        """Call it when `outcomes` has ended. Returns the items whose outcome nobody has taken."""
        left = [*{*self._running, *self._out}, *self.backlog.clear()]
        for work in left:
            if work.outcome is None:
                settle(work, StageClosedError("the stage was closed before the item's answer came"))
            else:
                settle(work, work.outcome)
        self._running, self.on_halt = set(), []
        self._out.clear()
        self._jobs.clear()
        self._waker.close()
        if self._later:
            self._later._earlier.discard(self)
        return left

    def _dispatch(self, pipeline: Pipeline) -> tuple[float, float]:
        """Send what may be sent. Returns the time, and the weight in the backlog, at which more may."""
        intake, backlog, jobs = self.intake, self.backlog, self._jobs
        window, delay = intake.window, intake.max_delay
        due = wanted = inf
        while self._in_flight < window:
            if jobs:
                self._in_flight += 1
                pipeline.submit(jobs.popleft())
            elif intake.sheds and self._room.must_wait(2 * intake.capacity):
                break
            elif not backlog.weight:
                wanted = 1
                break
            elif delay is None:
                self._start(backlog.take(window - self._in_flight))
            elif (
                backlog.weight >= (full := intake.request_weight)
                or backlog.is_sealed
                or (at := backlog.oldest() + delay) <= monotonic()
            ):
                self._start(backlog.take(full))
            else:
                due, wanted = at, full
                break
        pipeline.flush()
        return due, wanted

    def _start(self, works: list[Work]) -> None:
        intake = self.intake
        kinds: dict[Any, list[Work]] = {}
        for work in works:
            if intake.sheds:
                work.room = self._room
                self._room.taken += work.weight
            if work.future and not work.future.set_running_or_notify_cancel():
                work.future, work.outcome = None, StageClosedError("the item was cancelled")
            if work.outcome is not None:
                settle(work, work.outcome)
                if not self._ordered:
                    self._out.append(work)
                continue
            self._running.add(work)
            if work.form.kind and not work.sequence:
                kinds.setdefault(work.form.kind, []).append(work)
            elif work.form.is_request and intake.max_age is None:
                self._jobs.append(work)
            else:
                self._queue(intake.batcher.alone(work))
        if self._ordered:
            self._out += works
        for kind in kinds:
            self._gather(kinds[kind])

    def _gather(self, works: list[Work]) -> None:
        try:
            self._queue(self.intake.batcher.together(works))
        except MemoryError as error:
            self._fail(self._dismounted(works), error)

    def _queue(self, jobs: list[Job]) -> None:
        if (max_age := self.intake.max_age) is not None:
            for job in jobs[:1]:  # An item that has begun runs to its end.
                job.expires = min(work.born for work in job.items()) + max_age
        self._jobs.extend(jobs)

    def _take_answer(self, job: Job, answer: Any) -> None:
        self._in_flight -= 1
        batcher = self.intake.batcher
        if type(answer) is Result and (answer.reason or answer.transport != LANE):
            self.intake.count_copies(job, answer)
        if type(job) is Work and type(answer) is Result and not batcher.renames_outputs:  # The usual case.
            self._latencies.append(monotonic() - job.since)
            settle(job, answer)
            self._running.remove(job)
            if not self._ordered:
                self._out.append(job)
            return
        works = job.items()
        if works[0] not in self._running:  # Another of its parts has failed.
            return
        if type(answer) is not Result:
            works = self._dismounted(works)
            if len(works) == 1 or isinstance(answer, _NO_ITEMS_FAULT):
                self._fail(works, answer)
            else:  # Halving finds the bad ones in a few requests.
                self._gather(works[: len(works) // 2])
                self._gather(works[len(works) // 2 :])
            return
        try:
            if len(works) > 1 or works[0].riders:
                results = batcher.shares(works, answer)
            elif job.part is None:
                results = [batcher.own_result(works[0], answer)]
            else:
                works[0].parts[job.part] = answer
                works[0].unanswered -= 1
                if works[0].unanswered:
                    return
                results, works[0].parts = [batcher.joined_result(works[0].parts)], []
        except Exception as error:
            self._fail(self._dismounted(works), error)
            return
        now, latencies = monotonic(), self._latencies
        for position, work in enumerate(works):
            latencies.append(now - work.since)
            if work.riders:
                latencies += [now - rider[2] for rider in work.riders]
            settle(work, results[position])
        self._ended(works)

    def _dismounted(self, works: list[Work]) -> list[Work]:
        every: list[Work] = []
        for work in works:
            riders = dismount(work) if work.riders else []
            every += work, *riders
            self._running.update(riders)
            if riders and self._ordered:
                for position, rider in enumerate(riders, self._out.index(work) + 1):
                    self._out.insert(position, rider)
        return every

    def _fail(self, works: list[Work], error: Exception) -> None:
        if isinstance(error, errors.RuntimeError):
            link: BaseException | None = error
            while link:  # The frames would keep the item's memory.
                link.__traceback__, link = None, link.__cause__ or link.__context__
        if works[0].unanswered:
            self._jobs = deque(job for job in self._jobs if job.works != works)
        if isinstance(error, DroppedError):
            self.intake.report_drop(works[0], EXPIRED)
        else:
            self.intake.meter.count(failed=len(works))
            for work in works:
                settle(work, error if len(works) == 1 else copy.copy(error))
        self._ended(works)

    def _ended(self, works: list[Work]) -> None:
        self._running.difference_update(works)
        if not self._ordered:
            self._out.extend(works)

    def _drop(self, work: Work, cause: str) -> None:
        self.intake.report_drop(work, cause)
        if self._on_drop:
            self._on_drop(work)
