"""The side whose pool an array came from. It keeps the block until no process has a mark on it."""

from __future__ import annotations

import os
import secrets
import select
import socket
import subprocess
import sys
import threading
from collections import deque
from typing import Any

from shm import forks
from shm.handover import keeper, marks
from shm.handover.tending import Tender
from shm.memory import exports

Origin = tuple[str, int]
"""Where a receiver gets a region: the name of the keeper's socket, and the region's number."""


class Sender:
    def __init__(self) -> None:
        self._control: socket.socket | None = None
        self._hang_up = select.poll()
        self._fds: dict[int, tuple[int, int]] = {}
        """For each region, the pool's file and the one that holds the marks of messages in transit."""
        self.reset_in_child()
        forks.watch(self)

    def reset_in_child(self) -> None:
        self._forget_keeper()
        self._lock = threading.Lock()
        self._ticket = 0
        self._lent: deque[tuple[int, int, Any]] = deque()
        """The region's file, the ticket, and the array that keeps the block."""
        self._tender = Tender(self.sweep)

    def prepare(self) -> None:
        """A queue pickles on a thread of its own, where an error would only be printed."""
        if self._control is None:
            with self._lock:
                self._live_control()

    def send(self, array: Any, number: int) -> tuple[Origin, int]:
        """The origin of region `number`, and the mark that holds the array while it is in transit."""
        with self._lock:
            self._take_back(stop_at_held=True)
            control = self._live_control()
            fd, transit_fd = self._fds.get(number) or self._announce(number, control)
            self._ticket = (self._ticket + 1) % marks.TICKETS
            self._lent.append((fd, self._ticket, array))
            sent = (self._keeper_name, number), marks.add(transit_fd, self._ticket)
        self._tender.start()
        return sent

    def sweep(self) -> bool:
        """Let go of all that nobody holds. True if something is left to watch."""
        with self._lock:
            self._take_back(stop_at_held=False)
            for number in self._fds.keys() - exports.table.keys():
                if self._control and not self._hang_up.poll(0):
                    self._control.send(keeper.NUMBER.pack(number))
                os.close(self._fds.pop(number)[1])
            return bool(self._lent or self._fds)

    def _announce(self, number: int, control: socket.socket) -> tuple[int, int]:
        fd = exports.table[number].notice().fd
        assert fd is not None
        transit_fd = marks.reopen(fd)
        socket.send_fds(control, [keeper.NUMBER.pack(number)], [transit_fd])
        self._fds[number] = fd, transit_fd
        return fd, transit_fd

    def _take_back(self, stop_at_held: bool) -> None:
        """A hand-over looks only until it finds two that are held, so its cost does not grow with them."""
        held = 0
        for _ in range(len(self._lent)):
            if not marks.has_ticket(self._lent[0][0], self._lent[0][1]):
                self._lent.popleft()
                continue
            self._lent.rotate(-1)
            held += 1
            if stop_at_held and held == 2:
                return

    def _live_control(self) -> socket.socket:
        if self._control and not self._hang_up.poll(0):
            return self._control
        self._forget_keeper()
        name = f"amdinfer-keeper-{secrets.token_hex(16)}"
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"\0{name}")
            listener.listen(socket.SOMAXCONN)
            fds = theirs.fileno(), listener.fileno()
            command = [sys.executable, "-E", "-S", keeper.__file__, *map(str, (*fds, os.getpgrp()))]
            quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            # In a session of its own, so that Ctrl-C leaves it to serve those that carry on.
            subprocess.run(command, pass_fds=fds, start_new_session=True, cwd="/", check=True, **quiet)
        self._hang_up = select.poll()
        self._hang_up.register(control, select.POLLIN)
        self._control, self._keeper_name = control, name
        return control

    def _forget_keeper(self) -> None:
        if self._control:
            self._control.close()
        self._control = None
        while self._fds:
            os.close(self._fds.popitem()[1][1])


sender = Sender()
