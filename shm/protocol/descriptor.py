"""The descriptor: the parameter of a Triton request that says where its tensors really are.

The reply is a frame behind a mark, sent under the name of the model's first output. Triton checks neither
the type nor the shape of an output.
"""

from __future__ import annotations

import binascii
import struct
import zlib
from enum import IntEnum
from typing import Any, NamedTuple

from shm import limits
from shm.protocol.frames import SIZES, MalformedFrame
from shm.protocol.handshake import OwnerAddress

VERSION = 2
NO_OWNER = OwnerAddress(bytes(16), bytes(16), 0)
REPLY_MARK = b"\xffamdinfer reply\xff"
_MAGIC = b"AMDI"
_ENVELOPE = struct.Struct("<4sBB2x16s16sIIQQQQ")


class Purpose(IntEnum):
    INFER = 1
    DESCRIBE = 2
    """Ask for what a Triton config cannot hold: the names of axes, and the worker's device."""
    OPEN_LANE = 3


class Descriptor(NamedTuple):
    purpose: int
    owner: OwnerAddress = NO_OWNER
    frame: bytes = b""
    lane: int = 0
    ticket: tuple[int, int, int] = (0, 0, 0)

    def encode(self, model: str) -> str:
        """It names its model, because an ensemble would pass the parameter on to each of its steps."""
        head = _ENVELOPE.pack(
            _MAGIC, VERSION, self.purpose, *self.owner, _digest(model), self.lane, *self.ticket
        )
        return binascii.b2a_base64(head + self.frame, newline=False).decode()


def decode(text: object, model: str) -> Descriptor:
    if isinstance(text, str) and len(text) * 3 // 4 > limits.MAX_REQUEST_BYTES:
        raise MalformedFrame(f"the descriptor is longer than {limits.MAX_REQUEST_BYTES:,} bytes")
    try:
        data = binascii.a2b_base64(text)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        data = b""
    if len(data) < _ENVELOPE.size or not data.startswith(_MAGIC):
        raise MalformedFrame("this parameter is reserved for amdinfer_client; leave it out")
    _, version, purpose, name, token, uid, addressee, lane, *ticket = _ENVELOPE.unpack_from(data)
    if version != VERSION or not Purpose.INFER <= purpose <= Purpose.OPEN_LANE:
        raise MalformedFrame(f"this worker reads descriptors of version {VERSION} only; upgrade the server")
    if addressee != _digest(model):
        raise MalformedFrame("the descriptor is for another model")
    frame = data[_ENVELOPE.size :]
    if purpose == Purpose.INFER and (len(frame) < SIZES.size or SIZES.unpack_from(frame)[0] != len(frame)):
        raise MalformedFrame("the descriptor is cut short")
    return Descriptor(purpose, OwnerAddress(name, token, uid), frame, lane, tuple(ticket))


def unwrap_reply(output: Any) -> bytearray | None:
    """The frame in an output's bytes, or None if no worker of ours wrote them."""
    data = memoryview(output)
    return bytearray(data[len(REPLY_MARK) :]) if data[: len(REPLY_MARK)] == REPLY_MARK else None


def _digest(model: str) -> int:
    return zlib.crc32(model.encode())
