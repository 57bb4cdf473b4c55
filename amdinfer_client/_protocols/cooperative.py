"""Runs a blocking call on an asyncio loop, with no thread of its own.

The call runs in a greenlet, and wherever it would block it hands the loop a future instead. So choosing,
resending and parsing exist once, for blocking and asynchronous callers alike.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from amdinfer_client import _errors as errors
from amdinfer_client._limits import Deadline
from amdinfer_client._threads import Threads

Answer = TypeVar("Answer")


class _Gate:
    def __init__(self, width: int) -> None:
        self.free = self.width = width
        self.line: deque[asyncio.Future[None]] = deque()

    def leave(self) -> None:
        while self.line:
            if not (turn := self.line.popleft()).done():
                turn.set_result(None)
                return
        self.free += 1


_gates: dict[tuple[asyncio.AbstractEventLoop, Hashable], _Gate] = {}
"""Those that are in use."""


class Waiter:
    """How one call waits. Past its deadline every wait raises TimeoutError."""

    def __init__(self, deadline: Deadline, threads: Threads) -> None:
        self._deadline = deadline
        self._threads = threads
        self._loop = asyncio.get_running_loop()

    async def run(self, call: Callable[..., Answer], *args: Any) -> Answer:
        """A cancellation is raised inside the call, where it waits."""
        runner = greenlet(call)
        runner.gr_context = getcurrent().gr_context
        outcome = runner.switch(*args)
        while not runner.dead:
            try:
                value = await outcome
            except BaseException as error:
                outcome = None  # It holds the error, whose traceback holds this frame.
                outcome = runner.throw(type(error), error, error.__traceback__)
            else:
                outcome = runner.switch(value)
        return outcome

    def in_turn(self, name: Hashable, width: int, call: Callable[..., Answer], *args: Any) -> Answer:
        """Make the call once fewer than `width` of this name are under way on this loop."""
        key = self._loop, name
        gate = _gates.get(key) or _gates.setdefault(key, _Gate(width))
        turn = None
        try:
            if gate.free:
                gate.free -= 1
            else:
                gate.line.append(turn := self._loop.create_future())
                self._wait(turn)
            return call(*args)
        finally:
            if turn is None or not (turn.cancel() or turn.cancelled() or turn.exception()):
                gate.leave()
                if gate.free == gate.width:
                    del _gates[key]

    def on_thread(self, call: Callable[..., Answer], *args: Any) -> Answer:
        """For the rare steps that have no other way to wait, on a few threads that all calls share."""
        return self._wait(asyncio.wrap_future(self._threads.submit(call, *args)))

    def until_ready(self, fd: int, to_write: bool = False) -> None:
        loop, ready = self._loop, self._loop.create_future()
        (loop.add_writer if to_write else loop.add_reader)(fd, _settle, ready)
        try:
            self._wait(ready)
        finally:
            (loop.remove_writer if to_write else loop.remove_reader)(fd)

    def until_done(self, call: Any) -> Any:
        """The result of one of gRPC's futures. It is cancelled if this wait is."""
        done = self._loop.create_future()

        def tell(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(_settle, done)

        call.add_done_callback(tell)
        try:
            self._wait(done)
        except BaseException:
            call.cancel()
            raise
        return call.result()

    def socket(self, connection: socket.socket) -> Any:
        """What `Exchange` uses of a socket."""
        connection.setblocking(False)
        return _Socket(connection, self)

    def _wait(self, future: asyncio.Future[Any]) -> Any:
        timer = None
        try:
            if (seconds := self._deadline.left()) is not None:
                timer = self._loop.call_later(seconds, _expire, future, self._deadline.timeout)
            return getcurrent().parent.switch(future)
        finally:
            future.cancel()
            del future  # It holds the error, whose traceback holds this frame.
            if timer:
                timer.cancel()


class _Socket:
    def __init__(self, connection: socket.socket, waiter: Waiter) -> None:
        self._connection = connection
        self._waiter = waiter

    def send(self, data: Any) -> int:
        return self._try(self._connection.send, data, True)

    def recv(self, size: int) -> bytes:
        return self._try(self._connection.recv, size, False)

    def recv_into(self, target: memoryview) -> int:
        return self._try(self._connection.recv_into, target, False)

    def _try(self, operation: Callable[[Any], Answer], argument: Any, to_write: bool) -> Answer:
        while True:
            try:
                return operation(argument)
            except BlockingIOError:
                needs_write = to_write
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                needs_write = isinstance(error, ssl.SSLWantWriteError)
            self._waiter.until_ready(self._connection.fileno(), needs_write)


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _expire(future: asyncio.Future[Any], timeout: float | None) -> None:
    if not future.done():
        future.set_exception(errors.TimeoutError(f"no answer within {timeout} s; pass a longer timeout"))
