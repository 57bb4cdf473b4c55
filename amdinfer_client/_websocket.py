"""amdinfer's WebSocketClient: the same messages, carried by Triton's streaming over HTTP."""

from __future__ import annotations

import copy
import threading
import weakref
from collections import deque
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from amdinfer_client import _errors
from amdinfer_client._clients import HttpClient
from amdinfer_client._compat.messages import InferenceRequest, InferenceResponse
from amdinfer_client._limits import NOT_GIVEN, Timeout
from shm.interruptible import Condition, start_thread

MAX_UNREAD = 64
"""A stream waits for the reader once this many messages are unread."""

Answers = Generator[InferenceResponse, None, None]


class WebSocketClient(HttpClient):
    """An HttpClient that also receives streams. `ws_address` is not used: Triton has no WebSocket."""

    def __init__(self, ws_address: str, http_address: str, **options: Any) -> None:
        super().__init__(http_address, **options)
        self._inbox = _Inbox()
        weakref.finalize(self, self._inbox.clear)

    def modelInferWs(self, model: str, request: InferenceRequest, *, timeout: Timeout = NOT_GIVEN) -> None:
        """Send a request whose answers `modelRecv` will return. `timeout` is for each answer."""
        if not isinstance(request, InferenceRequest):
            raise TypeError(f"expected an InferenceRequest, not {type(request).__name__}")
        if model != model.lower() and not self.modelReady(model, timeout=timeout):
            model = model.lower()
        self.modelMetadata(model, timeout=timeout)  # An unknown model is refused here, not in `modelRecv`.
        # The request is sent from another thread, and by then the caller may have changed it.
        self._inbox.expect(model, self.modelInferStream(model, copy.deepcopy(request), timeout=timeout))

    def modelRecv(self, *, timeout: Timeout = NOT_GIVEN) -> str:
        """The next message: the bytes of an answer's first output, or the text of a worker's error."""
        while (message := self._inbox.poll()) is None:
            self._inbox.wait(self._limit(timeout))
        return message

    async def modelRecvAsync(self, *, timeout: Timeout = NOT_GIVEN) -> str:
        """`modelRecv`, for asyncio. Cancelling it loses no message."""
        while True:
            await self._threads.run(self._inbox.wait, self._limit(timeout))
            if (message := self._inbox.poll()) is not None:
                return message

    def close(self) -> None:
        """End the streams and drop their unread messages. The client can still be used."""
        self._inbox.clear()

    def __exit__(self, *exception: object) -> None:
        self.close()
        super().close()


class _Inbox:
    """Unread messages. Each model has a thread that works through its requests in order."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._messages: deque[str | Exception] = deque()
        self._requests: dict[str, deque[Answers]] = {}

    def expect(self, model: str, answers: Answers) -> None:
        with self._changed:
            if model in self._requests:
                self._requests[model].append(answers)
                return
            waiting = self._requests[model] = deque([answers])
        start_thread(threading.Thread(None, self._pump, "amdinfer-stream", (model, waiting), daemon=True))

    def wait(self, timeout: float | None) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._messages or not self._requests, timeout):
                raise _errors.TimeoutError(f"no message came within {timeout:g} s")

    def poll(self) -> str | None:
        with self._changed:
            if not self._messages:
                if self._requests:
                    return None
                raise _errors.BadStatus(
                    "no message is on its way: every modelInferWs has been answered in full"
                )
            message = self._messages.popleft()
            self._changed.notify_all()
        if isinstance(message, Exception):
            raise message
        return message

    def clear(self) -> None:
        with self._changed:
            self._messages.clear()
            self._requests.clear()
            self._changed.notify_all()

    def _pump(self, model: str, waiting: deque[Answers]) -> None:
        def cleared() -> bool:
            return self._requests.get(model) is not waiting

        while True:
            with self._changed:
                if cleared():
                    return
                if not waiting:
                    del self._requests[model]
                    self._changed.notify_all()
                    return
            with closing(_messages(waiting.popleft())) as messages:
                for message in messages:
                    with self._changed:
                        self._changed.wait_for(lambda: cleared() or len(self._messages) < MAX_UNREAD)
                        if cleared():
                            return
                        self._messages.append(message)
                        self._changed.notify_all()


def _messages(answers: Answers) -> Generator[str | Exception, None, None]:
    try:
        with closing(answers):
            for response in answers:
                for output in response.getOutputs()[:1]:
                    yield np.asarray(output).tobytes().decode(errors="surrogateescape")
    except (_errors.ConnectionError, _errors.TimeoutError) as error:
        yield error
    except _errors.BadStatus as error:
        yield str(error)
    except Exception as error:
        yield error
