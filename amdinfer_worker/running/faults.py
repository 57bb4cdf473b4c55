"""Puts a worker's exceptions into words, for the caller and for the log, with the user's own paths."""

from __future__ import annotations

import inspect
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import FrameSummary, TracebackException
from types import CodeType

from amdinfer_worker.errors import BadInput, StateLost, WorkerError
from amdinfer_worker.running.pulse import DIRECTORY_VARIABLE
from shm.protocol.frames import MalformedFrame, Status
from shm.tensors.contract import Mismatch

ORIGIN = ".amdinfer-origin"
"""In the supervisor's copy of a model's folder, this file holds the path of the user's."""
LOG_FILE_VARIABLE = "AMDINFER_LOG_FILE"
"""Set by the supervisor when Triton's log does not go to standard error."""
CALLERS_FAULTS = BadInput, Mismatch, MalformedFrame
_PACKAGE = Path(__file__).parent.parent
_OUR_CODE = tuple(
    str(_PACKAGE / room) for room in ("adapter", "running", "scheduling", "transports", "config")
)


class Faults:
    def __init__(self, directory: Path, log: Callable[[str], object]) -> None:
        """`directory` is the version folder as Triton sees it."""
        self._log = log
        self._folder = f"{directory.parent}{os.sep}"
        self._users_paths = _users_paths(directory.parent)

    def explain(
        self, error: BaseException, request_ids: Sequence[str] = ("",), blamed: FrameSummary | None = None
    ) -> tuple[str, str]:
        """The status and message for the caller. A failure that is not the caller's fault is logged.

        `blamed` is the worker's code, for a fault that shows only once it has returned.
        """
        if isinstance(error, CALLERS_FAULTS):
            return Status.REJECTED, self._in_users_terms(str(error))
        if isinstance(error, StateLost):
            return Status.STATE_LOST, str(error)
        summary = self.log(f"{name_requests(request_ids)} failed", error, blamed)
        return Status.FAILED, summary if isinstance(
            error, WorkerError
        ) else f"{summary}; see the server's log"

    def log(self, event: str, error: BaseException, blamed: FrameSummary | None = None) -> str:
        """Log one record with a traceback, and return its summary."""
        report = TracebackException.from_exception(error)
        frames = list(itertools.dropwhile(lambda frame: frame.filename.startswith(_OUR_CODE), report.stack))
        if not frames:
            frames = [blamed] if blamed else []
            frames += [] if isinstance(error, WorkerError) else report.stack
        report.stack[:] = frames
        summary = _summary(error, str(report))
        if in_folder := [frame for frame in frames if frame.filename.startswith(self._folder)]:
            summary += f" ({in_folder[-1].filename}, line {in_folder[-1].lineno})"
        self._log(self._in_users_terms(f"{event}: {summary}\n{''.join(report.format())}"))
        return self._in_users_terms(summary)

    def _in_users_terms(self, text: str) -> str:
        for private, own in self._users_paths:
            text = private.sub(own, text)
        return text


def name_requests(request_ids: Sequence[str]) -> str:
    named = ", ".join(f"{request_id[:200]!r}" for request_id in request_ids[:64] if request_id)
    if len(request_ids) > 1:
        return f"a merged batch of {len(request_ids)} requests" + f" ({named})" * bool(named)
    return f"request {named}" if named else "a request with no id"


def start_of(function: Callable[..., object]) -> FrameSummary | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return line_of(code, code.co_firstlineno) if code else None


def line_of(code: CodeType, line: int) -> FrameSummary:
    return FrameSummary(code.co_filename, line, code.co_name, lookup_line=False)


def _summary(error: BaseException, text: str) -> str:
    if isinstance(error, WorkerError):
        return text
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return f"the worker is out of memory; send less at once. {text:.300}"
    return f"the worker raised {type(error).__name__}: {text:.1000}"


def _users_paths(folder: Path) -> list[tuple[re.Pattern[str], str]]:
    """What to put in place of each of the supervisor's private paths."""
    if DIRECTORY_VARIABLE not in os.environ:
        return []
    private = Path(os.environ[DIRECTORY_VARIABLE]).parent
    if (folder / ORIGIN).is_file():
        own = os.fsdecode((folder / ORIGIN).read_bytes()) or folder.name
    else:
        own = os.readlink(folder) if folder.is_symlink() else str(folder)
    copy = os.path.realpath(folder)
    ours = [str(folder), *[copy] * Path(copy).is_relative_to(os.path.realpath(private))]
    return [
        (re.compile(rf"(?:{'|'.join(map(re.escape, ours))})(?![\w.-]*\w)"), own.replace("\\", r"\\")),
        # Of a bundled worker's path, the backend's name is left.
        (re.compile(rf"{re.escape(str(private))}/(?:\S*?backends|[^/\s]+)/"), ""),
    ]
