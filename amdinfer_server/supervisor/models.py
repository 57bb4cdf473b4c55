"""Loads models by the name of their folder: on request, at the start, and as a repository changes."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.errors import InvalidRequest, NotFound, ServerError
from amdinfer_server.repository.folders import find_model, is_remote, list_models, near_misses
from amdinfer_server.repository.monitor import Monitor
from amdinfer_server.repository.names import check_name, is_valid_name
from amdinfer_server.repository.recipes import Recipe, folder_recipe
from amdinfer_server.supervisor.session import SERVE_THE_REST
from amdinfer_server.supervisor.supervisor import Supervisor

WATCH_SECONDS = 0.25

log = logging.getLogger(__name__)


class Models:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._options = supervisor.options
        self._endpoints = supervisor.endpoints
        self._is_monitoring = False

    def load(self, name: str, parameters: Mapping[str, object], share: bool = True) -> str:
        *steps, model = self._with_steps(self._recipe(name, parameters))
        step_names = [self._endpoints.load(step) for step in steps]
        endpoint = self._endpoints.load(model, share)
        for step_name in step_names:  # Triton may have loaded it again, with new processes.
            self._supervisor.session().stubs.mark_serving(step_name)
        return endpoint

    def enrol(self, names: list[str], strict: bool) -> None:
        """Put models on the list for Triton's first start. "*" stands for all."""
        if "*" in names:
            names = [name for name in names if name != "*"] + self._all_names()
        for name in names:
            try:
                for recipe in self._with_steps(self._recipe(name, {})):
                    self._endpoints.enrol(recipe)
            except ServerError as error:
                if strict:
                    raise ServerError(f"{error}\n{SERVE_THE_REST}") from None
                self._report(name, error)

    def load_all(self) -> None:
        """Load what the repositories hold, side by side. A failure is logged and kept for `load_error`."""
        loads = [self._in_background(name, partial(self.load, name, {})) for name in self._all_names()]
        for load in loads:
            load.join()

    def monitor(self, seconds: float = WATCH_SECONDS, follow_edits: bool = False) -> None:
        if not self._is_monitoring:
            self._is_monitoring = True
            threading.Thread(target=self._watch, args=(Monitor(follow_edits), seconds), daemon=True).start()

    def offer_all(self) -> None:
        """Show Triton the folders that are not loaded, for an operator with a key to its repository API."""
        view = self._supervisor.view
        for folder in list_models(self._options.repositories):
            if is_valid_name(folder.name) and not view.holds(folder.name):
                try:
                    view.put(folder.name, folder_recipe(folder, {}), 1)
                except (ServerError, OSError):
                    continue

    def _watch(self, monitor: Monitor, seconds: float) -> None:
        while not self._supervisor.stop_requests:
            changes = monitor.scan(self._options.repositories, time.monotonic())
            for folder in changes.gone:
                self._in_background(folder.name, partial(self._unload_watched, folder))
            for folder in changes.whole:
                self._in_background(folder.name, partial(self._load_watched, folder, monitor))
            time.sleep(seconds)

    def _load_watched(self, folder: Path, monitor: Monitor) -> None:
        before = self._endpoints.made_from(folder)
        name = self.load(folder.name, {})
        monitor.mark_loaded(folder)
        # An edit to an amdinfer config changes the parameters, and so makes another endpoint.
        if self._options.control_mode == "poll":
            for endpoint in before:
                if endpoint.name != name:
                    self._endpoints.remove(endpoint)

    def _unload_watched(self, folder: Path) -> None:
        for endpoint in self._endpoints.made_from(folder):
            self._endpoints.remove(endpoint)

    def _in_background(self, name: str, work: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except ServerError as error:
                if not self._supervisor.stop_requests:
                    self._report(name, error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _report(self, name: str, error: ServerError) -> None:
        log.warning("%s", error)
        self._endpoints.note_error(name, str(error))

    def _all_names(self) -> list[str]:
        folders: dict[str, Path] = {}
        for folder in list_models(self._options.repositories):
            if folders.setdefault(folder.name, folder) != folder:
                log.warning("%s is not served: %s has the same name", folder, folders[folder.name])
        for folder in near_misses(self._options.repositories):
            log.warning("%s is not served: it needs a config.pbtxt, or its model as 1/model.onnx", folder)
        return list(folders)

    def _recipe(self, name: str, parameters: Mapping[str, object]) -> Recipe:
        if check_name(name, "a model").lower() == CONTROL_MODEL:
            raise InvalidRequest(f"the name '{CONTROL_MODEL}' is the server's own")
        try:
            return folder_recipe(find_model(self._options.repositories, name), parameters)
        except NotFound:
            if parameters or not any(map(is_remote, self._options.repositories)):
                raise
            return Recipe(name)

    def _with_steps(self, recipe: Recipe, within: tuple[str, ...] = ()) -> list[Recipe]:
        """The models that an ensemble needs, and then the recipe itself."""
        if recipe.family in within:
            raise InvalidRequest(f"the ensemble '{recipe.family}' is a step of itself")
        steps = (self._recipe(step, {}) for step in recipe.steps())
        return [
            *(need for step in steps for need in self._with_steps(step, (*within, recipe.family))),
            recipe,
        ]
