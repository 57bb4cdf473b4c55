"""Sends one request at a time for a stage, and rides out a restart of the worker or the server."""

from __future__ import annotations

import time
from dataclasses import dataclass

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Parameters
from amdinfer_client._routing import Result, Router, Signature
from amdinfer_client._stage.items import Piece

_RETRY_PAUSE = 0.1
_RESENDS = 2
"""So that an item which itself kills the worker cannot do so for ever."""


@dataclass
class Sender:
    router: Router
    model: str
    version: str
    transport: str
    parameters: Parameters | None
    timeout: float | None
    resend: bool
    reconnect: float
    down_since: float | None = None
    _signature: Signature | None = None

    def signature(self) -> Signature:
        """The latest one that was seen. Only the first call needs the server."""
        if self._signature is None:
            self._signature = self.router.signature(self.model, self.version, timeout=self.timeout)
        return self._signature

    def infer(self, piece: Piece, runs_so_far: int = 0) -> Result:
        resends = _RESENDS - runs_so_far if self.resend else 0
        target = self.transport, self.version, self.parameters
        while True:
            try:
                self._signature = self.router.signature(self.model, self.version, timeout=self.timeout)
                result = self.router.infer(self.model, piece, *target, timeout=self.timeout, prefer_lane=True)
            except (errors.ConnectionError, errors.ModelNotFoundError) as error:
                # A missing model is one that is coming back only if its worker or server has just been lost.
                if isinstance(error, errors.ConnectionError):
                    self.note_outage()
                    resends -= error.may_have_run
                since = self.down_since
                if resends < 0 or since is None or time.monotonic() - since > self.reconnect:
                    raise
                time.sleep(_RETRY_PAUSE)
            else:
                self.down_since = None
                return result

    def note_outage(self) -> None:
        self.down_since = self.down_since or time.monotonic()
