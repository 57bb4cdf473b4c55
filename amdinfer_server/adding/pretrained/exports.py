"""Runs an export in a process of its own, and keeps the result in the user's cache."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from amdinfer_server.adding.pretrained.source import Kind
from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.progress import step
from amdinfer_worker.loading.cache import cache_folder
from amdinfer_worker.pretrained import recipe

REFUSAL_FILE = "refusal.txt"
_EXPORTING_CODE = ("exporter.py", "networks.py", "packing.py", "text_models.py", "image_models.py")
# Offline, nothing that a config names can be fetched.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "CUDA_VISIBLE_DEVICES": ""}


def exported(name: str, files: Mapping[str, Path], kind: Kind) -> Path:
    """The folder of files that the worker needs. `files` are by their names in the model's own folder."""
    folder = cache_folder() / "exports" / _key(files, kind)
    if (folder / recipe.RECIPE_FILE).exists():
        return folder
    workshop = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with step(f"exporting {name} to ONNX"), folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / recipe.RECIPE_FILE).exists():
                for leftover in (workshop, folder):
                    shutil.rmtree(leftover, ignore_errors=True)
                try:
                    _export(name, files, kind, workshop).rename(folder)
                finally:
                    shutil.rmtree(workshop, ignore_errors=True)
    except OSError as error:
        raise ServerError(f"cannot export into {folder.parent} ({error}); set AMDINFER_CACHE_DIR") from error
    return folder


def worker_files(export: Path) -> dict[str, Path]:
    """By name, with the graph first."""
    return {recipe.GRAPH_FILE: export / recipe.GRAPH_FILE, **{file.name: file for file in export.iterdir()}}


def _export(name: str, files: Mapping[str, Path], kind: Kind, workshop: Path) -> Path:
    source, result = workshop / "source", workshop / "result"
    result.mkdir(parents=True)
    for inner, file in files.items():
        (source / inner).parent.mkdir(parents=True, exist_ok=True)
        (source / inner).symlink_to(file.resolve())
    job = {"name": name, "source": str(source), "result": str(result), "kind": asdict(kind)}
    # It gets this process's import path, and not the current folder, which may be the model's own.
    # Its libraries make millions of objects that last, so looking for garbage only costs seconds.
    program = (
        f"import gc, sys; gc.disable(); sys.path[:] = {_import_path()!a}; "
        f"from {__package__}.exporter import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=json.dumps(job).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **_ENVIRONMENT},
    )
    if (result / REFUSAL_FILE).exists():
        raise InvalidRequest(os.fsdecode((result / REFUSAL_FILE).read_bytes()).replace(str(source), name))
    if done.returncode:
        printed = done.stdout.decode(errors="replace").strip()[-1500:]
        raise ServerError(f"the export of {name} ended with status {done.returncode}. {printed}")
    return result


def _import_path() -> list[str]:
    ours = Path(recipe.__file__).parents[2]
    return [str(ours), *(entry for entry in sys.path if Path(entry).absolute() != Path.cwd())]


def _key(files: Mapping[str, Path], kind: Kind) -> str:
    """Changes with the model's files, and with the code that exports it."""
    digest = hashlib.sha256(repr(kind).encode())
    for inner, file in sorted(files.items()):
        status = file.stat()
        digest.update(ascii((inner, file.resolve(), status.st_size, status.st_mtime_ns)).encode())
    for code in (Path(recipe.__file__), *map(Path(__file__).with_name, _EXPORTING_CODE)):
        digest.update(code.read_bytes())
    return digest.hexdigest()[:24]
