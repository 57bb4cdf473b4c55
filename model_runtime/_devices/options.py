"""What a caller can say about the device that it wants, and how long it will wait for one."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta


class OptionFlags:
    """Text options for a device. They are passed to its execution provider."""

    def __init__(self, options: Iterable[tuple[str, str]] | Mapping[str, str] = ()) -> None:
        self._options = dict(options)

    def at(self, option: str) -> str:
        return self._options[option]

    def clear(self) -> None:
        self._options.clear()

    def set(
        self,
        option: str | Iterable[tuple[str, str]] = (),
        value: str | None = None,
        *,
        list: Iterable[tuple[str, str]] = (),
    ) -> None:
        """Set one option, or a list of (option, value) pairs."""
        if not isinstance(option, str):
            self._options.update([*option, *list])
        elif value is None:
            raise TypeError(f"option '{option}' needs a value")
        else:
            self._options[option] = value

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._options.items())

    def __repr__(self) -> str:
        return f"OptionFlags({[*self]})"


class DeviceWaitStrategy(enum.Enum):
    NO_WAIT = 0
    WAIT_WITH_TIMEOUT = 1
    WAIT_FOREVER = 2


@dataclass(slots=True)
class DeviceWaitConfig:
    """What to do while every fitting device is held: `sleepTime` is the pause between tries."""

    strategy: DeviceWaitStrategy = DeviceWaitStrategy.NO_WAIT
    timeout: timedelta = timedelta(0)
    sleepTime: timedelta = timedelta(seconds=15)


@dataclass(slots=True)
class DeviceConstraints:
    """Which devices will do.

    Remote buffers keep a model's tensors in host memory, so only CPU devices offer them.
    `kind` is "cpu" or "cuda"; by default GPUs are used if there are any.
    """

    requiresRemoteBuffersSupport: bool = False
    kind: str | None = field(default=None, kw_only=True)
