"""The threads on which a client overlaps its blocking calls."""

from __future__ import annotations

import queue
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from shm import forks
from shm.interruptible import start_thread

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Threads:
    """A pool that starts when first used, and again after `close` or a fork.

    Unlike the standard one's, its threads are daemons: a call that hangs must not outlast Ctrl-C.
    """

    def __init__(self, size: int, name: str = "amdinfer-client") -> None:
        self._size = size
        self._name = name
        self.reset_in_child()
        forks.watch(self)

    def reset_in_child(self) -> None:
        self._lock = threading.Lock()
        self._forget_threads()

    def submit(self, call: Callable[..., Answer], *args: Any, **kwargs: Any) -> Future[Answer]:
        future: Future[Answer] = Future()
        self._queue(partial(_complete, future, partial(call, *args, **kwargs)))
        return future

    def map(self, call: Callable[[Item], Answer], items: Iterable[Item], in_flight: int) -> list[Answer]:
        """The answers in order, or the first error in order; what has not begun by then never does."""
        answers, is_over = [], False
        pending: deque[queue.SimpleQueue[Any]] = deque()  # An interrupt could leave a future locked.

        def answer(item: Item, outcome: queue.SimpleQueue[Any]) -> None:
            if not is_over:
                try:
                    outcome.put((call(item), None))
                except BaseException as error:
                    outcome.put((None, error))
                    del outcome  # The error's traceback holds this frame.

        try:
            for item in items:
                if len(pending) == in_flight:
                    answers.append(_taken(pending.popleft()))
                pending.append(queue.SimpleQueue())
                self._queue(partial(answer, item, pending[-1]))
            while pending:
                answers.append(_taken(pending.popleft()))
        finally:
            is_over = True
        return answers

    async def run(self, call: Callable[..., Answer], *args: Any, **kwargs: Any) -> Answer:
        import asyncio

        return await asyncio.wrap_future(self.submit(call, *args, **kwargs))

    def close(self) -> None:
        """What has been submitted still runs."""
        with self._lock:
            self._tasks.put(None)
            self._forget_threads()

    def _queue(self, task: partial[None]) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop()
            elif self._count < self._size:
                shared = self._tasks, self._idle, weakref.ref(self, self._tasks.put)
                start_thread(threading.Thread(target=_serve, args=shared, name=self._name, daemon=True))
                self._count += 1
            self._tasks.put(task)

    def _forget_threads(self) -> None:
        self._count = 0
        self._idle: deque[None] = deque(maxlen=self._size)
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()


def _serve(tasks: queue.SimpleQueue[Any], idle: deque[None], pool: weakref.ref[Threads]) -> None:
    """Ends when the pool is closed, or when `pool` reports its death on the queue."""
    while type(task := tasks.get()) is partial:
        task()
        del task
        idle.append(None)
    tasks.put(None)  # For the next thread.


def _taken(outcome: queue.SimpleQueue[Any]) -> Any:
    answer, error = outcome.get()
    if error is not None:
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.
    return answer


def _complete(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback holds this frame.


async def iterate(start: Callable[[], Generator[Item, None, None]]) -> AsyncGenerator[Item, None]:
    """Drive a blocking generator from a thread of its own, so that slow streams cannot fill a pool."""
    thread = Threads(1)
    generator = None
    try:
        generator = await thread.run(start)
        while (item := await thread.run(next, generator, None)) is not None:
            yield item
    finally:
        if generator is not None:
            thread.submit(generator.close)
        thread.close()
