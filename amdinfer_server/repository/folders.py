"""Finds model folders in the operator's repositories, which are only ever read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

import webencodings

from amdinfer_server.errors import NoSuchModel
from amdinfer_server.repository.dialect import PLATFORMS
from amdinfer_server.repository.versions import versions_in

CONFIG = "config.pbtxt"
MAX_CONFIG_BYTES = 1 << 20
NOT_THE_MODELS = ("__pycache__", ".git")
Fingerprint = frozenset[tuple[str, int, int]]
_ANY_PLATFORM = re.compile(r"""\bplatform["']?\s*[:=]|\[\[\s*models\s*\]\]""")
_AMDINFER_PLATFORM = re.compile(rf"""\bplatform["']?\s*[:=]\s*["'](?i:{"|".join(PLATFORMS)})""")


def is_remote(repository: str) -> bool:
    """Such as s3://bucket/models, which only Triton can read."""
    return repository.startswith(("s3://", "gs://", "as://"))


def entries(folder: Path) -> list[Path]:
    """Empty for a folder that is gone or unreadable."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def config_file(folder: Path, config_name: str = "") -> Path | None:
    """As in amdinfer 0.4, its config may have any name, and TOML comes first."""
    if config_name and os.path.isfile(named := folder / "configs" / f"{config_name}.pbtxt"):
        return named
    # Reversed, so that the lower-case spelling comes first.
    files = [file for file in reversed(entries(folder)) if file.suffix.lower() in (".toml", ".pbtxt")]
    files = [file for file in files if os.path.isfile(file) and not file.name.startswith(".")]
    usual = next((file for file in files if file.name.lower() == CONFIG), None)
    if len(files) == bool(usual):
        return usual
    # A model that is complete without such a file may keep settings of its own in it.
    bare = _bare_files(folder)
    sign = _AMDINFER_PLATFORM if usual or "model.py" in bare else _ANY_PLATFORM
    others = [file for file in files if file.name.lower() != CONFIG and _mentions(file, sign)]
    if not (others or usual or bare):
        others = [file for file in files if file.stem.lower() == "config"]
    others.sort(key=lambda file: (file.suffix.lower() != ".toml", file.stem.lower() != "config"))
    return others[0] if others and (not usual or others[0].suffix.lower() == ".toml") else usual


def list_models(repositories: Iterable[str]) -> list[Path]:
    """Every model folder. What else a repository may hold, such as .git or a dead link, is left out."""
    folders = (_model_in(entry) for entry in _candidates(repositories))
    return [folder for folder in folders if folder]


def near_misses(repositories: Iterable[str]) -> list[Path]:
    """Folders that look meant for a model, but that are not laid out as one."""
    others = (entry for entry in _candidates(repositories) if not _model_in(entry))
    return [folder for folder in others if versions_in(folder) or any(folder.glob("*.onnx"))]


def find_model(repositories: list[str], name: str) -> Path:
    """The folder of that name, in any letter case if there is no exact match."""
    matches = [entry for entry in _candidates(repositories) if entry.name.lower() == name.lower()]
    for entry in sorted(matches, key=lambda entry: entry.name != name):
        if folder := _model_in(entry):
            return folder
    where = ", ".join(repositories) or "any repository"
    raise NoSuchModel(
        f"there is no model '{name}' in {where}; it needs {name}/{CONFIG} or {name}/1/model.onnx"
    )


def fingerprint_of(folder: Path) -> Fingerprint:
    """Changes when the model does. Unlike Triton's own test, it ignores the bytecode that a load writes."""
    found, visited = set(), set()
    for parent, children, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited or os.path.basename(parent) in NOT_THE_MODELS:
            children.clear()
            continue
        visited.add(real)
        found.add((parent, 0, 0))
        for file in files:
            try:
                status = os.stat(path := os.path.join(parent, file))
            except OSError:
                continue
            found.add((path, status.st_size, status.st_ctime_ns))
    return frozenset(found)


def _mentions(file: Path, sign: re.Pattern[str]) -> bool:
    try:
        with file.open("rb") as stream:
            return bool(sign.search(webencodings.decode(stream.read(MAX_CONFIG_BYTES), "utf-8")[0]))
    except OSError:
        return False


def _bare_files(folder: Path) -> set[str]:
    """Such as model.onnx, which Triton serves with no config."""
    files = (file for version in versions_in(folder) for file in entries(folder / str(version)))
    return {file.name for file in files if file.stem == "model"}


def _candidates(repositories: Iterable[str]) -> list[Path]:
    local = (Path(repository) for repository in repositories if not is_remote(repository))
    return [entry for folder in local for entry in entries(folder) if not entry.name.startswith(".")]


def _model_in(entry: Path) -> Path | None:
    # amdinfer also takes NAME/NAME, which is what KServe's downloads look like.
    for folder in (entry, entry / entry.name):
        if config_file(folder) or _bare_files(folder):
            return folder
    return None
