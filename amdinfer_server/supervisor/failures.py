"""Why models failed to load or were given up, for those who ask later."""

from __future__ import annotations

import threading
from typing import NamedTuple

_REMEMBERED = 256


class _Failure(NamedTuple):
    name: str
    cause: str
    is_listed: bool


class Failures:
    """The latest for each name, in any letter case. Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failures: dict[str, _Failure] = {}

    def note(self, name: str, cause: str, is_listed: bool = True) -> None:
        """A name that no model has is not listed, since it may be a slip of the caller's."""
        with self._lock:
            self._failures.pop(name.lower(), None)
            cause = cause.removeprefix(f"'{name}' failed to load: ")
            self._failures[name.lower()] = _Failure(name, cause, is_listed)
            if len(self._failures) > _REMEMBERED:
                del self._failures[next(iter(self._failures))]

    def clear(self, name: str) -> None:
        with self._lock:
            self._failures.pop(name.lower(), None)

    def cause_of(self, name: str) -> str | None:
        failure = self._failures.get(name.lower())
        return failure.cause if failure else None

    def listed(self) -> dict[str, str]:
        with self._lock:
            return {name: cause for name, cause, is_listed in self._failures.values() if is_listed}
