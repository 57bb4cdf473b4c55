"""What all the requests of a stage have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from amdinfer_client._protocols.base import Parameters
from amdinfer_client._routing import Result, Router, Signature
from amdinfer_client._routing.request import Patience, Request
from amdinfer_client._routing.route import Route
from amdinfer_client._stage.items import Arrays


@dataclass
class Sender:
    router: Router
    model: str
    version: str
    transport: str
    parameters: Parameters | None
    timeout: float | None
    patience: Patience
    known: Signature | None = None
    """The latest signature that was seen."""

    def signature(self) -> Signature:
        """Only the first call needs the server."""
        if self.known is None:
            self.known = self.router.signature(self.request({}))
            self.patience.down_since = None
        return self.known

    def request(self, inputs: Arrays) -> Request:
        request = Request(
            self.model, self.version, self.timeout, inputs, self.transport, True, self.parameters
        )
        request.patience = self.patience
        return request

    def run(self, request: Request, check: Callable[[], object]) -> Result:
        """`check` comes before each attempt, and raises if the request is no longer wanted."""

        def attempt(route: Route, request: Request) -> Result:
            self.known = route.signature
            check()
            return route.infer(request)

        result = self.router.run(request, attempt)
        self.patience.down_since = None
        return result
