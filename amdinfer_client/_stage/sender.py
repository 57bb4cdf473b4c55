"""What all the requests of a stage have in common."""

from __future__ import annotations

from dataclasses import dataclass

from amdinfer_client._protocols.base import Parameters
from amdinfer_client._routing import Result, Router, Signature
from amdinfer_client._routing.request import Patience, Request
from amdinfer_client._routing.route import Route
from amdinfer_client._stage.items import Piece


@dataclass
class Sender:
    router: Router
    model: str
    version: str
    transport: str
    parameters: Parameters | None
    timeout: float | None
    patience: Patience
    _signature: Signature | None = None

    def signature(self) -> Signature:
        """The latest one that was seen. Only the first call needs the server."""
        if self._signature is None:
            self._signature = self.router.signature(self.request({}))
            self.patience.down_since = None
        return self._signature

    def request(self, piece: Piece) -> Request:
        request = Request(
            self.model, self.version, self.timeout, piece, self.transport, True, self.parameters
        )
        request.patience = self.patience
        return request

    def infer(self, piece: Piece) -> Result:
        return self.run(self.request(piece))

    def run(self, request: Request) -> Result:
        result = self.router.run(request, self._attempt)
        self.patience.down_since = None
        return result

    def _attempt(self, route: Route, request: Request) -> Result:
        self._signature = route.signature
        return route.infer(request)
