"""Both ends of the handshake: an owner gives no file without the token, and a worker survives any notices."""

import contextlib
import os
import secrets
import socket
import threading

from shm.link import listener, owner
from shm.link.attach import Links, NoDevice, NotAttached
from shm.memory import host
from shm.protocol import handshake
from shm.protocol.handshake import HELLO, NOTICE, WANT, Kind, OwnerAddress

region = host.HostRegion(4096)
made_up = OwnerAddress(secrets.token_bytes(16), bytes(16), os.geteuid())
listening = listener.listen(made_up.socket_name)
WITH_TOKEN, WITHOUT_TOKEN, TO_WORKER, TO_WORKER_WITH_FILE = range(4)
SEEDS = [
    bytes([WITH_TOKEN]) + bytes(8) + WANT.pack(region.id) + WANT.pack(1 << 40),
    bytes([WITHOUT_TOKEN]) + HELLO.pack(b"guess", 0) + WANT.pack(region.id),
    bytes([TO_WORKER]) + NOTICE.pack(Kind.CUDA, 1, 8, b"x") + NOTICE.pack(Kind.REFUSED, 0, 0, b"no"),
    bytes([TO_WORKER_WITH_FILE]) + NOTICE.pack(Kind.HOST, 1, 4096, b"") + NOTICE.pack(Kind.GONE, 1, 0, b""),
]


def check(data):
    mode = sum(data[:1]) % 4
    if mode == WITH_TOKEN:
        _files_from_owner(owner.current().address.token + data[1:])
    elif mode == WITHOUT_TOKEN:
        assert not _files_from_owner(data[1:])
    else:
        _tell_worker(data[1:], [region.notice().fd] * (mode == TO_WORKER_WITH_FILE))


def _files_from_owner(data):
    count = 0
    with socket.socket(socket.AF_UNIX) as worker, contextlib.suppress(ConnectionResetError, BrokenPipeError):
        worker.connect("\0" + owner.current().address.socket_name)
        worker.settimeout(60)
        worker.sendall(data)
        worker.shutdown(socket.SHUT_WR)
        while (received := socket.recv_fds(worker, NOTICE.size, 1))[0]:
            for fd in received[1]:
                count += 1
                os.close(fd)
    return count


def _no_device(notice):
    raise NoDevice("there is no GPU")


def _tell_worker(data, fds):
    links, crashes = Links(threading.Lock(), _no_device), []
    before, threading.excepthook = threading.excepthook, crashes.append
    try:
        link = links.to(made_up)
        for number in (1, 2):
            with contextlib.suppress(NotAttached, handshake.Unreachable):
                link.attach(number)
        with listening.accept()[0] as connection:
            connection.recv(4096)
            socket.send_fds(connection, [data], fds)
        link.join()
    finally:
        threading.excepthook = before
    assert not (crashes or len(links) or link.regions)
