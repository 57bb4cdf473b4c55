"""Finds the files that a model's config names, and reads label files."""

from __future__ import annotations

import os
import re
from pathlib import Path

from amdinfer_worker import BadInput, Settings, WorkerError, allowed_path

MAX_LABELS_BYTES = 16 << 20
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def model_file(settings: Settings, suffix: str) -> Path:
    """The `model` parameter, else the config's file name, else the usual name in the version folder."""
    if name := named_model(settings):
        return existing_file(settings, name if Path(name).suffix else name + suffix)
    for stem in ("model", "saved_model"):
        if (path := settings.directory / (stem + suffix)).is_file():
            return path
    raise WorkerError(
        f"'{settings.name}' has no model file; set the parameter 'model' to a {suffix} file, "
        f"or put model{suffix} in its version folder"
    )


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


def read_labels(path: Path, classes: int) -> list[str]:
    """Read one label a line, in class order. Blank lines are skipped, and so are `#` comments."""
    if path.stat().st_size > MAX_LABELS_BYTES:
        raise WorkerError(f"the label file {path.name} is larger than the limit of {MAX_LABELS_BYTES} bytes")
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise WorkerError(f"the label file {path.name} is not UTF-8 ({error}); save it as UTF-8") from None
    labels = [label for line in text.splitlines() if (label := line.strip())]
    if len(labels) != classes:  # Otherwise a line such as "#1 fan" is a label.
        labels = [label for label in labels if not label.startswith("#")]
    if len(labels) != classes:
        raise WorkerError(
            f"the label file {path.name} has {len(labels)} labels but the model has {classes} classes; "
            "give one label a line, with no heading"
        )
    return labels
