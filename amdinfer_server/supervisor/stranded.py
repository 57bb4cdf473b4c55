"""Finds requests that a dead worker has stranded, which only a restart of Triton would end soon."""

from __future__ import annotations

import time

from amdinfer_server.errors import ServerError
from amdinfer_server.supervisor.queues import queue_lengths
from amdinfer_server.supervisor.session import Session

_PROMPT_SECONDS = 8
_UNLOAD_SECONDS = 3


def unload_after_crash(session: Session, name: str) -> str | None:
    """Unload the model, and describe the requests that are left waiting on it, if any."""
    is_streaming = session.is_streaming(name)
    try:
        session.unload(name, after_crash=True)
        return _open_streams(session, name) if is_streaming else _long_queue(session, name)
    except (ServerError, OSError):  # Triton has gone as well.
        return None


def _open_streams(session: Session, name: str) -> str | None:
    """Triton never ends the streams of a dead worker, and they keep it from finishing the unload."""
    deadline = time.monotonic() + _UNLOAD_SECONDS
    while "UNLOADING" in session.states().get(name, ()):
        if time.monotonic() > deadline:
            return "open streams"
        time.sleep(0.1)
    return None


def _long_queue(session: Session, name: str) -> str | None:
    """Triton offers each queued batch to the dead worker, and waits a second before it fails it."""
    metrics = session.services["metrics"]
    if (before := queue_lengths(metrics)[name]) <= _PROMPT_SECONDS:
        return None
    time.sleep(1.2)
    after = queue_lengths(metrics)[name]
    return f"{after} queued requests" if after / max(before - after, 1) > _PROMPT_SECONDS else None
