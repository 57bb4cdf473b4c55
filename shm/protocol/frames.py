"""A frame: one request or reply, in a descriptor or on a lane.

    u32 size of the frame, u32 size of its head       the head: the same for all frames of one layout,
    JSON [tensors, note, has_offer], padded           so both ends parse and check it once
    for each tensor: its bytes, or u64 region, u64 offset
    if has_offer: u64 region, offset, size of a block for outputs; u64 CUDA event to wait for (0: none)

Each part starts on a multiple of 16. A tensor is [name, type, shape, in_region].

A BYTES tensor travels flat, as UINT8, with its shape under `strings` in the note. A request's id travels as
one more UINT8 tensor, so that it does not change the head. A reply's note has the model's `version`.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shm import limits
from shm.caches import keep
from shm.tensors import dtypes

SIZES = struct.Struct("<II")
PLACE = struct.Struct("<QQ")
OFFER = struct.Struct("<QQQQ")
ID_TENSOR = "\0id"
_ALIGNMENT = 16
_CACHED_HEAD_BYTES = 4096


class MalformedFrame(ValueError):
    """The bytes are not a frame, or it is past a limit."""


class Status:
    """The `status` in the note of a reply that has no outputs. After the last five, nothing has run."""

    REJECTED = "rejected"
    FAILED = "failed"
    STATE_LOST = "state-lost"
    OVERLOADED = "overloaded"
    UNREACHABLE = "unreachable"
    NO_DEVICE = "no-device"
    NOT_ATTACHED = "not-attached"
    CLOSED = "closed"


class Entry(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    in_region: bool
    start: int
    """Where in the frame its bytes or its place are."""


class Layout:
    """All that frames with the same tensors and note have in common.

    `pack(head, *fields)` makes a frame from each tensor's bytes or its two numbers, then the offer.
    """

    __slots__ = ("entries", "head", "note", "offer_start", "pack", "size")

    def __init__(
        self,
        tensors: Iterable[tuple[str, np.dtype, tuple[int, ...], bool]] = (),
        note: Mapping[str, Any] | None = None,
        has_offer: bool = False,
        head_size: int | None = None,
    ) -> None:
        tensors = list(tensors)
        self.note = note or {}
        listed = [[name, dtypes.name_of(dtype), shape, shared] for name, dtype, shape, shared in tensors]
        text = json.dumps([listed, self.note, has_offer], separators=(",", ":"), ensure_ascii=False).encode(
            errors="backslashreplace"
        )
        head_size = head_size or _padded(SIZES.size + len(text))
        count = sum(tensor[0] != ID_TENSOR for tensor in tensors)
        if head_size > limits.MAX_HEAD_BYTES or count > limits.MAX_TENSORS:
            raise MalformedFrame(
                f"a request or reply holds up to {limits.MAX_TENSORS} tensors, and "
                f"{limits.MAX_HEAD_BYTES:,} bytes of names and parameters, and this has {count} and "
                f"{head_size:,}; send large values as tensors"
            )
        self.entries: list[Entry] = []
        codes, size = [f"<{head_size}s"], head_size
        for name, dtype, shape, in_region in tensors:
            self.entries.append(Entry(name, dtype, shape, in_region, size))
            length = PLACE.size if in_region else _padded(math.prod(shape) * dtype.itemsize)
            codes.append("QQ" if in_region else f"{length}s")
            size += length
        self.offer_start = size if has_offer else 0
        self.size = size + OFFER.size * has_offer
        if self.size > limits.MAX_WIRE_BYTES:
            raise MalformedFrame(f"{self.size:,} bytes do not fit in a message of {limits.MAX_WIRE_BYTES:,}")
        self.head = (SIZES.pack(self.size, head_size) + text).ljust(head_size)
        self.pack = struct.Struct("".join(codes) + "QQQQ" * has_offer).pack


def head_of(frame: bytes | bytearray) -> bytes:
    try:
        return bytes(frame[: SIZES.unpack_from(frame)[1]])
    except struct.error:
        raise MalformedFrame("the frame is cut short") from None


def parse_head(head: bytes) -> Layout:
    """Read a head from another process, trusting nothing in it."""
    if len(head) > limits.MAX_HEAD_BYTES:
        raise MalformedFrame(f"the frame's head is longer than {limits.MAX_HEAD_BYTES:,} bytes")
    try:
        size, head_size = SIZES.unpack_from(head)
        listed, note, has_offer = json.loads(head[SIZES.size :].decode())
        tensors = [_checked_tensor(*tensor) for tensor in listed]
    except (ValueError, TypeError, KeyError, RecursionError, struct.error) as error:
        raise MalformedFrame(f"the frame's head cannot be read: {error!s:.200}") from None
    if not (isinstance(note, dict) and isinstance(has_offer, bool)):
        raise MalformedFrame("the frame's head has a field of the wrong type")
    if len({tensor[0] for tensor in tensors}) < len(tensors):
        raise MalformedFrame("the frame names a tensor twice")
    if head_size != len(head) or head_size % _ALIGNMENT:
        raise MalformedFrame("the frame's head has the wrong length")
    try:
        layout = Layout(tensors, note, has_offer, head_size)
    except RecursionError:
        raise MalformedFrame("the frame's note is nested too deeply") from None
    if layout.size != size:
        raise MalformedFrame(f"the frame claims {size:,} bytes, but its tensors need {layout.size:,}")
    return layout


def string_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    """The BYTES tensors of a frame from another process."""
    listed = layout.note.get("strings", {})
    flat = {entry.name for entry in layout.entries if (entry.dtype, len(entry.shape)) == (np.uint8, 1)}
    try:
        if not flat.issuperset(listed):
            raise ValueError("they are not flat")
        return {name: _checked_tensor(name, "UINT32", shape, False)[2] for name, shape in listed.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise MalformedFrame(f"the frame's strings cannot be read: {error!s:.200}") from None


def note_frame(**note: Any) -> bytes:
    """A frame with no tensors."""
    return Layout(note=note).head


def carrying(descriptor: bytes) -> bytes:
    """A frame with no head, for the gateway to pass on a request's id, a NUL and its descriptor."""
    return SIZES.pack(SIZES.size + len(descriptor), 0) + descriptor


def failure_frame(status: str, message: str) -> bytes:
    return note_frame(status=status, message=message[:4000])


def remember(cache: dict[Any, Any], key: Any, value: Any, layout: Layout) -> None:
    """Cache something about a layout, within bounds that hold however shapes and parameters vary."""
    if len(layout.head) <= _CACHED_HEAD_BYTES:
        keep(cache, key, value)


def _checked_tensor(name: Any, type_name: Any, shape: Any, in_region: Any) -> tuple[str, np.dtype, Any, bool]:
    dtype = dtypes.supported(dtypes.from_name(type_name))
    if not (isinstance(name, str) and isinstance(shape, list) and isinstance(in_region, bool)):
        raise ValueError("a tensor has a field of the wrong type")
    if len(shape) > dtypes.MAX_RANK or not all(type(axis) is int and axis >= 0 for axis in shape):
        raise ValueError(f"a shape has up to {dtypes.MAX_RANK} whole, non-negative sizes")
    if math.prod(filter(None, shape)) * dtype.itemsize > limits.MAX_TENSOR_BYTES:
        raise ValueError(f"a tensor is larger than {limits.MAX_TENSOR_BYTES:,} bytes")
    return name, dtype, tuple(shape), in_region


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


LANE_CLOSED = failure_frame(Status.CLOSED, "the model was unloaded or replaced")
"""It answers all that the lane still owes, none of which has run."""
