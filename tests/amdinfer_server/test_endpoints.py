"""Loading and unloading, through the control model of a real server."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amdinfer_client import (
    BadStatus,
    GrpcClient,
    HttpClient,
    ModelNotFoundError,
    RequestRejectedError,
    waitUntilModelReady,
)
from amdinfer_client._control.operations import CONTROL_MODEL
from tests.support.faulty import add_faulty, call, workspace_of
from tests.support.onnx_models import write_onnx
from tests.support.triton import CHECKOUT, RunningServer, wait_until

LIMIT = 4
NEGATION = "(float[batch, 2] x) => (float[batch, 2] y) { y = Neg(x) }"
DIALECT = """\ufeff# As amdinfer's own sample has it, with tensors that the model does not have.\r
name: "unused"\r
platform: "ONNX_onnxv1"\r
inputs [ { name: "input" datatype: "FP32" shape: [224,224,3] } ]\r
outputs [ { name: "output" datatype: "FP32" shape: [1000] } ]\r
parameters { key: "batch" value { int64_param: 3 } }\r
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("endpoints") / "dépôt de modèles"
    add_faulty(root, "faulty")
    shutil.copytree(CHECKOUT / "model_repository/echomulti", root / "echomulti")
    write_onnx(root / "Negate/Negate/1", NEGATION, "saved_model.onnx")
    (root / "Negate/Negate/config.pbtxt").write_text(DIALECT, "utf-8", newline="")
    (root / "twice/1").mkdir(parents=True)
    (root / "twice/config.pbtxt").write_text("""platform: "ensemble"
        input { name: "a" data_type: TYPE_FP64 dims: 1 } output { name: "b" data_type: TYPE_INT64 dims: 1 }
        ensemble_scheduling { step { model_name: "faulty" model_version: -1
            input_map { key: "seconds" value: "a" } output_map { key: "pid" value: "b" } } }""")
    return root


@pytest.fixture(scope="module")
def server(repository):
    flags = ("--model-control-mode=explicit", "--fallback-provider=cpu", f"--endpoint-limit={LIMIT}")
    with RunningServer(repository, *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with HttpClient(server.http, timeout=60) as client:
        yield client
        while loaded := client.modelList():
            client.modelUnload(loaded[0])


def echo(client, endpoint):
    return client.infer(endpoint, {"input": np.array([3], np.uint32)})["output"].item()


def test_many_clients_share_equal_loads_and_number_the_others(server, client):
    assert client.modelList() == []
    wishes = [{"flavour": number % 3} for number in range(12)]

    def load(number):
        with GrpcClient(server.grpc) if number % 2 else HttpClient(server.http) as own:
            return own.workerLoad("Echo", wishes[number])

    with ThreadPoolExecutor(len(wishes)) as pool:
        endpoints = list(pool.map(load, range(len(wishes))))
    assert endpoints == endpoints[:3] * 4
    assert sorted(endpoints[:3]) == sorted(client.modelList()) == ["echo", "echo-0", "echo-1"]
    assert [(echo(client, name), len(server.worker_pids(name))) for name in endpoints[:3]] == [(4, 1)] * 3

    client.workerUnload("ECHO")
    client.workerUnload("echo-1")
    assert client.modelList() == ["echo-0"], "shared loads are not counted"
    assert client.workerLoad("echo") == "echo-2", "no name is used again while the worker has an endpoint"
    client.workerUnload("echo-0")
    client.workerUnload("echo-2")
    client.workerUnload("echo-2")
    assert client.workerLoad("echo", {"flavour": 1}) == "echo"
    assert echo(client, "echo") == 4


def test_unshared_loads_add_instances_up_to_the_limit_and_each_unload_removes_one(server, client):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: client.workerLoad("echo", {"share": False}), range(2))) == ["echo"] * 2
        wait_until(lambda: len(server.worker_pids("echo")) == 2)
        list(pool.map(lambda n: client.workerLoad("invertimage", {"n": n}), range(LIMIT - 2)))
    for parameters in ({"share": False}, {"other": 1}):
        with pytest.raises(RequestRejectedError, match=f"limit of {LIMIT} .*--endpoint-limit"):
            client.workerLoad("echo", parameters)
    assert client.workerLoad("echo") == "echo"
    client.workerUnload("echo")
    wait_until(lambda: len(server.worker_pids("echo")) == 1)
    assert echo(client, "echo") == 4
    client.workerUnload("echo")
    assert not client.modelReady("echo")


