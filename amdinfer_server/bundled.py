"""Imports the bundled workers, which are shipped as data, so that a command can check what they will."""

from __future__ import annotations

import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.triton.backends import source_folder
from amdinfer_worker import BadInput, WorkerError


def bundled_worker(backend: str, class_name: str) -> Any:
    return runpy.run_path(str(source_folder() / backend / "model.py"))[class_name]


@contextmanager
def blaming(file: Path | str) -> Iterator[None]:
    """Report a worker's refusal as a fault in the user's file."""
    try:
        yield
    except (WorkerError, BadInput) as error:
        raise InvalidRequest(f"{file}: {error}") from None
