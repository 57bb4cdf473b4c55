"""One call to the supervisor: a JSON message with a ticket, repeated until the work is done."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._limits import Deadline

_ERRORS = {"invalid": errors.RequestRejectedError, "not_found": errors.ModelNotFoundError}


def ask(
    send: Callable[[bytes, float | None], bytes],
    operation: str,
    arguments: Mapping[str, Any],
    deadline: Deadline,
) -> Any:
    try:
        request = {"operation": operation, "arguments": arguments, "ticket": os.urandom(16).hex()}
        message = json.dumps(request).encode()
    except TypeError as error:
        raise errors.InvalidArgumentError(f"names and parameters must be plain values: {error}") from None
    pause = 0.002
    while "pending" in (reply := json.loads(send(message, deadline.left()))):
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    if error_reply := reply.get("error"):
        raise _ERRORS.get(error_reply["kind"], errors.BadStatus)(error_reply["message"])
    return reply["result"]
