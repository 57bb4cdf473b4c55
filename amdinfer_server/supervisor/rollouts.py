"""Decides which versions of a folder a load serves, and keeps the operator's choice."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.choices import Choice, SavedChoice
from amdinfer_server.repository.names import parameter_texts
from amdinfer_server.repository.recipes import Recipe, folder_recipe
from amdinfer_server.repository.versions import version_number, versions_in
from amdinfer_server.supervisor.endpoints import Endpoints
from amdinfer_server.supervisor.options import Options
from amdinfer_server.supervisor.table import Endpoint

LATEST, DEFAULT = "latest", "default"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wish:
    """What a load says about versions."""

    version: str = ""
    switch: bool = False
    """Whether it is to take the place of those that run, rather than to run beside them."""
    is_restart: bool = False


class Rollouts:
    def __init__(self, endpoints: Endpoints, options: Options) -> None:
        self._endpoints = endpoints
        self._options = options

    def recipe(self, folder: Path, parameters: Mapping[str, object], wish: Wish) -> Recipe:
        if wish.switch and wish.version == DEFAULT:
            return self._read(folder, parameters)
        if wish.switch:
            newest = max(versions_in(folder), default=1)
            number = newest if wish.version == LATEST else version_number(wish.version)
            return replace(self._read(folder, parameters, number), is_chosen=True)
        usual = self._usual(folder, parameters, wish.is_restart)
        if not wish.version:
            return usual
        number = version_number(wish.version)
        alone = self._read(folder, parameters, number)
        # Triton answers with its highest version, and who gets that must not change.
        is_apart = usual.worker or usual.next or number > usual.versions[-1]
        if is_apart and number not in usual.versions:
            return _named_by_version(alone)
        return replace(alone, added=frozenset([number]), is_chosen=usual.is_chosen)

    def beside_those_in_use(self, endpoint: Endpoint, recipe: Recipe, wish: Wish) -> Recipe:
        """Add the versions that callers have loaded and that ensembles name."""
        if not (endpoint.instances and recipe.folder) or recipe.worker or recipe.next:
            return recipe
        running, present = endpoint.recipe, set(versions_in(recipe.folder))
        versions, added = set(recipe.versions), set(recipe.added)
        if not wish.switch:
            versions |= present.intersection(running.versions) if wish.version else set()
            added |= {number for number in running.added & present if number <= max(versions)}
        for user in self._endpoints.users_of(endpoint.name):
            named = {number for name, number in user.recipe.steps if name == endpoint.name and number >= 0}
            if blocked := [number for number in named if number > max(versions) or number not in present]:
                raise InvalidRequest(
                    f"the ensemble '{user.name}' runs version {blocked[0]} of '{endpoint.name}'; "
                    "unload it first"
                )
            versions |= named
        return replace(recipe, versions=tuple(sorted(versions | added)), added=frozenset(added))

    def remember(self, endpoint: Endpoint, wish: Wish) -> None:
        """Call it after a good load, with the endpoint still held."""
        recipe = endpoint.recipe
        if recipe.folder is None or (wish.version and not wish.switch):
            return
        saved = SavedChoice(self._options.state_folder, recipe.folder, recipe.asked)
        choice = Choice(recipe.versions[-1], max(versions_in(recipe.folder), default=0))
        # A load that only kept the choice matters if the newest version has gone, as its number may return.
        if not wish.switch and recipe.is_chosen and (saved.read() or choice).newest <= choice.newest:
            return
        try:
            saved.write(choice if recipe.is_chosen else None)
        except OSError as error:
            warning = (
                f"a restart of the server may serve another version: cannot write {saved.file} "
                f"({error.strerror}); set --state-dir"
            )
            log.warning("'%s': %s", endpoint.name, warning)
            endpoint.recipe = replace(recipe, warnings=(*recipe.warnings, warning))

    def _usual(self, folder: Path, parameters: Mapping[str, object], is_restart: bool) -> Recipe:
        """The chosen version holds until a load finds a later one that the config would serve."""
        choice = SavedChoice(self._options.state_folder, folder, parameter_texts(parameters)).read()
        if choice is None:
            return self._read(folder, parameters)
        present = versions_in(folder)
        if choice.version not in present:
            by_config = self._read(folder, parameters)
            warning = f"version {choice.version} was chosen for it, but has no folder any more"
            return replace(by_config, warnings=(*by_config.warnings, warning))
        if not is_restart and present[-1] > choice.newest:
            by_config = self._read(folder, parameters)
            if by_config.versions[-1] > choice.newest:
                return by_config
        return replace(self._read(folder, parameters, choice.version), is_chosen=True)

    def _read(self, folder: Path, parameters: Mapping[str, object], version: int | None = None) -> Recipe:
        return folder_recipe(folder, parameters, version, self._options.config_name)


def _named_by_version(recipe: Recipe) -> Recipe:
    """NAME_VERSION, as in amdinfer 0.4."""
    then = recipe.then and _named_by_version(recipe.then)
    return replace(recipe, family=f"{recipe.family}_{recipe.versions[0]}", then=then)
