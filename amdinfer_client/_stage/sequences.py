"""Items with one key, as one of Triton's sequences."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from queue import SimpleQueue

from amdinfer_client import _errors as errors
from amdinfer_client._protocols import wording
from amdinfer_client._routing import Result, Signature
from amdinfer_client._routing.inputs import with_scheduling
from amdinfer_client._routing.request import Request
from amdinfer_client._stage.errors import StateLostError
from shm.protocol.frames import Status


class Sequences:
    """A stage's open sequences."""

    def __init__(self) -> None:
        self.deaths = 0
        """Of processes that run a model which is not ours. Such a one cannot say which keys it had."""
        self._open: dict[Hashable, Sequence] = {}

    def of(self, key: Hashable, last: bool, signature: Signature) -> Sequence:
        if key is None:
            raise errors.InvalidArgumentError("last=True ends the sequence of a key; this item has no key")
        sequence = self._open.get(key) or self._open.setdefault(key, Sequence(self, key, signature))
        if last:
            self._open.pop(key, None)
        return sequence


class Sequence:
    def __init__(self, every: Sequences, key: Hashable, signature: Signature) -> None:
        if not {"sequence_batching", "ensemble_scheduling"} & signature.config.keys():
            raise errors.RequestRejectedError(
                f"model '{signature.name}' keeps no state, so its items take no key; "
                "add sequence_batching to its config"
            )
        self._every = every
        self._key = key
        self._signature = signature
        self._id = _new_id(signature)
        self._started_after: int | None = None
        """The count of deaths when the model started it."""
        self._latest: tuple[SimpleQueue[object], object] | None = None

    def join(self, last: bool, send: Callable[[Request], Result]) -> Callable[[Request], Result]:
        """A `send` that waits for those that joined before it. Call it once, on any thread."""
        ended: SimpleQueue[object] = SimpleQueue()

        def in_turn(request: Request) -> Result:
            try:
                if before:
                    before[0].get()
                return self._send(request, last, send)
            finally:
                ended.put(None)

        # One that an interrupt keeps from being called gives up its turn as it is freed.
        latest = ended, weakref.ref(in_turn, ended.put)
        before, self._latest = self._latest, latest
        return in_turn

    def _send(self, request: Request, last: bool, send: Callable[[Request], Result]) -> Result:
        deaths, is_started = self._every.deaths, self._started_after is not None
        if is_started and self._started_after != deaths:
            raise self._lost("one of its processes died", new_id=True)
        request.parameters = with_scheduling(request.parameters, self._id, not is_started, last, 0)
        if request.patience and request.patience.resends:  # The state that it would need is gone.
            request.patience = replace(request.patience, resends=0)
        request.restart()
        try:
            result = send(request)
        except errors.ConnectionError as error:
            if not (is_started or error.may_have_run):
                raise
            self._every.deaths += not self._signature.has_worker
            raise self._lost(str(error).rstrip("."), new_id=True) from None
        except errors.BadStatus as error:
            if error._verdict != Status.STATE_LOST and not wording.says(error, wording.UNKNOWN_SEQUENCE):
                raise
            raise self._lost("it was restarted or reloaded, or the key was idle for too long") from None
        self._started_after = deaths
        return result

    def _lost(self, cause: str, new_id: bool = False) -> StateLostError:
        """Triton keeps an id's place, and keeps sending it to its instance even if that has died."""
        self._started_after = None
        if new_id:
            self._id = _new_id(self._signature)
        return StateLostError(
            f"model '{self._signature.name}' lost the state of key {self._key!r}: {cause}. "
            "The key's next item starts anew"
        )


def _new_id(signature: Signature) -> int | str:
    """Random, because other processes may use the same keys with the same model."""
    controls = signature.config.get("sequence_batching", {}).get("control_input", ())
    types = {control.get("data_type") for entry in controls for control in entry.get("control", ())}
    number = secrets.randbits(31 if types & {"TYPE_INT32", "TYPE_UINT32"} else 63) or 1
    return f"{number:x}" if "TYPE_STRING" in types else number
