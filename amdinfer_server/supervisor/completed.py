"""The configs as Triton completed them, which `stub_site` repeats at a restart in place of the model."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.errors import ServerError
from amdinfer_server.supervisor.session import Session
from amdinfer_server.supervisor.table import Endpoint


def has_namesake_instance(model: str, groups: Iterable[str]) -> bool:
    """The auto-complete stub is known by having the model's name. An instance's is GROUP_NUMBER."""
    return model.rpartition("_")[0] in filter(None, groups)


class CompletedConfigs:
    """A file for each endpoint, with the fields that auto-complete is to set in each version."""

    def __init__(self, folder: Path, has_other_loaders: bool) -> None:
        self._folder = folder
        self._has_other_loaders = has_other_loaders
        self._write(CONTROL_MODEL, {1: {}})

    def note(self, endpoint: Endpoint, session: Session) -> None:
        """After a good load. Nothing is kept unless a restart is sure to get the same files."""
        name, recipe, entry = endpoint.name, endpoint.recipe, endpoint.entry
        if not entry or entry.warnings or recipe.is_remote or recipe.steps or self._has_other_loaders:
            return
        with contextlib.suppress(ServerError, OSError):  # Its restart is then only slower.
            configs = {version: session.config(name, str(version)) for version in recipe.versions}
            groups = {group["name"] for each in configs.values() for group in each.get("instance_group", ())}
            if not has_namesake_instance(name, groups):
                self._write(name, configs)

    def drop(self, name: str) -> None:
        if name != CONTROL_MODEL:
            (self._folder / name).unlink(missing_ok=True)

    def _write(self, name: str, configs: object) -> None:
        draft = self._folder / f".{name}"
        draft.write_text(json.dumps(configs))
        draft.replace(self._folder / name)
