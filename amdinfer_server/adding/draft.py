"""Makes a model's folder, or a version of it, appear whole or not at all, even if this process is killed."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.repository.folders import entries, list_models

# Servers pass over a name with a leading dot.
_WORKSHOP = ".amdinfer-add"

log = logging.getLogger(__name__)


def model_at(folder: Path) -> Path | None:
    """The model that has this place in its repository, or None if the place is free."""
    if os.path.lexists(folder.parent) and not folder.parent.is_dir():
        raise InvalidRequest(f"the repository {folder.parent} is not a folder")
    if not os.path.lexists(folder):
        return None
    for model in list_models([str(folder.parent)]):
        if folder in (model, model.parent):
            return model
    raise InvalidRequest(f"{folder} exists and is not a model; move it away, or choose another --name")


@contextlib.contextmanager
def draft_folder(folder: Path, replace: bool) -> Iterator[Path]:
    """An empty folder. If the block ends well it becomes `folder`, or its entries join the model there."""
    repository = folder.parent
    workshop = repository / _WORKSHOP
    draft, old = workshop / "new", workshop / "old" / folder.name
    try:
        repository.mkdir(parents=True, exist_ok=True)
        with _locked(repository):
            _clear(workshop)
            try:
                draft.mkdir(parents=True)
                yield draft
                for file in [*draft.rglob("*"), draft]:
                    _flush(file)
                if (model := model_at(folder)) and not replace:
                    # The config first: what it gains concerns only a version that is still to come.
                    for entry in sorted(entries(draft), key=Path.is_dir):
                        entry.rename((model / entry.name).resolve())
                    return
                if model:
                    old.parent.mkdir()
                    folder.rename(old)
                draft.rename(folder)
            finally:
                _clear(workshop)
    except OSError as error:
        raise ServerError(f"cannot write {folder}: {error}") from error


def _clear(workshop: Path) -> None:
    """Remove what an add has left, after putting back a model whose replacement never arrived."""
    for old in entries(workshop / "old"):
        if not os.path.lexists(workshop.parent / old.name):
            old.rename(workshop.parent / old.name)
    # Renamed first, so that a half-removed model is never put back.
    with contextlib.suppress(FileNotFoundError):
        (workshop / "old").rename(workshop / "discarded")
    shutil.rmtree(workshop, ignore_errors=True)


@contextlib.contextmanager
def _locked(repository: Path) -> Iterator[None]:
    descriptor = os.open(repository, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("waiting for another `amdinfer add` in %s", repository)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
