"""What becomes of the requests that a dead worker leaves behind.

Triton offers each queued batch to the dead worker, and waits a second before it fails it. But if a load
changes nothing but the instance group, Triton keeps the model and its queue, and new instances serve that.
"""

from __future__ import annotations

import time

from amdinfer_server.errors import ServerError
from amdinfer_server.supervisor.queues import queue_lengths
from amdinfer_server.supervisor.session import Session
from amdinfer_server.triton.stub import Stub

_UNLOAD_SECONDS = 3


def is_best_replaced_in_place(session: Session, stub: Stub) -> bool:
    """Meanwhile calls wait rather than fail, so a slow model with no queue is better unloaded."""
    if session.is_streaming(stub.model) or not session.can_replace_in_place(stub.model):
        return False
    try:
        return (stub.has_had_pulse and stub.is_quick) or queue_lengths(session.services["metrics"])[
            stub.model
        ] > 0
    except OSError:  # Triton has gone as well.
        return False


def unload_after_crash(session: Session, name: str) -> bool:
    """Whether it leaves open streams. Triton never ends those, and they keep it from finishing the unload."""
    is_streaming = session.is_streaming(name)
    try:
        session.unload(name, after_crash=True)
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while is_streaming and "UNLOADING" in session.states().get(name, ()):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.1)
    except (ServerError, OSError):  # Triton has gone as well.
        pass
    return False
