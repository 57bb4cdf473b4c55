"""The one door through which `amdinfer_server` uses more than the public API. It is not public itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from amdinfer_client._compat.releases import RELEASE_VARIABLE as RELEASE_VARIABLE
from amdinfer_client._compat.releases import chosen_release as chosen_release
from amdinfer_client._compat.translation.shapes import fit_shape as fit_shape
from amdinfer_client._control.operations import CONTROL_MODEL as CONTROL_MODEL
from amdinfer_client._control.operations import HIDDEN_PREFIX as HIDDEN_PREFIX
from amdinfer_client._control.operations import LOCK_HEADER as LOCK_HEADER
from amdinfer_client._protocols import wording as wording
from amdinfer_client._protocols.base import Call as Call
from amdinfer_client._protocols.base import Parameters as Parameters
from amdinfer_client._protocols.base import Protocol as Protocol
from amdinfer_client._protocols.raw_contents import RAW_INPUTS as RAW_INPUTS
from amdinfer_client._protocols.raw_contents import RAW_OUTPUTS as RAW_OUTPUTS
from amdinfer_client._protocols.raw_contents import cut_raw_contents as cut_raw_contents
from amdinfer_client._protocols.raw_contents import raw_content_head as raw_content_head
from amdinfer_client._routing.choosing import SHARE_FROM_BYTES as SHARE_FROM_BYTES
from amdinfer_client._routing.fronting import fronting_lanes as fronting_lanes
from amdinfer_client._routing.inputs import checked_parameters as checked_parameters
from amdinfer_client._routing.request import Request as Request
from amdinfer_client._routing.result import LANE as LANE
from amdinfer_client._routing.result import REFERENCE as REFERENCE
from amdinfer_client._routing.result import TRITON_SHM as TRITON_SHM
from amdinfer_client._routing.result import WIRE as WIRE
from amdinfer_client._routing.route import Route
from amdinfer_client._routing.signature import Signature as Signature
from amdinfer_client._routing.wire import in_wire_shapes as in_wire_shapes

if TYPE_CHECKING:
    from amdinfer_client._client import Client


class Admin:
    """What the commands ask of a client's server, each within the client's timeout."""

    def __init__(self, client: Client) -> None:
        self.protocol = client._protocol
        self.control = client._control
        self.timeout = client._timeout
        self._router = client._router

    def signature(self, model: str, version: str = "") -> Signature:
        return self._router.signature(Request(model, version, self.timeout))

    def open_lane(self, model: str) -> None:
        """Has the worker connect to this process, as it must to fetch a region. Raises TransportError."""
        self._router.run(Request(model, "", self.timeout, transport=LANE), _open_lane)


def _open_lane(route: Route, request: Request) -> None:
    route.lanes(request).open(request).close()


def connect(protocol: str, address: str, headers: Mapping[str, str]) -> Protocol:
    """Triton's own calls over "grpc" or "http", with these headers and no other key."""
    if protocol == "grpc":
        from amdinfer_client._protocols.grpc import GrpcProtocol

        return GrpcProtocol(address, headers=headers, api_key="")
    from amdinfer_client._protocols.http import HttpProtocol

    return HttpProtocol(address, headers=headers, api_key="", parallelism=256)
