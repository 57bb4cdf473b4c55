"""The bytes of a lane, sent to the real LaneServer: a reply for each whole frame, or a hang-up."""

import contextlib

import numpy as np

from amdinfer_worker import Tensor, Worker
from shm import limits
from shm.protocol.frames import SIZES
from tests.support.local_instance import LocalInstance
from tests.support.raw_lane import inline_frame, next_reply, read_reply, shared_frame


class Copy(Worker):
    inputs = (Tensor("x", "float32", [-1, "width"]),)
    outputs = (Tensor("y", "float32", [-1, "width"]),)
    max_batch_size = 4

    def run(self, inputs, out):
        return {"y": inputs["x"]}


instance = LocalInstance(Copy)
ROW = np.ones((1, 2), np.float32)
ABSENT = 1 << 40
# The first byte is the size of the pieces in which the rest is sent.
SEEDS = [
    b"\xff" + inline_frame(ROW) * 6,
    b"\x20" + inline_frame(ROW, name="z") + inline_frame(ROW, a=1) + inline_frame(ROW[:0]),
    b"\x50" + inline_frame(ROW) + shared_frame((1, 2), (ABSENT, 0)) + inline_frame(ROW),
]


def whole_frames(stream):
    """How many there are, and whether the worker must hang up after them."""
    count = 0
    while len(stream) >= SIZES.size:
        size = SIZES.unpack_from(stream)[0]
        if not SIZES.size <= size <= limits.MAX_REQUEST_BYTES:
            return count, True
        if size > len(stream):
            break
        count, stream = count + 1, stream[size:]
    return count, False


def check(data):
    piece, stream = 16 + 4 * sum(data[:1]), data[1:]
    count, hangs_up = whole_frames(stream)
    with instance.lane() as lane:
        with contextlib.suppress(BrokenPipeError):
            for start in range(0, len(stream), piece):
                lane.sendall(stream[start : start + piece])
        for _ in range(count):
            if not (reply := next_reply(lane)):
                assert hangs_up
                break
            read_reply(reply)
        assert not (hangs_up and next_reply(lane))
    assert not instance.logged
