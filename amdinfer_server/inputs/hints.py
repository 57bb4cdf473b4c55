"""What `amdinfer add` notes in a model's config, so that `amdinfer infer` can learn it from any host.

All versions share one config. So a note is `KEY` for the first version, and `KEY.N` from version N on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

PIXELS = "pixel_scale"
CLASS_NAMES = "class_names"


def hint(config: Mapping[str, Any], key: str, version: int | str = "") -> str:
    """With no version, the newest note."""
    notes = {}
    for name, value in config.get("parameters", {}).items():
        stem, dot, since = name.partition(".")
        if stem == key and (since.isdecimal() or not dot):
            notes[int(since) if dot else -1] = str(value.get("string_value", "")).strip()
    applying = [since for since in notes if since <= (math.inf if version == "" else int(version))]
    return notes[max(applying)] if applying else ""


def differs_by_version(config: Mapping[str, Any], key: str) -> bool:
    return any(name.startswith(f"{key}.") for name in config.get("parameters", {}))
