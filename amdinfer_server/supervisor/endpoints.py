"""The endpoint table: amdinfer's naming, sharing and unloading, on Triton's repository API."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.repository.recipes import Recipe
from amdinfer_server.repository.view import View
from amdinfer_server.supervisor.session import Session, TritonGone
from amdinfer_worker.running.pulse import read_pulses

_REMEMBERED_ERRORS = 256


@dataclass(eq=False)
class Endpoint:
    name: str
    recipe: Recipe
    instances: int = 0
    """One for the first load, and one more for each with `share` off. 0 until the first has ended."""
    wanted: int = 1
    """What `instances` will be if the load under way succeeds."""
    is_removed: bool = False
    runs_worker: bool = False
    error: ServerError | None = None
    """Why its first load failed, for the callers that waited on it."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held across a call to Triton, so that a slow load holds up only its own endpoint."""


class Endpoints:
    """Safe to share between threads. `session` waits for a running Triton other than the one given."""

    def __init__(
        self, view: View, pulses: Path, session: Callable[[Session | None], Session], limit: int
    ) -> None:
        self._view = view
        self._pulses = pulses
        self._session = session
        self._limit = limit
        self._lock = threading.Lock()
        self._table: dict[str, Endpoint] = {}
        self._next_number: dict[str, int] = {}
        self._errors: collections.OrderedDict[str, str] = collections.OrderedDict()
        self._loading: set[Endpoint] = set()

    def get(self, name: str) -> Endpoint | None:
        return self._table.get(name)

    def loaded(self) -> list[Endpoint]:
        with self._lock:
            return [endpoint for endpoint in self._table.values() if endpoint.instances]

    def loading(self) -> list[Endpoint]:
        with self._lock:
            return list(self._loading)

    def made_from(self, folder: Path) -> list[Endpoint]:
        with self._lock:
            return [endpoint for endpoint in self._table.values() if endpoint.recipe.folder == folder]

    def enrol(self, recipe: Recipe) -> Endpoint:
        """Add an endpoint for Triton to load as it starts."""
        endpoint = self._reserve(recipe)
        self._view.put(endpoint.name, recipe, 1)
        endpoint.instances = 1
        return endpoint

    def load(self, recipe: Recipe, share: bool = True) -> str:
        while True:
            endpoint = self._reserve(recipe)
            with endpoint.lock:
                if endpoint.error:
                    raise endpoint.error
                if endpoint.is_removed:
                    continue
                if not endpoint.instances:
                    self._first_load(endpoint)
                elif not share:
                    self.resize(endpoint, endpoint.instances + 1)
                elif recipe == endpoint.recipe and recipe.fingerprint != endpoint.recipe.fingerprint:
                    # As in Triton, loading a folder again picks up what has changed in it.
                    self.resize(endpoint, endpoint.instances, recipe)
                return endpoint.name

    def unload(self, name: str) -> bool:
        """Take one instance away. False if there is no such endpoint."""
        endpoint = self._table.get(name) or next(
            (endpoint for endpoint in self.loaded() if endpoint.name.lower() == name.lower()), None
        )
        if endpoint is None:
            return False
        if endpoint.name == CONTROL_MODEL:
            raise InvalidRequest(f"'{CONTROL_MODEL}' is part of the server and cannot be unloaded")
        with endpoint.lock:
            if endpoint.instances > 1:
                self.resize(endpoint, endpoint.instances - 1)
            else:
                self.remove(endpoint)
        return True

    def unload_stray(self, name: str) -> None:
        """Unload what Triton may hold outside the table."""
        self._session(None).unload(name)

    def remove(self, endpoint: Endpoint) -> None:
        with endpoint.lock:
            if not endpoint.is_removed:
                # Not counted as loaded from here on, so that a restart does not bring it back.
                endpoint.instances = 0
                try:
                    self._session(None).unload(endpoint.name)
                finally:
                    self.forget(endpoint)
        # Triton stops serving an ensemble when one of its steps goes.
        for other in self.loaded():
            if endpoint.name in other.recipe.steps():
                self.remove(other)

    def forget(self, endpoint: Endpoint, cause: str | None = None) -> None:
        """Drop an endpoint that Triton does not hold."""
        self._view.remove(endpoint.name)
        family = endpoint.recipe.family
        with self._lock:
            endpoint.instances, endpoint.is_removed = 0, True
            del self._table[endpoint.name]
            if not any(other.recipe.family == family for other in self._table.values()):
                self._next_number.pop(family, None)
        if cause:
            self.note_error(endpoint.name, cause)

    def resize(self, endpoint: Endpoint, instances: int, recipe: Recipe | None = None) -> None:
        """Have Triton load this many instances. If that fails, what it served before goes on."""
        with endpoint.lock:
            with self._lock:
                self._check_room(instances - endpoint.wanted)
                endpoint.wanted = instances
                self._loading.add(endpoint)
            try:
                self._view.put(endpoint.name, recipe or endpoint.recipe, instances)
                session = self._load_in_triton(endpoint)
                endpoint.instances, endpoint.recipe = instances, recipe or endpoint.recipe
                self.note_workers([endpoint])
                if session.is_ending:  # Its successor may have read the table a moment too soon.
                    self._load_in_triton(endpoint)
            except ServerError:
                if endpoint.instances:
                    self._view.put(endpoint.name, endpoint.recipe, endpoint.instances)
                raise
            finally:
                with self._lock:
                    endpoint.wanted = max(endpoint.instances, 1)
                    self._loading.discard(endpoint)

    def note_workers(self, endpoints: list[Endpoint]) -> None:
        """Done after a load, since a worker has no pulse while it is being restarted."""
        models = {pulse.model for pulse in read_pulses(self._pulses)}
        for endpoint in endpoints:
            endpoint.runs_worker = endpoint.name in models

    def note_error(self, name: str, cause: str) -> None:
        with self._lock:
            self._errors.pop(name.lower(), None)
            self._errors[name.lower()] = cause.removeprefix(f"'{name}' failed to load: ")
            if len(self._errors) > _REMEMBERED_ERRORS:
                self._errors.popitem(last=False)

    def load_error(self, name: str) -> str | None:
        """Why `name` is not there. None if it is, or may soon be."""
        with self._lock:
            return None if name in self._table else self._errors.get(name.lower())

    def _first_load(self, endpoint: Endpoint) -> None:
        try:
            self.resize(endpoint, 1)
        except (ServerError, OSError) as error:
            endpoint.error = error if isinstance(error, ServerError) else ServerError(str(error))
            self._return_number(endpoint)
            self.forget(endpoint, str(error))
            raise endpoint.error from None
        with self._lock:
            self._errors.pop(endpoint.name.lower(), None)

    def _load_in_triton(self, endpoint: Endpoint) -> Session:
        session = self._session(None)
        try:
            session.load(endpoint.name)
        except TritonGone:
            if session.culprits.get(endpoint.name):
                raise ServerError(session.culprits[endpoint.name]) from None
            # Once only, since this load may be what ends Triton.
            session = self._session(session)
            session.load(endpoint.name)
        return session

    def _reserve(self, recipe: Recipe) -> Endpoint:
        with self._lock:
            for endpoint in self._table.values():
                if endpoint.recipe.serves(recipe):
                    return endpoint
            self._check_room(recipe.family != CONTROL_MODEL)
            name = self._new_name(recipe.family)
            endpoint = self._table[name] = Endpoint(name, recipe)
            return endpoint

    def _new_name(self, family: str) -> str:
        """The bare name, then NAME-0, NAME-1 and so on. None is used again while the family lives."""
        if family not in self._next_number:
            self._next_number[family] = 0
            if family not in self._table:
                return family
        number = next(
            n for n in itertools.count(self._next_number[family]) if f"{family}-{n}" not in self._table
        )
        self._next_number[family] = number + 1
        return f"{family}-{number}"

    def _return_number(self, endpoint: Endpoint) -> None:
        """A failed load uses up no name. Triton keeps a record for each, so they must not multiply."""
        family = endpoint.recipe.family
        with self._lock:
            if endpoint.name == f"{family}-{self._next_number[family] - 1}":
                self._next_number[family] -= 1

    def _check_room(self, more: int) -> None:
        used = sum(endpoint.wanted for endpoint in self._table.values() if endpoint.name != CONTROL_MODEL)
        if more > 0 and used + more > self._limit:
            raise InvalidRequest(
                f"the server holds its limit of {self._limit} endpoints and added instances; "
                "unload one, or raise --endpoint-limit"
            )
