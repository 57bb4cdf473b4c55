"""Keys, TLS, limits and slow callers; and the gateway's own death and end."""

import gzip
import os
import queue
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from amdinfer_client import GrpcClient, HttpClient
from tests.support.certificates import self_signed
from tests.support.front_door import (
    Repeater,
    answer_on,
    binary,
    call,
    connect,
    floats,
    gateways,
    grpc_floats,
    grpc_stub,
    head_for,
    is_closed,
    outcome,
    warm_up,
)
from tests.support.probe_models import add_worker
from tests.support.suspension import suspend
from tests.support.triton import CHECKOUT, RunningServer, StartError, wait_until

KEY = {"Authorization": "Bearer sesame"}
INFER = "/v2/models/probe/infer"
MIB = 1 << 20


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    add_worker(folder := tmp_path_factory.mktemp("strangers"), "probe", "Probe")
    return folder


@pytest.fixture(scope="module")
def strict(repository):
    flags = ["--max-body-mb=8", "--max-inflated-mb=2", "--max-in-flight-mb=10", "--max-connections=24"]
    flags += [
        "--request-timeout-secs=1.5",
        "--idle-timeout-secs=2",
        "--queue-limit=2",
        "--gateway-processes=1",
    ]
    with RunningServer(repository, "--gateway=true", *flags, env={"AMDINFER_API_KEY": "sesame"}) as server:
        yield server


def start_upload(server, count):
    """A connection that has sent all but the last byte of a request."""
    body, headers = binary(np.ones(count, "f4"))
    connection = connect(server.http)
    connection.sendall(head_for(INFER, KEY | headers | {"Content-Length": len(body)}) + body[:-1])
    return connection


def send(server, count, **parameters):
    body, headers = binary(np.ones(count, "f4"), **parameters)
    return call(server.http, INFER, body, KEY | headers)


def test_the_key_comes_in_either_header(strict):
    for path, body in [
        (INFER, floats([1])),
        ("/v2", None),
        ("/v2/repository/index", b""),
        ("/v2/models/stats", None),
    ]:
        for wrong in ({}, {"Authorization": "Bearer sesam"}, {"amdinfer-api-key": "é"}):
            answer = call(strict.http, path, body, wrong)
            assert (answer.status, answer.error) == (
                403,
                "This API is restricted, expecting header 'amdinfer-api-key'",
            )
        for right in (KEY, {"amdinfer-api-key": "sesame"}):
            assert call(strict.http, path, body, right).status == 200
    assert call(strict.http, "/v2/repository/models/probe/unload", b"").status == 403
    assert call(strict.http, "/v2/logging", None, KEY).status == 403
    assert call(strict.http, "/v2/health/ready").status == call(strict.metrics, "/metrics").status == 200
    password = {"Authorization": "Basic OnNlc2FtZQ=="}
    assert [call(strict.http, "/docs", None, given).status for given in ({}, KEY, password)] == [
        401,
        200,
        200,
    ]
    assert call(strict.http, "/v2", None, password).status == 403
    with grpc_stub(strict.grpc) as stub:
        request = grpc_floats("probe", [1])
        assert "restricted" in outcome(stub.ModelInfer, request)[1]
        assert (
            "restricted" in outcome(stub.RepositoryModelUnload, service_pb2.RepositoryModelUnloadRequest())[1]
        )
        with pytest.raises(grpc.RpcError, match="restricted"):
            next(stub.ModelStreamInfer(iter([request])))
        assert stub.ModelInfer(request, metadata=[("authorization", "Bearer sesame")]).outputs
    for client in (HttpClient(strict.http, api_key="sesame"), GrpcClient(strict.grpc, api_key="sesame")):
        with client:
            assert client.infer("probe", {"x": np.ones(1, "f4")})["y"] == 2
    assert not [process for process in gateways(strict) if "sesame" in "".join(process.cmdline())]


