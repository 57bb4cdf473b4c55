"""Speaks frames and descriptors by hand."""

import os
import socket

import numpy as np

from amdinfer_client._protocols.base import Call
from amdinfer_client._protocols.http import HttpProtocol
from amdinfer_client._routing import Signature
from shm.link import listener, owner
from shm.protocol import frames
from shm.protocol.descriptor import Descriptor, Purpose, unwrap_reply
from shm.protocol.handshake import OwnerAddress
from shm.protocol.reserved import DESCRIPTOR_PARAMETER
from tests.support.triton import wait_until

FLOAT = np.dtype(np.float32)
NO_OFFER = (0, 0, 0, 0)
PATIENCE = 60


def inline_frame(x, name="x", **parameters):
    note = {"parameters": parameters} if parameters else None
    layout = frames.Layout([(name, x.dtype, x.shape, False)], note, has_offer=True)
    return layout.pack(layout.head, x.tobytes(), *NO_OFFER)


def shared_frame(shape, place, offer=NO_OFFER):
    """`place` is a region and an offset; `offer` is those, a size and an event."""
    layout = frames.Layout([("x", FLOAT, shape, True)], has_offer=True)
    return layout.pack(layout.head, *place, *offer)


def read_reply(reply):
    """The note, and the outputs that are inline."""
    layout = frames.parse_head(frames.head_of(reply))
    assert layout.size == len(reply)
    inline = (entry for entry in layout.entries if not entry.in_region)
    return layout.note, {
        name: np.ndarray(shape, dtype, reply, start) for name, dtype, shape, _, start in inline
    }


def next_reply(connection):
    """Empty once the worker has hung up."""
    sizes = _exactly(connection, frames.SIZES.size)
    return sizes and sizes + _exactly(connection, frames.SIZES.unpack(sizes)[0] - len(sizes))


def _exactly(connection, count):
    data = b""
    try:
        while len(data) < count and (more := connection.recv(count - len(data))):
            data += more
    except ConnectionResetError:
        pass
    return data


def open_lane(ask) -> socket.socket:
    """The socket of a new lane. `ask(address, number)` must make a worker call back."""
    with owner.current().expect_lane() as (number, arrival):
        ask(owner.current().address, number)
        connection = arrival.get(timeout=PATIENCE)
    connection.settimeout(PATIENCE)
    return connection


class RawClient:
    """Sends any descriptor to a model on a real server."""

    def __init__(self, server, model):
        self._protocol = HttpProtocol(server.http)
        self._signature = Signature(model, "", self._protocol.model_config(model, "", PATIENCE))

    def send(self, descriptor):
        """`descriptor` may also be the parameter's own value."""
        model, output = self._signature.name, self._signature.outputs[0].name
        inputs = {tensor.name: np.zeros(tensor.dims, tensor.dtype) for tensor in self._signature.placeholders}
        value = descriptor.encode(model) if isinstance(descriptor, Descriptor) else descriptor
        call = Call(model, inputs, parameters={DESCRIPTOR_PARAMETER: value}, opaque_output=output)
        return read_reply(bytes(unwrap_reply(self._protocol.infer(call, PATIENCE)[output])))

    def infer(self, frame, address=None):
        """Asks again while the worker is fetching a region."""
        descriptor = Descriptor(Purpose.INFER, address or owner.current().address, frame)

        def settled():
            note, outputs = self.send(descriptor)
            return note.get("status") != frames.Status.NOT_ATTACHED and (note, outputs)

        return wait_until(settled, PATIENCE)

    def lane(self):
        def ask(address, number):
            note, _ = self.send(Descriptor(Purpose.OPEN_LANE, address, lane=number))
            assert "instance" in note, note

        return open_lane(ask)


def silent_owner():
    """The address and the socket of a caller that listens and never answers."""
    address = OwnerAddress(os.urandom(16), os.urandom(16), os.geteuid())
    return address, listener.listen(address.socket_name)
