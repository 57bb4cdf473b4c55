"""Finds the files that a model's config names."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from amdinfer_worker import BadInput, Settings, WorkerError, allowed_path

_VARIABLE = re.compile(r"\$\{(\w+)\}")


def model_file(settings: Settings, suffix: str, *other_names: str) -> Path:
    """The `model` parameter, else the config's file name, else a usual name in the version folder.

    As on Triton, that may be a folder which holds the model under its usual name, with its other files.
    """
    usual = (f"model{suffix}", f"saved_model{suffix}")
    if name := named_model(settings):
        file = name if Path(name).suffix else name + suffix
        for candidate in (file, name, *(f"{name}/{inner}" for inner in usual)):
            with contextlib.suppress(WorkerError):
                return existing_file(settings, candidate)
        return existing_file(settings, file)  # Says what is wrong.
    for path in (settings.directory / name for name in (*usual, *other_names)):
        if found := next(filter(os.path.isfile, (path, *(path / inner for inner in usual))), None):
            return found
    raise WorkerError(
        f"'{settings.name}' has no model file; set the parameter 'model' to a {suffix} file, "
        f"or put model{suffix} in its version folder"
    )


def operator_libraries(settings: Settings) -> list[str]:
    """The shared libraries of custom operators that the config names."""
    paths = []
    for name in settings.config_field("model_operations.op_library_filename") or ():
        # Only the operator's own config can name one, so it may lie anywhere, as on Triton.
        path = Path(name) if os.path.isabs(name) else _in_model_folder(settings.directory, name)
        if path is None or not os.path.isfile(path):
            raise WorkerError(
                f"op_library_filename names {name!r}, which was not found; "
                "put it in the model's folder, or give its whole path"
            )
        paths.append(str(path))
    return paths


def named_model(settings: Settings) -> str:
    return settings.text("model", "") or settings.filename


def existing_file(settings: Settings, name: str) -> Path:
    """Look `name` up in the model's own folder, and failing that in the folders that the server may read."""
    if (beside := _in_model_folder(settings.directory, name)) is not None:
        return beside
    # Errors quote the name as it was given: expanded, it would show the server's environment to a caller.
    try:
        path = allowed_path(_VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), name))
    except BadInput:
        raise WorkerError(
            f"{name!r} is not in the model's folder or in a folder that this server may read; "
            "move the file, or start the server with --allow-dir FOLDER"
        ) from None
    if not os.path.isfile(path):
        raise WorkerError(f"the file {name!r} was not found on the server")
    return path


def _in_model_folder(version_folder: Path, name: str) -> Path | None:
    # Links in a repository are the operator's own, so only the name has to stay inside the folder.
    if version_folder == Path() or Path(name).is_absolute() or ".." in Path(name).parts:
        return None
    places = (version_folder / name, version_folder.parent / name)
    return next((path for path in places if os.path.isfile(path)), None)
