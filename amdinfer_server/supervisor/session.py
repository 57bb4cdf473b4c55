"""One run of Triton as the supervisor sees it: the process, its stubs and its locked repository API."""

from __future__ import annotations

import contextlib
import json
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import amdinfer_client as client_errors
from amdinfer_client.admin import CONTROL_MODEL, connect, wording
from amdinfer_server.errors import InvalidRequest, NotFound, ServerError
from amdinfer_server.supervisor.absent_backends import absent_backends
from amdinfer_server.supervisor.launcher import Launcher
from amdinfer_server.supervisor.network import admin_protocol
from amdinfer_server.supervisor.options import Options
from amdinfer_server.supervisor.queues import bound_queues
from amdinfer_server.supervisor.workspace import Workspace
from amdinfer_server.triton.stubs import Stubs

SERVE_THE_REST = "(--exit-on-error=false serves the other models)"
_CALL_SECONDS = 30


class TritonGone(ServerError):
    """This run of Triton ended during a call."""


class Session:
    def __init__(
        self,
        options: Options,
        workspace: Workspace,
        launcher: Launcher,
        repositories: Sequence[str],
        models: Sequence[str],
        exit_on_error: bool,
    ) -> None:
        self._options = options
        self._workspace = workspace
        self._exit_on_error = exit_on_error
        self._locks = launcher.locks
        self._backends = launcher.backends
        if exit_on_error and (
            absent := absent_backends([workspace.endpoints / name for name in models], self._backends)
        ):
            raise ServerError(f"{absent}\n{SERVE_THE_REST}")
        self.services = launcher.services()
        self.process = launcher.launch(repositories, models, exit_on_error)
        self.stubs = Stubs(self.process.pid, workspace.endpoints, workspace.pulses, options.hung_seconds)
        self.is_ending = False
        self.is_hung = False
        self.culprits: dict[str, str] = {}
        """The loads for whose sake this run was ended, and what went wrong with each."""
        protocol = admin_protocol(options)
        self._api = connect(protocol, self.services[protocol].address, launcher.locks.headers(protocol))

    def wait_until_open(self, is_cancelled: Callable[[], bool]) -> None:
        """Triton opens its ports once it has tried every model."""
        deadline = time.monotonic() + self._options.load_seconds
        next_look, has_hidden = time.monotonic() + 0.1, False
        while not all(service.is_open() for service in self.services.values()):
            if not self.process.running:
                self.process.kill()
                failed_model = self._failed_model() if self._exit_on_error else None
                raise ServerError(failed_model or self.process.cause_of_exit())
            if is_cancelled():
                raise ServerError("the server is shutting down")
            if time.monotonic() > deadline:
                raise ServerError(
                    f"the models took over {self._options.load_seconds:g} s (--load-timeout-secs)"
                )
            # Any sooner, and it could take the blanks for the keys.
            if not has_hidden and (has_hidden := self.process.has_logged or self.stubs.any_named()):
                self._locks.hide(self.process.pid)
            if time.monotonic() > next_look:
                next_look = time.monotonic() + 0.1
                self.stubs.discover()
                self.stubs.inspect()
                for model in self.stubs.stuck_loads():
                    raise ServerError(died_while_loading(model))
            time.sleep(0.01)
        if not has_hidden:
            self._locks.hide(self.process.pid)
        if limit := self._options.queue_limit:
            arguments = self.services["metrics"], self._workspace.pulses, limit, lambda: self.is_ending
            threading.Thread(target=bound_queues, args=arguments, daemon=True).start()
        if admin_protocol(self._options) == "grpc":  # Over HTTP a slow load could hold up the probe.
            threading.Thread(target=self._probe, daemon=True).start()

    def load(self, name: str) -> None:
        if absent := absent_backends([self._workspace.endpoints / name], self._backends):
            raise InvalidRequest(absent)
        try:
            self._api.load_model(name, self._options.load_seconds)
        except client_errors.TimeoutError:
            self.stubs.kill_loading(name)
            raise ServerError(
                f"'{name}' did not load within {self._options.load_seconds:g} s (--load-timeout-secs)"
            ) from None
        except ValueError as error:
            if isinstance(error, client_errors.BadStatus):
                raise self._load_error(name, str(error)) from None
            raise TritonGone(f"Triton stopped before it loaded '{name}'") from None  # The channel is closed.
        except client_errors.BadStatus as error:
            if wording.STUB_DIED_LOADING.match(str(error)):
                raise ServerError(died_while_loading(name)) from None
            if isinstance(error, client_errors.ConnectionError):
                raise TritonGone(f"Triton stopped while it loaded '{name}'") from None
            raise self._load_error(name, str(error)) from None
        self.stubs.mark_serving(name)

    def unload(self, name: str, after_crash: bool = False) -> None:
        """New requests are refused at once, and those under way finish in the background."""
        self.stubs.retire(name, after_crash)
        try:
            self._api.unload_model(name, _CALL_SECONDS)
        except client_errors.ConnectionError:  # With Triton gone, so is the model.
            return
        except client_errors.BadStatus as error:
            raise ServerError(f"Triton did not unload '{name}': {error}") from error

    def is_ready(self, name: str) -> bool:
        try:
            return self._api.model_ready(name, "", _CALL_SECONDS)
        except client_errors.BadStatus:
            return False

    def config(self, name: str, version: str = "") -> dict[str, Any]:
        try:
            return self._api.model_config(name, version, _CALL_SECONDS)
        except client_errors.BadStatus as error:
            raise ServerError(f"Triton does not describe '{name}': {error}") from None

    def is_streaming(self, name: str) -> bool:
        try:
            config = self._api.model_config(name, "", _CALL_SECONDS)
        except client_errors.BadStatus:
            return False
        return bool(config.get("model_transaction_policy", {}).get("decoupled"))

    def index(self) -> list[dict[str, Any]]:
        try:
            return self._api.repository_index(_CALL_SECONDS)
        except client_errors.BadStatus as error:
            raise ServerError(f"Triton does not answer its supervisor: {error}") from error

    def states(self) -> dict[str, set[str]]:
        """The states of each model's versions, such as READY and UNLOADING."""
        states: dict[str, set[str]] = {}
        for row in self.index():
            states.setdefault(row["name"], set()).add(row.get("state", ""))
        return states

    def drain(self, seconds: float, is_cancelled: Callable[[], bool]) -> None:
        """Let requests finish and workers close. Triton's own SIGTERM would wait for idle connections too."""
        self.is_ending = True
        if not seconds or is_cancelled() or not self.process.running:
            return
        deadline = time.monotonic() + seconds
        with contextlib.suppress(ServerError):
            names = [
                name for name, states in self.states().items() if "READY" in states and name != CONTROL_MODEL
            ]
            for name in names:
                if not is_cancelled():
                    self.unload(name)
            while time.monotonic() < deadline and not is_cancelled():
                states = self.states()
                self.stubs.inspect()
                unloading = (name for name, state in states.items() if "UNLOADING" in state and name in names)
                if all(map(self.stubs.has_only_dead, unloading)):
                    break
                time.sleep(0.05)
        if any(flag.startswith("--trace") for flag in self._options.triton_flags) and not is_cancelled():
            self.process.interrupt(grace=5)

    def close(self) -> None:
        self.is_ending = True
        self.process.kill()
        self._api.close()
        self._workspace.clear_run()

    def _failed_model(self) -> str | None:
        if not (line := self.process.find_in_log(wording.LOG_FAILED_LOAD)):
            return None
        with contextlib.suppress(ValueError):
            if found := wording.FAILED_LOAD.match(json.loads(line)):
                error = self._load_error(found[1], found[2])
                return str(error) if found[1] == CONTROL_MODEL else f"{error}\n{SERVE_THE_REST}"
        return None

    def _probe(self) -> None:
        """It takes two silences in a row, since one may only mean that this process was suspended."""
        silences = 0
        while not self.is_ending and silences < 2:
            try:
                self._api.server_live(max(self._options.hung_seconds / 2, 2))
                silences = 0
            except client_errors.TimeoutError:
                silences += 1
            except (client_errors.BadStatus, ValueError):  # The process is watched for its end elsewhere.
                pass
            time.sleep(0 if silences else min(self._options.hung_seconds / 4, 10))
        self.is_hung = silences == 2

    def _load_error(self, name: str, message: str) -> ServerError:
        if wording.NOT_IN_REPOSITORY.match(message):  # What is wrong with the config is only in the log.
            cause = self.process.find_in_log(wording.LOG_BAD_CONFIG.format(model=re.escape(name)))
            if cause and wording.BAD_SYNTAX.match(cause):
                cause = f"in its config.pbtxt, {self.process.find_in_log(wording.LOG_SYNTAX_FAULT) or cause}"
            return InvalidRequest(f"'{name}' failed to load: {cause or message}")
        cause = wording.LOAD_CAUSE.findall(message)[0]
        kind = NotFound if wording.NO_MODEL_FILE.match(cause) else ServerError
        folder = f"{self._workspace.endpoints}/"
        places = (
            f" ({file}, line {line})"
            for file, line in wording.LOAD_FRAME.findall(message)
            if file.startswith(folder)
        )
        return kind(f"'{name}' failed to load: {cause}{next(places, '')}")


def died_while_loading(name: str) -> str:
    model = f"'{name}'" if name else "a model"
    return f"the process of {model} died while it loaded; the server's log may say why"
