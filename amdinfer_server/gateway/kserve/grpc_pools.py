"""Threads for one kind of gRPC call, so that a flood of a kind that needs no key leaves the rest alone."""

from __future__ import annotations

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from amdinfer_server.gateway.kserve.faults import BUSY, Fault

_REFUSER = "refuser"
_refusers = ThreadPoolExecutor(4, _REFUSER)


class CallPool(ThreadPoolExecutor):
    """gRPC takes no refusal here. So a call too many gets a thread on which `check_room` raises."""

    def __init__(self, threads: int, calls: int) -> None:
        super().__init__(threads)
        self._room = threading.Semaphore(calls)

    def submit(self, work: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        if not self._room.acquire(blocking=False):
            return _refusers.submit(work, *arguments, **keywords)
        future = super().submit(work, *arguments, **keywords)
        future.add_done_callback(lambda _: self._room.release())
        return future


def check_room() -> None:
    if threading.current_thread().name.startswith(_REFUSER):
        raise Fault(BUSY, "the server has its limit of such calls under way; send it again shortly")
