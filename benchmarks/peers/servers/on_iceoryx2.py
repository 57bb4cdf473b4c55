"""The floor for shared memory from Python: iceoryx2's request-response, polled, with no model behind it."""

from __future__ import annotations

import ctypes
import time
from pathlib import Path
from typing import Any

from benchmarks.peers.servers.model import Plan

_POLL_SECONDS, _NAP_SECONDS = 0.005, 0.02
"""It naps once its caller has stopped, to leave the cores to the next rival."""


def open_service(plan: Plan) -> Any:
    import iceoryx2

    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    config = iceoryx2.config.default()
    config.global_cfg.root_path = iceoryx2.Path.new(str(Path(plan.path).parent))
    node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)
    builder = node.service_builder(iceoryx2.ServiceName.new(f"echo-{plan.http_port}"))
    return builder.request_response(ctypes.c_uint32, ctypes.c_uint32).open_or_create()


def main() -> None:
    server = open_service(Plan.read()).server_builder().create()
    print("listening", flush=True)
    nap_at = 0.0
    while True:
        if (request := server.receive()) is not None:
            request.send_copy(request.payload().contents)
            request.delete()
            nap_at = time.monotonic() + _POLL_SECONDS
        elif time.monotonic() > nap_at:
            time.sleep(_NAP_SECONDS)


if __name__ == "__main__":
    main()
