"""What an instance has to add to Triton's counts, in a mapped file that the gateway reads.

Triton does not see a lane's requests. And it counts as a success all that a worker answers, even with an
error or only to open a lane. A file outlives its instance and passes to the next, so that counts never fall.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from amdinfer_worker.running.jobs import Job
from amdinfer_worker.running.pulse import DIRECTORY_VARIABLE
from shm.protocol import frames

_OF_LANES = ("successes", "failures", "rows", "calls", "total_ns", "queue_ns", "compute_ns")
_CORRECTED = _OF_LANES[:4]
_COUNTS = len(_OF_LANES) + len(_CORRECTED)
# Triton's statistics start again when a model is replaced, and its metrics do not. So after the counts come
# their values at that moment, then the time of the last lane request, the mark of the load and its time.
_LAST, _LOAD, _LOADED_AT = range(2 * _COUNTS, 2 * _COUNTS + 3)
_BYTES = 8 * (_LOADED_AT + 1)


class Ledger:
    """The lanes' thread and Triton's each write their own counts."""

    def __init__(self, model: str, version: str, directory: Path) -> None:
        self._file: BinaryIO | None = None
        memory: bytearray | mmap.mmap = bytearray(_BYTES)
        if folder := os.environ.get(DIRECTORY_VARIABLE):
            name = json.dumps([model, version]).encode()
            self._folder, self._stem = Path(folder), f"{model}.{version}.ledger"
            with _alone_in(self._folder):
                files = (_claim(self._folder / f"{self._stem}{slot}") for slot in itertools.count())
                self._file = next(filter(None, files))
                if not os.fstat(self._file.fileno()).st_size:
                    self._file.write(bytes(_BYTES) + name)
            memory = mmap.mmap(self._file.fileno(), _BYTES)
        self._numbers: Any = memoryview(memory).cast("q")
        load = zlib.crc32(os.fsencode(os.path.realpath(directory))) + 1
        if self._numbers[_LOAD] != load:
            self._numbers[_COUNTS:_LAST] = self._numbers[:_COUNTS]
            self._numbers[_LOAD] = load
        self._numbers[_LOADED_AT] = time.monotonic_ns()

    def enter(self, group: Sequence[Job], started: float) -> None:
        """One call of the worker for lanes, which began at `started` on the monotonic clock."""
        numbers, computing = self._numbers, int((time.monotonic() - started) * 1e9)
        for job in group:
            if job.failure:
                numbers[1] += 1
                continue
            numbers[0] += 1
            numbers[2] += job.plan.rows or 1
            numbers[4] += computing
            numbers[6] += computing
            if started > job.received:
                numbers[4] += (waiting := int((started - job.received) * 1e9))
                numbers[5] += waiting
        numbers[3] += 1
        numbers[_LAST] = time.time_ns() // 1_000_000

    def enter_refusal(self, reply: bytes) -> None:
        self._numbers[1] += is_rejection(reply)

    def correct(self, rows: int, is_failure: bool) -> None:
        """Triton is about to count a success that is a failure, or that is no request of a caller's."""
        self._numbers[7] -= 1
        self._numbers[8] += is_failure
        self._numbers[9] -= rows

    def take_back_call(self) -> None:
        self._numbers[10] -= 1

    def close(self) -> None:
        """The last instance takes the files with it, as Triton drops the counts of an unloaded model."""
        if self._file is None:
            return
        with contextlib.suppress(OSError), _alone_in(self._folder):
            fcntl.flock(self._file, fcntl.LOCK_UN)
            paths = list(self._folder.glob(f"{self._stem}*"))
            with contextlib.ExitStack() as held:
                if all((file := _claim(path)) and held.enter_context(file) for path in paths):
                    for path in paths:
                        path.unlink()
        self._file.close()


def is_rejection(reply: bytes) -> bool:
    """Other frames that run nothing answer a question, or ask the caller to send its request again."""
    return frames.parse_head(frames.head_of(reply)).note.get("status") == frames.Status.REJECTED


def read_ledgers(folder: Path, since_load: bool) -> dict[tuple[str, str], Counter[str]]:
    """By model and version."""
    found = defaultdict(list)
    for path in folder.glob("*.ledger*"):
        with contextlib.suppress(FileNotFoundError, ValueError):  # It is being removed or made.
            content = path.read_bytes()
            found[tuple(json.loads(content[_BYTES:]))].append(memoryview(content[:_BYTES]).cast("q"))
    totals: dict[Any, Counter[str]] = {}
    for key, files in found.items():
        total = totals[key] = Counter(last_ms=max(numbers[_LAST] for numbers in files))
        load = max(files, key=lambda numbers: numbers[_LOADED_AT])[_LOAD]
        for numbers in files:
            if numbers[_LOAD] == load or not since_load:
                for index, name in enumerate((*_OF_LANES, *_CORRECTED)):
                    total[name] += numbers[index] - numbers[_COUNTS + index] * since_load
    return totals


def _claim(path: Path) -> BinaryIO | None:
    """None if a live instance has it."""
    file = path.open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
