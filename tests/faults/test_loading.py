"""Models that are refused at load, unloaded, or loaded again under a client that knows the old one."""

import itertools

import numpy as np
import pytest

from amdinfer_client import GrpcClient, HttpClient, InferenceStage, _errors
from tests.support.callers import X, assert_serves, is_right, outcome_of
from tests.support.exactness import TRANSPORTS
from tests.support.faulty import is_gone
from tests.support.observe import metric
from tests.support.probe_models import add_worker
from tests.support.triton import RunningServer, wait_until

SOURCE = """
import numpy as np
from amdinfer_worker import BadInput, Tensor, Worker, triton_model

class Filler(Worker):
    inputs = (Tensor({name!r}, {dtype!r}, [-1]),)
    outputs = (Tensor("y", "float32", [{length}]),)

    def run(self, inputs, out):
        if "refuse" in inputs.parameters:
            with open(inputs.parameters["refuse"], "a") as log:
                log.write("!")
            raise BadInput("not today, and no shared memory region will help")
        out["y"][:] = {length}
        return out

TritonPythonModel = triton_model(Filler)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("loading")


@pytest.fixture(scope="module")
def server(repository):
    with RunningServer(repository, "--model-control-mode=explicit") as running:
        yield running


@pytest.fixture(scope="module")
def operator(server):
    with HttpClient(server.http) as client:
        yield client


def write_filler(repository, model, name="x", dtype="float32", length=10_000, config=""):
    (repository / model / "1").mkdir(parents=True, exist_ok=True)
    (repository / model / "1/model.py").write_text(SOURCE.format(name=name, dtype=dtype, length=length))
    (repository / model / "config.pbtxt").write_text(f'backend: "python"\n{config}')


def unload(server, operator, model):
    workers = server.worker_pids(model)
    operator.modelUnload(model)
    wait_until(lambda: all(map(is_gone, workers)))


def clients_that_know(server, model):
    kinds = itertools.product([(HttpClient, server.http), (GrpcClient, server.grpc)], TRANSPORTS)
    clients = [kind(address, transport=transport, timeout=60) for (kind, address), transport in kinds]
    for client in clients:
        client.infer(model, {"x": X})
    return clients


def test_an_unload_ends_lanes_and_stages_with_its_name(server, operator, repository):
    add_worker(repository, "leaving", "Probe")
    operator.modelLoad("leaving")
    clients = clients_that_know(server, "leaving")
    results = InferenceStage(server.http, "leaving", errors="yield").map(itertools.repeat({"x": X}))
    assert next(results).transport == "lane"
    workers = server.worker_pids("leaving")
    operator.modelUnload("leaving")
    ending = next(outcome for outcome in results if not is_right(outcome))
    wait_until(lambda: all(map(is_gone, workers)))
    for error in (ending, *(outcome_of(client.infer, "leaving", {"x": X}) for client in clients)):
        assert isinstance(error, _errors.ModelNotFoundError), error
        assert "'leaving'" in str(error)
    operator.modelLoad("leaving")
    assert is_right(next(itertools.islice(results, 8, None)))
    assert all(is_right(client.infer("leaving", {"x": X})) for client in clients)
    results.close()


def test_clients_follow_a_model_through_changes(server, operator, repository, tmp_path):
    def reload(**changes):
        unload(server, operator, "changing")
        write_filler(repository, "changing", **changes)
        operator.modelLoad("changing")

    write_filler(repository, "changing")
    operator.modelLoad("changing")
    clients = clients_that_know(server, "changing")

    reload(config='parameters {key: "colour" value {string_value: "red"}}')
    for count, client in enumerate(clients, 1):
        with pytest.raises(_errors.RequestRejectedError, match="not today"):
            client.infer("changing", {"x": X}, parameters={"refuse": str(tmp_path / "runs")})
        assert len((tmp_path / "runs").read_text()) == count, "a request that the worker refused ran again"

    reload(length=20_000)
    for client in clients:
        outcome = outcome_of(client.infer, "changing", {"x": X})
        if client._transport == "triton-shm":  # The work was done before Triton found the old room too small.
            assert "has changed" in str(outcome)
            outcome = client.infer("changing", {"x": X})
        assert np.array_equal(outcome["y"], np.full(20_000, 20_000))

    stage = InferenceStage(clients[-1], "changing", errors="yield")
    assert [len(result["y"]) for result in stage.map([{"x": X}])] == [20_000]
    reload(name="z", dtype="int64", length=3)
    assert [list(result["y"]) for result in stage.map([{"z": np.arange(3)}] * 2)] == [[3, 3, 3]] * 2
    for index, client in enumerate(clients):
        if index % 3:
            with pytest.raises(_errors.RequestRejectedError, match="expected 'z' int64"):
                client.infer("changing", {"x": X})
        assert list(client.infer("changing", {"z": np.arange(3)})["y"]) == [3, 3, 3]


def test_lanes_outlive_the_removal_of_one_instance_and_so_does_triton(server, operator, repository):
    add_worker(repository, "pair", "Probe")
    for _ in range(2):
        operator.modelLoad("pair", {"colour": "red", "share": False})
    triton, workers = server.triton_pid, server.worker_pids("pair")
    results = InferenceStage(server.http, "pair", parameters={"pid": True}).map(itertools.repeat({"x": X}))
    seen = set()
    wait_until(lambda: seen.add(next(results)["extra"].item()) or seen == set(workers))
    assert len(workers) == 2
    wait_until(lambda: all(metric(server, "amdinfer_requests_total", pid=pid) for pid in workers))
    operator.modelUnload("pair")
    wait_until(lambda: is_right(next(results)) and any(map(is_gone, workers)))
    counted = metric(server, "amdinfer_requests_total", model="pair")
    assert all(map(is_right, itertools.islice(results, 50)))
    results.close()
    wait_until(lambda: metric(server, "amdinfer_requests_total", model="pair") > counted)
    assert_serves(server, "pair")
    unload(server, operator, "pair")
    assert server.triton_pid == triton


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        ("differs", 'input [{name: "x" data_type: TYPE_INT8 dims: [-1]}]', "the model has 'x' float32"),
    ],
)
def test_a_config_that_cannot_work_is_refused_at_load(operator, repository, model, config, message):
    write_filler(repository, model, config=config)
    with pytest.raises(_errors.BadStatus, match=message):
        operator.modelLoad(model)
    assert not operator.modelReady(model)


def test_a_worker_takes_bytes(operator, repository):
    write_filler(repository, "strings", dtype="object", length=1)
    operator.modelLoad("strings")
    assert operator.infer("strings", {"x": ["a", "bc"]})["y"] == 1
