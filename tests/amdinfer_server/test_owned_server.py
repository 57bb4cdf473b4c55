"""`Server`, the object with which a script runs a server of its own."""

import gc
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

from amdinfer_client import BadStatus, GrpcClient, HttpClient, NativeClient, Server
from tests.support.faulty import add_faulty, call, descendants, is_gone, kill, shared_memory_of, workspace_of
from tests.support.triton import CHECKOUT, free_port, wait_until


def echo(client):
    return client.infer("echo", {"input": np.array([3], np.uint32)})["output"].item()


def processes_of(server):
    supervisor = server._supervisor._process.pid
    return [supervisor, *descendants(supervisor)]


def open_ports(server):
    connections = []
    for pid in processes_of(server):
        with suppress(psutil.NoSuchProcess):  # The control model's load starts short-lived processes.
            connections += psutil.Process(pid).net_connections()
    return {connection.laddr.port for connection in connections if connection.status == "LISTEN"}


def test_ports_open_and_close_with_the_endpoints_kept():
    http, grpc = free_port(), free_port()
    with Server() as server, NativeClient() as native:
        over_http, over_grpc = HttpClient(f"127.0.0.1:{http}"), GrpcClient(f"127.0.0.1:{grpc}")
        assert native.modelList() == []
        server.startHttp(http)
        server.stopHttp()
        assert native.workerLoad("echo") == "echo"
        assert (echo(native), open_ports(server)) == (4, set())

        with socket.create_server(("127.0.0.1", http)), pytest.raises(BadStatus, match="the port is taken"):
            server.startHttp(http)
        server.startGrpc(grpc)
        server.startGrpc(free_port())
        assert (echo(over_grpc), echo(native), open_ports(server)) == (4, 4, {grpc})
        native.workerUnload("echo")
        server.startHttp(http)
        server.stopGrpc()
        assert (over_http.modelList(), over_grpc.serverLive(), open_ports(server)) == ([], False, {http})
    assert not over_http.serverLive()


def test_several_run_at_once_and_each_ends_with_its_object():
    ports, servers = [free_port(), free_port()], [Server(), Server()]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Server.startHttp, servers, ports))
    if (child := os.fork()) == 0:
        try:
            servers[1].close()  # A forked child must leave its parent's server running.
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    first = processes_of(servers[0])
    del servers[0]
    gc.collect()
    assert not any(map(psutil.pid_exists, first))
    assert [HttpClient(f"127.0.0.1:{port}").serverLive() for port in ports] == [False, True]
    servers[0].close()
    with pytest.raises(ConnectionError, match="closed"):
        servers[0].startGrpc(free_port())


def test_it_ends_when_its_script_is_killed_and_is_not_confused_by_the_scripts_neighbours(tmp_path):
    (tmp_path / "psutil.py").write_text("raise SystemExit('a file of the user hid a library')")
    code = f"import amdinfer; s = amdinfer.Server(); s.startHttp({free_port()}); print(flush=True); input()"
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/script.py").write_text(code)
    with subprocess.Popen(
        [sys.executable, "bin/script.py"], cwd=tmp_path, env=environment, **pipes
    ) as script:
        assert script.stdout.readline()
        processes = descendants(script.pid)
        workspace = workspace_of(
            next(pid for pid in processes if psutil.Process(pid).name() == "tritonserver")
        )
        kill(script.pid)
        wait_until(lambda: all(map(is_gone, processes)))
    assert not workspace.exists()
    assert not shared_memory_of(workspace)


def test_a_monitored_repository_loads_whole_models_and_unloads_those_that_go(tmp_path):
    add_faulty(tmp_path, "existing")
    version = add_faulty(tmp_path, "copying")
    with (version / "weights").open("wb") as weights, Server() as server, NativeClient(server) as client:
        server.setModelRepository(tmp_path)
        assert client.modelList() == []
        server.enableRepositoryMonitoring(False)
        wait_until(lambda: client.modelList() == ["existing"])
        assert not any("/copying/" in " ".join(psutil.Process(pid).cmdline()) for pid in processes_of(server))
        weights.close()
        (tmp_path / "existing/config.pbtxt").unlink()
        wait_until(lambda: client.modelList() == ["copying"])
        assert call(client, "copying")


def test_its_own_script_may_name_any_model_file_and_other_clients_may_not(tmp_path):
    # A link to another folder, as in Hugging Face's cache.
    (tmp_path / "blob").write_bytes(b"not a model")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to("../blob")
    port, wish = free_port(), {"model": str(tmp_path / "snapshot/model")}
    with Server() as server:
        server.startHttp(port)
        code = f"import amdinfer; amdinfer.HttpClient('127.0.0.1:{port}').workerLoad('onnxruntime', {wish})"
        stranger = subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, capture_output=True, text=True)
        assert "--allow-dir" in stranger.stderr
        with pytest.raises(BadStatus, match=r"(?i)onnx") as failure:
            HttpClient(f"localhost:{port}").workerLoad("onnxruntime", wish)
        assert "--allow-dir" not in str(failure.value)


def test_the_repository_may_be_set_on_the_class(tmp_path, monkeypatch):
    monkeypatch.setattr(Server, "_shared_repository", None)
    Server.setModelRepository(tmp_path)
    with Server(), NativeClient() as client, pytest.raises(FileNotFoundError, match=str(tmp_path)):
        client.modelLoad("absent")
    with pytest.raises(FileNotFoundError, match="not a folder"):
        Server.setModelRepository(tmp_path / "absent")


def test_a_start_that_fails_raises_its_cause(monkeypatch):
    monkeypatch.setenv("AMDINFER_TRITON", "/no/such/triton")
    with Server() as server:
        with pytest.raises(ValueError, match="1 to 65535"):
            server.startHttp(70_000)
        with pytest.raises(RuntimeError, match="there is no Triton at /no/such/triton"):
            server.startHttp(free_port())
