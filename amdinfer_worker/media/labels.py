"""Reads label files."""

from __future__ import annotations

from pathlib import Path

import webencodings

from amdinfer_worker import WorkerError

MAX_LABELS_BYTES = 16 << 20


def read_labels(path: Path, classes: int) -> list[str]:
    """Read one label a line, in class order. Blank lines are skipped, and so are `#` comments."""
    if path.stat().st_size > MAX_LABELS_BYTES:
        raise WorkerError(f"the label file {path.name} is larger than the limit of {MAX_LABELS_BYTES} bytes")
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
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
