"""Serves the supervisor's operations on a Unix socket in its private folder, one JSON message each way.

A request is `{"operation", "arguments", "ticket"}`, and its reply holds `result`, `error` or `pending`. The
caller makes up the ticket and repeats the request while it is pending; the work is done only once.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import logging
import socketserver
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.supervisor.operations import Operations
from amdinfer_server.supervisor.relay import MAX_MESSAGE_BYTES

MAX_RUNNING = 512
_KEPT_REPLIES = 4096
_KEPT_SECONDS = 120

log = logging.getLogger(__name__)


@dataclass
class _Job:
    reply: dict[str, Any] = field(default_factory=lambda: {"pending": True})
    done: threading.Event = field(default_factory=threading.Event)


class Desk:
    """Runs each request in its own thread, and waits `patience` seconds for it before saying "pending"."""

    def __init__(self, operations: Operations, patience: float) -> None:
        self._operations = operations
        self._patience = patience
        self._lock = threading.Lock()
        self._running: dict[str, _Job] = {}
        self._finished: dict[str, tuple[float, _Job]] = {}

    def answer(self, message: bytes) -> bytes:
        try:
            job = self._job(*self._read(message))
            job.done.wait(self._patience)
            reply = job.reply
        except ServerError as error:
            reply = _failure(error)
        return json.dumps(reply).encode()

    def _read(self, message: bytes) -> tuple[str, str, dict[str, Any]]:
        if len(message) > MAX_MESSAGE_BYTES:
            raise InvalidRequest(f"a control message may hold at most {MAX_MESSAGE_BYTES} bytes")
        try:
            request = json.loads(message)
            ticket, name, arguments = request["ticket"], request["operation"], request["arguments"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InvalidRequest(
                "a control message is JSON with an operation, arguments and a ticket"
            ) from None
        if not isinstance(name, str) or name not in self._operations:
            raise InvalidRequest(f"this server's operations are {', '.join(self._operations)}")
        expected = inspect.signature(self._operations[name], eval_str=True).parameters
        required = {key for key, parameter in expected.items() if parameter.default is parameter.empty}
        if not (
            isinstance(arguments, dict)
            and required <= arguments.keys() <= expected.keys()
            and all(type(value) is expected[key].annotation for key, value in arguments.items())
        ):
            raise InvalidRequest(f"'{name}' takes ({', '.join(map(str, expected.values()))})")
        if not isinstance(ticket, str) or not 0 < len(ticket) <= 64:
            raise InvalidRequest("a ticket is a string of 1 to 64 characters")
        return ticket, name, arguments

    def _job(self, ticket: str, name: str, arguments: dict[str, Any]) -> _Job:
        with self._lock:
            if ticket in self._finished:
                return self._finished[ticket][1]
            if ticket not in self._running:
                if len(self._running) >= MAX_RUNNING:
                    raise ServerError(f"the server is busy with its limit of {MAX_RUNNING} control calls")
                job = _Job()
                threading.Thread(target=self._run, args=(ticket, job, name, arguments), daemon=True).start()
                self._running[ticket] = job
            return self._running[ticket]

    def _run(self, ticket: str, job: _Job, name: str, arguments: dict[str, Any]) -> None:
        try:
            job.reply = {"result": self._operations[name](**arguments)}
        except ServerError as error:
            job.reply = _failure(error)
        except Exception as error:
            log.exception("'%s' failed", name)
            job.reply = _failure(ServerError(f"'{name}' failed in the server: {error}"))
        with self._lock:
            now = time.monotonic()
            self._finished[ticket] = (now, self._running.pop(ticket))
            while (
                len(self._finished) > _KEPT_REPLIES
                or now - next(iter(self._finished.values()))[0] > _KEPT_SECONDS
            ):
                del self._finished[next(iter(self._finished))]
        job.done.set()


def _failure(error: ServerError) -> dict[str, Any]:
    return {"error": {"kind": error.kind, "message": str(error)}}


def open_socket(path: Path, desk: Desk) -> None:
    """Serve `desk` until this process ends."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with contextlib.suppress(OSError):  # The caller has gone.
                self.wfile.write(desk.answer(self.rfile.read(MAX_MESSAGE_BYTES + 1)))

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 1024

    threading.Thread(target=Server(str(path), Handler).serve_forever, args=(3600,), daemon=True).start()
