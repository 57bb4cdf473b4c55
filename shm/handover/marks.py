"""Who holds an array that was handed over, kept by the kernel as locks on the array's file.

Each hand-over has a ticket: a range of the file's offsets, which says nothing of its contents. A message in
transit and each holder lock one byte of it. The sender may use the memory again once the range is free. These
locks belong to an open file, so a holder's vanish when it dies. The keeper runs this file with no NumPy.
"""

import fcntl
import os
import random
import struct

TICKETS = 1 << 31
_MARKS = 1 << 32
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # Some builds of Python lack the names.
_LOCK = struct.Struct("hhqqi4x")
_chance = random.Random()
os.register_at_fork(after_in_child=_chance.seed)


def reopen(fd: int) -> int:
    """The same file, with locks of its own."""
    return os.open(f"/proc/self/fd/{fd}", os.O_RDWR)


def add(fd: int, ticket: int) -> int:
    """Lock a byte of the ticket, and return which. It is random, as holders know nothing of each other."""
    mark = ticket * _MARKS + _chance.getrandbits(32)
    fcntl.fcntl(fd, _F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, 0, mark, 1, 0))
    return mark


def remove(fd: int, mark: int) -> None:
    fcntl.fcntl(fd, _F_OFD_SETLK, _LOCK.pack(fcntl.F_UNLCK, 0, mark, 1, 0))


def ticket_of(mark: int) -> int:
    return mark // _MARKS


def has_mark(fd: int, mark: int) -> bool:
    return _others_lock(fd, mark, 1)


def has_ticket(fd: int, ticket: int) -> bool:
    return _others_lock(fd, ticket * _MARKS, _MARKS)


def has_any(fd: int) -> bool:
    return _others_lock(fd, 0, 0)


def _others_lock(fd: int, start: int, length: int) -> bool:
    found = fcntl.fcntl(fd, _F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, start, length, 0))
    return bool(_LOCK.unpack(found)[0] != fcntl.F_UNLCK)
