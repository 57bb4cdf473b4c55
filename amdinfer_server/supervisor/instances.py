"""The instances of our workers that serve an endpoint, as their pulses show them."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable
from pathlib import Path

import psutil

from amdinfer_worker.running.pulse import PulseReading, read_pulses


class Instances:
    def __init__(self, pulses: Path) -> None:
        self._pulses = pulses

    def of(self, name: str) -> list[PulseReading]:
        return [pulse for pulse in read_pulses(self._pulses) if pulse.model == name and not pulse.is_replaced]

    def warnings_of(self, name: str) -> list[str]:
        return list(dict.fromkeys(warning for pulse in self.of(name) for warning in pulse.warnings))


def retire(instances: Iterable[PulseReading], kept_versions: Container[int] = ()) -> None:
    """Close their lanes to new requests at once. Triton takes a second or more to end an instance."""
    for instance in instances:
        with contextlib.suppress(OSError, psutil.Error):  # It has ended.
            if not kept_versions or _version_of(instance) not in kept_versions:
                instance.mark_replaced()


def _version_of(instance: PulseReading) -> int | None:
    """Triton starts each with the path REPOSITORY/NAME/VERSION/FILE."""
    path = "".join(psutil.Process(instance.pid).cmdline()[1:2])
    version = path.partition(f"/endpoints/{instance.model}/")[2].partition("/")[0]
    return int(version) if version.isdecimal() else None
