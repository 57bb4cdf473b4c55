"""The socket on which an owner listens: abstract, or in a folder that containers share."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
from pathlib import Path

from shm.protocol import handshake

_BACKLOG = 1024


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    folder = handshake.socket_folder()
    try:
        if folder is None:
            listener.bind("\0" + name)
            listener.listen(_BACKLOG)
        else:
            sweep(folder)
            _listen_in(folder, listener, name)
    except OSError as error:
        listener.close()
        raise handshake.Unreachable(
            f"cannot listen for workers in {folder or 'the abstract namespace'} ({error.strerror}); "
            f"set {handshake.DIRECTORY_VARIABLE} to a folder that this user can write"
        ) from error
    return listener


def sweep(folder: Path) -> None:
    """Remove the sockets of owners that were killed."""
    for path in folder.glob(f"{handshake.SOCKET_PREFIX}{'[0-9a-f]' * 32}"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                handshake.connect_to_file(probe, path)
            except ConnectionRefusedError:
                path.unlink()


def _listen_in(folder: Path, listener: socket.socket, name: str) -> None:
    directory = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        # It gets its real name only once it listens, or a neighbour's sweep could take it for dead.
        draft = f"/proc/self/fd/{directory}/.{name}"
        listener.bind(draft)
        listener.listen(_BACKLOG)
        os.chmod(draft, 0o666)  # The peer's user id and the token guard it.
        os.rename(draft, folder / name)
    finally:
        os.close(directory)
    atexit.register(_remove, folder.absolute() / name, os.getpid())


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
