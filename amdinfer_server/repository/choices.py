"""The versions that were chosen with `amdinfer load --version`, which outlive the server.

They are kept outside the repository, which may be read-only and is never written. Each is one JSON file:
`{"format": 1, "folder": PATH, "parameters": {...}, "version": N, "newest": M}`.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from amdinfer_server.errors import ServerError

FORMAT = 1


class Choice(NamedTuple):
    version: int
    newest: int
    """The highest version on disk at the time, so that a later one can be told from one that was left."""


class SavedChoice:
    """For the endpoint that `parameters` make of `folder`."""

    def __init__(self, state_folder: Path, folder: Path, parameters: Mapping[str, str]) -> None:
        self._subject = {"folder": str(folder), "parameters": dict(parameters)}
        digest = hashlib.sha256(json.dumps(self._subject, sort_keys=True).encode()).hexdigest()
        self.file = state_folder / "versions" / f"{folder.name}-{digest[:16]}.json"

    def read(self) -> Choice | None:
        """Raises ServerError for a file that cannot be read: a guess could undo a rollback."""
        if not os.path.exists(self.file):
            return None
        try:
            saved = json.loads(self.file.read_bytes())
            if saved["format"] == FORMAT:
                return Choice(int(saved["version"]), int(saved["newest"]))
            problem = f"its format is {saved['format']!r}, and this release reads {FORMAT}"
        except (OSError, ValueError, TypeError, KeyError, OverflowError) as error:
            problem = f"{type(error).__name__}: {error}"
        raise ServerError(
            f"cannot read the chosen version in {self.file} ({problem}); "
            "delete that file, or choose again with `amdinfer load --version`"
        )

    def write(self, choice: Choice | None) -> None:
        """None forgets it. Raises OSError."""
        if choice is None:
            if os.path.exists(self.file):
                self.file.unlink()
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        draft = self.file.with_suffix(f".{secrets.token_hex(4)}")
        with draft.open("w") as stream:
            json.dump({"format": FORMAT, **self._subject, **choice._asdict()}, stream)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(self.file)
