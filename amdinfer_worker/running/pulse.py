"""A small mapped file that each worker instance shares with the supervisor.

It exists from `initialize` to `finalize`, so one whose process is gone marks a crash. It holds four numbers:

- the `time.monotonic()` at which the current call began or, negated, at which the last one ended;
- how many queued requests the supervisor wants this instance to refuse;
- the limit that those are past;
- 1 once the supervisor has replaced or unloaded this instance.

Then come the model's name and any warnings, with a NUL before each warning.
"""

from __future__ import annotations

import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path

DIRECTORY_VARIABLE = "AMDINFER_PULSE_DIR"
_NUMBERS = struct.Struct("dqqq")
_BACKLOG = struct.Struct("qq")
_BACKLOG_START, _REPLACED_START = 8, 24


class Pulse:
    """The worker's end. Assign to `busy_since[0]`: a method call would cost as much as the store."""

    def __init__(self, model: str) -> None:
        self._path: Path | None = None
        memory: bytearray | mmap.mmap = bytearray(_NUMBERS.size)
        if directory := os.environ.get(DIRECTORY_VARIABLE):
            self._path = Path(directory, str(os.getpid()))
            draft = self._path.with_suffix(".new")
            draft.write_bytes(bytes(_NUMBERS.size) + model.encode())
            with draft.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), _NUMBERS.size)
            draft.replace(self._path)
        self.busy_since = memoryview(memory)[:_BACKLOG_START].cast("d")
        self._backlog = memoryview(memory)[_BACKLOG_START:_REPLACED_START].cast("q")
        self.is_replaced = memoryview(memory)[_REPLACED_START:]

    def warn(self, text: str) -> None:
        """Have `amdinfer models` show it."""
        if self._path:
            with self._path.open("ab") as file:
                file.write(b"\0" + text.replace("\0", " ").encode(errors="backslashreplace"))

    def take_excess(self) -> int | None:
        """If the request in hand is one too many, the limit of the queue."""
        if self._backlog[0] <= 0:
            return None
        self._backlog[0] -= 1
        return self._backlog[1]

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


@dataclass(frozen=True)
class PulseReading:
    """The supervisor's end."""

    path: Path
    pid: int
    model: str
    busy_since: float
    excess: int
    is_replaced: bool
    warnings: tuple[str, ...]

    def worked_since(self, moment: float) -> bool:
        return self.busy_since > 0 or -self.busy_since > moment

    def set_excess(self, requests: int, limit: int) -> None:
        self._write(_BACKLOG.pack(requests, limit), _BACKLOG_START)

    def mark_replaced(self) -> None:
        self._write(b"\1", _REPLACED_START)

    def _write(self, data: bytes, offset: int) -> None:
        with self.path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), data, offset)


def read_pulses(directory: Path) -> list[PulseReading]:
    readings = []
    for path in directory.iterdir():
        if not path.name.isdigit():
            continue
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            continue
        busy_since, excess, _, is_replaced = _NUMBERS.unpack_from(content)
        model, *warnings = content[_NUMBERS.size :].decode(errors="replace").split("\0")
        readings.append(
            PulseReading(path, int(path.name), model, busy_since, excess, bool(is_replaced), tuple(warnings))
        )
    return readings
