"""Small requests that differ from an earlier one only in their tensors' bytes.

Parsing and checking such a request would give the same result again. So its bytes are moved straight into
the earlier frame, and those of the worker's reply into the earlier answer.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Sequence

from amdinfer_server.gateway.kserve.messages import Answer, Inference, Tensor
from amdinfer_server.gateway.kserve.plane import Model
from shm.protocol import frames
from shm.protocol.reserved import DESCRIPTOR_PARAMETER

LONGEST = 16 << 10
"""Of a request, and of its answer."""
LEARN_EVERY = 16
"""Of the requests that take no shortcut. Callers whose requests vary would lose by more."""
_BASE64 = re.compile(rb"[A-Za-z0-9+/]*={0,2}")
Holes = Sequence[tuple[int, int]]
"""The start and the size of each."""


class Pattern:
    """Bytes with holes."""

    def __init__(self, sample: bytes, holes: Holes) -> None:
        self.size = len(sample)
        sizes: list[int] = []
        end = 0
        for start, size in holes:
            sizes += start - end, size
            end = start + size
        self._cut = struct.Struct("".join(f"{size}s" for size in (*sizes, self.size - end))).unpack
        self._fixed = self._cut(sample)[::2]
        self.template = b"%b".join([piece.replace(b"%", b"%%") for piece in self._fixed])

    def read(self, data: bytes | bytearray) -> tuple[bytes, ...] | None:
        """What is in the holes, if all else is as in the sample."""
        if len(data) == self.size and (pieces := self._cut(data))[::2] == self._fixed:
            return pieces[1::2]
        return None


class Shortcut:
    def __init__(self, model: Model, patterns: Sequence[Pattern], carries: bool) -> None:
        self.model = model
        self.request, self._frame, self._reply, self._answer = patterns
        self._carries = carries

    def frame_for(self, request: bytes) -> bytes | None:
        if (values := self.request.read(request)) is None:
            return None
        if self._carries and not (_BASE64.fullmatch(values[0]) and self.model.carries(values[0].decode())):
            return None
        return self._frame.template % values

    def answer_for(self, reply: bytearray) -> bytes | None:
        values = self._reply.read(reply)
        return None if values is None else self._answer.template % values


def learn(
    request: Inference, answer: Answer, sent: bytes, written: bytes, gap: Callable[[int], int] = lambda _: 0
) -> Shortcut | None:
    """From a request and its answer on the wire. Each ends in its tensors, with a `gap` before each."""
    if not request.trip:
        return None
    model, frame, reply = request.trip
    if carries := DESCRIPTOR_PARAMETER in request.parameters:
        text = request.parameters[DESCRIPTOR_PARAMETER].encode()
        if sent.count(text) != 1:
            return None
        fields = len(reply) - len(frames.head_of(reply))
        holes = [
            [(sent.find(text), len(text))],
            _at_end(frame, [len(text)], gap),
            _at_end(reply, [fields], gap),
            _at_end(written, [fields], gap),
        ]
    else:
        holes = [
            _at_end(sent, [len(tensor.data) for tensor in request.inputs], gap),
            _in_frame(frame, request.inputs),
            _in_frame(reply, answer.outputs),
            _at_end(written, [len(tensor.data) for tensor in answer.outputs], gap),
        ]
    if not all(holes) or min(start for each in holes for start, _ in each) < 0:
        return None
    shortcut = Shortcut(model, list(map(Pattern, (sent, frame, bytes(reply), written), holes)), carries)
    return shortcut if (shortcut.frame_for(sent), shortcut.answer_for(reply)) == (frame, written) else None


def _at_end(message: bytes, sizes: Sequence[int], gap: Callable[[int], int]) -> Holes:
    holes, end = [], len(message)
    for size in reversed(sizes):
        holes.append((end - size, size))
        end -= size + gap(size)
    return holes[::-1]


def _in_frame(frame: bytes, tensors: Sequence[Tensor]) -> Holes:
    """Empty unless it holds just these, and no strings, whose lengths would need checking."""
    entries = [e for e in frames.parse_head(frames.head_of(frame)).entries if e.name != frames.ID_TENSOR]
    if [entry.name for entry in entries] != [t.name for t in tensors if t.datatype != "BYTES"]:
        return []
    return [(entry.start, math.prod(entry.shape) * entry.dtype.itemsize) for entry in entries]
