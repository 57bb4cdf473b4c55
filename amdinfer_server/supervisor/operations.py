"""What the supervisor does on request: some for any client, the rest only for the script that owns it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.errors import InvalidRequest, NotFound, ServerError
from amdinfer_server.repository.names import is_valid_name
from amdinfer_server.repository.recipes import worker_recipe
from amdinfer_server.supervisor.capabilities import Capabilities
from amdinfer_server.supervisor.models import Models
from amdinfer_server.supervisor.options import LOOPBACK, Listener
from amdinfer_server.supervisor.supervisor import Supervisor
from amdinfer_worker.running.pulse import read_pulses

Operations = Mapping[str, Callable[..., Any]]
"""Each takes keyword arguments from JSON, whose types are checked against its annotations."""


class ClientOperations:
    def __init__(self, supervisor: Supervisor, models: Models, capabilities: Capabilities) -> None:
        self._supervisor = supervisor
        self._endpoints = supervisor.endpoints
        self._models = models
        self._capabilities = capabilities

    def table(self) -> Operations:
        loads = (self.worker_load, self.model_load, self.unload)
        questions = (self._endpoints.load_error, self.runs_worker, self.restarts)
        machine = (self._capabilities.has_hardware, self._capabilities.extensions)
        return {operation.__name__: operation for operation in (*loads, *questions, *machine)}

    def worker_load(self, name: str, parameters: dict) -> str:
        with self._loading(name):
            share = _take_share(parameters)
            return self._endpoints.load(worker_recipe(name, parameters), share)

    def model_load(self, name: str, parameters: dict) -> str:
        with self._loading(name):
            share = _take_share(parameters)
            return self._models.load(name, parameters, share)

    def unload(self, name: str) -> None:
        self._require_explicit_control()
        # What a remote repository or the operator's own key loaded is not in the table.
        if not self._endpoints.unload(name) and is_valid_name(name) and name != CONTROL_MODEL:
            self._endpoints.unload_stray(name)

    def runs_worker(self, name: str) -> bool:
        if (endpoint := self._endpoints.get(name)) and endpoint.runs_worker:
            return True
        return any(pulse.model == name for pulse in read_pulses(self._supervisor.workspace.pulses))

    def restarts(self) -> dict[str, Any]:
        workers = {
            endpoint.name: 0 for endpoint in self._endpoints.loaded() if endpoint.name != CONTROL_MODEL
        }
        workers |= dict(self._supervisor.recovery.restarts)
        return {"workers": workers, "triton": self._supervisor.triton_restarts}

    @contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        self._require_explicit_control()
        try:
            yield
        except ServerError as error:
            if is_valid_name(name):
                self._endpoints.note_error(name, str(error))
            raise

    def _require_explicit_control(self) -> None:
        if (mode := self._supervisor.options.control_mode) != "explicit":
            raise InvalidRequest(
                f"this server runs with --model-control-mode={mode}, so clients cannot load or unload; "
                "start it with --model-control-mode=explicit --load-model=*"
            )


class OwnerOperations:
    def __init__(self, supervisor: Supervisor, models: Models) -> None:
        self._supervisor = supervisor
        self._models = models
        self._grants = supervisor.workspace.grants

    def table(self) -> Operations:
        operations = (self.listen, self.grpc_address, self.set_repository, self.monitor, self.grant)
        return {operation.__name__: operation for operation in operations}

    def listen(self, http: int, grpc: int) -> None:
        """0 closes a port."""
        self._supervisor.listen(*(Listener(LOOPBACK, port) if port else None for port in (http, grpc)))

    def grpc_address(self) -> str:
        return self._supervisor.session().services["grpc"].address

    def set_repository(self, path: str, load_existing: bool) -> None:
        if not os.path.isdir(path):
            raise NotFound(f"the model repository {path} is not a folder")
        self.grant(path)
        self._supervisor.options.repositories = [path]
        if load_existing:
            self._models.load_all()

    def monitor(self) -> None:
        self._models.monitor()

    def grant(self, path: str) -> None:
        """Let requests name this file, or what is in this folder."""
        with suppress(FileExistsError):
            (self._grants / hashlib.sha256(os.fsencode(path)).hexdigest()).symlink_to(path)


def _take_share(parameters: dict) -> bool:
    share = str(parameters.pop("share", True)).strip().lower()
    if share not in ("true", "false", "1", "0"):
        raise InvalidRequest("the parameter 'share' must be true or false")
    return share in ("true", "1")
