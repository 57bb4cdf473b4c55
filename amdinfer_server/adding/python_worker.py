"""Finds the files of a worker that a user wrote, and tries it in a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.folders import config_file
from amdinfer_server.repository.versions import versions_in
from shm.tensors.contract import Contract

MAIN = "model.py"
MAX_FILES = 10_000


def is_worker(source: Path) -> bool:
    if source.is_dir():
        return any(source.glob("*.py")) or any(source.glob(f"[0-9]*/{MAIN}"))
    return source.suffix.lower() == ".py"


def worker_files(source: Path, repository: Path) -> dict[str, Path]:
    """By their names in the version folder, with model.py first."""
    if not source.is_dir():
        return {MAIN: source}
    if config_file(source) or any((source / str(version) / MAIN).exists() for version in versions_in(source)):
        raise InvalidRequest(
            f"{source} is laid out as a model already; copy it into {repository} as it is, "
            f"or name the folder that holds its {MAIN} and no config"
        )
    files = {}
    for file in _walk(source, {repository.resolve()}):
        files[str(file.relative_to(source))] = file
        if len(files) > MAX_FILES:
            raise InvalidRequest(
                f"{source} has more than {MAX_FILES:,} files; give the worker its own folder"
            )
    mains = [file for file in sorted(source.glob("*.py")) if b"TritonPythonModel" in file.read_bytes()]
    if MAIN not in files and len(mains) != 1:
        raise InvalidRequest(f"{source} has no {MAIN}; give that name to the file that defines the worker")
    return {MAIN: files.get(MAIN) or mains[0], **files}


def try_worker(config: Mapping[str, Any], version: Path, opening: bool) -> Contract:
    """The user's code may print, exit or crash, and must leave no bytecode or modules behind."""
    with tempfile.NamedTemporaryFile() as report:
        job = {"config": config, "folder": str(version.absolute()), "opening": opening, "report": report.name}
        done = subprocess.run(
            [sys.executable, "-B", "-m", f"{__package__}.worker_trial"],
            input=json.dumps(job).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        outcome = json.loads(report.read() or "{}")
    if "contract" in outcome:
        return Contract.from_json(outcome["contract"])
    printed = done.stdout.decode(errors="replace").strip()[-1000:]
    raise InvalidRequest(
        outcome.get("error")
        or f"the worker ended its process as it loaded (status {done.returncode}). {printed}"
    )


def _walk(folder: Path, passed: set[Path]) -> Iterator[Path]:
    """Hidden files, bytecode and virtual environments are no part of a worker."""
    passed = passed | {folder.resolve()}
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if os.path.isfile(entry):
            yield entry
        elif entry.is_dir() and entry.resolve() not in passed and not (entry / "pyvenv.cfg").exists():
            yield from _walk(entry, passed)
