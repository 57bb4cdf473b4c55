"""Starting Triton, and what a failed start says."""

import os
import re
import shutil
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tritonclient.http

from amdinfer_client import BadStatus, GrpcClient, HttpClient, waitUntilModelReady
from amdinfer_server import cli
from amdinfer_server.cli import amdinfer_server as amdinfer_server_command
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.supervisor.options import parse_triton_flags
from amdinfer_server.triton.installation import find_triton
from amdinfer_server.triton.runtime import build_backend_folder, python_environment
from tests.support.faulty import QUICK, TENSORS, add_faulty, call, shared_memory_of, workspace_of
from tests.support.triton import CHECKOUT, RunningServer, StartError, free_port, wait_until


def failed_start(*arguments, **options):
    with pytest.raises(StartError) as failure:
        RunningServer(*arguments, **options).stop()
    message = str(failure.value).partition("tritonserver: error:")[2]
    assert "Traceback" not in message
    return message


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    """A repository as people keep them, under a path that a shell would choke on."""
    root = tmp_path_factory.mktemp("launch") / "mes modèles; $(exit 1) 模型"
    shutil.copytree(CHECKOUT / "model_repository/echo", root / "echo")
    (root / "echo/config.pbtxt").write_bytes(b'\xef\xbb\xbf# caf\xe9\r\n\r\nbackend: "amdinfer_echo"\r\n')
    add_faulty(root, "own")
    add_faulty(root, "raises", 'parameters { key: "fault" value { string_value: "raise" } }')
    add_faulty(root, "misspelt", "max_batch_sise: 8")
    add_faulty(root, "bad name")
    (root / "dangling").symlink_to("nowhere")
    (root / ".git/1").mkdir(parents=True)
    (root / "notes").mkdir()
    (root / "tmp é").mkdir()
    (root / "loose").mkdir()
    (root / "loose/net.onnx").touch()
    (root / "model.py").write_text("raise SystemExit('a stray file was taken for the worker')")
    (root / "notes/données").mkdir()
    (root / "notes/données/helper.py").write_text("open(__file__ + 'é', 'w').close()", "utf-8")
    (root / "own/1/model.py").write_text("import helper\n" + (root / "own/1/model.py").read_text())
    environment = {"TMPDIR": root / "tmp é", "PYTHONPATH": "notes/données", "LC_ALL": "C"}
    flags = ("--exit-on-error", "false", "--id=mine", "--http-restricted-api=model-repository:admin=sesame")
    with (
        RunningServer(root, *flags, env=environment, cwd=root) as server,
        HttpClient(server.http) as client,
    ):
        yield server, client


def test_an_untidy_repository_serves_what_is_sound(untidy):
    server, client = untidy
    assert sorted(client.modelList()) == ["echo", "own"]
    assert client.infer("echo", {"input": np.array([3], np.uint32)})["output"] == [4]
    assert call(client, "own") in server.worker_pids("own")
    assert client.serverReady()
    assert "'bad name' cannot be the name of a model" in server.log()
    assert "loose is not served: it needs" in server.log()


@pytest.mark.parametrize(("model", "cause"), [("raises", "upside down"), ("misspelt", "max_batch_sise")])
def test_a_wait_learns_why_a_model_failed_at_the_start(untidy, model, cause):
    with pytest.raises(BadStatus, match=cause):
        waitUntilModelReady(untidy[1], model, timeout=30)


def test_other_flags_reach_triton(untidy):
    server, client = untidy
    assert re.search(r"server_id +\| mine ", server.log())
    with tritonclient.http.InferenceServerClient(server.http) as plain:
        assert "echo" in [model["name"] for model in plain.get_model_repository_index({"admin": "sesame"})]
    assert client.hasHardware("cpu", 1), "the supervisor is found under another --id too"


def test_dozens_of_instances_fit_in_dockers_shared_memory(untidy):
    server, _ = untidy
    pools = [file.stat().st_size for file in shared_memory_of(workspace_of(server.triton_pid))]
    assert 0 < max(pools) <= 2 << 20


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} for grpc: the port is taken" in failed_start(
            tmp_path, f"--grpc-port={port}"
        )


def test_a_missing_repository_is_named(tmp_path):
    assert "absent is not a folder" in failed_start(tmp_path / "absent")


def test_a_flag_that_triton_rejects_is_named(tmp_path):
    assert "--no-such-flag" in failed_start(tmp_path, "--no-such-flag=1")


