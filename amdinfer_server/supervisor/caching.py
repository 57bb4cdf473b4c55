"""Keeps Triton's response cache from answering for a model that has been replaced.

Its key is the model's name, its version and the inputs, and no load clears it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from google.protobuf import text_format

from amdinfer_server.repository.configs import parse_triton
from amdinfer_server.repository.folders import CONFIG, entries, fingerprint_of
from amdinfer_server.repository.recipes import Recipe
from amdinfer_server.repository.versions import is_version

_CHANGE_NO_ANSWER = ("name", "version_policy", "instance_group", "dynamic_batching", "model_warmup")
_TURNED_OFF = (
    "its response cache is off, since it holds the answers of an earlier model under the same version; "
    "add the change as a new version, or restart the server"
)

Claims = dict[tuple[str, int], int]


class CacheOwners:
    """Which model the cached answers of each name and version came from."""

    def __init__(self) -> None:
        self._owners: Claims = {}

    def check(self, name: str, recipe: Recipe, steps: Iterable[Recipe]) -> tuple[Recipe, Claims]:
        """The recipe, with its cache off if need be, and what to `keep` once it is loaded."""
        if not uses_cache(recipe):
            return recipe, {}
        inner = sorted(_identity(step, version) for step in steps for version in step.versions)
        claims = {(name, version): hash((_identity(recipe, version), *inner)) for version in recipe.versions}
        if all(self._owners.get(key, owner) == owner for key, owner in claims.items()):
            return recipe, claims
        config = parse_triton(recipe.text)
        config.ClearField("response_cache")
        text = text_format.MessageToString(config)
        return replace(recipe, text=text, warnings=(*recipe.warnings, _TURNED_OFF)), {}

    def keep(self, claims: Claims) -> None:
        self._owners.update(claims)


def uses_cache(recipe: Recipe) -> bool:
    return "response_cache" in recipe.text and parse_triton(recipe.text).response_cache.enable


def _identity(recipe: Recipe, version: int) -> int:
    config = parse_triton(recipe.text)
    for field in _CHANGE_NO_ANSWER:
        config.ClearField(field)
    files: frozenset[object] = frozenset()
    if folder := recipe.folder:
        others = [item for item in entries(folder) if is_version(item.name) and item.name != str(version)]
        ignored = tuple(f"{item}/" for item in (*others, folder / CONFIG))
        files = frozenset(file for file in fingerprint_of(folder) if not f"{file[0]}/".startswith(ignored))
    parameters = frozenset(recipe.parameters.items())
    return hash((config.SerializeToString(deterministic=True), recipe.worker, parameters, files))
