"""A small process beside a sender, which gives receivers the files of its regions.

A queue carries only bytes, so without it the arrays still in one would end with their sender. It stays after
the sender for as long as an array is in transit or held, and a process of the sender's group is alive.

    python keeper.py CONTROL_FD LISTENER_FD PROCESS_GROUP
"""

import os
import select
import socket
import struct
import sys
from contextlib import suppress

if __package__:
    from shm.handover import marks
else:  # Importing the package would load NumPy.
    import marks  # type: ignore[no-redef]

NUMBER = struct.Struct("<Q")
"""A region's. From the sender it comes with a file to keep, or alone to let that go."""
_CREDENTIALS = struct.Struct("iII")
_LOOK_SECONDS = 0.2


class Keeper:
    def __init__(self, control: socket.socket, listener: socket.socket, group: int) -> None:
        self._control = control
        self._listener = listener
        self._group = group
        self._files: dict[int, int] = {}
        self._has_sender = True
        self._receivers: dict[int, socket.socket] = {}
        self._poller = select.poll()
        for connection in (control, listener):
            connection.setblocking(False)
            self._poller.register(connection, select.POLLIN)

    def serve(self) -> None:
        while self._has_sender or self._is_needed():
            ready = self._poller.poll(None if self._has_sender else _LOOK_SECONDS * 1000)
            self._hear_sender()  # First: a receiver may ask for a region that it has only just announced.
            for fd, _ in ready:
                with suppress(OSError, struct.error):
                    if fd == self._listener.fileno():
                        self._accept()
                    elif fd in self._receivers:
                        self._answer(fd)

    def _hear_sender(self) -> None:
        with suppress(BlockingIOError):
            while self._has_sender:
                data, fds, _, _ = socket.recv_fds(self._control, NUMBER.size, 1)
                if not data:
                    self._has_sender = False
                    self._poller.unregister(self._control)
                elif fds:
                    self._files[NUMBER.unpack(data)[0]] = fds[0]
                elif (fd := self._files.pop(NUMBER.unpack(data)[0], None)) is not None:
                    os.close(fd)

    def _accept(self) -> None:
        receiver = self._listener.accept()[0]
        credentials = receiver.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
            receiver.close()
            return
        self._receivers[receiver.fileno()] = receiver
        self._poller.register(receiver, select.POLLIN)

    def _answer(self, fd: int) -> None:
        self._poller.unregister(fd)
        with self._receivers.pop(fd) as receiver:
            (number,) = NUMBER.unpack(receiver.recv(NUMBER.size))
            self._hear_sender()
            if number in self._files:
                socket.send_fds(receiver, [b"!"], [self._files[number]])

    def _is_needed(self) -> bool:
        for number, fd in list(self._files.items()):
            outsider = marks.reopen(fd)
            if not marks.has_any(outsider):
                os.close(self._files.pop(number))
            os.close(outsider)
        try:
            os.killpg(self._group, 0)  # No signal is sent.
        except OSError:
            return False
        return bool(self._files)


if __name__ == "__main__" and not os.fork():  # The sender then has no child to wait for.
    control_fd, listener_fd, sender_group = map(int, sys.argv[1:])
    Keeper(socket.socket(fileno=control_fd), socket.socket(fileno=listener_fd), sender_group).serve()
