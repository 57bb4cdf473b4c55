"""The table of endpoints, with amdinfer's rules for naming and sharing them."""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass, field

from amdinfer_client.admin import CONTROL_MODEL, HIDDEN_PREFIX
from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.repository.entries import Entry
from amdinfer_server.repository.recipes import Recipe


@dataclass(eq=False)
class Endpoint:
    name: str
    recipe: Recipe
    entry: Entry | None = None
    """The files that it was last loaded from with success."""
    instances: int = 0
    """One for the first load, and one more for each with `share` off. 0 until the first has ended."""
    wanted: int = 1
    """What `instances` will be if the load under way succeeds."""
    is_loading: bool = False
    is_removed: bool = False
    runs_worker: bool = False
    outage: str | None = None
    """Why Triton does not serve this ensemble, which no longer fits its steps."""
    error: ServerError | None = None
    """Why its first load failed, for the callers that waited on it."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held across a call to Triton, so that a slow load holds up only its own endpoint."""

    @property
    def is_hidden(self) -> bool:
        return self.name.startswith(HIDDEN_PREFIX)


class Table:
    """Safe to share between threads."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._endpoints: dict[str, Endpoint] = {}
        self._next_number: dict[str, int] = {}

    def get(self, name: str) -> Endpoint | None:
        return self._endpoints.get(name)

    def find(self, name: str) -> Endpoint | None:
        """In any letter case, if there is no exact match."""
        return self.get(name) or next(
            (each for each in self.all() if each.name.lower() == name.lower()), None
        )

    def all(self) -> list[Endpoint]:
        with self._lock:
            return list(self._endpoints.values())

    def reserve(self, recipe: Recipe) -> Endpoint:
        """The endpoint that the recipe is for, which is added if there is none."""
        with self._lock:
            if recipe.family.startswith(HIDDEN_PREFIX) and recipe.family in self._endpoints:
                return self._endpoints[recipe.family]
            for is_match in (Recipe.is_asked_like, Recipe.serves):
                for endpoint in self._endpoints.values():
                    if is_match(endpoint.recipe, recipe):
                        return endpoint
            self._check_room(recipe.family != CONTROL_MODEL)
            name = self._new_name(recipe.family)
            endpoint = self._endpoints[name] = Endpoint(name, recipe)
            return endpoint

    def want(self, endpoint: Endpoint, instances: int) -> None:
        with self._lock:
            self._check_room(instances - endpoint.wanted)
            endpoint.wanted = instances

    def drop(self, endpoint: Endpoint) -> None:
        family = endpoint.recipe.family
        with self._lock:
            endpoint.instances, endpoint.is_removed = 0, True
            del self._endpoints[endpoint.name]
            if not any(other.recipe.family == family for other in self._endpoints.values()):
                del self._next_number[family]
            # A failed load uses up no name. Triton keeps a record for each, so they must not multiply.
            elif endpoint.error and endpoint.name == f"{family}-{self._next_number[family] - 1}":
                self._next_number[family] -= 1

    def _new_name(self, family: str) -> str:
        """The bare name, then NAME-0, NAME-1 and so on. None is used again while the family lives."""
        if family not in self._next_number:
            self._next_number[family] = 0
            if family not in self._endpoints:
                return family
        number = next(
            n for n in itertools.count(self._next_number[family]) if f"{family}-{n}" not in self._endpoints
        )
        self._next_number[family] = number + 1
        return f"{family}-{number}"

    def _check_room(self, more: int) -> None:
        used = sum(each.wanted for each in self._endpoints.values() if each.name != CONTROL_MODEL)
        if more > 0 and used + more > self._limit:
            raise InvalidRequest(
                f"the server holds its limit of {self._limit} endpoints and added instances; "
                "unload one, or raise --endpoint-limit"
            )
