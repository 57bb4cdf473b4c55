"""From a name on Hugging Face, or a folder, to the exported files."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from amdinfer_server.adding.pretrained import source
from amdinfer_server.adding.pretrained.exports import exported
from amdinfer_server.downloads import hub_file
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.progress import step


def from_hub(name: str, listed: Sequence[str], revision: str | None, task: str | None) -> Path:
    source.check_has_weights(name, listed)
    if "config.json" not in listed:
        raise InvalidRequest(f"{name} has no config.json, so it is no model of transformers or timm")
    files = {file: hub_file(name, file, revision) for file in source.DESCRIPTIONS if file in listed}
    kind = source.kind_of(name, files["config.json"].parent, task)
    kind.require_libraries(name)
    # On a terminal, the hub's library shows a bar for each file.
    with nullcontext() if sys.stderr.isatty() else step(f"downloading {name}"):
        files |= {file: hub_file(name, file, revision) for file in source.needed(listed) if file not in files}
    return exported(name, files, kind)


def from_folder(name: str, folder: Path, task: str | None) -> Path:
    listed = source.needed(source.listed_in(folder))
    source.check_has_weights(name, listed)
    kind = source.kind_of(name, folder, task)
    kind.require_libraries(name)
    return exported(name, {file: folder / file for file in listed}, kind)
