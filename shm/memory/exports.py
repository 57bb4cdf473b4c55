"""What this process offers to workers, by number. A number is never used twice."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import Protocol

from shm.protocol.handshake import Notice


class Export(Protocol):
    def notice(self) -> Notice:
        """What a worker needs to attach it."""


table: dict[int, Export] = {}
on_withdraw: list[Callable[[int], None]] = []
_numbers = itertools.count(1)


def add(export: Export) -> int:
    number = next(_numbers)
    table[number] = export
    return number


def withdraw(number: int) -> None:
    """Have every worker let go of it. Never waits."""
    if table.pop(number, None):
        for listener in on_withdraw:
            listener(number)


os.register_at_fork(after_in_child=table.clear)
os.register_at_fork(after_in_child=on_withdraw.clear)
