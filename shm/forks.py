"""Lets an object drop what it must not share with a forked child."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def reset_in_child(self) -> None:
        """Close inherited sockets and replace locks. Only the forking thread is alive."""


# A WeakSet would run Python code each time that a lane is freed, and could swallow a KeyboardInterrupt.
_watched: set[weakref.ref[ForkAware]] = set()


def watch(owner: ForkAware) -> None:
    _watched.add(weakref.ref(owner, _watched.discard))


def _reset_all() -> None:
    for reference in list(_watched):
        if (owner := reference()) is not None:
            owner.reset_in_child()


os.register_at_fork(after_in_child=_reset_all)
