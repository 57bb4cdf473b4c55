"""Keeps Triton in step with the table of endpoints. A load that fails changes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.repository.entries import Entry
from amdinfer_server.repository.recipes import Recipe
from amdinfer_server.repository.view import View
from amdinfer_server.supervisor.caching import CacheOwners, uses_cache
from amdinfer_server.supervisor.completed import CompletedConfigs
from amdinfer_server.supervisor.failures import Failures
from amdinfer_server.supervisor.instances import Instances, retire
from amdinfer_server.supervisor.options import Options
from amdinfer_server.supervisor.session import Session, TritonGone
from amdinfer_server.supervisor.table import Endpoint as Endpoint
from amdinfer_server.supervisor.table import Table
from amdinfer_server.supervisor.workspace import Workspace


class Endpoints:
    """Safe to share between threads. `session` waits for a running Triton other than the one given."""

    def __init__(
        self, view: View, workspace: Workspace, session: Callable[[Session | None], Session], options: Options
    ) -> None:
        self.failures = Failures()
        self.instances = Instances(workspace.pulses)
        self._view = view
        self._session = session
        self._table = Table(options.endpoint_limit)
        self._options, self._grants = options, workspace.grants
        self._cache = CacheOwners()
        self._completed = CompletedConfigs(workspace.completed, options.has_repository_key)
        self.get, self.find = self._table.get, self._table.find

    def loaded(self) -> list[Endpoint]:
        return [endpoint for endpoint in self._table.all() if endpoint.instances]

    def loading(self) -> list[Endpoint]:
        return [endpoint for endpoint in self._table.all() if endpoint.is_loading]

    def made_from(self, folder: Path) -> list[Endpoint]:
        return [endpoint for endpoint in self._table.all() if endpoint.recipe.folder == folder]

    def users_of(self, name: str) -> list[Endpoint]:
        """The ensembles and chains that have it as a step."""
        return [endpoint for endpoint in self.loaded() if endpoint.recipe.uses(name)]

    def steps_of(self, recipe: Recipe) -> set[str]:
        """The names of its steps, and of theirs."""
        found: set[str] = set()
        pending = [recipe]
        while pending:
            new = {name for name, _ in pending.pop().steps} - found
            pending += [endpoint.recipe for endpoint in map(self.get, new) if endpoint]
            found |= new
        return found

    def enrol(self, recipe: Recipe) -> Endpoint:
        """Add an endpoint for Triton to load as it starts."""
        endpoint = self._table.reserve(recipe)
        if not endpoint.instances:
            try:
                endpoint.entry = self._view.make(recipe)
                self._view.show(endpoint.name, endpoint.entry, recipe, 1)
            except ServerError:
                self.forget(endpoint)
                raise
            endpoint.instances = 1
            self._cache.keep(self._cache.check(endpoint.name, recipe, self._step_recipes(recipe))[1])
        return endpoint

    @contextlib.contextmanager
    def holding(self, recipe: Recipe) -> Iterator[Endpoint]:
        """The recipe's endpoint, locked. A new one is dropped again if the block fails before loading it."""
        while True:
            endpoint = self._table.reserve(recipe)
            with endpoint.lock:
                if endpoint.error and endpoint.recipe == recipe:
                    raise endpoint.error
                if endpoint.is_removed:
                    continue
                try:
                    yield endpoint
                except Exception as error:
                    if endpoint.instances or endpoint.is_removed:
                        raise
                    endpoint.error = error if isinstance(error, ServerError) else ServerError(str(error))
                    self.forget(endpoint)
                    raise endpoint.error from None
                return

    def deploy(self, endpoint: Endpoint, recipe: Recipe, share: bool = True) -> None:
        """Bring a held endpoint to `recipe`. Loading a folder again picks up what has changed in it."""
        before = endpoint.recipe
        if recipe.folder != before.folder and not endpoint.is_hidden:  # It is a worker's, by another name.
            recipe = before
        recipe, claims = self._cache.check(endpoint.name, recipe, self._step_recipes(recipe))
        recipe = replace(recipe, asked=before.asked)
        instances = 1 if recipe.parts or not endpoint.instances else endpoint.instances + (not share)
        if recipe != before or instances != endpoint.instances or not self._is_served(endpoint):
            self.resize(endpoint, instances, recipe)
        endpoint.recipe = recipe
        self._cache.keep(claims)
        self.failures.clear(endpoint.name)
        self._remove_all(set(before.parts) - set(recipe.parts))

    def review_users(self, loaded: Endpoint) -> None:
        """After a load, see to the other ensembles that have it, or one of its steps, as a step."""
        changed = {loaded.name, *self.steps_of(loaded.recipe)}
        for user in self.loaded():
            if user.name not in changed and (steps := changed & self.steps_of(user.recipe)):
                with user.lock:
                    if not user.instances:
                        continue
                    misfit = f"Triton stopped it when '{min(steps)}' changed; see the log, and load it again"
                    user.outage = None if self._is_served(user) else misfit
                    if uses_cache(user.recipe) and not user.outage:  # Its cached answers may be stale.
                        self.deploy(user, user.recipe)

    def unload(self, name: str, version: int | None = None) -> bool:
        """Take one instance away, or one of several versions. False if there is no such endpoint."""
        if (endpoint := self.find(name)) is None:
            return False
        if endpoint.is_hidden:
            raise InvalidRequest(f"'{endpoint.name}' is part of the server and cannot be unloaded")
        with endpoint.lock:
            recipe = endpoint.recipe
            others = tuple(number for number in recipe.versions if number != version)
            runner = (recipe.parts and self.get(recipe.parts[0])) or endpoint
            if version is not None and not recipe.is_remote and others:
                if others != recipe.versions:
                    self._check_unused(endpoint, version)
                    fewer = replace(recipe, versions=others, added=recipe.added - {version})
                    self.resize(endpoint, endpoint.instances, fewer)
                return True
            if runner.instances > 1:
                self.resize(runner, runner.instances - 1)
                return True
            self._withdraw(endpoint)
        self._remove_dependents(endpoint)
        return True

    def unload_stray(self, name: str) -> None:
        """Unload what Triton may hold outside the table."""
        self._session(None).unload(name)
        retire(self.instances.of(name))

    def remove(self, endpoint: Endpoint) -> None:
        if self._withdraw(endpoint):
            self._remove_dependents(endpoint)

    def forget(self, endpoint: Endpoint, cause: str | None = None) -> None:
        """Drop an endpoint that Triton does not hold."""
        self._view.remove(endpoint.name)
        self._completed.drop(endpoint.name)
        if cause:
            self.failures.note(endpoint.name, cause)
        self._table.drop(endpoint)
        if endpoint.entry:
            endpoint.entry.close()

    def resize(
        self, endpoint: Endpoint, instances: int, recipe: Recipe | None = None, entry: Entry | None = None
    ) -> None:
        """Have Triton load this many instances. If that fails, what it served before goes on.

        With no `recipe`, they get the files, the versions and the config of the last good load.
        """
        with endpoint.lock:
            self._table.want(endpoint, instances)
            endpoint.is_loading, recipe, made = True, recipe or endpoint.recipe, None
            try:
                if entry:
                    entry.renew(endpoint.entry)
                    entry.leave_if_edited()
                elif not endpoint.entry or recipe.replaces(endpoint.recipe):
                    entry = made = self._view.make(recipe, endpoint.entry)
                self._switch(endpoint, instances, recipe, entry)
            except ServerError as error:
                failure = self._view.in_users_terms(error)
                self._completed.drop(endpoint.name)
                self._restore(endpoint)
                if made and made is not endpoint.entry:
                    made.close()
                raise failure from None
            finally:
                endpoint.wanted, endpoint.is_loading = max(endpoint.instances, 1), False

    def note_loaded(self, endpoints: list[Endpoint], session: Session) -> None:
        """Done after a load, since a worker has no pulse while it is being restarted."""
        for endpoint in endpoints:
            endpoint.runs_worker = bool(self.instances.of(endpoint.name))
            if endpoint.runs_worker and endpoint.entry:
                endpoint.entry.keep_named_files(endpoint.recipe, self._readable_folders())
            self._completed.note(endpoint, session)

    def _switch(self, endpoint: Endpoint, instances: int, recipe: Recipe, new_entry: Entry | None) -> None:
        name, entry, session = endpoint.name, new_entry or endpoint.entry, self._session(None)
        assert entry
        # Read before Triton can see the new files, so that none of these can have them.
        running = self.instances.of(name)
        if new_entry or recipe != endpoint.recipe:
            self._completed.drop(name)
        if not new_entry:
            self._view.secure(name)
        self._view.show(name, entry, recipe, instances)
        session = self._load_in_triton(session, name, recipe)
        # They may have been edited while it read them. New files are more likely the model's own writing.
        if not new_entry and self._view.secure(name, may_have_grown=True):
            session = self._load_in_triton(session, name, recipe)
        if endpoint.instances and (new_entry or recipe.versions != endpoint.recipe.versions):
            retire(running, () if new_entry else recipe.versions)
        endpoint.instances, endpoint.recipe, endpoint.entry = instances, recipe, entry
        endpoint.outage = None
        self.note_loaded([endpoint], session)
        if session.is_ending:  # Its successor may have read the table a moment too soon.
            self._load_in_triton(self._session(None), name, recipe)

    def _restore(self, endpoint: Endpoint) -> None:
        if not (endpoint.instances and endpoint.entry):
            return
        endpoint.entry.leave_if_edited()
        self._view.show(endpoint.name, endpoint.entry, endpoint.recipe, endpoint.instances)

    def _load_in_triton(self, session: Session, name: str, recipe: Recipe) -> Session:
        steps = self.steps_of(recipe)
        for step in steps:  # Triton reads them again with their ensemble.
            self._view.secure(step)
        try:
            session.load(name)
        except TritonGone:
            if session.culprits.get(name):
                raise ServerError(session.culprits[name]) from None
            # Once only, since this load may be what ends Triton.
            session = self._session(session)
            session.load(name)
        for step in steps:  # It may have given them new processes.
            session.stubs.mark_serving(step)
        return session

    def _readable_folders(self) -> list[Path]:
        folders = [*self._options.repositories, *self._options.allowed_folders]
        return [*map(Path, folders), *self._grants.iterdir()]

    def _step_recipes(self, recipe: Recipe) -> list[Recipe]:
        return [endpoint.recipe for endpoint in map(self.get, self.steps_of(recipe)) if endpoint]

    def _is_served(self, endpoint: Endpoint) -> bool:
        """An ensemble can be down through a change to one of its steps."""
        return not endpoint.recipe.steps or self._session(None).is_ready(endpoint.name)

    def _check_unused(self, endpoint: Endpoint, version: int) -> None:
        for user in self.users_of(endpoint.name):
            if (endpoint.name, version) in user.recipe.steps:
                raise InvalidRequest(
                    f"the ensemble '{user.name}' runs version {version} of '{endpoint.name}'"
                )

    def _withdraw(self, endpoint: Endpoint) -> bool:
        with endpoint.lock:
            if endpoint.is_removed:
                return False
            # Not counted as loaded from here on, so that a restart does not bring it back.
            endpoint.instances = 0
            try:
                self.unload_stray(endpoint.name)
            finally:
                self.forget(endpoint)
                self.failures.clear(endpoint.name)
            return True

    def _remove_dependents(self, endpoint: Endpoint) -> None:
        """Triton stops serving an ensemble when one of its steps goes."""
        self._remove_all({*endpoint.recipe.parts, *(user.name for user in self.users_of(endpoint.name))})

    def _remove_all(self, names: set[str]) -> None:
        for endpoint in map(self.get, names):
            if endpoint and endpoint.name != CONTROL_MODEL:
                self.remove(endpoint)
