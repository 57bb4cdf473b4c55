"""amdinfer's chains. Each step's endpoint answers for the chain from that step on.

So a step with a `next` is an ensemble of its own model, which is hidden, and of the next endpoint.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple

from amdinfer_client.admin import HIDDEN_PREFIX
from amdinfer_server.errors import InvalidRequest, NotFound, ServerError
from amdinfer_server.repository.ensembles import Link, chain_config, wire, wrap
from amdinfer_server.repository.entries import Entry
from amdinfer_server.repository.recipes import Recipe
from amdinfer_server.supervisor.supervisor import Supervisor
from amdinfer_server.supervisor.table import Endpoint


class _Change(NamedTuple):
    """An endpoint, and what it was before."""

    endpoint: Endpoint
    instances: int
    recipe: Recipe
    entry: Entry | None


class Chains:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._endpoints = supervisor.endpoints

    def load(self, recipe: Recipe, share: bool) -> str:
        with self._endpoints.holding(recipe) as endpoint:
            self.deploy(endpoint, recipe, share)
            return endpoint.name

    def deploy(self, endpoint: Endpoint, recipe: Recipe, share: bool) -> None:
        """Bring a held endpoint and the steps after it to `recipe`. A failure leaves each as it was."""
        if not (recipe.then or recipe.next):
            self._endpoints.deploy(endpoint, recipe, share)
            return
        changes: list[_Change] = []
        try:
            self._deploy_step(endpoint, recipe, share, changes)
        except ServerError:
            self._undo(changes)
            raise

    def _deploy_step(self, endpoint: Endpoint, recipe: Recipe, share: bool, changes: list[_Change]) -> None:
        if recipe.then:
            with self._endpoints.holding(recipe.then) as following:
                self._deploy_step(following, recipe.then, share, changes)
            recipe = replace(recipe, next=following.name, then=None)
        if recipe.next:
            recipe = self._link(endpoint.name, recipe, share, changes)
        self._deploy_one(endpoint, recipe, share, changes)

    def _link(self, name: str, recipe: Recipe, share: bool, changes: list[_Change]) -> Recipe:
        """Load the hidden parts of the step `name`, and return the recipe of its ensemble."""
        following = self._endpoints.get(recipe.next)
        if not (following and following.instances) or following.is_hidden:
            raise NotFound(
                f"the parameter 'next' names '{recipe.next}', which is not loaded; load that first"
            )
        if name == following.name or name in self._endpoints.steps_of(following.recipe):
            raise InvalidRequest(f"the step '{name}' would follow itself")
        recipe = replace(recipe, versions=recipe.versions[-1:])
        parts = [f"{HIDDEN_PREFIX}model_of_{name}"]
        try:
            self._load_part(replace(recipe, family=parts[0], next="", warnings=()), share, changes)
        except ServerError as error:
            raise type(error)(str(error).replace(parts[0], name)) from None
        config_of = self._supervisor.session().config
        first, rest = Link.of(name, config_of(parts[0])), Link.of(following.name, config_of(following.name))
        wiring = wire(first, rest)
        if not rest.is_chain:
            parts.append(f"{HIDDEN_PREFIX}step_{following.name}_after_{name}")
            text, wiring = wrap(rest, wiring)
            self._load_part(Recipe(parts[1], text=text, is_ours=True), True, changes)
        text = chain_config(first, rest, following.name if rest.is_chain else parts[1], wiring)
        return replace(recipe, text=text, parts=tuple(parts), is_ours=True)

    def _load_part(self, recipe: Recipe, share: bool, changes: list[_Change]) -> None:
        with self._endpoints.holding(recipe) as endpoint:
            self._deploy_one(endpoint, recipe, share, changes)

    def _deploy_one(self, endpoint: Endpoint, recipe: Recipe, share: bool, changes: list[_Change]) -> None:
        before = _Change(endpoint, endpoint.instances, endpoint.recipe, endpoint.entry)
        self._endpoints.deploy(endpoint, recipe, share)
        if (endpoint.instances, endpoint.entry) != (before.instances, before.entry):
            changes.append(before)

    def _undo(self, changes: list[_Change]) -> None:
        """New endpoints go last, when no older one leads to them."""
        for endpoint, instances, recipe, entry in sorted(changes, key=lambda change: not change.instances):
            with contextlib.suppress(ServerError):  # The first failure is the one to tell.
                if not instances:
                    self._endpoints.remove(endpoint)
                elif not endpoint.is_removed:
                    self._endpoints.resize(endpoint, instances, recipe, entry)
