"""Brings back workers that died or hung, which Triton leaves dead and goes on calling ready."""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.errors import ServerError
from amdinfer_server.supervisor.endpoints import Endpoint, Endpoints
from amdinfer_server.supervisor.options import Options
from amdinfer_server.supervisor.session import Session
from amdinfer_server.supervisor.stranded import unload_after_crash
from amdinfer_server.triton.stub import Stub
from amdinfer_server.triton.stubs import HELD_SECONDS

log = logging.getLogger(__name__)


class Backoff:
    """Spaces out restarts, and says when there have been too many in a row."""

    STEADY_SECONDS = 10
    """Staying up this long starts the count again."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._streak = 0
        self._up_since: float | None = None

    def started(self, now: float) -> None:
        self._up_since = now

    def next_delay(self, now: float) -> float | None:
        """Seconds to wait before the next attempt, or None to give up."""
        if self._up_since is not None and now - self._up_since >= self.STEADY_SECONDS:
            self._streak = 0
        self._up_since = None
        self._streak += 1
        if self._streak > self._limit:
            return None
        return 0 if self._streak == 1 else 0.25 * 2 ** min(self._streak - 2, 4)


class Recovery:
    def __init__(
        self,
        endpoints: Endpoints,
        replace_triton: Callable[[Session, str, list[str]], None],
        options: Options,
    ) -> None:
        self._endpoints = endpoints
        self._replace_triton = replace_triton
        self._limit = options.restart_limit
        self._zombie_limit = options.zombie_limit
        self._backoffs: weakref.WeakKeyDictionary[Endpoint, Backoff] = weakref.WeakKeyDictionary()
        self.restarts: collections.Counter[str] = collections.Counter()
        self._handled: weakref.WeakSet[Stub] = weakref.WeakSet()
        self._watched: weakref.WeakSet[Session] = weakref.WeakSet()
        self._looking = threading.Lock()

    def attend(self, session: Session) -> None:
        """Look the stubs over, and start to replace each one that has been lost since the last look."""
        with self._looking:
            if session not in self._watched:
                self._watched.add(session)
                threading.Thread(target=self._watch, args=(session,), daemon=True).start()
            for stub, cause in session.stubs.inspect():
                if stub not in self._handled and (endpoint := self._endpoints.get(stub.model)):
                    self._handled.add(stub)
                    self.revive(endpoint, cause, session, stub)

    def _watch(self, session: Session) -> None:
        """Looks as soon as a stub ends, and again once a plain model's crash can be told from an unload."""
        has_ended = False
        while not session.is_ending:
            had_ended, has_ended = (
                has_ended,
                session.stubs.wait_for_an_end(HELD_SECONDS * 1.1 if has_ended else 5),
            )
            if (had_ended or has_ended) and session.process.running and not session.is_ending:
                with contextlib.suppress(OSError):  # The workspace has gone: the server is stopping.
                    self.attend(session)

    def revive(self, endpoint: Endpoint, cause: str, session: Session, stub: Stub | None = None) -> None:
        threading.Thread(target=self._revive, args=(endpoint, cause, session, stub), daemon=True).start()

    def _revive(self, endpoint: Endpoint, cause: str, session: Session, stub: Stub | None) -> None:
        name = endpoint.name
        with endpoint.lock:
            # While we waited, a sibling's revival, an unload or a restart of Triton may have seen to it.
            if endpoint.is_removed or session.is_ending or (stub and not stub.is_serving):
                return
            if stub is None and session.is_ready(name):
                return
            limit = float("inf") if name == CONTROL_MODEL else self._limit
            backoff = self._backoffs.setdefault(endpoint, Backoff(limit))
            problem = f"the worker of '{name}' {cause}"
            # Triton keeps a little of each worker that died with requests, and only its restart frees that.
            if (zombies := session.stubs.dead_count()) > self._zombie_limit:
                self._replace_triton(
                    session, f"{problem}, which makes {zombies} dead (--zombie-limit)", [name]
                )
            elif unload_after_crash(session, name):
                self._replace_triton(session, f"{problem} with open streams", [name])
            while (delay := backoff.next_delay(time.monotonic())) is not None:
                log.warning("%s; restarting it", problem)
                time.sleep(delay)
                try:
                    self._endpoints.resize(endpoint, endpoint.instances)
                except ServerError as error:
                    problem = str(error)
                    continue
                backoff.started(time.monotonic())
                self.restarts[name] += 1
                return
            problem += (
                f"; gave up after {self._limit} restarts in a row (--restart-limit). Load it to try again"
            )
            log.error("%s", problem)
            self._endpoints.forget(endpoint, problem)
