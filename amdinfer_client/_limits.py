"""Time limits, in seconds. None is "no limit", which differs from "not given"."""

from __future__ import annotations

import enum
import numbers
import threading
from math import inf
from time import monotonic
from typing import Final

from amdinfer_client._errors import InvalidArgumentError, TimeoutError

DEFAULT_TIMEOUT = 600.0
"""Long enough for a model that is compiled as it loads."""
LIVENESS_TIMEOUT = 10.0


class NotGiven(enum.Enum):
    NOT_GIVEN = enum.auto()

    def __repr__(self) -> str:
        return "<the client's timeout>"


NOT_GIVEN: Final = NotGiven.NOT_GIVEN
Timeout = float | None | NotGiven


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, (float, int, numbers.Real)) or not timeout > 0:
        raise InvalidArgumentError(f"a timeout is seconds above zero, or None for no limit, not {timeout!r}")
    return float(timeout) if timeout < threading.TIMEOUT_MAX else None


class Deadline:
    """One limit for all the steps of a call. `end` is on the clock of `time.monotonic`."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.restart()

    def restart(self) -> None:
        self.end = inf if self.timeout is None else monotonic() + self.timeout

    def left(self) -> float | None:
        """Seconds left, or None for no limit. Raises TimeoutError when there are none."""
        if self.timeout is None:
            return None
        if (left := self.end - monotonic()) <= 0:
            raise TimeoutError(
                f"the server did not finish within {self.timeout:g} s and may still be working; "
                "pass a longer timeout"
            )
        return left