def test_a_model_that_fails_ends_the_start_with_its_cause(tmp_path):
    version = add_faulty(tmp_path, "broken", TENSORS)
    (version / "broken").touch()
    line = (version / "model.py").read_text().partition("raise ZeroDivisionError")[0].count("\n") + 1
    cause = f"ZeroDivisionError: the weights are upside down ({version}/model.py, line {line})"
    assert failed_start(tmp_path, QUICK).splitlines() == [
        f" 'broken' failed to load: {cause}",
        "(--exit-on-error=false serves the other models)",
    ]


def test_a_first_fetch_with_no_index_says_what_to_do(tmp_path):
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    where = {
        "AMDINFER_CACHE_DIR": tmp_path / "cache",
        "AMDINFER_TRITON": "embedded",
        "PIP_CONFIG_FILE": os.devnull,
    }
    message = failed_start(tmp_path, env=offline | where)
    assert "could not fetch nvidia-pytriton==0.7.0" in message
    assert "AMDINFER_TRITON" in message
    assert [entry.suffix for entry in (tmp_path / "cache").iterdir()] == [".lock"]


def test_a_triton_with_no_supervisor_gets_its_own_load_and_unload(tmp_path):
    triton, port = find_triton("embedded"), free_port()
    shutil.copytree(CHECKOUT / "model_repository/echo", tmp_path / "models/echo")
    (tmp_path / "models/broken/1").mkdir(parents=True)
    (tmp_path / "models/broken/config.pbtxt").write_text('backend: "absent"')
    command = [str(triton.binary), f"--model-repository={tmp_path}/models", "--model-control-mode=explicit"]
    command += [f"--backend-directory={build_backend_folder(triton, tmp_path)}", "--allow-grpc=false"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-metrics=false"]
    with subprocess.Popen(command, env=os.environ | python_environment(), cwd=tmp_path) as server:
        try:
            with HttpClient(f"127.0.0.1:{port}") as client:
                wait_until(client.serverLive)
                assert (client.workerLoad("echo"), client.modelList()) == ("echo", ["echo"])
                with pytest.raises(BadStatus, match="no amdinfer supervisor"):
                    client.workerLoad("echo", {"batch_size": 2})
                with pytest.raises(FileNotFoundError, match="not in Triton's repository"):
                    client.modelLoad("absent")
                for attempt in (client.modelLoad, partial(waitUntilModelReady, client)):
                    with pytest.raises(BadStatus, match="backend 'absent'"):
                        attempt("broken")
                assert not client.hasHardware("cpu", 1)
                client.modelUnload("echo")
                assert client.modelList() == []
        finally:
            server.terminate()


def test_tritons_flags_are_read_as_triton_reads_them():
    options = parse_triton_flags(
        ["--model-store", "a b", "--model-repository=c", "--allow-grpc=OFF", "--id", "x"]
    )
    assert (options.repositories, options.grpc, options.triton_flags) == (["a b", "c"], None, ["--id", "x"])
    assert (options.http.host, options.metrics.host, options.startup_models) == (
        "127.0.0.1",
        "127.0.0.1",
        ["*"],
    )
    assert parse_triton_flags(["--model-store=a", "--model-control-mode=explicit"]).startup_models == []
    with pytest.raises(InvalidRequest, match="cannot be locked"):
        parse_triton_flags(["--model-store=a", "--allow-sagemaker=true"])


def test_install_backends_replaces_only_our_own(tmp_path, capsys):
    directory = tmp_path / "back ends"
    (directory / "onnxruntime").mkdir(parents=True)
    (directory / "onnxruntime/libtriton_onnxruntime.so").touch()
    assert cli.main(["install-backends", str(directory)]) == 0
    (directory / "amdinfer_echo/stale.py").touch()
    assert cli.main(["install-backends", str(directory)]) == 0
    assert sorted(entry.name for entry in (directory / "amdinfer_echo").iterdir()) == [
        ".amdinfer-backend",
        "model.py",
    ]
    assert [entry.name for entry in (directory / "onnxruntime").iterdir()] == ["libtriton_onnxruntime.so"]
    assert cli.main(["install-backends", str(directory / "amdinfer_echo/model.py")]) == 2
    assert "is not a folder" in capsys.readouterr().err


def test_amdinfer_server_takes_the_original_flags(tmp_path):
    add_faulty(tmp_path, "model", TENSORS)
    http, grpc = free_port(), free_port()
    flags = ["--model-repository", tmp_path, "--http-port", str(http), f"--grpc-port={grpc}"]
    flags += ["--enable-repository-watcher", "--use-polling-watcher", QUICK]
    with subprocess.Popen(
        [sys.executable, "-m", amdinfer_server_command.__name__, *flags], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert f"HTTP server starting at port {http}\n" in server.stdout
            with GrpcClient(f"127.0.0.1:{grpc}") as client:
                wait_until(lambda: client.modelList() == ["model"])
        finally:
            server.terminate()
    assert server.returncode == 0
