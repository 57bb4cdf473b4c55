import contextlib
import json
from base64 import b64decode, b64encode

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shm import limits
from shm.protocol import descriptor, frames
from shm.protocol.descriptor import Descriptor, Purpose
from shm.protocol.frames import SIZES, Layout, MalformedFrame
from shm.protocol.handshake import OwnerAddress
from shm.tensors.dtypes import TRITON_NAMES

TENSORS = st.dictionaries(
    st.text(max_size=8),
    arrays.arrays(
        st.sampled_from(list(TRITON_NAMES)), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    max_size=4,
)
NOTES = st.dictionaries(st.text(max_size=5), st.booleans() | st.integers() | st.text(max_size=5), max_size=3)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["x", "FP32", "BYTES"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("parameters"), inner),
)
OWNER = OwnerAddress(bytes(range(16)), bytes(range(16, 32)), 1000)


def frame_of(tensors, note=None):
    layout = Layout([(name, array.dtype, array.shape, False) for name, array in tensors.items()], note, True)
    return layout.pack(layout.head, *(array.tobytes() for array in tensors.values()), 1, 2, 3, 4)


def bytes_of(sent):
    return bytearray(b64decode(sent.encode("m")))


def read(data):
    return descriptor.decode(b64encode(data).decode(), "m")


def head_with(content, size=None):
    text = json.dumps(content).encode()
    length = -(-(SIZES.size + len(text)) // 16) * 16
    return (SIZES.pack(size or length, length) + text).ljust(length)


@given(TENSORS, NOTES)
def test_tensors_survive_a_frame_in_a_descriptor(tensors, note):
    sent = Descriptor(Purpose.INFER, OWNER, frame_of(tensors, note))
    assert descriptor.decode(sent.encode("m"), "m") == sent
    layout = frames.parse_head(frames.head_of(sent.frame))
    assert layout.note == note
    assert frames.OFFER.unpack_from(sent.frame, layout.offer_start) == (1, 2, 3, 4)
    for (name, array), entry in zip(tensors.items(), layout.entries, strict=True):
        assert (entry.name, entry.dtype, entry.shape, entry.start % 16) == (name, array.dtype, array.shape, 0)
        assert np.ndarray(entry.shape, entry.dtype, sent.frame, entry.start).tobytes() == array.tobytes()


@given(
    TENSORS, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=4), st.integers(0, 999)
)
def test_a_damaged_descriptor_is_refused_or_stays_within_its_bytes(tensors, damage, length):
    data = bytes_of(Descriptor(Purpose.INFER, OWNER, frame_of(tensors)))
    for position, byte in damage:
        data[position % len(data)] = byte
    with contextlib.suppress(MalformedFrame):
        frame = read(data[:length]).frame
        assert frames.parse_head(frames.head_of(frame)).size == len(frame)


@given(st.tuples(st.lists(st.tuples(JSON, JSON, JSON, JSON), max_size=2) | JSON, JSON, JSON) | JSON)
def test_any_json_in_a_head_is_read_or_refused(content):
    with contextlib.suppress(MalformedFrame):
        assert frames.parse_head(head_with(content)).size == len(head_with(content))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([["x", "FP32", [1] * 17, True]], "up to 16"),
        ([["x", "FP32", [-1], True]], "non-negative"),
        ([["x", "FP32", [0, 1 << 62, 1 << 62], True]], "larger than"),
        ([["x", "FP32", [1], True]] * 2, "twice"),
        ([[str(n), "FP32", [1], True] for n in range(limits.MAX_TENSORS + 1)], "up to 128 tensors"),
        ([["x" * limits.MAX_HEAD_BYTES, "FP32", [1], True]], "longer than"),
        ([["x", "FP32", [100], False]], "its tensors need"),
    ],
)
def test_a_head_past_a_limit_says_which(tensors, message):
    with pytest.raises(MalformedFrame, match=message):
        frames.parse_head(head_with([tensors, {}, True]))


def test_version_2_reads_as_it_was_first_written():
    stored = read(
        b"AMDI\x02\x01\0\0" + bytes(range(32)) + b"\xe8\x03\0\0" + b"\x68\xf2\x01\xe1" + bytes(32)
        + b"\x60\0\0\0\x30\0\0\0" + b'[[["x","UINT8",[2],false]],{},true]'.ljust(40)
        + b"\x07\x09".ljust(16, b"\0") + bytes(32)
    )  # fmt: skip
    assert (stored.purpose, stored.owner) == (Purpose.INFER, OWNER)
    (entry,) = frames.parse_head(frames.head_of(stored.frame)).entries
    assert np.ndarray(entry.shape, entry.dtype, stored.frame, entry.start).tolist() == [7, 9]


def test_a_later_version_and_an_oversized_descriptor_are_refused():
    data = bytes_of(Descriptor(Purpose.DESCRIBE))
    data[4] = 3
    with pytest.raises(MalformedFrame, match="upgrade the server"):
        read(data)
    with pytest.raises(MalformedFrame, match="longer than"):
        read(bytes(limits.MAX_REQUEST_BYTES + 1))


@pytest.mark.parametrize("value", [True, 7, 0.5, "", "é", "A", "not base64!"])
def test_another_value_under_the_descriptors_name_is_refused(value):
    with pytest.raises(MalformedFrame, match="reserved"):
        descriptor.decode(value, "m")


def test_a_descriptor_that_an_ensemble_passes_on_is_refused():
    with pytest.raises(MalformedFrame, match="another model"):
        descriptor.decode(Descriptor(Purpose.DESCRIBE).encode("ensemble"), "step")


@pytest.mark.parametrize("size", [0, SIZES.size - 1])
def test_a_frame_too_short_for_its_own_sizes_is_refused(size):
    with pytest.raises(MalformedFrame, match="cut short"):
        read(bytes_of(Descriptor(Purpose.INFER, frame=SIZES.pack(size, 0))))
