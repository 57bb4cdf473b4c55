"""Triton's repository API as the gateway offers it: the same calls, on the supervisor's table."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from amdinfer_client.admin import HIDDEN_PREFIX, wording
from amdinfer_server.errors import InvalidRequest, NoSuchModel, ServerError
from amdinfer_server.repository.folders import find_model, list_models
from amdinfer_server.repository.names import check_name, is_valid_name
from amdinfer_server.repository.overrides import overridden
from amdinfer_server.supervisor.models import Models
from amdinfer_server.supervisor.operations import Operations
from amdinfer_server.supervisor.rollouts import Rollouts, Wish
from amdinfer_server.supervisor.supervisor import Supervisor
from shm.caches import keep


class Refused(ServerError):
    kind = "refused"


class RepositoryApi:
    def __init__(self, supervisor: Supervisor, models: Models, operations: Operations) -> None:
        self._supervisor = supervisor
        self._options = supervisor.options
        self._endpoints = supervisor.endpoints
        self._models = models
        self._operations = operations
        self._rollouts = Rollouts(self._endpoints, self._options)
        self._unloaded: dict[str, tuple[int, ...]] = {}

    def table(self) -> Operations:
        own = {operation.__name__: operation for operation in (self.index, self.load, self.unload)}
        return {"runs_worker": self._operations["runs_worker"], **own}

    def index(self) -> list[dict[str, Any]]:
        """Triton sees only the folders that are loaded."""
        rows = [
            row for row in self._supervisor.session().index() if not row["name"].startswith(HIDDEN_PREFIX)
        ]
        listed = {row["name"] for row in rows}
        for name in {folder.name for folder in list_models(self._options.repositories)} - listed:
            if cause := self._operations["load_error"](name=name):
                rows.append({"name": name, "state": wording.UNAVAILABLE, "reason": cause})
            elif versions := self._unloaded.get(name):
                state = {"state": wording.UNAVAILABLE, "reason": wording.UNLOADED}
                rows += [{"name": name, "version": str(version), **state} for version in versions]
            elif not name.startswith(HIDDEN_PREFIX):
                rows.append({"name": name})
        return sorted(rows, key=lambda row: row["name"])

    def load(self, name: str, config: str) -> None:
        self._require_explicit_control()
        try:
            if config:
                self._load_with(check_name(name, "a model"), config)
            else:
                self._operations["model_load"](name=name, parameters={})
        except NoSuchModel as error:
            raise NoSuchModel(
                f"failed to load '{name}', failed to poll from model repository: {error}"
            ) from None

    def unload(self, name: str, with_steps: bool) -> None:
        """All of it goes, where amdinfer's unload takes one instance away."""
        self._require_explicit_control()
        if name.startswith(HIDDEN_PREFIX):
            raise InvalidRequest(f"'{name}' is part of the server and cannot be unloaded")
        if (endpoint := self._endpoints.get(name)) is None:
            if is_valid_name(name):
                self._endpoints.unload_stray(name)
            return
        steps = [
            step for step, _ in endpoint.recipe.steps if with_steps and not step.startswith(HIDDEN_PREFIX)
        ]
        keep(self._unloaded, name, endpoint.recipe.versions)
        self._endpoints.remove(endpoint)
        for step in steps:
            if not self._endpoints.users_of(step):
                self.unload(step, with_steps)

    def _load_with(self, name: str, config: str) -> None:
        try:
            override = json.loads(config)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"the parameter 'config' is not JSON: {error!s:.100}") from None
        if name.startswith(HIDDEN_PREFIX):
            raise InvalidRequest(f"the name '{name}' is the server's own")
        folder = find_model(self._options.repositories, name)
        recipe = self._rollouts.recipe(folder, {}, Wish())
        if recipe.worker or recipe.steps:
            raise InvalidRequest(
                f"'{name}' is an ensemble or has an amdinfer config, so it takes no 'config'; edit its files"
            )
        session = self._supervisor.session()
        running = session.config(recipe.family) if session.is_ready(recipe.family) else {}
        text, versions = overridden(recipe, override, running)
        with self._endpoints.holding(recipe := replace(recipe, text=text, versions=versions)) as endpoint:
            recipe = self._rollouts.beside_those_in_use(endpoint, recipe, Wish())
            self._models.chains.deploy(endpoint, recipe, share=True)
        self._endpoints.review_users(endpoint)

    def _require_explicit_control(self) -> None:
        if self._options.control_mode != "explicit":
            raise Refused("explicit model load / unload is not allowed if polling is enabled")
