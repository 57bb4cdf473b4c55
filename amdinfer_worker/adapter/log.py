"""Writes a worker's faults to the server's log. Triton's own logger would put a traceback on one line."""

from __future__ import annotations

import contextlib
import os
import re
from datetime import datetime, timezone
from typing import Any

from amdinfer_worker.running.faults import LOG_FILE_VARIABLE
from amdinfer_worker.settings import Settings

_MAX_LINE, _MAX_LINES = 2000, 300
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def request_id(request: Any) -> str:
    try:
        return request.request_id()
    except UnicodeDecodeError as error:
        return error.object.decode(errors="backslashreplace")


def log_fault(settings: Settings, record: str) -> None:
    """Lines after the first are indented, so that a caller's text cannot pass for a line of Triton's."""
    lines = [_CONTROL.sub(lambda found: repr(found[0])[1:-1], line) for line in record.splitlines()]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = ["..."]
    head = f"E{datetime.now(timezone.utc):%m%d %H:%M:%S.%f} {os.getpid()} worker]"
    text = "\n    ".join(line[:_MAX_LINE] for line in lines)
    data = f"{head} model '{settings.name}' version {settings.version}: {text}\n"
    path = os.environ.get(LOG_FILE_VARIABLE)
    with contextlib.suppress(OSError), open(path or 2, "ab", closefd=bool(path)) as file:
        file.write(data.encode(errors="backslashreplace"))
