"""Turns a model's outputs into rankings, JSON values and lines of text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from amdinfer_server.inputs.labels import class_count

_SHOWN_ROWS = 32
_SHOWN_CHARACTERS = 400


def ranking(array: np.ndarray, labels: Sequence[str], top: int) -> list[list[dict[str, Any]]]:
    """The best classes of each row. Empty for an output that holds no scores, or not those of `labels`."""
    classes = class_count(array.dtype, array.shape)
    if not classes or (labels and len(labels) != classes):
        return []
    rows = array.reshape(-1, classes)
    return [
        [
            {"index": int(at), "label": labels[at] if labels else None, "score": plain(row[at])}
            for at in np.argsort(-row, kind="stable")[:top]
        ]
        for row in rows
    ]


def text_of(value: bytes) -> str:
    """A byte that is not UTF-8 becomes a lone surrogate, which JSON can write and we read back."""
    return value.decode(errors="surrogateescape")


def plain(array: Any) -> Any:
    """As JSON can hold it, which has no number for NaN or infinity."""
    array = np.asarray(array)
    if array.dtype.hasobject:
        return np.array([*map(text_of, array.flat)], object).reshape(array.shape).tolist()
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        return np.where(finite, array.astype(object), array.astype(str).astype(object)).tolist()
    return array.tolist()


def as_text(array: np.ndarray, is_text: bool, best: list[list[dict[str, Any]]]) -> list[str]:
    """Lines for a person, cut short where there is much."""
    if is_text:
        text = array.tobytes().decode(errors="replace")
        return [text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."]
    if not best:
        strings: Any = {"object": _quoted}
        return np.array2string(
            array,
            threshold=64,
            separator=", ",
            max_line_width=100,
            precision=6,
            formatter=strings,
        ).splitlines()
    lines = []
    for number, row in enumerate(best[:_SHOWN_ROWS]):
        if len(best) > 1:
            lines.append(f"row {number}")
        lines += [
            f"{float(each['score']):10.4f}  {each['index']:>5}  {each['label'] or ''}".rstrip()
            for each in row
        ]
    return [*lines, "..."] if len(best) > _SHOWN_ROWS else lines


def _quoted(value: bytes) -> str:
    try:
        shown = repr(value.decode())
    except UnicodeDecodeError:
        shown = repr(value)
    return shown if len(shown) <= _SHOWN_CHARACTERS else f"{shown[:_SHOWN_CHARACTERS]}..."
