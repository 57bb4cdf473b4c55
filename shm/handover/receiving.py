"""The side that gets an array. It maps the sender's region, and offers that to workers as its own."""

from __future__ import annotations

import mmap
import os
import socket
import threading
import weakref
from collections import deque
from time import monotonic
from typing import Any

import numpy as np

from shm import forks
from shm.handover import keeper, marks
from shm.handover.sending import Origin
from shm.handover.tending import Tender
from shm.memory import exports, host
from shm.protocol import handshake

_KEEPER_SECONDS = 60.0
_IDLE_SECONDS = 2.0
"""A region stays mapped this long after its last array, since the next is likely to lie in it too."""


class ForeignRegion:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.transit_fd = _fetch(origin)
        weakref.finalize(self, os.close, self.transit_fd).atexit = False
        self.fd = marks.reopen(self.transit_fd)
        weakref.finalize(self, os.close, self.fd).atexit = False
        self._bytes = np.frombuffer(mmap.mmap(self.fd, 0), np.uint8)
        self.address, self.nbytes = host.address_of(self._bytes), self._bytes.nbytes
        self.claims: set[_Claim] = set()
        self.used_at = monotonic()
        self.id = exports.add(self)
        host.index_regions(add=self)

    def notice(self) -> handshake.Notice:
        """A worker gets the very file that has our marks, so they outlive us while it may still read."""
        return handshake.Notice(handshake.Kind.HOST, self.id, self.nbytes, fd=self.fd)

    def close(self) -> None:
        host.index_regions(remove=self)
        exports.withdraw(self.id)


class Hold:
    """The base of an array that was received."""

    __slots__ = ("__array_interface__", "__weakref__", "region", "ticket")

    def __init__(self, region: ForeignRegion, ticket: int, offset: int, nbytes: int) -> None:
        self.region = region
        self.ticket = ticket
        data = region.address + offset, False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": data}


class _Claim(weakref.ref):
    """What outlives a hold. A finaliser written in Python would swallow a KeyboardInterrupt."""

    __slots__ = ("is_inherited", "mark", "region")
    is_inherited: bool
    mark: int
    region: ForeignRegion


class Receiver:
    def __init__(self) -> None:
        self._regions: dict[Origin, ForeignRegion] = {}
        self.reset_in_child()
        forks.watch(self)
        os.register_at_fork(before=self._before_fork)

    def reset_in_child(self) -> None:
        for region in self._regions.values():
            region.claims.clear()
        self._regions = {}
        self._lock = threading.Lock()
        self._released: deque[_Claim] = deque()
        self._tender = Tender(self.sweep)

    def receive(self, origin: Origin, mark: int, offset: int, nbytes: int) -> np.ndarray:
        with self._lock:
            self._release()
            if (region := self._regions.get(origin)) is None:
                region = self._regions[origin] = ForeignRegion(origin)
            self._tender.start()
            region.used_at = monotonic()
            hold = Hold(region, marks.ticket_of(mark), offset, nbytes)
            claim = _Claim(hold, self._released.append)
            claim.region, claim.is_inherited, claim.mark = region, False, marks.add(region.fd, hold.ticket)
            region.claims.add(claim)
            if not marks.has_mark(region.fd, mark):
                raise OSError(
                    "this shared array was received before; put it on the queue once for each receiver"
                )
            marks.remove(region.transit_fd, mark)
        return np.asarray(hold)

    def hold_of(self, array: Any) -> Hold | None:
        """The hold under an array that this process received."""
        while isinstance(array, np.ndarray):
            array = array.base
        return (
            array if type(array) is Hold and self._regions.get(array.region.origin) is array.region else None
        )

    def sweep(self, idle_seconds: float = _IDLE_SECONDS) -> bool:
        """Let go of the arrays that are gone. True if something is left to watch."""
        with self._lock:
            self._release()
            for origin, region in list(self._regions.items()):
                if not region.claims and monotonic() - region.used_at >= idle_seconds:
                    self._regions.pop(origin).close()
            return bool(self._regions)

    def _release(self) -> None:
        while self._released:
            claim = self._released[0]
            if hasattr(claim, "mark"):  # An interrupt may have left it half made.
                if not claim.is_inherited:  # Otherwise a child sees it too, until both close the file.
                    marks.remove(claim.region.fd, claim.mark)
                claim.region.claims.discard(claim)
            self._released.popleft()

    def _before_fork(self) -> None:
        for region in list(self._regions.values()):
            for claim in list(region.claims):
                claim.is_inherited |= claim() is not None


def _fetch(origin: Origin) -> int:
    fds, cause = [], "it refused; both processes must run as one user, and have a file descriptor to spare"
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_KEEPER_SECONDS)
            connection.connect(f"\0{origin[0]}")
            connection.send(keeper.NUMBER.pack(origin[1]))
            fds = socket.recv_fds(connection, 1, 1)[1]
    except OSError as error:
        cause = f"{error}; both processes must be on one host and in one network namespace"
    if not fds:
        raise OSError(f"a shared array cannot be received, as its keeper process does not give it: {cause}")
    os.set_inheritable(fds[0], False)
    return fds[0]


receiver = Receiver()
