"""Class names for a model's scores."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.inputs.json_text import parse_json, read_limited
from amdinfer_worker import WorkerError
from amdinfer_worker.media.labels import read_labels as read_label_lines


def class_count(dtype: np.dtype, shape: Sequence[int]) -> int:
    """How many classes a tensor scores, as in `[batch, 1000]` or `[1, 1000, 1, 1]`; 0 if it cannot."""
    last = next((size for size in reversed(shape) if size != 1), 0)
    return max(last, 0) if dtype.kind in "fV" else 0


def read_labels(file: Path, counts: Sequence[int]) -> list[str]:
    """The names in a text or JSON file, which must be as many as one of `counts`."""
    if not file.is_file():
        raise NotFound(f"there is no label file {file}")
    if not counts:
        raise InvalidRequest(f"the model has no output with a score for each class, so {file} is of no use")
    if file.suffix.lower() == ".json":
        labels = labels_in_json(file)
        if len(labels) not in counts:
            raise InvalidRequest(f"{file} has {len(labels)} labels but the model has {counts[0]} classes")
        return labels
    faults = []
    for count in counts:
        try:
            return list(read_label_lines(file, count))
        except WorkerError as error:
            faults.append(error)
    raise InvalidRequest(str(faults[0]))


def labels_in_json(file: Path) -> list[str]:
    found = parse_json(read_limited(file), str(file))
    if isinstance(found, dict) and isinstance(by_index := found.get("id2label", found), dict):
        found = [by_index.get(str(index)) for index in range(len(by_index))]
    if isinstance(found, list):  # Keras writes each class as [id, name].
        found = [label[-1] if isinstance(label, list) and label else label for label in found]
    if not isinstance(found, list) or not all(isinstance(label, str) and label.strip() for label in found):
        raise InvalidRequest(
            f'{file} must hold ["cat", "dog"], or {{"0": "cat", "1": "dog"}} counting from 0'
        )
    return found