def test_a_slow_load_blocks_no_other_call(server, client, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.modelLoad, "faulty", {"gate": str(tmp_path / "gate")})
        try:
            wait_until(lambda: server.worker_pids("faulty"))
            client.modelLoad("echomulti")
            assert client.workerLoad("echomulti") == "echomulti", "the repository's copy is the same worker"
            assert client.modelList() == ["echomulti"]
            assert client.serverReady()
            client.modelUnload("echomulti")
            with pytest.raises(TimeoutError):
                client.modelLoad("faulty", {"gate": str(tmp_path / "gate")}, timeout=0.2)
            assert not slow.done()
        finally:
            (tmp_path / "gate").touch()
        slow.result()
    first = call(client, "faulty")
    client.modelLoad("faulty", {"gate": str(tmp_path / "gate")})
    assert call(client, "faulty") == first, "an equal load does nothing"


def test_a_folders_model_follows_its_instances_and_its_files_even_back_in_time(server, client, repository):
    write_onnx(repository / "bare/1", NEGATION)
    client.modelLoad("bare")
    usual = set(server.worker_pids("bare"))
    client.modelLoad("bare", {"share": False})
    wait_until(lambda: len(server.worker_pids("bare")) == len(usual) + 1)
    client.modelUnload("bare")
    wait_until(lambda: len(server.worker_pids("bare")) == len(usual))

    file = write_onnx(repository / "bare/1", NEGATION.replace("Neg", "Abs"))
    os.utime(file, (0, 0))
    client.modelLoad("bare")
    assert client.infer("bare", {"x": np.array([[1, -2]], np.float32)})["y"].tolist() == [[1, 2]]


def test_an_amdinfer_repository_loads_as_it_is(client, repository):
    def state():
        return {
            path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in folder.rglob("*")
        }

    folder = repository / "Negate"
    before = state()
    client.modelLoad("Negate")
    assert client.modelList() == ["negate"]
    assert client.infer("negate", {"x": np.array([[1, -2]], np.float32)})["y"].tolist() == [[-1, 2]]
    assert client._protocol.model_config("negate", "", None)["max_batch_size"] == 3
    assert state() == before


def test_an_ensemble_brings_its_steps(server, client):
    client.modelLoad("twice")
    assert sorted(client.modelList()) == ["faulty", "twice"]
    assert client.infer("twice", {"a": np.zeros(1)})["b"].item() in server.worker_pids("faulty")


def test_a_load_that_fails_in_the_worker_says_why(client, repository):
    with ThreadPoolExecutor(2) as pool:
        raises = pool.submit(client.modelLoad, "faulty", {"fault": "raise"})
        lacks_file = pool.submit(client.workerLoad, "migraphx", {"model": str(repository / "absent.onnx")})
    with pytest.raises(BadStatus, match=r"'faulty' failed to load: .*upside down"):
        raises.result()
    with pytest.raises(ModelNotFoundError, match=r"absent\.onnx' was not found"):
        lacks_file.result()
    with pytest.raises(BadStatus, match="upside down"):
        waitUntilModelReady(client, "faulty")
    assert client.modelList() == []


