"""Loads models by the name of their folder: on request, at the start, and as a repository changes."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from amdinfer_client.admin import HIDDEN_PREFIX
from amdinfer_server.errors import InvalidRequest, NoSuchModel, NotFound, ServerError
from amdinfer_server.repository.folders import find_model, is_remote, list_models, near_misses
from amdinfer_server.repository.monitor import Monitor
from amdinfer_server.repository.names import check_name, is_valid_name
from amdinfer_server.repository.recipes import Recipe
from amdinfer_server.repository.versions import versions_in
from amdinfer_server.supervisor.chains import Chains
from amdinfer_server.supervisor.rollouts import Rollouts, Wish
from amdinfer_server.supervisor.session import SERVE_THE_REST
from amdinfer_server.supervisor.supervisor import Supervisor

WATCH_SECONDS = 0.25
_USUAL, _RESTART = Wish(), Wish(is_restart=True)

log = logging.getLogger(__name__)


class Models:
    def __init__(self, supervisor: Supervisor) -> None:
        self.chains = Chains(supervisor)
        self._supervisor = supervisor
        self._options = supervisor.options
        self._endpoints = supervisor.endpoints
        self._rollouts = Rollouts(self._endpoints, self._options)
        self._is_monitoring = False

    def load(
        self, name: str, parameters: Mapping[str, object], share: bool = True, wish: Wish = _USUAL
    ) -> str:
        *steps, model = self._with_steps(self._recipe(name, parameters, wish), wish.is_restart)
        for step in steps:
            self._load_one(step, True, Wish(is_restart=wish.is_restart))
        return self._load_one(model, share, wish)

    def enrol(self, names: list[str], strict: bool) -> None:
        """Put models on the list for Triton's first start. "*" stands for all."""
        if "*" in names:
            names = [name for name in names if name != "*"] + self._all_names()

        def attempt(name: str, work: Callable[[], object]) -> None:
            try:
                work()
            except ServerError as error:
                if strict:
                    raise ServerError(f"{error}\n{SERVE_THE_REST}") from None
                self._report(name, error)

        needs: dict[str, list[Recipe]] = {}

        def read(name: str) -> None:
            needs[name] = self._with_steps(self._recipe(name, {}, _RESTART), is_restart=True)

        for name in names:
            attempt(name, partial(read, name))
        if chains := [name for name in needs if any(step.then or step.next for step in needs[name])]:
            # A chain's ensemble is written from the tensors of its steps, which only their load reveals.
            with self._supervisor.behind_closed_ports():
                for name in chains:
                    attempt(name, partial(self.load, name, {}, wish=_RESTART))
        for name in needs:
            if name not in chains:
                attempt(name, partial(self._enrol_all, needs[name]))

    def load_all(self) -> None:
        """Load what the repositories hold, side by side. A failure is logged and kept for `load_error`."""
        load = partial(self.load, parameters={}, wish=_RESTART)
        for thread in [self._in_background(name, partial(load, name)) for name in self._all_names()]:
            thread.join()

    def monitor(self, seconds: float = WATCH_SECONDS, follow_edits: bool = False) -> None:
        if not self._is_monitoring:
            self._is_monitoring = True
            threading.Thread(target=self._watch, args=(Monitor(follow_edits), seconds), daemon=True).start()

    def offer_all(self) -> None:
        """Show Triton the folders that are not loaded, for an operator with a key to its repository API."""
        for folder in list_models(self._options.repositories):
            if is_valid_name(folder.name):
                try:
                    self._supervisor.view.offer(folder.name, partial(self._recipe, folder.name, {}, _USUAL))
                except (ServerError, OSError):
                    continue

    def _enrol_all(self, recipes: list[Recipe]) -> None:
        for recipe in recipes:
            self._endpoints.enrol(recipe)
            for warning in recipe.warnings:
                log.warning("'%s': %s", recipe.family, warning)

    def _load_one(self, draft: Recipe, share: bool, wish: Wish) -> str:
        with self._endpoints.holding(draft) as endpoint:
            recipe, before = draft, endpoint.recipe
            if draft.folder:  # Read again, since another load may have chosen a version meanwhile.
                recipe = replace(self._rollouts.recipe(draft.folder, draft.asked, wish), family=draft.family)
                recipe = self._rollouts.beside_those_in_use(endpoint, recipe, wish)
            is_first = not endpoint.instances
            self.chains.deploy(endpoint, recipe, share)
            self._rollouts.remember(endpoint, wish)
            for warning in recipe.warnings:
                if is_first or warning not in before.warnings:
                    log.warning("'%s': %s", endpoint.name, warning)
        self._endpoints.review_users(endpoint)
        if draft.folder:
            self._endpoints.failures.clear(draft.folder.name)
        return endpoint.name

    def _watch(self, monitor: Monitor, seconds: float) -> None:
        while not self._supervisor.stop_requests:
            changes = monitor.scan(self._options.repositories, time.monotonic())
            for folder in changes.gone:
                self._in_background(folder.name, partial(self._unload_watched, folder))
            for folder in changes.whole:
                self._in_background(folder.name, partial(self._load_watched, folder, monitor))
            time.sleep(seconds)

    def _load_watched(self, folder: Path, monitor: Monitor) -> None:
        versions = versions_in(folder)
        name = self.load(folder.name, {})
        monitor.mark_loaded(folder, versions)
        # An edit to a config may have renamed the model or its steps.
        if self._options.control_mode == "poll" and (loaded := self._endpoints.get(name)):
            in_use = {name, *self._endpoints.steps_of(loaded.recipe)}
            for endpoint in self._endpoints.made_from(folder):
                if endpoint.name not in in_use:
                    self._endpoints.remove(endpoint)

    def _unload_watched(self, folder: Path) -> None:
        for endpoint in self._endpoints.made_from(folder):
            self._endpoints.remove(endpoint)
        self._endpoints.failures.clear(folder.name)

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
        self._endpoints.failures.note(name, str(error))

    def _all_names(self) -> list[str]:
        folders: dict[str, Path] = {}
        for folder in list_models(self._options.repositories):
            if folders.setdefault(folder.name, folder) != folder:
                log.warning("%s is not served: %s has the same name", folder, folders[folder.name])
        for folder in near_misses(self._options.repositories):
            log.warning("%s is not served: it needs a config.pbtxt, or its model as 1/model.onnx", folder)
        return list(folders)

    def _recipe(self, name: str, parameters: Mapping[str, object], wish: Wish) -> Recipe:
        _check_not_ours(check_name(name, "a model"))
        try:
            folder = find_model(self._options.repositories, name)
        except NoSuchModel:
            if parameters or not any(map(is_remote, self._options.repositories)):
                raise
            if wish.switch:
                raise InvalidRequest(
                    f"'{name}' is in no local repository, so only its version_policy can choose a version"
                ) from None
            return Recipe(name)
        recipe: Recipe | None
        recipe = first = self._rollouts.recipe(folder, parameters, wish)
        while recipe:
            _check_not_ours(recipe.family)
            recipe = recipe.then
        return first

    def _with_steps(self, recipe: Recipe, is_restart: bool, within: tuple[str, ...] = ()) -> list[Recipe]:
        """The models that an ensemble or a config's `next` needs, and then the recipe itself."""
        if recipe.family in within:
            raise InvalidRequest(f"the ensemble '{recipe.family}' is a step of itself")
        names = [name for name, _ in recipe.steps]
        if recipe.next and "next" not in recipe.asked and not self._endpoints.get(recipe.next):
            names.append(recipe.next)
        needs = []
        for name in dict.fromkeys(names):
            try:
                step = self._recipe(name, {}, Wish(is_restart=is_restart))
            except NoSuchModel as error:
                if not self._endpoints.get(name):  # It may be a worker's endpoint.
                    raise NotFound(f"the step '{name}' of '{recipe.family}' is missing: {error}") from None
            else:
                needs += self._with_steps(step, is_restart, (*within, recipe.family))
        return [*needs, recipe]


def _check_not_ours(name: str) -> None:
    if name.lower().startswith(HIDDEN_PREFIX):
        raise InvalidRequest(f"names that start with '{HIDDEN_PREFIX}' are the server's own")
