"""Servers on loopback that answer as they are told, to stand for proxies and broken peers."""

import contextlib
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc


def http_answer(body, status=200, head=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{head}\r\n".encode() + body


@contextlib.contextmanager
def scripted_http(answer, pause=0.0):
    """Yields the address and the requests' heads. `answer` is bytes, or pieces to send `pause` apart."""
    heads, stop = [], threading.Event()

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                    heads.append(b"".join(iter(stream.readline, b"\r\n")).decode())
                    stream.read(int(re.search(r"Content-Length: (\d+)", heads[-1])[1]))
                    for piece in [answer] if isinstance(answer, bytes) else answer:
                        connection.sendall(piece)
                        stop.wait(pause)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", heads
        finally:
            stop.set()
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


@contextlib.contextmanager
def scripted_grpc(answer):
    """`answer(method, context)` gives the bytes of each reply."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            method = details.method.rpartition("/")[2]
            return grpc.stream_stream_rpc_method_handler(lambda _, context: iter([answer(method, context)]))

    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [Handler()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()