def test_the_server_is_as_it_was_after_a_thousand_failed_loads(server, client, repository):
    (repository / "no_backend/1").mkdir(parents=True)
    (repository / "no_backend/config.pbtxt").write_text('backend: "absent"')
    (repository / "cut_short/1").mkdir(parents=True)
    (repository / "cut_short/config.pbtxt").write_text('platform: "onnx_onnxv1" inputs [ {')
    failures = [
        (client.workerLoad, "invert_image", "there is no worker 'invert_image'; the workers are .*echo"),
        (client.workerLoad, "aks", "AKS graphs"),
        (client.modelLoad, "absent", "there is no model 'absent'"),
        (client.modelLoad, "cut_short", r"cut_short/config\.pbtxt: "),
        (client.modelLoad, "no_backend", "needs the backend 'absent', which is not installed"),
    ]
    processes = [psutil.Process(server.pid), psutil.Process(server.triton_pid)]

    def fail(times):
        for number in range(times):
            load, name, cause = failures[number % len(failures)]
            with pytest.raises(BadStatus, match=cause):
                load(name)
        return [(process.num_fds(), process.memory_info().rss) for process in processes]

    for (files, memory), (files_after, memory_after) in zip(fail(50), fail(950), strict=True):
        assert files_after < files + 10
        assert memory_after < memory + (16 << 20)
    assert client.serverReady()
    assert [entry.name for entry in (workspace_of(server.triton_pid) / "endpoints").iterdir()] == [
        CONTROL_MODEL
    ]
    assert echo(client, client.workerLoad("echo")) == 4


@pytest.mark.parametrize(
    ("name", "parameters", "cause"),
    [
        ("../faulty", {}, "cannot be the name"),
        ("a b", {}, "cannot be the name"),
        ("$(true)", {}, "cannot be the name"),
        ("faulty\n", {}, "cannot be the name"),
        ("", {}, "cannot be the name"),
        ("x" * 129, {}, "up to 128"),
        (CONTROL_MODEL, {}, "server's own"),
        ("faulty", {"EXECUTION_ENV_PATH": "/"}, "Triton's own"),
        ("faulty", {"a": "x" * 5000}, "at most 4096"),
        ("faulty", {f"p{n}": n for n in range(65)}, "at most 64"),
        ("faulty", {"share": "perhaps"}, "true or false"),
    ],
)
def test_names_and_parameters_come_from_an_allow_list(client, name, parameters, cause):
    with pytest.raises(RequestRejectedError, match=cause):
        client.modelLoad(name, parameters)


def test_the_control_model_cannot_be_unloaded(client):
    with pytest.raises(RequestRejectedError, match="part of the server"):
        client.modelUnload(CONTROL_MODEL.upper())


def test_any_message_gets_an_answer_and_none_reaches_the_owners_operations(client):
    values = st.recursive(st.none() | st.integers() | st.text(max_size=5), st.lists, max_leaves=3)
    arguments = values | st.dictionaries(
        st.sampled_from(["name", "path", "parameters"]), values | st.just({})
    )
    operations = values | st.sampled_from(
        ["grant", "listen", "set_repository", "worker_load", "has_hardware"]
    )
    fields = {"operation": operations, "arguments": arguments, "ticket": values}

    @given(
        st.binary(max_size=20)
        | st.fixed_dictionaries(fields).map(lambda request: json.dumps(request).encode())
    )
    def check(message):
        reply = client.infer(CONTROL_MODEL, {"request_text": np.frombuffer(message, np.uint8)})["reply_text"]
        assert json.loads(reply.tobytes()).get("error", {}).get("kind", "invalid") in ("invalid", "not_found")
        assert b'"result"' not in reply.tobytes()

    check()


def test_hardware_and_extensions_are_what_can_run(client):
    assert client.hasHardware("CPU", 1)
    assert not client.hasHardware("cpu", 100_000)
    assert not client.hasHardware("DPUCADF8H", 0)
    extensions = client.serverMetadata().extensions
    assert {"migraphx", "vitis"} <= extensions, "this server has a fallback provider"
    assert "aks" not in extensions
