"""BYTES tensors: object arrays of `bytes`, and their flat form of a 32-bit length before each value."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<I")


def as_bytes(value: Any) -> np.ndarray:
    """An object array of plain `bytes`, with text in UTF-8. Raises TypeError or ValueError."""
    given = np.array(value, object)
    items = np.empty(given.size, object)
    items[:] = [item if type(item) is bytes else _encoded(item) for item in given.ravel().tolist()]
    return items.reshape(given.shape)


def size_of(array: np.ndarray) -> int:
    return sum(map(len, array.ravel().tolist())) + _LENGTH.size * array.size


def joined(items: Iterable[bytes]) -> bytes:
    return b"".join(_parts(items))


def flatten(array: np.ndarray) -> np.ndarray:
    """Padded by up to an eighth, so that requests of like sizes share the head of their frames."""
    parts = _parts(array.ravel().tolist())
    size = sum(map(len, parts))
    parts.append(bytes(-size % max(256, 1 << max(size.bit_length() - 4, 0))))
    return np.frombuffer(b"".join(parts), np.uint8)


def unflatten(flat: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Raises ValueError if `flat` holds too few values."""
    data, count, end = flat.data, math.prod(shape), 0
    if count * _LENGTH.size > len(data):
        raise ValueError(f"{len(data):,} bytes are not {count:,} strings")
    items = np.empty(count, object)
    for index in range(count):
        start = end + _LENGTH.size
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("a string is cut short")
        items[index] = bytes(data[start:end])
    return items.reshape(shape)


def _parts(items: Iterable[bytes]) -> list[bytes]:
    return [part for item in items for part in (_LENGTH.pack(len(item)), item)]


def _encoded(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(memoryview(item))
    raise TypeError(f"its items must be text: str or bytes, not {type(item).__name__}")
