"""A worker's end of shared memory: a link to each client process, and the regions attached through it."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from shm import limits
from shm.caches import keep
from shm.memory import host
from shm.protocol import handshake
from shm.protocol.handshake import NOTICE, WANT, Kind, Notice, OwnerAddress, Unreachable


class NoDevice(Unreachable):
    """The worker cannot use the GPU that the caller's memory is on."""


class NotAttached(Exception):
    """The owner has been asked for a region and has not answered yet."""


class Attachment:
    """Something of a client's. Its memory stays valid for as long as an array refers to it."""

    address = nbytes = link_number = 0
    on_device = False
    device = "cpu"

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], object]] = []

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have `callback` run when the client lets go, while the worker is idle and the pages are mapped."""
        self._callbacks.append(callback)

    def close(self) -> None:
        while self._callbacks:
            with contextlib.suppress(Exception):  # The others must run, and nobody is waiting to be told.
                self._callbacks.pop()()

    def view(self, shape: tuple[int, ...], dtype: np.dtype, offset: int, writable: bool) -> Any:
        """Raises ValueError or TypeError if the tensor does not lie within the region."""
        raise ValueError("that number is not a region")


class MappedRegion(Attachment):
    def __init__(self, fd: int, nbytes: int, link_number: int = 0) -> None:
        super().__init__()
        self.link_number = link_number
        if not host.is_sealed(fd) or not 0 < nbytes <= os.fstat(fd).st_size:
            raise Unreachable("the region is not a memfd of its stated size, sealed against shrinking")
        memory = mmap.mmap(fd, nbytes)
        self._writable = np.frombuffer(memory, np.uint8)
        self._readable = np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
        self.address = host.address_of(self._writable)
        self.nbytes = nbytes
        self._views: dict[tuple[Any, ...], np.ndarray] = {}
        mapped[id(self._writable)] = mapped[id(self._readable)] = self

    def view(self, shape: tuple[int, ...], dtype: np.dtype, offset: int, writable: bool) -> np.ndarray:
        # Callers use the same places again and again, and a view of a view costs less than a new one.
        key = offset, shape, dtype, writable
        array = self._views.get(key)
        if array is None:
            memory = self._writable if writable else self._readable
            array = keep(self._views, key, np.ndarray(shape, dtype, memory, offset))
        return array.view()

    def close(self) -> None:
        del mapped[id(self._writable)], mapped[id(self._readable)]
        super().close()


mapped: dict[int, MappedRegion] = {}
"""The open regions, by the `id` of the array that their views have as `base`."""


class Link:
    """One client process. Its thread does all the waiting, so a stalled client delays nobody."""

    def __init__(self, links: Links, owner: OwnerAddress) -> None:
        self.regions: dict[int, Attachment] = {}
        self._links = links
        self._owner = owner
        self._asked: set[int] = set()
        self._refused: dict[int, Unreachable] = {}
        self._ended = ""
        self._connection = handshake.connect(owner)
        self._connection.setblocking(True)
        self._thread = threading.Thread(target=self._listen, name="shm-link", daemon=True)

    def attach(self, number: int) -> Attachment:
        """The region if it is here. If not, ask for it and raise NotAttached, or say why it cannot come."""
        with self._links.changed:
            if region := self.regions.get(number):
                return region
            if self._ended:
                raise Unreachable(self._ended)
            if refusal := self._refused.pop(number, None):
                raise refusal
            if number not in self._asked:
                if len(self._asked) + len(self._refused) >= limits.MAX_REGIONS:
                    self.hang_up()
                    raise Unreachable("the caller has left too many requests for regions unanswered")
                self._asked.add(number)
                with contextlib.suppress(OSError):  # If it has hung up, the thread finds out why.
                    self._connection.send(WANT.pack(number), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        raise NotAttached

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self._connection.close()
            raise Unreachable(f"the worker is out of memory or threads for another client: {error}") from None

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def join(self) -> None:
        self._thread.join()

    def _listen(self) -> None:
        reason = "the caller closed its socket"
        try:
            while (notice := self._receive()) is not None:
                if notice.kind == Kind.REFUSED:
                    reason = notice.detail.rstrip(b"\0").decode(errors="replace")
                    break
                self._take(notice)
        finally:
            self._links.forget(self._owner)
            with self._links.changed:
                self._ended = reason
                self._connection.close()
            for number in list(self.regions):
                self._detach(number)
            self._links.announce()

    def _receive(self) -> Notice | None:
        try:
            data, fds, _, _ = socket.recv_fds(self._connection, NOTICE.size, 1)
        except OSError:
            return None
        if len(data) == NOTICE.size:
            return Notice(*NOTICE.unpack(data), fd=fds[0] if fds else None)  # type: ignore[misc]
        for fd in fds:
            os.close(fd)
        return None

    def _take(self, notice: Notice) -> None:
        try:
            self._detach(notice.number)
            if notice.number in self._asked:
                self.regions[notice.number] = self._open(notice)
        except Unreachable as refusal:
            self._refused[notice.number] = type(refusal)(str(refusal))
        except (OSError, OverflowError) as error:
            cause = f"the worker cannot map the region's {notice.nbytes:,} bytes: {error}"
            out_of_files = getattr(error, "errno", 0) == errno.EMFILE
            self._refused[notice.number] = Unreachable(handshake.NO_FILES if out_of_files else cause)
        finally:
            if notice.fd is not None:
                os.close(notice.fd)
        with self._links.changed:
            self._asked.discard(notice.number)
        self._links.announce()

    def _open(self, notice: Notice) -> Attachment:
        if notice.kind == Kind.GONE:
            raise Unreachable(f"the caller has no region {notice.number}")
        if self._links.region_count() >= limits.MAX_REGIONS:
            raise Unreachable(f"the worker has its limit of {limits.MAX_REGIONS} regions attached")
        if notice.kind != Kind.HOST:
            return self._links.attach_device(notice)
        if notice.fd is None:
            raise Unreachable(handshake.NO_FILES)
        return MappedRegion(notice.fd, notice.nbytes, *WANT.unpack_from(notice.detail))

    def _detach(self, number: int) -> None:
        if region := self.regions.pop(number, None):
            with self._links.worker_idle:
                region.close()


class Links:
    """All the clients of one worker instance."""

    def __init__(
        self, worker_idle: AbstractContextManager[Any], attach_device: Callable[[Notice], Attachment]
    ) -> None:
        self.worker_idle = worker_idle
        self.attach_device = attach_device
        self.changed = threading.Condition()
        """Notified, like `on_change`, whenever a region arrives or is refused."""
        self.on_change: Callable[[], object] = lambda: None
        self._links: dict[OwnerAddress, Link] = {}

    def __len__(self) -> int:
        return len(self._links)

    def to(self, owner: OwnerAddress) -> Link:
        """The link to a client, made if it is new. Never waits."""
        with self.changed:
            if (link := self._links.get(owner)) is None:
                if len(self._links) >= limits.MAX_CLIENTS:
                    raise Unreachable(f"the worker has its limit of {limits.MAX_CLIENTS} clients attached")
                link = Link(self, owner)
                link.start()
                self._links[owner] = link
            return link

    def region_count(self) -> int:
        return sum(len(link.regions) for link in list(self._links.values()))

    def forget(self, owner: OwnerAddress) -> None:
        with self.changed:
            self._links.pop(owner, None)

    def announce(self) -> None:
        with self.changed:
            self.changed.notify_all()
        self.on_change()

    def close(self) -> None:
        for link in list(self._links.values()):
            link.hang_up()
            link.join()
