"""The clients' options, and servers that are down, silent, locked or behind TLS."""

import asyncio
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import amdinfer
from amdinfer import GrpcClient, HttpClient
from tests.support.api_models import request, tensor
from tests.support.certificates import self_signed
from tests.support.triton import RunningServer, free_port


def websocket_client(address, **options):
    return amdinfer.WebSocketClient(f"ws://{address}", address, **options)


NETWORK_CLIENTS = pytest.mark.parametrize("make", [HttpClient, GrpcClient, websocket_client])


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with RunningServer(tmp_path_factory.mktemp("empty"), env={"AMDINFER_API_KEY": "sesame"}) as server:
        yield {HttpClient: server.http, GrpcClient: server.grpc, websocket_client: server.http}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    cert_file, key_file = self_signed(tmp_path_factory.mktemp("tls files"))
    return {"ca_file": cert_file, "cert_file": cert_file, "key_file": key_file}


@contextmanager
def tls_proxy(target, files):
    """Ends TLS in front of `target`, and demands a certificate of its clients."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files["ca_file"])
    context.load_cert_chain(files["cert_file"], files["key_file"])
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2", "http/1.1"])

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async def serve():
        server = await asyncio.start_server(relay, sock=listener, ssl=context)
        await asyncio.to_thread(stop.wait)
        server.close()

    listener, stop = socket.create_server(("127.0.0.1", 0)), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
    finally:
        stop.set()
        thread.join()


@NETWORK_CLIENTS
def test_a_server_that_is_down(make):
    with make(f"127.0.0.1:{free_port()}") as client:
        assert client.serverLive() is False
        for call in (
            client.serverReady,
            client.serverMetadata,
            client.modelList,
            lambda: client.modelReady("echo"),
            lambda: client.modelMetadata("echo"),
            lambda: client.workerLoad("echo"),
            lambda: client.modelUnload("echo"),
            lambda: client.hasHardware("cpu", 1),
            lambda: client.modelInfer("echo", request(tensor([1], "I"))),
            lambda: amdinfer.waitUntilModelReady(client, "echo"),
        ):
            with pytest.raises(amdinfer.ConnectionError) as caught:
                call()
            assert isinstance(caught.value, amdinfer.BadStatus) and isinstance(caught.value, ConnectionError)
        with pytest.raises(amdinfer.TimeoutError, match="cannot connect"):
            amdinfer.waitUntilServerReady(client, timeout=0.05)


@NETWORK_CLIENTS
def test_the_clients_timeout_applies_unless_a_call_gives_its_own(make):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with make(address, timeout=0.05) as impatient, make(address, timeout=None) as patient:
            assert impatient.serverLive() is False
            with pytest.raises(amdinfer.TimeoutError):
                impatient.modelInfer("echo", request(tensor([1], "I")))
            with pytest.raises(amdinfer.TimeoutError):
                patient.serverReady(timeout=0.05)


@pytest.mark.parametrize(
    "options",
    [{"transport": "pigeon"}, {"timeout": 0}, {"timeout": "1"}, {"parallelism": 0}, {"key_file": "k"}],
)
def test_unusable_options_are_refused_at_once(options):
    with pytest.raises(amdinfer.InvalidArgumentError):
        HttpClient("127.0.0.1:1", **options)


def test_a_native_client_does_not_keep_a_dropped_server_alive():
    server = amdinfer.Server()
    client = amdinfer.NativeClient()
    del server
    assert client.serverLive() is False
    with pytest.raises(amdinfer.ConnectionError, match="was dropped"):
        client.modelList()


@NETWORK_CLIENTS
def test_the_api_key(make, locked, monkeypatch):
    with make(locked[make]) as stranger:
        assert stranger.serverLive()
        with pytest.raises(amdinfer.BadStatus, match="api_key"):
            stranger.modelList()
    with make(f"http://{locked[make]}", api_key="sesame") as client:
        assert client.modelList() == []
    monkeypatch.setenv("AMDINFER_API_KEY", "sesame")
    with make(locked[make]) as client:
        assert client.modelList() == []


def test_headers_are_sent(locked):
    with HttpClient(locked[HttpClient], {"amdinfer-api-key": "sesame"}, 2) as client:
        assert client.modelList() == []


@pytest.mark.parametrize("make", [HttpClient, GrpcClient])
def test_tls(make, locked, certificate):
    with tls_proxy(locked[make], certificate) as address:
        with make(address, api_key="sesame", **certificate) as client:
            assert client.modelList() == []
        with make(f"https://{address}") as distrustful, pytest.raises(amdinfer.ConnectionError):
            distrustful.serverReady()
        with make(address, ca_file=certificate["ca_file"]) as anonymous:
            assert anonymous.serverLive() is False


def test_an_asyncio_call_over_tls(probes, certificate):
    x = np.arange(500_000, dtype=np.float32)
    with tls_proxy(probes.http, certificate) as address, HttpClient(address, **certificate) as client:
        assert np.array_equal(asyncio.run(client.infer_async("probe", {"x": x}, "wire"))["y"], x + 1)


@pytest.mark.parametrize("make", [HttpClient, GrpcClient])
def test_mistakes_in_the_tls_options(make, certificate):
    with pytest.raises(amdinfer.InvalidArgumentError, match="does not use TLS"):
        make("http://127.0.0.1:1", **certificate)
    with pytest.raises(amdinfer.FileNotFoundError, match=r"absent\.pem"):
        make("127.0.0.1:1", ca_file="absent.pem")
    with pytest.raises(amdinfer.FileReadError, match=r"key\.pem"):
        make("127.0.0.1:1", ca_file=certificate["key_file"])
