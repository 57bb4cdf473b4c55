"""One call of a model, across all the attempts to send it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from amdinfer_client._limits import Deadline
from amdinfer_client._protocols.base import Call, Parameters
from amdinfer_client._routing.inputs import as_arrays, checked_parameters
from amdinfer_client._routing.signature import Signature
from shm.tensors.contract import Plan

if TYPE_CHECKING:
    from amdinfer_client._protocols.cooperative import Waiter

Answer = TypeVar("Answer")


@dataclass
class Patience:
    """How a stage's requests ride out the restart of a worker or a server. They share one."""

    reconnect: float
    resends: int
    """How often one request that may have run is sent again."""
    down_since: float | None = None


class Request(Deadline):
    translate: Callable[[Request, Signature], None] | None = None
    """For an amdinfer request, its `source`: sets the inputs, and the `translation` that reads the reply."""
    source: Any
    translation: Any
    patience: Patience | None = None
    refusal = ""
    """Why this request alone cannot use shared memory."""
    packed: Any = None
    """Kept between attempts, so that the worker is offered the regions that it has begun to fetch."""
    asked_key: tuple[str, str] | None = None
    """The caller's model and version, if `key` has become that version's own endpoint."""
    in_config_shapes = False
    """Whether the inputs came in the shapes of the config's `dims`, so that the outputs must too."""
    waiter: Waiter | None = None
    """Set while the call runs on an asyncio loop, which it must not block."""
    misses = waits = lost_runs = second_looks = 0
    _checked_for: Signature | None = None

    def __init__(
        self,
        model: str,
        version: str = "",
        timeout: float | None = None,
        inputs: Any = None,
        transport: str = "auto",
        prefer_lane: bool = False,
        parameters: Parameters | None = None,
        request_id: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.timeout = timeout
        self.end = inf if timeout is None else monotonic() + timeout  # Calling `restart` would cost more.
        self.key = model, version
        self.inputs = inputs
        self.transport = transport
        self.prefer_lane = prefer_lane
        self.parameters = parameters
        self.id = request_id
        self.headers = headers

    def check(self, signature: Signature) -> tuple[dict[str, Any], Plan]:
        """The inputs as arrays, and what they imply. Raises if the model does not take them."""
        if self._checked_for is not signature:
            arrays = as_arrays(self.inputs, signature)
            if signature.wire_dims:
                arrays, self.in_config_shapes = signature.accept_shapes(arrays)
            if self.parameters:
                self.parameters = checked_parameters(self.parameters)
                signature.warn_of_unheeded(self.parameters or {})
                if signature.is_cached:
                    signature.check_cacheable(self.parameters or {})
            self._checked, self._checked_for = (arrays, signature.plan_for(arrays)), signature
        return self._checked

    def blocking(self, step: Callable[..., Answer], *args: Any) -> Answer:
        """Take a step that may block, off the loop if the call is on one. It must not use `waiter`."""
        if (waiter := self.waiter) is None:
            return step(*args)
        return waiter.on_thread(step, *args)

    def call(self, inputs: Mapping[str, Any]) -> Call:
        return Call(self.key[0], inputs, self.key[1], self.parameters, self.id, self.headers)
