"""How a transport says that a request provably did not run. The router decides what follows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from amdinfer_client import _errors as errors


class Stale(errors.ConnectionError):
    """What the client knew of the server no longer holds: a lane has closed, or a region is unknown."""

    may_have_run = False


class NotOurs(Stale):
    """Something other than a worker of ours answered a descriptor."""


class MemoryUnreachable(errors.TransportError):
    """The server cannot use this process's memory."""


class NotAttached(MemoryUnreachable):
    """The worker is still fetching a region."""


class NoRoom(MemoryUnreachable, MemoryError):
    """This request does not fit in Triton's shared memory."""


@contextmanager
def asking() -> Iterator[None]:
    """Around the calls that prepare for a request: if one is cut off, the request itself has not run."""
    try:
        yield
    except errors.ConnectionError as error:
        error.may_have_run = False
        raise
