"""Keeps one Triton running with the endpoint table's models, across crashes and changes of port."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from amdinfer_client.admin import CONTROL_MODEL, wording
from amdinfer_server.errors import ServerError
from amdinfer_server.repository.folders import is_remote
from amdinfer_server.repository.recipes import folder_recipe
from amdinfer_server.repository.view import View
from amdinfer_server.supervisor import completer
from amdinfer_server.supervisor.endpoints import Endpoint, Endpoints
from amdinfer_server.supervisor.launcher import Launcher
from amdinfer_server.supervisor.options import Listener, Options
from amdinfer_server.supervisor.recovery import Backoff, Recovery
from amdinfer_server.supervisor.session import Session, died_while_loading
from amdinfer_server.supervisor.workspace import Workspace
from amdinfer_server.triton.stub_site import COMPLETER

_HURRIED_DRAIN_SECONDS = 3
_CONTROL_FOLDER = Path(__file__).resolve().parent / "control_model"

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, options: Options, workspace: Workspace, launcher: Launcher) -> None:
        self.options = options
        self.view = View(workspace.endpoints, options.copy_limit_mb << 20, options.has_repository_key)
        (workspace.grants / "copies").symlink_to(self.view.copies)  # They stand in for the repositories.
        self.endpoints = Endpoints(self.view, workspace, self.session, options)
        self.recovery = Recovery(self.endpoints, self._replace, options)
        self.triton_restarts = 0
        self.stop_requests = 0
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.workspace = workspace
        self._launcher = launcher
        self._session: Session | None = None
        self._has_started = False
        self._transition = threading.RLock()
        """Held while Triton is started, replaced or stopped."""
        self._backoff = Backoff(options.restart_limit)

    def start(self) -> None:
        """The first start of a command-line server, where a model that fails to load may end it."""
        with self._transition:
            self._enrol_control()
            with contextlib.ExitStack() as stack:
                if completer.is_wanted(self.view.path, self.endpoints.loaded()):
                    socket = self.workspace.completed / COMPLETER
                    stack.enter_context(completer.running(socket, self._launcher.environment()))
                missing = self._launch(self.endpoints.loaded(), self.options.exit_on_error)
            for endpoint in missing:
                if endpoint.name == CONTROL_MODEL:
                    raise ServerError(
                        f"the server's own model '{CONTROL_MODEL}' did not load; the log says why"
                    )
                threading.Thread(target=self._learn_why, args=(endpoint,), daemon=True).start()

    @contextlib.contextmanager
    def behind_closed_ports(self) -> Iterator[None]:
        """Before `start`: take loads in a Triton that no client can reach, and so think ready too soon."""
        options, is_over = self.options, threading.Event()
        ports, options.http, options.grpc = (options.http, options.grpc), None, None

        def attend() -> None:
            with contextlib.suppress(ServerError):  # The load under way fails too, and says why.
                while not is_over.wait(0.1):
                    self.attend()

        attendant = threading.Thread(target=attend, daemon=True)
        attendant.start()
        try:
            yield
        finally:
            is_over.set()
            attendant.join()
            with self._transition:
                self._end(options.drain_seconds)
                options.http, options.grpc = ports

    def session(self, ended: Session | None = None) -> Session:
        """A running Triton, started now if need be. `ended` is one that has just failed the caller."""
        deadline = time.monotonic() + 10
        while not self.stop_requests:
            with self._transition:
                if self._session is None and not self.stop_requests:
                    self._replay()
                session = self._session
                if (
                    session
                    and session.process.running
                    and (session is not ended or time.monotonic() > deadline)
                ):
                    return session
            time.sleep(0.05)
        raise ServerError("the server is shutting down")

    def listen(self, http: Listener | None, grpc: Listener | None) -> None:
        """Triton fixes its ports at launch, so a change drains it, starts another and replays the table."""
        options = self.options
        with self._transition:
            before = (options.http, options.grpc)
            if (http, grpc) == before:
                return
            self._launcher.check(dataclasses.replace(options, http=http, grpc=grpc), already_open=before)
            options.http, options.grpc = http, grpc
            if self._session is None and not (http or grpc):
                return
            self._end(self.options.drain_seconds)
            try:
                self._replay()
            except ServerError:
                options.http, options.grpc = before
                if self._has_started:
                    with contextlib.suppress(ServerError):  # The next round of checks tries again.
                        self._replay()
                raise

    def attend(self) -> None:
        """One round of checks. Raises ServerError when Triton cannot be kept alive."""
        if not self._transition.acquire(blocking=False):
            return
        try:
            if (session := self._session) is None:
                if self._has_started and not self.stop_requests:
                    self._restart("Triton did not start")
                return
            if session.is_hung or not session.process.running:
                self._end(0)
                self._restart(
                    "Triton stopped answering" if session.is_hung else session.process.cause_of_exit()
                )
                return
            if loading := self.endpoints.loading():
                session.stubs.discover()
            self.recovery.attend(session)
            if stuck := session.stubs.stuck_loads():
                # Only a new Triton frees the name and the thread that such a load holds.
                names = [endpoint.name for endpoint in loading] if "" in stuck else stuck
                session.culprits = {name: died_while_loading(name) for name in names}
                self._replace(session, died_while_loading(stuck[0]), without=names)
                for endpoint in self.endpoints.loaded():  # It was serving, and only a change to it failed.
                    if endpoint.name in names and endpoint.name != CONTROL_MODEL and self._session:
                        self.recovery.revive(endpoint, "was lost in a reload", self._session)
        finally:
            self._transition.release()

    def request_stop(self) -> None:
        """Safe in a signal handler. The first request drains, and a second does not."""
        self.stop_requests += 1
        self._alarm.put(None)

    def rest(self, seconds: float) -> None:
        """Sleep, but not past a request to stop."""
        with contextlib.suppress(queue.Empty):
            self._alarm.get(timeout=seconds)

    def stop(self) -> None:
        self.stop_requests = self.stop_requests or 1
        with self._transition:
            self._end(self.options.drain_seconds)

    def _replace(self, session: Session, cause: str, without: list[str]) -> None:
        """Restart a Triton that runs, but that a dead worker has left waiting for ever."""
        with self._transition:
            if self._session is session and not self.stop_requests:
                log.warning("%s; restarting Triton, which would wait for it", cause)
                self._end(min(self.options.drain_seconds, _HURRIED_DRAIN_SECONDS))
                with contextlib.suppress(ServerError):  # The next round of checks tries again.
                    self._replay(without)
                self.triton_restarts += 1

    def _restart(self, cause: str) -> None:
        while (delay := self._backoff.next_delay(time.monotonic())) is not None:
            log.warning("%s\nrestarting Triton", cause)
            self.rest(delay)
            if self.stop_requests:
                return
            try:
                self._replay()
            except ServerError as error:
                cause = str(error)
                continue
            self._backoff.started(time.monotonic())
            self.triton_restarts += 1
            return
        raise ServerError(f"{cause}\ngave up after {self.options.restart_limit} restarts in a row")

    def _replay(self, without: list[str] | None = None) -> None:
        endpoints = [endpoint for endpoint in self.endpoints.loaded() if endpoint.name not in (without or ())]
        control = self._enrol_control()
        if not any(endpoint is not control for endpoint in endpoints):
            # The script that owns us needs no control model, and so need not wait for its load.
            self._launch([])
            threading.Thread(target=self._load_control, args=(control, self._session), daemon=True).start()
            return
        endpoints = list(dict.fromkeys([control, *endpoints]))
        try:
            missing = self._launch(endpoints)
        except ServerError as error:
            if self.stop_requests:
                raise
            log.warning("%s\nstarting Triton empty, and then its models one by one", error)
            self._launch([])
            missing = endpoints
        assert self._session
        for endpoint in missing:
            self.recovery.revive(endpoint, "did not load with Triton", self._session)

    def _launch(self, endpoints: list[Endpoint], exit_on_error: bool = False) -> list[Endpoint]:
        """Start Triton with these, and return those that did not load."""
        remote = list(filter(is_remote, self.options.repositories))
        everything = endpoints and remote and "*" in self.options.startup_models
        models = ["*"] if everything else [endpoint.name for endpoint in endpoints]
        repositories = [str(self.view.path), *remote]
        for endpoint in endpoints:
            self.view.secure(endpoint.name)
        session = Session(self.options, self.workspace, self._launcher, repositories, models, exit_on_error)
        try:
            session.wait_until_open(lambda: self.stop_requests > 0)
            states = session.states() if endpoints else {}
        except BaseException as error:
            session.close()
            if isinstance(error, ServerError):
                raise self.view.in_users_terms(error) from None
            raise
        session.stubs.mark_serving(*states)
        self.endpoints.note_loaded(endpoints, session)
        self._session, self._has_started = session, True
        return [endpoint for endpoint in endpoints if wording.READY not in states.get(endpoint.name, ())]

    def _end(self, drain_seconds: float) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        try:
            session.drain(drain_seconds, lambda: self.stop_requests > 1)
        finally:
            session.close()

    def _enrol_control(self) -> Endpoint:
        return self.endpoints.get(CONTROL_MODEL) or self.endpoints.enrol(
            dataclasses.replace(folder_recipe(_CONTROL_FOLDER, {}), family=CONTROL_MODEL)
        )

    def _load_control(self, control: Endpoint, session: Session) -> None:
        try:
            session.load(CONTROL_MODEL)
        except ServerError as error:
            self.recovery.revive(control, f"did not load ({error})", session)

    def _learn_why(self, endpoint: Endpoint) -> None:
        """Triton tells the cause of a failure only to a load call, and a wait for the model wants it."""
        with endpoint.lock:
            try:
                if not endpoint.is_removed:
                    self.endpoints.resize(endpoint, 1)
            except ServerError as error:
                self.endpoints.forget(endpoint, str(error))
