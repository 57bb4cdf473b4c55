"""HTTP replies, in Triton's manner."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

from amdinfer_server.gateway.kserve.faults import Fault

JSON = b"Content-Type: application/json\r\n"
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Reply(NamedTuple):
    status: int
    lines: bytes
    parts: Sequence[Any]
    size: int

    def head(self, more: bytes = b"") -> bytes:
        return b"%b%b%bContent-Length: %d\r\n\r\n" % (_STATUS_LINES[self.status], self.lines, more, self.size)


def plain(body: bytes, lines: bytes = JSON, status: int = 200) -> Reply:
    return Reply(status, lines, (body,), len(body))


def of_json(value: Any, status: int = 200) -> Reply:
    return plain(json.dumps(value, separators=(",", ":")).encode(), JSON, status)


def refusal(fault: Fault) -> Reply:
    return of_json({"error": str(fault)}, fault.code.http)


def inference(parts: Sequence[Any], encoding: str) -> Reply:
    """`parts` are the JSON and then any binary tensors."""
    lines = JSON
    if len(parts) > 1:
        lines = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
        lines %= len(parts[0])
    if encoding:
        packer = zlib.compressobj(1, wbits=_WINDOW_BITS[encoding])
        parts = [*map(packer.compress, parts), packer.flush()]
        lines += f"Content-Encoding: {encoding}\r\n".encode()
    return Reply(200, lines, parts, sum(map(len, parts)))


def chosen_encoding(accepted: str) -> str:
    """From Accept-Encoding: the first of those with the most weight, or "" for none."""
    best, most = "", 0.0
    for entry in accepted.split(","):
        name, _, weight = entry.strip().partition(";q=")
        try:
            if name in (*_WINDOW_BITS, "identity") and float(weight or 1) > most:
                best, most = name, float(weight or 1)
        except ValueError:
            continue
    return best if best in _WINDOW_BITS else ""