def test_a_request_past_a_limit_is_refused_before_its_body_is_sent(strict):
    for headers, status, words in [
        ({"Content-Length": 5}, 403, "restricted"),
        (KEY | {"Content-Length": 8 * MIB + 1}, 413, "--max-body-mb"),
        (KEY | {"Content-Length": 8 * MIB}, 413, "--max-in-flight-mb"),
        (KEY | {"Long": "x" * (64 << 10)}, 431, "65,536 bytes"),
        (KEY | {"Content-Length": 5, "Transfer-Encoding": "chunked"}, 400, "not HTTP/1.1"),
        (KEY | {"Content-Length": "-1"}, 400, "not HTTP/1.1"),
    ]:
        with connect(strict.http) as connection:
            connection.sendall(head_for(INFER, headers | {"Expect": "100-continue"}))
            assert connection.recv(12, 2) == b"HTTP/1.1 %d" % status
            assert words in answer_on(connection).error
            assert is_closed(connection)


def test_bodies_of_unknown_size_are_cut_off_at_their_limits(strict):
    bomb = call(strict.http, INFER, gzip.compress(bytes(64 * MIB), 1), KEY | {"Content-Encoding": "gzip"})
    assert (bomb.status, "--max-inflated-mb" in bomb.error) == (413, True)
    assert call(strict.http, INFER, iter([bytes(MIB)] * 9), KEY).status == 413
    with grpc_stub(strict.grpc) as stub:
        key = [("authorization", "Bearer sesame")]
        for count in (2 * MIB + 1, 3 * MIB // 2):
            assert (
                outcome(stub.ModelInfer, grpc_floats("probe", np.ones(count)), metadata=key)[0]
                == "RESOURCE_EXHAUSTED"
            )


def test_memory_in_flight_is_bounded_and_comes_back_when_a_caller_leaves(strict):
    assert send(strict, MIB).status == 200
    with start_upload(strict, 7 * MIB // 4):
        refused = send(strict, MIB)
        assert (refused.status, "--max-in-flight-mb" in refused.error) == (503, True)
        assert send(strict, 100).status == 200
    wait_until(lambda: send(strict, MIB).status == 200, 10)


def test_slow_and_idle_callers_time_out(strict):
    with (
        connect(strict.http) as idle,
        connect(strict.http) as slow_head,
        start_upload(strict, 100) as slow_body,
        Repeater(strict.http, "probe", KEY) as idle_in_express,
    ):
        slow_head.sendall(b"GET /v2 HT")
        warm_up(idle_in_express)
        assert all(map(is_closed, (slow_head, slow_body, idle, idle_in_express.connection)))


def test_a_grpc_call_that_sends_no_request_times_out_and_holds_up_no_probe(strict):
    silence = queue.SimpleQueue()
    with grpc.insecure_channel(strict.grpc) as channel, grpc_stub(strict.grpc) as stub:
        method = channel.stream_unary("/inference.GRPCInferenceService/ModelReady")
        calls = [method.future(iter(silence.get, None), timeout=60) for _ in range(64)]
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        assert {each.code() for each in calls} == {grpc.StatusCode.CANCELLED}
    for _ in calls:
        silence.put(None)


def relay(source, target, nbytes):
    with suppress(OSError):
        while nbytes > 0 and (data := source.recv(min(nbytes, MIB))):
            target.sendall(data)
            nbytes -= len(data)


def hang_up(connection):
    """Closing it does not end it while a thread is reading."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def test_grpc_messages_that_never_end_are_cancelled_once_they_fill_memory(strict):
    """They come through relays that hold back their ends. Their own time limit is 30 s."""
    request, key = bytes(8 * MIB - 100), [("authorization", "Bearer sesame")]
    with ExitStack() as stack:
        listening, calls = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []
        address, alone = f"127.0.0.1:{listening.getsockname()[1]}", [("grpc.use_local_subchannel_pool", 1)]
        for _ in range(20):
            channel = stack.enter_context(grpc.insecure_channel(address, alone))
            method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            calls += [method.future(request, 25, key) for _ in range(4)]
            near, far = stack.enter_context(listening.accept()[0]), stack.enter_context(connect(strict.grpc))
            stack.callback(hang_up, far)
            for way in ((near, far, 20 * MIB), (far, near, MIB)):
                threading.Thread(target=relay, args=way, daemon=True).start()
        wait_until(lambda: grpc.StatusCode.CANCELLED in [each.code() for each in calls if each.done()], 20)
    with grpc_stub(strict.grpc) as stub:
        large = grpc_floats("probe", np.ones(MIB // 4))
        wait_until(lambda: not stub.ModelInfer.future(large, 60, key).exception())
        assert stub.ModelInfer(large, 60, key).outputs


def test_grpc_streams_are_bounded(strict):
    silence, key = queue.SimpleQueue(), [("authorization", "Bearer sesame")]
    with grpc_stub(strict.grpc) as stub:
        streams = [stub.ModelStreamInfer(iter(silence.get, None), 60, key) for _ in range(257)]
        try:
            (refused,) = wait_until(lambda: [stream for stream in streams if stream.done()])
            assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert stub.ModelInfer(grpc_floats("probe", [1]), 60, key).outputs
        finally:
            for _ in streams:
                silence.put(None)


def test_requests_may_follow_one_another_unanswered(strict):
    body, headers = binary(np.ones(2, "f4"))
    good = head_for(INFER, KEY | headers | {"Content-Length": len(body)}) + body
    with connect(strict.http) as connection:
        connection.sendall(good + head_for("/absent", {"Content-Length": 3}) + b"GET" + good)
        connection.sendall(b"GET /v2/health/live HTTP/1.0\r\n\r\n")
        with connection.makefile("rb") as replies:
            assert [part[:3] for part in replies.read().split(b"HTTP/1.1 ")[1:]] == [
                b"200",
                b"404",
                b"200",
                b"200",
            ]


def test_connections_are_bounded(strict):
    with ExitStack() as stack:
        for _ in range(24):
            stack.enter_context(start_upload(strict, 100))
        with connect(strict.http) as extra:
            assert "--max-connections" in answer_on(extra).error
    wait_until(lambda: send(strict, 1).status == 200, 10)


def test_a_queue_is_bounded_and_shows_in_the_metrics(strict, tmp_path):
    pending = b'nv_inference_pending_request_count{model="probe",version="1"} 5'
    assert send(strict, 1).status == 200
    with ThreadPoolExecutor(6) as pool:
        try:
            held = [pool.submit(send, strict, 1, until=str(tmp_path / "go")) for _ in range(6)]
            wait_until(lambda: pending in call(strict.metrics, "/metrics").body)
            refused = send(strict, 1)
        finally:
            (tmp_path / "go").touch()
    assert (refused.status, "--queue-limit" in refused.error) == (503, True)
    assert [each.result().status for each in held] == [200] * 6


def test_a_gateway_that_hangs_is_restarted(strict):
    (hung,) = gateways(strict)
    suspend(hung.pid)
    wait_until(lambda: hung not in gateways(strict))
    assert send(strict, 1).status == 200


def test_a_dead_gateway_is_restarted_and_sigterm_drains_it(strict, tmp_path):
    """The last test of this server."""
    (dead,), triton = gateways(strict), strict.triton_pid
    dead.kill()
    wait_until(lambda: dead not in gateways(strict))
    assert send(strict, 1).status == 200
    assert strict.triton_pid == triton
    (alive,) = gateways(strict)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(send, strict, 1, started=str(tmp_path / "started"), until=str(tmp_path / "go"))
        wait_until((tmp_path / "started").exists)
        strict.process.send_signal(signal.SIGTERM)

        def is_refused():
            try:
                connect(strict.http).close()
            except ConnectionError:
                return True

        wait_until(is_refused)
        (tmp_path / "go").touch()
    assert held.result().status == 200
    assert strict.process.wait(30) == 0
    assert not alive.is_running()


def test_tls_with_client_certificates_in_several_processes(repository, tmp_path):
    certificate, key = self_signed(tmp_path)
    flags = ["--gateway=true", "--gateway-processes=2", "--json-nan=null", "--model-control-mode=none"]
    for name in ("http", "grpc"):
        flags += [f"--{name}-server-cert={certificate}", f"--{name}-server-key={key}"]
        flags += [f"--{name}-root-cert={certificate}"]
    with RunningServer(repository, *flags, "--grpc-use-ssl-mutual=true") as server:
        assert len(gateways(server)) == 2
        context = ssl.create_default_context(cafile=certificate)
        for unknown in (context, None):
            with pytest.raises(OSError):
                call(server.http, "/v2", context=unknown)
        context.load_cert_chain(certificate, key)
        answer = call(server.http, INFER, floats([np.nan, 1, np.inf]), context=context)
        assert b'"data":[null,2.0,null]' in answer.body
        answer = call(server.http, INFER, *binary(np.arange(MIB, dtype="f4")), context=context)
        assert answer.body.endswith(np.arange(1, MIB + 1, dtype="f4").tobytes())
        refused = call(server.http, "/v2/repository/models/probe/unload", b"", context=context)
        assert (refused.status, refused.error) == (
            503,
            "explicit model load / unload is not allowed if polling is enabled",
        )
        pem = certificate.read_bytes()
        with grpc_stub(server.grpc, grpc.ssl_channel_credentials(pem)) as stub:
            assert outcome(stub.ModelInfer, grpc_floats("probe", [1]))[0] == "UNAVAILABLE"
        with grpc_stub(server.grpc, grpc.ssl_channel_credentials(pem, key.read_bytes(), pem)) as stub:
            assert stub.ModelInfer(grpc_floats("probe", [1])).outputs


def test_a_flag_that_cannot_be_honoured_stops_the_start(repository):
    for flags, words in [
        (["--gateway=false", "--max-body-mb=1"], "--max-body-mb is a flag of the gateway"),
        (["--gateway=true", f"--http-server-cert={__file__}"], "take PEM files"),
    ]:
        with pytest.raises(StartError, match=words):
            RunningServer(repository, *flags)


BEYOND_LOOPBACK = """
import fcntl, socket, struct, sys
import numpy as np
from amdinfer_client import HttpClient
from tests.support.front_door import call
from tests.support.triton import RunningServer, StartError

with socket.socket() as control:
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # Up.
    address = struct.pack("H2x4s", socket.AF_INET, socket.inet_aton("192.0.2.1"))
    fcntl.ioctl(control, 0x8916, struct.pack("16s24s", b"lo:1", address))
flags = sys.argv[1], "--triton=embedded", "--http-address=0.0.0.0"
try:
    RunningServer(*flags).stop()
except StartError as error:
    print("--allow-no-key" in str(error))
with RunningServer(*flags, "--allow-no-key") as server:
    remote = server.http.replace("127.0.0.1", "192.0.2.1")
    print(HttpClient(remote).infer("probe", {"x": np.ones(1, "f4")})["y"])
    print([call(each, "/v2/systemsharedmemory/status").status for each in (server.http, remote)])
"""


def test_beyond_loopback_takes_a_key_or_a_waiver_and_shares_no_memory(repository):
    command = ["unshare", "--net", "--map-root-user", sys.executable, "-c", BEYOND_LOOPBACK, repository]
    environment = {name: value for name, value in os.environ.items() if name != "AMDINFER_API_KEY"}
    printed = subprocess.run(command, capture_output=True, text=True, cwd=CHECKOUT, env=environment)
    assert printed.stdout.splitlines() == ["True", "[2.]", "[200, 400]"], printed.stderr
