"""What becomes of the requests that a dead worker leaves behind.

Triton fails what was queued, a batch each second, while the model that is loaded next takes new requests.
Handing that queue to new instances of the same model is not safe: Triton may wait for ever for the dead one.
"""

from __future__ import annotations

import time

from amdinfer_server.errors import ServerError
from amdinfer_server.supervisor.session import Session

_UNLOAD_SECONDS = 3


def unload_after_crash(session: Session, name: str) -> bool:
    """Whether it leaves open streams. Triton never ends those, and they keep it from finishing the unload."""
    is_streaming = session.is_streaming(name)
    try:
        session.unload(name, after_crash=True)
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while is_streaming and "UNLOADING" in session.states().get(name, ()):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.1)
    except (ServerError, OSError):  # Triton has gone as well.
        pass
    return False
