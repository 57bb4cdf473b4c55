"""How a caller that gives up a request by reference learns when it may have its memory back.

Such a request may wait in Triton's queue for any time, and no answer will come to say that it has ended. So
it has a cell in the caller's memory, of three numbers: its ticket, which the caller erases to withdraw it;
the ticket again while a worker runs it; and the number of that worker's link.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Container
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from shm.memory import host

_CELLS = 1 << 16
_WORD = np.dtype(np.uint64)
_VALID, _RUNNING, _LINK = range(3)
_CELL_BYTES = 3 * _WORD.itemsize
_SETTLE_SECONDS = 0.05
"""Each side writes its number and then reads the other's. Python has no fence, so the caller waits."""


class Ticket(NamedTuple):
    region: int = 0
    cell: int = 0
    number: int = 0


class Ledger:
    """The caller's end. Safe for threads."""

    def __init__(self) -> None:
        self._region = host.HostRegion(_CELLS * _CELL_BYTES)
        self._cells = self._region.bytes.view(_WORD).reshape(_CELLS, 3)
        self._numbers = itertools.count(1)
        self._fresh = itertools.count()
        self._answered: list[int] = []
        self._withdrawn: deque[int] = deque()
        """Used again only when no others are left, since a worker may yet look at them."""
        self._held: dict[Ticket, tuple[float, object]] = {}

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def issue(self) -> Ticket:
        """Raises IndexError if all cells are in use."""
        try:
            cell = self._answered.pop()
        except IndexError:
            if (cell := next(self._fresh)) >= _CELLS:
                cell = self._withdrawn.popleft()
        self._cells[cell, _VALID] = number = next(self._numbers)
        return Ticket(self._region.id, cell, number)

    def settle(self, ticket: Ticket) -> None:
        """Its request has been answered."""
        self._answered.append(ticket.cell)

    def withdraw(self, ticket: Ticket, held: object) -> None:
        """No worker starts the request from now on. `held` stays alive while one that has started runs it."""
        self._cells[ticket.cell, _VALID] = 0
        self._held[ticket] = monotonic() + _SETTLE_SECONDS, held

    def sweep(self, live_links: Container[int]) -> None:
        now = monotonic()
        for ticket, (settled, _) in self._held.copy().items():
            _, running, link = self._cells[ticket.cell].tolist()
            is_in_use = running == ticket.number and link in live_links
            if now > settled and not is_in_use and self._held.pop(ticket, None) is not None:
                self._withdrawn.append(ticket.cell)


class Claim:
    """The worker's end. The caller's memory is the request's for as long as this object lives."""

    _cell: Any = None

    def __init__(self, ticket: Ticket, region: Any) -> None:
        """Raises ValueError or TypeError if the cell does not lie within the region."""
        if region.on_device:
            raise ValueError("its ticket is on a GPU")
        cell = region.view((3,), _WORD, ticket.cell * _CELL_BYTES, True)
        self._number = ticket.number
        if cell.item(_VALID) == ticket.number:
            self._cell = cell
            cell[_LINK] = region.link_number
            cell[_RUNNING] = ticket.number
        self.is_valid = cell.item(_VALID) == ticket.number

    def __del__(self) -> None:
        if self._cell is not None and self._cell.item(_RUNNING) == self._number:
            self._cell[_RUNNING] = 0
