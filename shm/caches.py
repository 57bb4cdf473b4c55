"""Plain dicts as caches: a lookup costs the least that it can, and `keep` bounds them."""

from __future__ import annotations

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
_ENTRIES = 1024


def keep(cache: dict[Key, Value], key: Key, value: Value) -> Value:
    if len(cache) >= _ENTRIES:
        cache.clear()
    cache[key] = value
    return value
