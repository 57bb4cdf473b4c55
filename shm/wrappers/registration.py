"""A buffer's registration with a server: made by name, undone by name, and undone at exit at the latest."""

from __future__ import annotations

import atexit
import os
import time

from shm.wrappers.buffer import Buffer
from shm.wrappers.triton_client import CONTROL_TIMEOUT, TritonClient

_UNREGISTER_TIMEOUT = 5.0
_PAUSES = tuple(0.001 * 2**attempt for attempt in range(10))

_live: set[Registration] = set()
os.register_at_fork(after_in_child=_live.clear)  # They are the parent's to undo.


class Registration:
    """Owns the buffer. GPU memory must not be freed while the server still maps it."""

    def __init__(self, client: TritonClient, buffer: Buffer) -> None:
        self._client, self._buffer = client, buffer
        self._unwanted = False
        self._release_unwanted()
        self.register()
        _live.add(self)

    def register(self) -> None:
        """Needed again if the server has restarted, or another client has dropped its regions."""
        self._buffer.register(self._client.raw, **self._client.deadline(CONTROL_TIMEOUT))

    def abandon(self) -> None:
        """Leave it to the client's next wrapper. The collector calls this on any thread, so no I/O."""
        self._unwanted = True

    def close(self) -> None:
        if not self._unwanted:
            self._release_patiently()
        self.abandon()
        self._release_unwanted()

    def _release_unwanted(self) -> None:
        for registration in list(_live):
            if registration._unwanted and registration._client.raw is self._client.raw:
                registration._release()

    def _release_patiently(self) -> None:
        # Triton lets go of a region a moment after it has answered.
        for pause in _PAUSES:
            if self._release():
                return
            time.sleep(pause)

    def _release(self) -> bool:
        """Returns False if the server is still using the region."""
        try:
            _live.remove(self)  # atomic, so only one thread goes on
        except KeyError:
            return True
        try:
            self._buffer.unregister(self._client.raw, **self._client.deadline(_UNREGISTER_TIMEOUT))
            # Older releases refuse while a request uses it; newer ones agree, and let go of it afterwards.
            is_in_use = self._client.lists_region(self._buffer, _UNREGISTER_TIMEOUT)
        except Exception as error:
            # Any other failure means that the client is closed or the server is gone.
            is_in_use = "in use" in str(error)
        if is_in_use:
            _live.add(self)
            return False
        self._buffer.close()
        return True


@atexit.register
def _release_all() -> None:
    for registration in list(_live):
        registration._release_patiently()
