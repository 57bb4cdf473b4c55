"""A descriptor, its frame's head and the FrameReader: refused, or run without a write outside the offer."""

from base64 import b64decode, b64encode

import numpy as np

from amdinfer_worker import Tensor, Worker
from amdinfer_worker.running.jobs import Tally
from amdinfer_worker.transports.framed import FrameReader
from shm.link.attach import MappedRegion
from shm.memory import host
from shm.protocol import descriptor
from shm.protocol.descriptor import Descriptor, Purpose
from shm.protocol.frames import MalformedFrame
from shm.protocol.handshake import Unreachable
from shm.tensors.contract import Mismatch
from tests.support.local_instance import LocalInstance
from tests.support.raw_lane import inline_frame, read_reply, shared_frame

SIZE = 1 << 16


class Ones(Worker):
    inputs = (Tensor("x", "float32", ["n", "m"]), Tensor("flag", "bool", [], optional=True))
    outputs = (Tensor("y", "float32", ["n", "m"]),)

    def run(self, inputs, out):
        inputs["x"].tobytes()
        out["y"][...] = 1
        return out


class OneRegion:
    """A link whose caller has region 1 and no other."""

    def __init__(self):
        self.owned = host.HostRegion(SIZE)
        self.regions = {1: MappedRegion(self.owned.notice().fd, SIZE)}

    def attach(self, number):
        raise Unreachable(f"no region {number}")


instance, link = LocalInstance(Ones), OneRegion()
reader = FrameReader(instance.engine.contract, Tally())
memory = link.regions[1].view((SIZE,), np.dtype(np.uint8), 0, True)
FRAMES = [
    inline_frame(np.ones((2, 3), np.float32), colour="red", depth=2),
    inline_frame(np.ones((0, 3), np.float32)),
    shared_frame((2, 3), (1, 64)),
    shared_frame((2, 2500), (1, 0), (1, SIZE // 2, SIZE // 2, 0)),
    shared_frame((1, 5000), (1, 4), (1, 32768, 20480, 1)),
]
SEEDS = [b64decode(Descriptor(Purpose.INFER, frame=frame).encode("m")) for frame in (*FRAMES, bytes(16))]


def check(data):
    try:
        decoded = descriptor.decode(b64encode(data).decode(), "m")
        if decoded.purpose != Purpose.INFER:
            return
        job = reader.read(decoded.frame, link)
    except (MalformedFrame, Mismatch, Unreachable):
        return
    start, end = (job.offer.start, job.offer.end) if job.offer else (0, 0)
    instance.engine.run([job])
    read_reply(job.reply)
    memory[start:end] = 0
    assert not memory.any() and not instance.logged
