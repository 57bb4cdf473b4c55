"""How a worker reaches the owner of some memory, and what the two say on that socket.

The owner listens. A worker connects and sends HELLO. On a connection for regions it then sends WANT for each
number that it meets, and the owner sends notices. A connection for a lane carries frames from there on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

DIRECTORY_VARIABLE = "AMDINFER_SHM_DIR"
UIDS_VARIABLE = "AMDINFER_SHM_ALLOW_UIDS"
SOCKET_PREFIX = "amdinfer-"

HELLO = struct.Struct("<16sQ")
"""The token, and the number of the lane; 0 asks for regions."""
WANT = struct.Struct("<Q")
NOTICE = struct.Struct("<BQQ111s")
NO_FILES = "the worker has no file descriptor left; raise the server's `ulimit -n`"
_CREDENTIALS = struct.Struct("iII")
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)


class OwnerAddress(NamedTuple):
    """Any local user can list socket names, so the token is separate from the name."""

    name: bytes
    token: bytes
    uid: int

    @property
    def socket_name(self) -> str:
        return SOCKET_PREFIX + self.name.hex()


class Kind(IntEnum):
    HOST = 1
    CUDA = 2
    CUDA_EVENT = 3
    GONE = 4
    REFUSED = 5


class Notice(NamedTuple):
    kind: int
    number: int = 0
    nbytes: int = 0
    detail: bytes = b""
    """A GPU's UUID and an IPC handle, the link's number for host memory, or the reason for a refusal."""
    fd: int | None = None

    def send(self, connection: socket.socket) -> None:
        message = NOTICE.pack(self.kind, self.number, self.nbytes, self.detail)
        rights = (
            [] if self.fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self.fd))]
        )
        connection.sendmsg([message], rights, socket.MSG_NOSIGNAL)


class Unreachable(Exception):
    """The worker cannot use the caller's memory. Nothing has run."""


def explain_os_error(error: BaseException) -> str:
    """The error's text, with the remedy if this process is out of file descriptors."""
    return f"{error}; raise `ulimit -n`" if getattr(error, "errno", 0) in _OUT_OF_FILES else str(error)


def peer_uid(connection: socket.socket) -> int:
    return _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )[1]


def trusted_uids() -> set[int]:
    listed = os.environ.get(UIDS_VARIABLE, "").replace(",", " ").split()
    if not all(uid.isdecimal() for uid in listed):
        raise Unreachable(f"{UIDS_VARIABLE} must be numeric user ids with commas between them")
    return {0, os.geteuid(), *map(int, listed)}


def socket_folder() -> Path | None:
    folder = os.environ.get(DIRECTORY_VARIABLE)
    return Path(folder) if folder else None


def connect(owner: OwnerAddress, lane: int = 0) -> socket.socket:
    """Connect to an owner and say hello, without ever waiting. The socket is left non-blocking."""
    try:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    except OSError as error:
        cause = f"the worker cannot open a socket: {error.strerror}"
        raise Unreachable(NO_FILES if error.errno in _OUT_OF_FILES else cause) from error
    try:
        try:
            connection.connect("\0" + owner.socket_name)
        except ConnectionRefusedError:
            if (folder := socket_folder()) is None:
                raise
            connect_to_file(connection, folder / owner.socket_name)
        uid = peer_uid(connection)
        if uid != owner.uid and uid not in trusted_uids():
            raise Unreachable(
                f"the caller's socket belongs to user {uid}; add it to the server's {UIDS_VARIABLE}"
            )
        with contextlib.suppress(BrokenPipeError):  # It has refused us already; its notice says why.
            connection.send(HELLO.pack(owner.token, lane), socket.MSG_NOSIGNAL)
    except OSError as error:
        connection.close()
        if error.errno in _OUT_OF_FILES:
            raise Unreachable(NO_FILES) from error
        if error.errno == errno.EAGAIN:
            raise Unreachable("the caller is not taking connections; it may be stopped") from error
        raise Unreachable(
            f"the worker cannot reach this process's memory ({error.strerror}): it is on another host "
            f"or in another container. Containers can share a volume, named in {DIRECTORY_VARIABLE} on both"
        ) from error
    except Unreachable:
        connection.close()
        raise
    return connection


def connect_to_file(connection: socket.socket, path: Path) -> None:
    """Going through a descriptor follows no link, and lifts the limit of 108 bytes on a socket's path."""
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            raise OSError(0, "not a socket")
        connection.connect(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)
