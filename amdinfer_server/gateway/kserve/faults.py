"""A refusal, as both protocols can give it."""

from __future__ import annotations

from typing import NamedTuple


class Code(NamedTuple):
    http: int
    grpc: str


INVALID = Code(400, "INVALID_ARGUMENT")
LOCKED = Code(403, "UNAVAILABLE")
NOT_FOUND = Code(404, "NOT_FOUND")
WRONG_METHOD = Code(405, "UNIMPLEMENTED")
TOO_LARGE = Code(413, "RESOURCE_EXHAUSTED")
LONG_HEADERS = Code(431, "RESOURCE_EXHAUSTED")
INTERNAL = Code(500, "INTERNAL")
UNSUPPORTED = Code(501, "UNIMPLEMENTED")
BUSY = Code(503, "RESOURCE_EXHAUSTED")
UNAVAILABLE = Code(503, "UNAVAILABLE")


class Fault(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class CallerLeft(Exception):
    """Nobody is there to be answered."""


def malformed(message: str) -> Fault:
    return Fault(INVALID, message)


def not_serving() -> Fault:
    """Triton's words for a request that it did not take, which clients know to be safe to send again."""
    return Fault(UNAVAILABLE, "Server not ready")


def brief(value: object) -> str:
    """A caller's value, short enough to quote. Containers are not opened, since one may be huge."""
    if isinstance(value, list | dict):
        return "an array" if isinstance(value, list) else "an object"
    return ascii(value[:80] if isinstance(value, str) else value)[:100]
