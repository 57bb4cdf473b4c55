"""JSON as people save it: with a byte-order mark, comments or a trailing comma."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from amdinfer_server.errors import InvalidRequest

MAX_JSON_BYTES = 64 << 20
_STRING = r'("(?:[^"\\\n]|\\.)*"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")


def read_limited(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(MAX_JSON_BYTES + 1)


def parse_json(content: bytes, source: str) -> Any:
    if len(content) > MAX_JSON_BYTES:
        raise InvalidRequest(
            f"{source} is above the limit of {MAX_JSON_BYTES:,} bytes for JSON; use a .npy file"
        )

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InvalidRequest(f"{source} has the key {key!r} twice; keep one")
            found[key] = value
        return found

    try:
        try:
            return json.loads(content, object_pairs_hook=without_repeats)
        except json.JSONDecodeError as error:
            if not error.doc.strip():
                raise InvalidRequest(f"{source} is empty") from None
            tidy = _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, error.doc))
            return json.loads(tidy, object_pairs_hook=without_repeats)
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{source} is not UTF-8 text (at byte {error.start}); save it as UTF-8"
        ) from None
    except json.JSONDecodeError as error:
        raise InvalidRequest(
            f"{source} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from None
    except (RecursionError, ValueError):
        raise InvalidRequest(f"{source} is nested too deeply, or has a number that is far too long") from None


def _blank(match: re.Match[str]) -> str:
    """Spaces keep the line and the column of a later error."""
    return match[1] or re.sub(r"[^\n]", " ", match[0])
