"""Runs a supervisor until it is told to stop."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from amdinfer_server.errors import NotFound, ServerError
from amdinfer_server.repository.folders import is_remote
from amdinfer_server.supervisor.capabilities import Capabilities
from amdinfer_server.supervisor.front import Front
from amdinfer_server.supervisor.launcher import Launcher
from amdinfer_server.supervisor.models import Models
from amdinfer_server.supervisor.operations import ClientOperations, Operations, OwnerOperations
from amdinfer_server.supervisor.options import Options
from amdinfer_server.supervisor.repository_api import RepositoryApi
from amdinfer_server.supervisor.service import Desk, open_socket
from amdinfer_server.supervisor.supervisor import Supervisor
from amdinfer_server.supervisor.workspace import Workspace
from shm.memory import named

_ROUND_SECONDS = 0.4
# A stub that dies early can be named only if it was seen alive.
_LOADING_ROUND_SECONDS = 0.1
# The control model serves one request at a time, so a slow call must not hold it.
_RELAY_PATIENCE = 0.002

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Parts:
    supervisor: Supervisor
    models: Models
    operations: Operations
    front: Front | None


def serve(options: Options, on_ready: Callable[[], None] | None = None, monitor: bool = False) -> None:
    """Serve from the command line."""
    for repository in options.repositories:
        if not is_remote(repository) and not os.path.isdir(repository):
            raise NotFound(f"the model repository {repository} is not a folder")
    with _assembled(options) as parts:
        supervisor, models = parts.supervisor, parts.models
        models.enrol(options.startup_models, strict=options.exit_on_error)
        supervisor.start()
        if options.control_mode == "poll":
            models.monitor(options.poll_seconds, follow_edits=True)
        elif monitor:
            models.monitor()
        if options.has_repository_key:
            models.offer_all()
        services = [s for s in supervisor.session().services.values() if getattr(options, s.name)]
        if parts.front:
            parts.front.open(lambda: supervisor.stop_requests > 0)
            services = list(parts.front.services.values())
        log.info("ready: %s", ", ".join(f"{service.name} on {service.address}" for service in services))
        if on_ready:
            on_ready()
        _attend(parts, models.offer_all if options.has_repository_key else None)


def serve_owner(options: Options, owner_pid: int, announce: Callable[[Path], None]) -> None:
    """Serve for a script's `Server`, for as long as that script lives. Triton starts when it is needed."""
    with _assembled(options) as parts:
        supervisor = parts.supervisor
        own = OwnerOperations(supervisor, parts.models, parts.front).table()
        path = supervisor.workspace.path / "owner.sock"
        open_socket(path, Desk({**parts.operations, **own}, patience=0.5))
        announce(path)
        threading.Thread(target=_stop_with, args=(owner_pid, supervisor), daemon=True).start()
        _attend(parts)


@contextmanager
def _assembled(options: Options) -> Iterator[_Parts]:
    # A copy, since a gateway moves its listeners.
    options = replace(
        options, repositories=[r if is_remote(r) else os.path.abspath(r) for r in options.repositories]
    )
    front: Front | None = None
    supervisor: Supervisor | None = None

    def request_stop(number: int, _: object) -> None:
        if supervisor is None:
            raise SystemExit(128 + number)
        supervisor.request_stop()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, request_stop)
    named.sweep()
    workspace = Workspace()
    try:
        front = Front.if_wanted(options, workspace)
        launcher = Launcher(options, workspace)
        if front:
            front.prepare(launcher.locks.flags())
        supervisor = Supervisor(options, workspace, launcher)
        models = Models(supervisor)
        operations = ClientOperations(supervisor, models, Capabilities(launcher.environment())).table()
        open_socket(workspace.relay_socket, Desk(operations, _RELAY_PATIENCE))
        if front:
            open_socket(
                front.socket_path, Desk(RepositoryApi(supervisor, models, operations).table(), patience=1)
            )
        yield _Parts(supervisor, models, operations, front)
    except ServerError:
        if not (supervisor and supervisor.stop_requests):
            raise
    finally:
        if supervisor and front:
            options.drain_seconds = front.drain(lambda: supervisor.stop_requests > 1)
        if supervisor:
            supervisor.stop()
        if front:
            front.close()
        workspace.close()


def _stop_with(owner_pid: int, supervisor: Supervisor) -> None:
    # Not a pipe, which the owner's forked children would hold open.
    with suppress(psutil.NoSuchProcess):
        owner = psutil.Process(owner_pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_ROUND_SECONDS)
    supervisor.request_stop()
    supervisor.request_stop()  # Nobody is left to drain for.


def _attend(parts: _Parts, chore: Callable[[], None] | None = None) -> None:
    supervisor = parts.supervisor
    while not supervisor.stop_requests:
        supervisor.attend()
        if parts.front:
            parts.front.attend(lambda: supervisor.stop_requests > 0)
        if chore:
            chore()
        supervisor.rest(_LOADING_ROUND_SECONDS if supervisor.endpoints.loading() else _ROUND_SECONDS)
