"""Every kind of ordinary Python model, called by unchanged tritonclient."""

import queue
import shutil
import sys

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from amdinfer_client import GrpcClient, HttpClient
from amdinfer_client._control.operations import Deadline
from amdinfer_server.triton.installation import find_triton
from tests.support.environments import make_environment
from tests.support.observe import metric
from tests.support.ordinary_models import EVERY_TYPE, add_ordinary, check_mirror, infer
from tests.support.plain_models import tensors
from tests.support.triton import CHECKOUT, RunningServer

X = np.float32([1.5, -2, 7])
X_TO_Y = tensors("input", ("x", "FP32", [-1])) + tensors("output", ("y", "FP32", [-1]))
OTHER_NUMPY = "2" if np.__version__.startswith("1") else "1"
PIPELINE = """
platform: "ensemble"
input { name: "words" data_type: TYPE_STRING dims: 1 }
output { name: "next" data_type: TYPE_UINT32 dims: 1 }
ensemble_scheduling {
  step { model_name: "parser" model_version: -1
         input_map { key: "words" value: "words" } output_map { key: "y" value: "number" } }
  step { model_name: "echo" model_version: -1
         input_map { key: "input" value: "number" } output_map { key: "output" value: "next" } }
}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, environment = tmp_path_factory.mktemp("ordinary"), tmp_path_factory.mktemp("environment")
    make_environment(environment, "{}.{}".format(*sys.version_info), f"numpy=={OTHER_NUMPY}.*")
    sums = tensors("input", ("a", "FP32", [3]), ("b", "FP32", [3]))
    sums += tensors("output", ("sum", "FP32", [3]), ("difference", "FP32", [3]))
    elsewhere = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{environment}" }} }}'
    for name, kind, config in [
        ("mirror", "Mirror", EVERY_TYPE),
        ("sums", "SumAndDifference", sums),
        ("self_described", "SelfDescribed", ""),
        ("caller", "Caller", X_TO_Y + tensors("input", ("model", "STRING", [1]))),
        ("async_caller", "AsyncCaller", X_TO_Y),
        ("parts", "Parts", X_TO_Y + "model_transaction_policy { decoupled: true }"),
        ("gatherer", "Gatherer", X_TO_Y),
        ("async_gatherer", "AsyncGatherer", X_TO_Y),
        ("counter", "Counter", X_TO_Y),
        (
            "parser",
            "Parser",
            tensors("input", ("words", "STRING", [1])) + tensors("output", ("y", "UINT32", [1])),
        ),
        ("elsewhere", "Version", X_TO_Y + tensors("output", ("numpy", "STRING", [1])) + elsewhere),
    ]:
        add_ordinary(root, name, kind, config)
    shutil.copytree(CHECKOUT / "model_repository/echo", root / "echo")
    (root / "pipeline/1").mkdir(parents=True)
    (root / "pipeline/config.pbtxt").write_text(PIPELINE)
    with RunningServer(root, env={"PYTHONDONTWRITEBYTECODE": ""}) as running:
        running.repository = root
        yield running


@pytest.fixture(params=["http", "grpc"])
def plain(request, server):
    module = getattr(tritonclient, request.param)
    with module.InferenceServerClient(getattr(server, request.param)) as client:
        yield module, client


def test_every_type_is_exact(plain):
    check_mirror(*plain)


def test_sum_and_difference(plain):
    result = infer(*plain, "sums", a=X, b=np.float32([1, 2, 3]))
    assert result.as_numpy("sum").tolist() == [2.5, 0, 10]
    assert result.as_numpy("difference").tolist() == [0.5, -4, 4]


def test_a_model_completes_its_own_config(plain):
    rows = np.stack([X, -X])
    assert infer(*plain, "self_described", a=rows, b=rows).as_numpy("sum").tolist() == (rows * 2).tolist()


def test_a_model_calls_another(plain):
    assert infer(*plain, "caller", x=X, model=np.array(["sums"], object)).as_numpy("y").tolist() == [
        3,
        -4,
        14,
    ]
    with pytest.raises(InferenceServerException, match="absent"):
        infer(*plain, "caller", x=X, model=np.array(["absent"], object))


@pytest.mark.parametrize(("model", "factor"), [("async_caller", 5), ("gatherer", 1), ("async_gatherer", 1)])
def test_calls_between_models_may_be_asynchronous_or_decoupled(plain, model, factor):
    assert infer(*plain, model, x=X).as_numpy("y").tolist() == (X * factor).tolist()


def test_a_decoupled_model_streams(server):
    answers = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y").item()))
        client.async_stream_infer(
            "parts", [tritonclient.grpc.InferInput("x", [3], "FP32").set_data_from_numpy(X)]
        )
        assert [answers.get(timeout=30) for _ in X] == X.tolist()


def test_a_models_own_metric_is_published(server, plain):
    before = metric(server, "elements_total", model="counter")
    infer(*plain, "counter", x=X)
    assert metric(server, "elements_total", model="counter") == before + 3


def test_an_ensemble_preprocesses_for_one_of_our_workers(plain):
    assert infer(*plain, "pipeline", words=np.array(["41"], object)).as_numpy("next").tolist() == [42]


def test_a_models_own_environment_may_hold_the_other_numpy(plain):
    result = infer(*plain, "elsewhere", x=X)
    assert result.as_numpy("y").tolist() == [3, -4, 14]
    assert result.as_numpy("numpy").item().decode().startswith(f"{OTHER_NUMPY}.")


def test_tools_meet_triton_and_amdinfers_api_meets_amdinfer(server, plain):
    about = plain[1].get_server_metadata()
    assert (about["name"] if isinstance(about, dict) else about.name) == "triton"
    with HttpClient(server.http) if plain[0] is tritonclient.http else GrpcClient(server.grpc) as client:
        assert (client.serverMetadata().name, client.serverMetadata().version) == ("amdinfer", "0.3.0")
        assert client._control._has_our_lock(Deadline(None)), "the sign of a supervisor whose model is away"


def test_a_workers_pool_has_the_name_that_triton_guards(server):
    pools = [psutil.Process(pid).cmdline()[2] for pid in server.worker_pids("echo")]
    assert pools and all(pool.startswith("triton_python_backend_shm_region_") for pool in pools)
    if (find_triton().release or (0,)) >= (2, 70):
        with (
            tritonclient.http.InferenceServerClient(server.http) as client,
            pytest.raises(InferenceServerException, match="reserved prefix"),
        ):
            client.register_system_shared_memory("mine", pools[0], 64)


def test_no_bytecode_is_left_in_the_repository(server):
    assert not list(server.repository.rglob("__pycache__"))
