"""Lanes for a process that makes other callers' requests: the gateway."""

from __future__ import annotations

import contextlib
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Protocol
from amdinfer_client._routing.lanes import Lanes
from amdinfer_client._routing.packing import Packed, Packer
from amdinfer_client._routing.reference import Reference
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.unsent import Stale
from shm.link.lane import Lane
from shm.protocol import frames


class _Lanes(Lanes):
    def __init__(self, reference: Reference, protocol: Protocol) -> None:
        super().__init__(reference)
        self.packer = _Carrier()  # type: ignore[assignment]
        self._protocol = protocol

    def open(self, request: Request) -> Lane:
        """A load closes the lanes that are open, and a new one would lead to the new model unawares."""
        lane, signature = super().open(request), self.signature
        with contextlib.suppress(errors.BadStatus):
            if (
                self._protocol.model_config(signature.name, signature.version, request.left())
                == signature.config
            ):
                return lane
        lane.close()
        raise Stale(f"model '{signature.name}' has changed")

    def explain(self, error: BaseException, sent: bool) -> BaseException:
        """Each lane has one request at a time, and a reset means that the worker died with bytes unread."""
        return super().explain(error, sent and not isinstance(error.__cause__, ConnectionResetError))


class _Carrier:
    """In place of a packer: a request's inputs are its frame, form and loan, and its result is a frame."""

    def pack(self, packed: Packed, *_: Any) -> Packed:
        return packed

    def unpack(self, reply: bytearray, *_: Any) -> bytearray:
        if reply == frames.LANE_CLOSED:
            raise Stale("the lane has closed")
        return reply


def fronting_lanes(protocol: Protocol, signature: Signature, timeout: float) -> tuple[Packer, Lanes, Lanes]:
    """A packer that shows a caller nothing of this process, and two sets of lanes for frames."""
    reference = Reference(protocol, signature, None, Request(signature.name, signature.version, timeout))
    reference.packer.blanks_offers = True
    return reference.packer, _Lanes(reference, protocol), _Lanes(reference, protocol)
