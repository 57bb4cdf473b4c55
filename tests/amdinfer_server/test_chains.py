"""amdinfer 0.4's chains, config.toml and versions, on a real server."""

import shutil

import numpy as np
import onnx
import pytest

from amdinfer_client import BadStatus, HttpClient, ModelNotFoundError, RequestRejectedError
from amdinfer_client.admin import Admin
from tests.support.callers import outcome_of
from tests.support.faulty import is_gone, kill, workspace_of
from tests.support.observe import metric
from tests.support.onnx_models import write_onnx
from tests.support.triton import RunningServer, wait_until
from tests.support.versioned import amount_of, write_adder

X = {"x": np.array([[1, -2]], np.float32)}
PIPELINE = """
[[models]]
name = "pipeline"
platform = "onnx_onnxv1"
id = "first.onnx"
outputs = [{name = "y", datatype = "FP32", shape = [2], id = "between"}]

[[models]]
name = "finish"
platform = "onnx_onnxv1"
id = "dernière étape.onnx"
inputs = [{name = "x", datatype = "FP32", shape = [2], id = "between"}]
"""


def write_step(folder, operator, file, width=2):
    write_onnx(folder, f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = {operator}(x) }}", file)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("chains")
    write_step(root / "pipeline/1", "Neg", "first.onnx")
    write_step(root / "pipeline/1", "Relu", "dernière étape.onnx")
    (root / "pipeline/config.toml").write_text(PIPELINE, "utf-8-sig", newline="\r\n")
    return root


@pytest.fixture(scope="module")
def server(repository):
    with RunningServer(repository, "--fallback-provider=cpu", "--gateway=true") as running:
        yield running


@pytest.fixture(scope="module")
def as_started(server):
    with HttpClient(server.http, timeout=60) as client:
        yield client


@pytest.fixture
def client(server, as_started):
    for name in as_started.modelList():
        as_started.modelUnload(name)
    with HttpClient(f"unix:{workspace_of(server.triton_pid)}/http") as direct:  # The gateway hides parts.
        assert list(Admin(direct).protocol.loaded_versions(None)) == ["_amdinfer_control"]
    return as_started


def answer(client, model, version=""):
    return client.infer(model, X, version=version)["y"].tolist()


def test_a_configs_chain_is_served_from_the_start_and_replaced_whole_or_not_at_all(as_started, repository):
    client = as_started
    assert sorted(client.modelList()) == ["finish", "pipeline"]
    assert (answer(client, "pipeline"), answer(client, "finish")) == ([[0, 2]], [[1, 0]])

    write_step(repository / "pipeline/1", "Abs", "dernière étape.onnx")
    (repository / "pipeline/1/first.onnx").write_text("not a model")
    with pytest.raises(BadStatus, match="'pipeline' failed to load") as failure:
        client.modelLoad("pipeline")
    assert "_amdinfer_" not in str(failure.value)
    assert answer(client, "pipeline") == [[0, 2]]

    write_step(repository / "pipeline/1", "Neg", "first.onnx")
    client.modelLoad("pipeline")
    assert answer(client, "pipeline") == [[1, 2]]
    client.modelUnload("pipeline")
    assert client.modelList() == ["finish"], "each step is unloaded by its own name"


def test_a_model_file_has_any_name_and_versions_are_loaded_one_at_a_time(client, repository):
    write_step(repository / "net/1", "Neg", "anything.onnx")
    write_step(repository / "net/2", "Abs", "other.onnx")
    (repository / "net/any.toml").write_text('name = "net"\nplatform = "onnx_onnxv1"\nbatch = 4')
    client.modelLoad("net", version="2")
    assert (client.modelList(), client.modelReady("net", "2"), client.modelReady("net")) == (["net_2"], 1, 0)
    client.modelLoad("net")
    assert [answer(client, "net", version) for version in ("", "1", "2")] == [[[-1, 2]], [[-1, 2]], [[1, 2]]]
    assert Admin(client).control.statuses()["net"]["warnings"] == [
        "nothing reads the key 'batch' of its config"
    ]
    client.modelUnload("net", "2")
    assert client.modelList() == ["net"]

    shutil.rmtree(repository / "net/1")
    write_step(repository / "net/1", "Relu", "saved_model.onnx")
    (repository / "net/any.toml").unlink()
    (repository / "net/config.pbtxt").write_text(
        'platform: "onnx_onnxv1" parameters { key: "batch" value { int64_param: 3 } }'
    )
    client.modelLoad("net")
    assert (client.modelList(), answer(client, "net")) == (["net"], [[1, 0]]), "an edit keeps the endpoint"


def test_next_chains_stock_models_under_the_names_of_0_4(server, client):
    last = client.workerLoad("cplusplus", {"model": "echo"})
    first = client.workerLoad("cplusplus", {"model": "echo", "next": last})
    assert (last, first) == ("cplusplus", "cplusplus-0")
    assert client.workerLoad("cplusplus", {"model": "echo", "next": last}) == first
    three = {"input": np.array([3], np.uint32)}
    assert [client.infer(name, three)["output"].item() for name in (last, first)] == [4, 5]
    wait_until(lambda: metric(server, "amdinfer_requests_total", model=f"_amdinfer_model_of_{first}"))

    with pytest.raises(
        RequestRejectedError, match=r"'cplusplus-1' gives 'output0'.* 'cplusplus' takes 'input'"
    ):
        client.workerLoad("cplusplus", {"model": "echo_multi", "next": last})
    with pytest.raises(ModelNotFoundError, match="'next' names 'absent', which is not loaded"):
        client.workerLoad("echo", {"next": "absent"})
    client.workerUnload(last)
    assert client.modelList() == [], "a chain cannot outlive its end"


def test_an_error_names_its_step_and_a_step_that_dies_comes_back(server, client, repository):
    following = {}
    for name, amount, refuses in [("c", 100, 1013), ("b", 10, 1002), ("a", 1, 1000)]:
        write_adder(repository, name, 1, amount)
        client.modelLoad(name, {"refuses": refuses, **following})
        following = {"next": name}
    assert [amount_of(client, name) for name in "abc"] == [111, 110, 100]
    for start, step in [(1000, "a"), (1001, "b"), (1002, "_amdinfer_step_c_after_b")]:
        with pytest.raises(RequestRejectedError, match=f"'{step}', not that one"):
            client.infer("a", {"x": np.array([start])})

    (worker,) = server.worker_pids("_amdinfer_model_of_b")
    write_adder(repository, "b", 1, 20)
    kill(worker)
    wait_until(lambda: is_gone(worker) and server.worker_pids("_amdinfer_model_of_b"))
    assert wait_until(lambda: type(amount := outcome_of(amount_of, client, "a")) is int and amount) == 111


def test_a_worker_comes_back_with_the_file_that_its_load_named(server, client, repository):
    def save(weight):
        text = "(float[n, 2] x) => (float[n, 2] y) <float[1] w = {0}> { y = Mul(x, w) }"
        model = onnx.load(write_onnx(repository / "loose", text))
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([weight]), "w"))
        (repository / "loose/weights").unlink(missing_ok=True)
        onnx.save(model, file, save_as_external_data=True, location="weights", size_threshold=0)

    file = repository / "loose/model.onnx"
    save(2)
    endpoint = client.workerLoad("migraphx", {"model": str(file)})
    (worker,) = server.worker_pids(endpoint)
    save(3)
    kill(worker)
    wait_until(lambda: is_gone(worker) and server.worker_pids(endpoint))
    assert wait_until(lambda: type(y := outcome_of(answer, client, endpoint)) is list and y) == [[2, -4]]
