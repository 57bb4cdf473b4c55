"""Lets `amdinfer serve` take a model in place of a repository."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from amdinfer_server.errors import NotFound


@contextmanager
def repository_for(source: Path) -> Iterator[Path]:
    """A model gets a temporary one, so that serving it twice does not make two versions of it."""
    # `adding` is slow to import, and a repository seldom has a config.json.
    if source.is_dir() and not ((source / "config.json").exists() and _is_model(source)):
        yield source
        return
    from amdinfer_server.adding import Wishes, add_model, hub

    # A mistyped path into a folder that is here is never sent anywhere.
    if not source.exists() and (source.parent.is_dir() or not hub.is_name(str(source))):
        raise NotFound(
            f"there is no folder {source}, nor such a file; name a repository that `amdinfer add` has made, "
            "a model file, or OWNER/NAME on Hugging Face"
        )
    with tempfile.TemporaryDirectory(prefix="amdinfer-serve-") as folder:
        add_model(str(source), Path(folder), Wishes())
        yield Path(folder)


def _is_model(folder: Path) -> bool:
    from amdinfer_server.adding.pretrained.source import is_model_folder

    return is_model_folder(folder)
