"""The floor for a server on TCP: it reads a request whole into used memory, and sends those bytes back."""

from __future__ import annotations

import socket
import socketserver
import sys

from benchmarks.peers.servers.model import HOST


class Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        connection = self.request
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opening = connection.recv(4096)
        if opening.startswith(b"GET"):  # The driver asks whether it is ready.
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            return
        body = bytearray(int(opening))
        connection.sendall(b"!")
        while connection.recv_into(body, 0, socket.MSG_WAITALL) == len(body):
            connection.sendall(body)


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.request_queue_size = 256
    socketserver.ThreadingTCPServer((HOST, int(sys.argv[1])), Echo).serve_forever()
