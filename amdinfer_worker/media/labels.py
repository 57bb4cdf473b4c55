"""Reads label files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import webencodings

from amdinfer_worker import WorkerError

MAX_LABELS_BYTES = 16 << 20
_NUMBERED = (
    re.compile(
        r"""\{?\s*["']?(?P<number>[0-9]{1,9})["']?(?P<gap>\s*[:,;)=|]\s*|\s*[.-]\s+|\s+)"""
        r"(?P<name>.*?\S)[,}]?"
    ),
    re.compile(r"(?P<name>.*?\S)(?P<gap>\s*[:,;=\t]\s*|\s+)(?P<number>[0-9]{1,9})"),
)


def read_labels(path: Path, classes: int) -> list[str]:
    """Read one label a line, in class order or each with its number. Blank lines and comments are skipped."""
    if path.stat().st_size > MAX_LABELS_BYTES:
        raise WorkerError(f"the label file {path.name} is larger than the limit of {MAX_LABELS_BYTES} bytes")
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise WorkerError(f"the label file {path.name} is not UTF-8 ({error}); save it as UTF-8") from None
    lines = [label for line in text.splitlines() if (label := line.strip())]
    if len(lines) != classes:  # Otherwise a line such as "#1 fan" is a label.
        lines = [line for line in lines if not line.startswith("#")]
    # Among numbered lines, a heading is known by its lack of a number.
    labels = _by_number(lines[len(lines) == classes + 1 :]) or lines
    if len(labels) != classes:
        raise WorkerError(
            f"the label file {path.name} has {len(labels)} labels but the model has {classes} classes; "
            "give one label a line, with no heading"
        )
    return labels


def _by_number(lines: Sequence[str]) -> list[str] | None:
    """The names in class order, if the lines number them from 0 or 1 with none missing."""
    for pattern in _NUMBERED:
        matches = [match for line in lines if len(line) < 1000 and (match := pattern.fullmatch(line))]
        numbers = [int(match["number"]) for match in matches]
        first = min(numbers, default=0)
        if not lines or first > 1 or sorted(numbers) != [*range(first, first + len(lines))]:
            continue
        names = [_unquoted(match["name"]) for _, match in sorted(zip(numbers, matches, strict=True))]
        # The number is part of the name in "1 star, 2 stars, 3 stars", and perhaps in "1 cent, 2 euros".
        is_in_name = all(match["gap"] == " " for match in matches) and (
            len({name.removesuffix("s") for name in names}) == 1 or (first and numbers == sorted(numbers))
        )
        if not is_in_name:
            return names
    return None


def _unquoted(name: str) -> str:
    is_quoted = len(name) > 2 and name[0] == name[-1] in "\"'" and name[1:-1].strip()
    return name[1:-1].replace('""', '"') if is_quoted else name
