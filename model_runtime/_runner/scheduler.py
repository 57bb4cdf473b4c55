"""The queue of one replica, and the thread that serves it."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections import deque

from model_runtime._core.arrays import Array
from model_runtime._core.contract import Feeds, Targets
from model_runtime._core.durations import seconds
from model_runtime._errors import StateError
from model_runtime._runner.batching import Batching, Piece, Request, Run
from model_runtime._runner.config import ModelRunnerConfig
from model_runtime._runner.futures import Outcome

_LINGER_SHARE, _LONGEST_LINGER, _SHORTEST_USEFUL_WAIT = 0.1, 2e-3, 1e-4


class Scheduler:
    """Runs requests oldest first, merging them if there is a batch axis. Its thread starts on first use."""

    def __init__(self, run: Run, batching: Batching | None, config: ModelRunnerConfig) -> None:
        self._run, self._batching = run, batching
        self._batch_rows = batching.size if batching else 1
        self._capacity = config.ring_buffer_size_multiplier * self._batch_rows
        self._fill_time = _fill_time(config, batching)
        self._flush_on_wait = config.flush_on_waiting_outputs
        lock = threading.RLock()  # Re-entrant, as the garbage collector may call `stop` anywhere.
        self._has_work, self._has_room = threading.Condition(lock), threading.Condition(lock)
        self._queue: deque[Request] = deque()
        self._queued_rows = 0
        self._hurry_until = -1.0
        self._expected_rows, self._linger_until = 0, 0.0
        self._stopping = False
        self._thread: threading.Thread | None = None

    def submit(self, feeds: Feeds, targets: Targets) -> Outcome:
        """Queue a request, waiting while the queue is full."""
        request = Request(feeds, targets, Outcome(self._hurry if self._flush_on_wait else None))
        if self._batching:
            self._batching.measure(request)
        with self._has_room:
            while self._queued_rows >= self._capacity and not self._stopping:
                self._has_room.wait()
            if self._stopping:
                raise StateError("this ModelRunner is closed")
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="model_runtime", daemon=True)
                self._thread.start()
                _running.add(self)
            request.arrived = time.monotonic()
            self._queue.append(request)
            self._queued_rows += request.rows
            self._has_work.notify()
        return request.outcome

    def stop(self) -> None:
        """Refuse new requests. Those in the queue still run, without waiting for their batches to fill."""
        with self._has_work:
            self._stopping = True
            self._has_work.notify()
            self._has_room.notify_all()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _hurry(self, outcome: Outcome) -> None:
        with self._has_work:
            for request in self._queue:
                if request.outcome is outcome:
                    self._hurry_until = max(self._hurry_until, request.arrived)
                    self._has_work.notify()

    def _serve(self) -> None:
        while pieces := self._next_batch():
            self._run_batch(pieces)
            del pieces  # An idle thread must hold none of the callers' memory.

    def _run_and_expect_more(self, feeds: Feeds, targets: Targets) -> dict[str, Array]:
        """Run a batch, and note that its callers are likely to be back soon.

        Otherwise the first to return starts a batch alone, and the callers stay in two small groups.
        """
        start = time.monotonic()
        results = self._run(feeds, targets)
        end = time.monotonic()
        linger = min((end - start) * _LINGER_SHARE, _LONGEST_LINGER)
        self._linger_until = end + linger if linger >= _SHORTEST_USEFUL_WAIT else 0.0
        self._expected_rows += self._queued_rows
        return results

    def _run_batch(self, pieces: list[Piece]) -> None:
        run = self._run_and_expect_more if self._batching else self._run
        self._expected_rows = sum(piece.rows for piece in pieces)
        request = pieces[0].request
        fits_as_it_is = len(pieces) == 1 and self._batching and self._batching.is_whole_batch(pieces[0])
        if self._batching and request.merge_key is not None and not fits_as_it_is:
            self._batching.run(pieces, run)
            return
        try:
            request.outcome.succeed(run(request.feeds, request.targets))
        except Exception as error:
            request.outcome.fail(error)

    def _next_batch(self) -> list[Piece]:
        """Wait for a batch that is full or overdue. An empty one means the end."""
        with self._has_work:
            while True:
                self._drop_failed()
                if not self._queue:
                    if self._stopping:
                        return []
                    self._has_work.wait()
                    continue
                pieces, full = self._plan()
                arrived = self._queue[0].arrived
                due = arrived + self._fill_time
                if self._queued_rows < self._expected_rows:
                    due = max(due, self._linger_until)
                left = due - time.monotonic()
                cannot_grow = self._stopping or self._queued_rows >= self._capacity
                if full or cannot_grow or left <= 0 or arrived <= self._hurry_until:
                    self._take(pieces)
                    return pieces
                self._has_work.wait(left)

    def _plan(self) -> tuple[list[Piece], bool]:
        """The oldest request with those that can join it, and whether waiting could add nothing."""
        head = self._queue[0]
        if self._batching is None or head.merge_key is None or head.rows == 0:
            return [Piece(head, 0, head.rows)], True
        pieces: list[Piece] = []
        room = self._batch_rows
        for request in self._queue:
            if request.merge_key != head.merge_key:
                continue
            rows = request.rows - request.rows_taken
            if rows > room and not self._batching.fixed:
                return pieces, True
            rows = min(rows, room)
            pieces.append(Piece(request, request.rows_taken, request.rows_taken + rows))
            room -= rows
            if room == 0:
                break
        return pieces, room == 0

    def _take(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            piece.request.rows_taken = piece.stop
            self._queued_rows -= piece.rows
            if piece.stop == piece.request.rows:
                self._queue.remove(piece.request)
        self._has_room.notify_all()

    def _drop_failed(self) -> None:
        """Discard the rest of a split request whose earlier rows failed."""
        for request in [request for request in self._queue if request.rows_taken and request.outcome.done()]:
            self._take([Piece(request, request.rows_taken, request.rows)])


def _fill_time(config: ModelRunnerConfig, batching: Batching | None) -> float:
    """How long a partial batch waits. One that needs no padding waits only if the caller asked for that."""
    limit = seconds("timeout_ns", config.timeout_ns)
    if config.is_batch_size_timeout_enabled:
        return min(limit, seconds("batch_size_timeout_ns", config.batch_size_timeout_ns))
    return limit if batching and batching.fixed else 0.0


_running: weakref.WeakSet[Scheduler] = weakref.WeakSet()


@atexit.register
def _finish_all() -> None:
    """A thread that is inside ONNX Runtime when the interpreter ends aborts the process."""
    for scheduler in list(_running):
        scheduler.stop()
        scheduler.join()
