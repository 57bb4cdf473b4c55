"""Lanes for a process that makes other callers' requests: the gateway."""

from __future__ import annotations

from typing import Any

from amdinfer_client._protocols.base import Protocol
from amdinfer_client._routing.lanes import Lanes
from amdinfer_client._routing.reference import Reference
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.unsent import Stale
from shm.protocol import frames


class _Lanes(Lanes):
    def explain(self, error: BaseException, sent: bool) -> BaseException:
        """Each lane has one request at a time, and a reset means that the worker died with bytes unread."""
        return super().explain(error, sent and not isinstance(error.__cause__, ConnectionResetError))


class _Carrier:
    """In place of a packer: the request is a caller's descriptor, and the result is the worker's frame."""

    def pack(self, text: bytes, *_: Any) -> tuple[bytes, None, None]:
        return frames.carrying(text), None, None

    def unpack(self, reply: bytearray, *_: Any) -> bytearray:
        head = frames.head_of(reply)
        if b'"status"' in head and frames.parse_head(head).note.get("status") == frames.Status.CLOSED:
            raise Stale("the lane has closed")
        return reply


def fronting_lanes(protocol: Protocol, signature: Signature, timeout: float) -> tuple[Lanes, Lanes]:
    """One set for tensors, and one for descriptors. Neither shows a caller anything of this process."""
    reference = Reference(protocol, signature, None, Request(signature.name, signature.version, timeout))
    reference.packer.blanks_offers = True
    for_tensors, for_descriptors = _Lanes(reference), _Lanes(reference)
    for_descriptors.packer = _Carrier()  # type: ignore[assignment]
    return for_tensors, for_descriptors
