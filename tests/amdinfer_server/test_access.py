"""What a server refuses by default, and what a key and TLS add, on both protocols."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from amdinfer_client import BadStatus, ConnectionError, GrpcClient, HttpClient, RequestRejectedError
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.supervisor.network import Service, check_services
from amdinfer_server.supervisor.options import Listener
from tests.support.certificates import self_signed
from tests.support.faulty import QUICK, TENSORS, add_faulty, call, workspace_of
from tests.support.triton import RunningServer, StartError, wait_until

KEY = "k3y:with=odd,characters"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("access")
    (root / "models/video/1").mkdir(parents=True)
    (root / "models/video/config.pbtxt").write_text('backend: "amdinfer_invertvideo"')
    (root / "allowed").mkdir()
    (root / "allowed/noise.mp4").write_bytes(b"noise")
    (root / "private.onnx").write_bytes(b"private")
    (root / "allowed/link.onnx").symlink_to(root / "private.onnx")
    (root / "key").write_bytes(b"\xef\xbb\xbf" + KEY.encode() + b"\r\n")
    return root


@pytest.fixture(scope="module")
def server(folder):
    flags = (f"--allow-dir={folder / 'allowed'}", f"--api-key-file={folder / 'key'}")
    with RunningServer(
        folder / "models", *flags, "--http-restricted-api=shared-memory:mine=sesame"
    ) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


def connect(server, protocol, key=KEY):
    return {"http": HttpClient, "grpc": GrpcClient}[protocol](
        getattr(server, protocol), api_key=key, timeout=60
    )


def stream_video(client, source):
    return list(
        client.stream(
            "video", {"video_text": np.frombuffer(source.encode(), np.uint8)}, parameters={"key": "0"}
        )
    )


def test_it_listens_on_loopback_only(server):
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections()]
    listening = {connection.laddr for connection in connections if connection.status == "LISTEN"}
    assert sorted(f"{ip.removeprefix('::ffff:')}:{port}" for ip, port in listening) == sorted(
        [server.http, server.grpc, server.metrics]
    )


@pytest.mark.parametrize("service", ["http", "grpc", "metrics"])
def test_the_embedded_triton_needs_a_flag_to_leave_loopback(service):
    everywhere = [Service(service, Listener("0.0.0.0", 1))]
    with pytest.raises(InvalidRequest, match=r"known remote flaws.*--expose-vulnerable-triton"):
        check_services(everywhere, may_leave_loopback=False)
    check_services(everywhere, may_leave_loopback=True)


def test_the_command_applies_that_rule(tmp_path):
    # An address that is reserved for documentation, so nothing could listen on it if the rule were broken.
    with pytest.raises(StartError, match="--expose-vulnerable-triton"):
        RunningServer(tmp_path, "--triton=embedded", "--gateway=false", "--http-address=192.0.2.1").stop()


@pytest.fixture(scope="module")
def without_gateway(folder):
    with RunningServer(folder / "models", f"--api-key-file={folder / 'key'}", "--gateway=false") as running:
        yield running


def test_tritons_repository_api_is_locked_even_with_the_api_key(without_gateway, protocol):
    server = without_gateway
    headers = {"amdinfer-api-key": KEY, "triton-grpc-protocol-amdinfer-api-key": KEY}
    with getattr(tritonclient, protocol).InferenceServerClient(getattr(server, protocol)) as plain:
        assert plain.get_model_config("video", headers=headers)
        for attempt in (
            lambda: plain.load_model(
                "new", headers, config='{"backend": "python"}', files={"file:1/model.py": b""}
            ),
            lambda: plain.unload_model("video", headers),
            lambda: plain.get_model_repository_index(headers),
            lambda: plain.update_log_settings({"log_info": True}, headers),
            lambda: plain.update_trace_settings("video", {"trace_rate": "1"}, headers),
        ):
            with pytest.raises(InferenceServerException, match="restricted"):
                attempt()


@pytest.mark.parametrize("key", ["", "wrong", KEY[:-1]])
def test_all_but_health_needs_the_key(server, protocol, key):
    with connect(server, protocol, key) as client:
        assert client.serverReady()
        assert client.modelReady("video")
        for attempt in (
            client.modelList,
            lambda: client.workerLoad("echo"),
            lambda: stream_video(client, "a"),
        ):
            with pytest.raises(BadStatus, match="API key"):
                attempt()
    with connect(server, protocol) as client:
        assert client.modelList() == ["video"]


def test_no_key_stays_on_a_command_line_or_in_the_log(server):
    line = Path(f"/proc/{server.triton_pid}/cmdline").read_text()
    assert "amdinfer-secret=****" in line
    family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    lines = [" ".join(process.cmdline()) for process in family]
    assert any("kill -KILL" in line for line in lines), "the guard is among them"
    assert not re.search(rf"{KEY}|sesame|amdinfer-secret=\w", "".join(lines) + server.log())
    assert workspace_of(server.triton_pid).stat().st_mode & 0o077 == 0


def test_a_key_that_cannot_be_hidden_is_warned_of():
    # A process that is not dumpable may not open its own memory, unless it is root's.
    program = f"""
import ctypes, os
from amdinfer_server.supervisor.locks import Locks
from amdinfer_server.supervisor.options import Options
locks = Locks(Options(api_key="sesame"))
{"os.setuid(65534)" if os.geteuid() == 0 else ""}
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
locks.hide(os.getpid())
"""
    result = subprocess.run([sys.executable, "-c", program, "--key=sesame"], capture_output=True, text=True)
    assert "other local users can read the server's keys" in result.stderr


def test_media_is_confined_to_allowed_folders_and_no_url_is_fetched(server, protocol, folder):
    with connect(server, protocol) as client:
        for path in ("private.onnx", "allowed/../private.onnx", "allowed/link.onnx"):
            with pytest.raises(BadStatus, match="--allow-dir"):
                stream_video(client, str(folder / path))
        with pytest.raises(BadStatus, match="--allow-urls"):
            stream_video(client, f"http://{server.http}/v2")
        with pytest.raises(BadStatus, match="Cannot open video"):
            stream_video(client, str(folder / "allowed/noise.mp4"))


def test_models_are_confined_to_allowed_folders(server, protocol, folder):
    path = {"http": "private.onnx", "grpc": "allowed/link.onnx"}[protocol]
    with connect(server, protocol) as client, pytest.raises(BadStatus, match="--allow-dir"):
        client.workerLoad("onnxruntime", {"model": str(folder / path)})


def test_grpc_takes_mutual_tls_and_poll_mode_takes_no_loads(tmp_path):
    certificate, key = self_signed(tmp_path)
    (tmp_path / "models").mkdir()
    flags = ["--allow-http=false", "--grpc-use-ssl-mutual=true", f"--grpc-server-key={key}"]
    flags += [f"--grpc-server-cert={certificate}", f"--grpc-root-cert={certificate}"]
    flags += ["--model-control-mode=poll", "--repository-poll-secs=0.2", QUICK]
    add_faulty(tmp_path / "models", "model", TENSORS)
    with RunningServer(tmp_path / "models", *flags) as server:
        for untrusted in ({}, {"ca_file": certificate}):
            with GrpcClient(server.grpc, **untrusted) as client, pytest.raises(ConnectionError):
                client.modelList()
        with GrpcClient(server.grpc, ca_file=certificate, cert_file=certificate, key_file=key) as client:
            first = call(client, "model")
            with pytest.raises(RequestRejectedError, match="--model-control-mode=explicit"):
                client.workerLoad("echo")
            (tmp_path / "models/model/1/weights").touch()
            wait_until(lambda: call(client, "model") != first, what="the edit to be loaded")
