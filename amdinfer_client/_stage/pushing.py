"""A stage's `submit`: a flow of its own, run by a thread that completes the futures."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import count

from amdinfer_client import _errors as errors
from amdinfer_client._routing import Result
from amdinfer_client._stage.errors import StageClosedError
from amdinfer_client._stage.flow import Flow
from amdinfer_client._stage.intake import Intake, line_of, settle
from amdinfer_client._stage.items import Item, Work
from shm.interruptible import Condition, start_thread


class Pusher:
    def __init__(self, intake: Intake) -> None:
        self.flow = Flow(intake, ordered=False, on_drop=self._complete, in_chain=False)
        self._numbers = count()
        self._held: dict[Hashable, int] = {}
        """The weight of each line's items that have no outcome yet."""
        self._counted: set[Work] = set()
        self._changed = Condition()
        self.flow.on_halt.append(self._wake_all)
        self._thread = threading.Thread(target=self._drive, name="inference-stage", daemon=True)
        start_thread(self._thread)

    def submit(self, item: Item) -> Future[Result]:
        flow, intake = self.flow, self.flow.intake
        line = line_of(item.key, item.source, threading.get_ident())
        # A future's callback may submit too, and its thread is the one that makes room.
        if self._held.get(line, 0) >= intake.capacity and threading.current_thread() is not self._thread:
            self._wait_for_room(line)
        work = intake.open(item, next(self._numbers), line)
        future: Future[Result] = Future()
        work.future = future
        try:
            if not intake.sheds:
                with self._changed:
                    self._held[line] = self._held.get(line, 0) + work.weight
                    self._counted.add(work)
            if not flow.admit(work):
                raise StageClosedError("the stage is closed")
        except BaseException:
            self._let_go(work)
            raise
        return future

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wait_for_room(self, line: Hashable) -> None:
        intake, backlog = self.flow.intake, self.flow.backlog

        def has_room() -> bool:
            return backlog.is_sealed or self._held.get(line, 0) < intake.capacity

        with self._changed:
            if not self._changed.wait_for(has_room, intake.sender.timeout):
                raise errors.TimeoutError(
                    f"the stage had no room for {intake.sender.timeout} s; "
                    "raise max_in_flight, or let it drop items with overload or max_age"
                )

    def _wake_all(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _drive(self) -> None:
        flow, failure = self.flow, None
        try:
            with closing(flow.outcomes()) as outcomes:
                for work in outcomes:
                    self._make_room(work)
                    self._complete(work)
                    del work
        except Exception as error:
            failure = partial(StageClosedError, f"the stage has stopped after an error: {error!r}")
            flow.stop()
        for work in flow.close():
            if failure and isinstance(work.outcome, StageClosedError):
                settle(work, failure())
            self._let_go(work)
            self._complete(work)

    def _make_room(self, work: Work) -> None:
        if self.flow.intake.sheds:
            work.room.give_back(work.weight)
        else:
            self._let_go(work)

    def _let_go(self, work: Work) -> None:
        """Harmless to repeat, since an interrupted `submit` cannot tell whether its item got in."""
        with self._changed:
            if work in self._counted:
                self._counted.remove(work)
                if left := self._held.pop(work.line) - work.weight:
                    self._held[work.line] = left
                self._changed.notify_all()

    @staticmethod
    def _complete(work: Work) -> None:
        future = work.future
        if future is None or not (future.running() or future.set_running_or_notify_cancel()):
            return
        if isinstance(work.outcome, Exception):
            future.set_exception(work.outcome)
        else:
            future.set_result(work.outcome)
