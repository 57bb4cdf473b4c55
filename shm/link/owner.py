"""The thread that lets workers attach this process's memory, and takes their calls for lanes."""

from __future__ import annotations

import contextlib
import hmac
import itertools
import logging
import os
import queue
import secrets
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from shm.interruptible import start_thread
from shm.link import listener
from shm.link.tickets import Ledger
from shm.memory import exports, pool
from shm.protocol import handshake
from shm.protocol.handshake import HELLO, WANT, Kind, Notice, OwnerAddress

_HELLO_SECONDS = 10.0
_TICK_SECONDS = 2.0

chores: list[Callable[[], None]] = [pool.collect_all]
"""Run on the owner's thread every few seconds."""


@dataclass(eq=False)
class _Peer:
    connection: socket.socket
    greet_by: float | None
    """None once it has shown the token."""
    number: int
    received: bytes = b""
    attached: set[int] = field(default_factory=set)


class Owner:
    def __init__(self) -> None:
        self.address = OwnerAddress(secrets.token_bytes(16), secrets.token_bytes(16), os.geteuid())
        self.last_refusal = ""
        self._ledger: Ledger | None = None
        self._trusted = handshake.trusted_uids()
        self._listener = listener.listen(self.address.socket_name)
        self._woken, self._wake = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._woken, selectors.EVENT_READ, self._run_tasks)
        self._tasks: deque[Callable[[], object]] = deque()
        self._peers: set[_Peer] = set()
        self._awaited_lanes: dict[int, queue.SimpleQueue[socket.socket]] = {}
        self._numbers = itertools.count(1)
        start_thread(threading.Thread(target=self._serve, name="shm-owner", daemon=True))
        exports.on_withdraw.append(lambda number: self._soon(partial(self._withdraw, number)))

    @contextlib.contextmanager
    def expect_lane(self) -> Iterator[tuple[int, queue.SimpleQueue[socket.socket]]]:
        """A number for a worker to call with, and the queue on which its socket will arrive."""
        number = next(self._numbers)
        arrival = self._awaited_lanes[number] = queue.SimpleQueue()
        try:
            yield number, arrival
        finally:
            del self._awaited_lanes[number]

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            with _starting:
                self._ledger = self._ledger or Ledger()
        return self._ledger

    def sweep(self) -> None:
        """Let go of what requests that were given up no longer need."""
        if self._ledger and self._ledger.is_holding:
            self._ledger.sweep({peer.number for peer in self._peers.copy()})

    def hold_until_hangup(self, connection: socket.socket, held: object) -> None:
        """Keep `held` alive until the worker closes `connection`, and throw away what it sends."""

        def drain(held: object = held) -> None:
            with contextlib.suppress(OSError):
                if connection.recv(1 << 16):
                    return
            self._selector.unregister(connection)
            connection.close()

        self._soon(partial(self._selector.register, connection, selectors.EVENT_READ, drain))

    def close_in_child(self) -> None:
        """A child that kept these open would hide its parent's death from the workers."""
        sockets = [key.fileobj for key in list(self._selector.get_map().values())]
        self._selector.close()
        for connection in (*sockets, self._wake):
            connection.close()  # type: ignore[union-attr]

    def _soon(self, task: Callable[[], object]) -> None:
        self._tasks.append(task)
        with contextlib.suppress(OSError):  # If it is full, the thread is awake.
            self._wake.send(b"!")

    def _run_tasks(self) -> None:
        self._woken.recv(4096)
        while self._tasks:
            _survive(self._tasks.popleft())

    def _serve(self) -> None:
        next_tick = 0.0
        while True:
            self._serve_ready()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                self._tick(now)

    def _serve_ready(self) -> None:
        # In a function of its own, so that no variable keeps a finished handler and its blocks alive.
        for key, _ in self._selector.select(_TICK_SECONDS):
            _survive(key.data)

    def _tick(self, now: float) -> None:
        for peer in [peer for peer in self._peers if peer.greet_by and peer.greet_by < now]:
            self._drop(peer)
        for chore in (self.sweep, *chores):
            _survive(chore)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            self.last_refusal = (
                f"this process cannot accept a connection: {handshake.explain_os_error(error)}"
            )
            time.sleep(0.05)  # Out of descriptors: the listener stays readable.
            return
        connection.setblocking(False)
        peer = _Peer(connection, time.monotonic() + _HELLO_SECONDS, next(self._numbers))
        self._peers.add(peer)
        self._selector.register(connection, selectors.EVENT_READ, partial(self._read, peer))
        if (uid := handshake.peer_uid(connection)) not in self._trusted:
            self._refuse(
                peer, f"the worker runs as user {uid}; add it to the caller's {handshake.UIDS_VARIABLE}"
            )

    def _read(self, peer: _Peer) -> None:
        if peer not in self._peers:
            return
        try:
            data = peer.connection.recv(HELLO.size - len(peer.received) if peer.greet_by else 4096)
        except OSError:
            data = b""
        peer.received += data
        if not data:
            self._drop(peer)
        elif peer.greet_by is None:
            whole = len(peer.received) - len(peer.received) % WANT.size
            wanted, peer.received = peer.received[:whole], peer.received[whole:]
            for (number,) in WANT.iter_unpack(wanted):
                self._offer(peer, number)
        elif len(peer.received) == HELLO.size:
            self._greet(peer)

    def _greet(self, peer: _Peer) -> None:
        token, lane = HELLO.unpack(peer.received)
        peer.greet_by, peer.received = None, b""
        if not hmac.compare_digest(token, self.address.token):
            self._refuse(peer, "the token is wrong")
            return
        self.last_refusal = ""
        if arrival := self._awaited_lanes.get(lane):
            self._peers.remove(peer)
            self._selector.unregister(peer.connection)
            arrival.put(peer.connection)
        elif lane:
            self._drop(peer)

    def _offer(self, peer: _Peer, number: int) -> None:
        if export := exports.table.get(number):
            peer.attached.add(number)
            try:
                notice = export.notice()
                if notice.kind == Kind.HOST:
                    notice = notice._replace(detail=WANT.pack(peer.number))
                self._tell(peer, notice)
            except Exception:
                self._tell(peer, Notice(Kind.GONE, number))  # Or the worker would wait for it.
                raise
        else:
            self._tell(peer, Notice(Kind.GONE, number))

    def _withdraw(self, number: int) -> None:
        for peer in [peer for peer in self._peers if number in peer.attached]:
            peer.attached.remove(number)
            self._tell(peer, Notice(Kind.GONE, number))

    def _tell(self, peer: _Peer, notice: Notice) -> None:
        try:
            notice.send(peer.connection)
        except OSError:  # It has died or stopped reading. Hanging up makes it let go of everything.
            self._drop(peer)

    def _refuse(self, peer: _Peer, reason: str) -> None:
        self.last_refusal = reason
        self._tell(peer, Notice(Kind.REFUSED, detail=reason.encode()))
        self._drop(peer)

    def _drop(self, peer: _Peer) -> None:
        if peer in self._peers:
            self._peers.remove(peer)
            self._selector.unregister(peer.connection)
            peer.connection.close()


def _survive(work: Callable[[], object]) -> None:
    """Every request by reference in this process depends on the owner's thread."""
    try:
        work()
    except Exception:
        logging.getLogger("shm").exception(
            "the thread that hands out shared memory met an error, and goes on"
        )


_current: Owner | None = None
_starting = threading.Lock()


def current() -> Owner:
    """This process's owner, started on first use. Raises Unreachable if it cannot listen."""
    global _current
    if _current is None:
        with _starting:
            if _current is None:
                _current = Owner()
    return _current


def sweep() -> None:
    if _current:
        _current.sweep()


def _reset_in_child() -> None:
    global _current, _starting
    if _current:
        _current.close_in_child()
    _current, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_reset_in_child)
