"""The descriptor: the hidden input of a Triton request that says where its tensors really are."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from shm import limits
from shm.protocol.frames import SIZES, MalformedFrame
from shm.protocol.handshake import OwnerAddress

VERSION = 1
_MAGIC = b"AMDI"
_ENVELOPE = struct.Struct("<4sBB2x16s16sI4xQ8x")
NO_OWNER = OwnerAddress(bytes(16), bytes(16), 0)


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

    def encode(self, rows: int | None) -> np.ndarray:
        """Triton takes the first axis as the batch size, so a model that batches gets `rows` of them."""
        data = _ENVELOPE.pack(_MAGIC, VERSION, self.purpose, *self.owner, self.lane) + self.frame
        if rows is None:
            return np.frombuffer(data, np.uint8)
        return np.frombuffer(data + bytes(-len(data) % rows), np.uint8).reshape(rows, -1)


def decode(tensor: np.ndarray) -> Descriptor:
    if tensor.nbytes > limits.MAX_REQUEST_BYTES:
        raise MalformedFrame(f"the descriptor is longer than {limits.MAX_REQUEST_BYTES:,} bytes")
    data = tensor.tobytes()
    if len(data) < _ENVELOPE.size or not data.startswith(_MAGIC):
        raise MalformedFrame("this input is reserved for amdinfer_client; leave it out")
    _, version, purpose, name, token, uid, lane = _ENVELOPE.unpack_from(data)
    if version != VERSION or not Purpose.INFER <= purpose <= Purpose.OPEN_LANE:
        raise MalformedFrame(f"this worker reads descriptors of version {VERSION} only; upgrade the server")
    frame = data[_ENVELOPE.size :]
    if purpose == Purpose.INFER:
        size = SIZES.unpack_from(frame)[0] if len(frame) >= SIZES.size else 0
        if not SIZES.size <= size <= len(frame):
            raise MalformedFrame("the descriptor is cut short")
        frame = frame[:size]
    return Descriptor(purpose, OwnerAddress(name, token, uid), frame, lane)
