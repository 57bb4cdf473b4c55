"""The floor for a Unix socket between two Python processes that sleep while they wait."""

from __future__ import annotations

import socket

from benchmarks.peers.servers.model import Plan


def address(plan: Plan) -> str:
    return f"\0peer-ping-pong-{plan.http_port}"


if __name__ == "__main__":
    listener = socket.create_server(address(Plan.read()), family=socket.AF_UNIX)
    print("listening", flush=True)
    while True:
        with listener.accept()[0] as caller:
            while data := caller.recv(64):
                caller.send(data)
