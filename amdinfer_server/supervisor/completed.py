"""Hands `stub_site` the configs that are complete already, so that auto-complete need not import a model."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Configs = Mapping[int, Mapping[str, Any]]
"""The fields that auto-complete would set, by version."""


def offer(folder: Path, name: str, configs: Configs) -> None:
    for version, fields in configs.items():
        # The auto-complete stub is known by having the model's name. An instance has GROUP_NUMBER.
        if all(group["name"] != name.rpartition("_")[0] for group in fields.get("instance_group", ())):
            with contextlib.suppress(OSError):  # With the disk full, the load is only slower.
                (draft := folder / f".{name}").write_text(json.dumps(fields))
                draft.replace(folder / f"{name}.{version}")


@contextlib.contextmanager
def offering(folder: Path, name: str, configs: Configs) -> Iterator[None]:
    offer(folder, name, configs)
    try:
        yield
    finally:
        for version in configs:
            (folder / f"{name}.{version}").unlink(missing_ok=True)
