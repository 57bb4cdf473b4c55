"""How every command ends: an exit status, and for an expected error one message with no traceback."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections.abc import Callable

from amdinfer_server.errors import InvalidRequest, ServerError

FAILED, BAD_USAGE, UNREACHABLE = 1, 2, 3


def run_command(program: str, command: Callable[[], int | None]) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{program}: %(message)s"))
    logger = logging.getLogger("amdinfer_server")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        return command() or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader of our output has gone, as with `| head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if (status := _status(error)) is None:
            raise
        print(f"{program}: error: {error}", file=sys.stderr)
        return status
    finally:
        logger.removeHandler(handler)


def _status(error: Exception) -> int | None:
    """None for a bug, whose traceback is worth seeing."""
    import amdinfer_client as client

    bad_file = client.FileNotFoundError | client.FileReadError
    if isinstance(error, InvalidRequest | client.InvalidArgumentError | bad_file):
        return BAD_USAGE
    if isinstance(error, client.ConnectionError | client.TimeoutError):
        return UNREACHABLE
    return FAILED if isinstance(error, ServerError | client.RuntimeError | OSError) else None
