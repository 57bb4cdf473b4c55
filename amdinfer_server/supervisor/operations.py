"""What the supervisor does on request: some for any client, the rest only for the script that owns it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from amdinfer_client.admin import CONTROL_MODEL, wording
from amdinfer_server.errors import InvalidRequest, NoSuchModel, NotFound, ServerError
from amdinfer_server.repository.names import is_valid_name
from amdinfer_server.repository.recipes import worker_recipe
from amdinfer_server.repository.versions import version_number
from amdinfer_server.supervisor.capabilities import Capabilities
from amdinfer_server.supervisor.front import Front
from amdinfer_server.supervisor.models import Models
from amdinfer_server.supervisor.options import LOOPBACK, Listener
from amdinfer_server.supervisor.rollouts import Wish
from amdinfer_server.supervisor.supervisor import Supervisor
from amdinfer_server.supervisor.table import Endpoint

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
        questions = (self.load_error, self.absence, self.statuses, self.runs_worker, self.restarts)
        machine = (self._capabilities.has_hardware, self._capabilities.extensions)
        return {operation.__name__: operation for operation in (*loads, *questions, *machine)}

    def worker_load(self, name: str, parameters: dict) -> str:
        with self._loading(name, is_listed=False):
            share = _take_share(parameters)
            return self._models.chains.load(worker_recipe(name, parameters), share)

    def model_load(self, name: str, parameters: dict, version: str = "", switch: bool = False) -> str:
        with self._loading(name, is_listed=True):
            share = _take_share(parameters)
            return self._models.load(name, parameters, share, Wish(version, switch))

    def unload(self, name: str, version: str = "") -> None:
        self._require_explicit_control()
        number = version_number(version) if version else None
        if (apart := self._endpoints.find(f"{name}_{version}")) and apart.recipe.versions == (number,):
            name, number = apart.name, None
        elif version and ((endpoint := self._endpoints.find(name)) is None or endpoint.recipe.is_remote):
            rows = (row for row in self._supervisor.session().index() if row["name"] == name)
            served = [row["version"] for row in rows if row.get("state") == wording.READY]
            if version not in served:
                return
            if len(served) > 1:
                raise InvalidRequest(f"'{name}' is in no local repository, so its versions unload together")
        if not self._endpoints.unload(name, number) and is_valid_name(name) and name != CONTROL_MODEL:
            self._endpoints.failures.clear(name)
            # What a remote repository or the operator's own key loaded is not in the table.
            self._endpoints.unload_stray(name)

    def load_error(self, name: str) -> str | None:
        """Why `name` is not there. None if it is, or may soon be."""
        if (endpoint := self._endpoints.get(name)) is None:
            return self._endpoints.failures.cause_of(name)
        for step in sorted(self._endpoints.steps_of(endpoint.recipe)):
            if not self._endpoints.get(step) and (cause := self._endpoints.failures.cause_of(step)):
                return f"its step '{step}' is gone: {cause}"
        return endpoint.outage

    def absence(self, name: str, version: str = "") -> dict[str, Any]:
        """For a caller who did not find a model: whether to wait for it, and if not, why it failed."""
        endpoint, cause = self._endpoints.get(name), self.load_error(name)
        if endpoint and version and endpoint.instances and version not in map(str, endpoint.recipe.versions):
            endpoint = endpoint if endpoint.is_loading else self._endpoints.get(f"{name}_{version}")
        is_coming = bool(self._supervisor.stop_requests or (endpoint and not cause))
        return {"coming": is_coming, "cause": cause}

    def statuses(self) -> dict[str, dict[str, Any]]:
        """What Triton cannot tell of each endpoint, and the models that failed to load."""
        failures, statuses = self._endpoints.failures, {}
        for endpoint in self._endpoints.loaded():
            if not endpoint.is_hidden:
                statuses[endpoint.name] = {
                    "chosen": endpoint.recipe.is_chosen,
                    "next": endpoint.recipe.next,
                    "warnings": self._warnings_of(endpoint),
                    "error": self.load_error(endpoint.name) or failures.cause_of(endpoint.name),
                }
        gone = {name: cause for name, cause in failures.listed().items() if not self._endpoints.find(name)}
        return statuses | {name: {"error": cause} for name, cause in gone.items()}

    def runs_worker(self, name: str) -> bool:
        endpoint = self._endpoints.get(name)
        return bool((endpoint and endpoint.runs_worker) or self._endpoints.instances.of(name))

    def restarts(self) -> dict[str, Any]:
        workers = {endpoint.name: 0 for endpoint in self._endpoints.loaded() if not endpoint.is_hidden}
        workers |= dict(self._supervisor.recovery.restarts)
        return {"workers": workers, "triton": self._supervisor.triton_restarts}

    def _warnings_of(self, endpoint: Endpoint) -> list[str]:
        runner = (endpoint.recipe.parts and self._endpoints.get(endpoint.recipe.parts[0])) or endpoint
        of_files = runner.entry.warnings if runner.entry else ()
        return [*endpoint.recipe.warnings, *of_files, *self._endpoints.instances.warnings_of(runner.name)]

    @contextmanager
    def _loading(self, name: str, is_listed: bool) -> Iterator[None]:
        self._require_explicit_control()
        try:
            yield
        except ServerError as error:
            if is_valid_name(name):
                self._endpoints.failures.note(name, str(error), is_listed and type(error) is not NoSuchModel)
            raise

    def _require_explicit_control(self) -> None:
        if (mode := self._supervisor.options.control_mode) != "explicit":
            raise InvalidRequest(
                f"this server runs with --model-control-mode={mode}, so clients cannot load or unload; "
                "start it with --model-control-mode=explicit --load-model=*"
            )


class OwnerOperations:
    def __init__(self, supervisor: Supervisor, models: Models, front: Front | None) -> None:
        self._supervisor = supervisor
        self._front = front
        self._models = models
        self._grants = supervisor.workspace.grants

    def table(self) -> Operations:
        operations = (self.listen, self.grpc_address, self.set_repository, self.monitor, self.grant)
        return {operation.__name__: operation for operation in operations}

    def listen(self, http: int, grpc: int) -> None:
        """0 closes a port."""
        on_http, on_grpc = (Listener(LOOPBACK, port) if port else None for port in (http, grpc))
        if self._front:
            self._front.listen(on_http, on_grpc, self._supervisor.session)
        else:
            self._supervisor.listen(on_http, on_grpc)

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
