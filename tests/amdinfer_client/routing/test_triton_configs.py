"""Our models look like any other Triton model, and what their configs ask of Triton holds."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

import amdinfer_client as amd
import shm
from tests.support.bare_triton import bare_triton
from tests.support.observe import metric
from tests.support.probe_models import add_foreign, add_worker, foreign_tensors
from tests.support.triton import CHECKOUT, RunningServer, wait_until

SHARING = ["reference", "lane"]
SAVED_FROM_0_1 = """
input [{name: "x" data_type: TYPE_FP32 dims: [-1] optional: true},
       {name: "__amdinfer_descriptor" data_type: TYPE_UINT8 dims: [-1]
        optional: true allow_ragged_batch: true}]
output [{name: "y" data_type: TYPE_FP32 dims: [-1]},
        {name: "__amdinfer_reply" data_type: TYPE_UINT8 dims: [-1]}]
"""
SCHEDULED = {
    "priority_levels": "dynamic_batching {priority_levels: 2 default_priority_level: 1}",
    "queue policy": "dynamic_batching {default_queue_policy {max_queue_size: 100}}",
    "rate_limiter": "instance_group [{kind: KIND_CPU rate_limiter {priority: 1}}]",
}


def shared(*shape, value=1):
    array = shm.empty(shape, np.float32)
    array[...] = value
    return array


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    add_worker(folder, "cached", "Probe", "response_cache {enable: true}")
    add_worker(folder, "cached_rows", "Rows", "response_cache {enable: true}")
    add_worker(folder, "saved", "AddOne", SAVED_FROM_0_1)
    add_worker(
        folder, "image", "Rows", 'max_batch_size: 8 input {name: "x" data_type: TYPE_FP32 dims: 100000}'
    )
    add_worker(folder, "frame", "AddOne", foreign_tensors(1_000_000))
    square = 'output {name: "y" data_type: TYPE_FP32 dims: [-1, 1] reshape {shape: [-1]}}'
    add_worker(folder, "reshaped", "AddOne", square)
    flat = "data_type: TYPE_FP32 dims: [4] reshape {shape: [2, 2]}"
    add_worker(
        folder,
        "square",
        "Square",
        f'max_batch_size: 4 input {{name: "x" {flat}}} output {{name: "y" {flat}}}',
    )
    add_worker(folder, "swapped", "AddOne", foreign_tensors(3))
    for feature, config in SCHEDULED.items():
        add_worker(folder, feature.replace(" ", "_"), "Rows", f"max_batch_size: 8 {config}")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with RunningServer(repository, "--cache-config=local,size=4194304") as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    with amd.HttpClient(server.http) if request.param == "http" else amd.GrpcClient(server.grpc) as made:
        yield made


def test_a_client_that_trusts_the_metadata_can_call_a_model(probes):
    with tritonclient.http.InferenceServerClient(probes.http) as plain:
        metadata, config = plain.get_model_metadata("rows"), plain.get_model_config("rows")
        assert [tensor["name"] for tensor in metadata["inputs"] + metadata["outputs"]] == ["x", "y", "batch"]
        assert [(tensor["name"], tensor["optional"]) for tensor in config["input"]] == [("x", False)]
        assert all(tensor["optional"] for tensor in plain.get_model_config("identity")["input"])
        inputs = []
        for tensor in metadata["inputs"]:
            data = np.ones(np.abs(tensor["shape"]), triton_to_np_dtype(tensor["datatype"]))
            given = tritonclient.http.InferInput(tensor["name"], data.shape, tensor["datatype"])
            inputs.append(given.set_data_from_numpy(data))
        outputs = [tritonclient.http.InferRequestedOutput(tensor["name"]) for tensor in metadata["outputs"]]
        assert plain.infer("rows", inputs, outputs=outputs).as_numpy("y").tolist() == [[2]]
        with pytest.raises(InferenceServerException, match="expected 1 inputs but got 0"):
            plain.infer("probe", [])


@pytest.mark.parametrize("transport", SHARING)
def test_a_saved_config_loses_the_hidden_tensors_that_it_names(server, client, transport):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as plain:
        config = plain.get_model_config("saved").config
    assert [(tensor.name, tensor.optional) for tensor in config.input] == [("x", False)]
    assert [tensor.name for tensor in config.output] == ["y"]
    assert client.infer("saved", {"x": shared(2)}, transport)["y"].tolist() == [2, 2]


@pytest.mark.parametrize("transport", SHARING)
def test_the_reply_survives_a_reshape_of_the_output_that_carries_it(client, transport):
    assert client.infer("reshaped", {"x": shared(3)}, transport)["y"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("shape", [(2, 4), (2, 2, 2)])
def test_a_reshaped_model_answers_in_the_terms_that_it_is_asked_in(client, transport, shape):
    x, expected = np.arange(8, dtype=np.float32).reshape(shape), np.reshape([0, 2, 1, 3, 4, 6, 5, 7], shape)
    assert np.array_equal(client.infer("square", {"x": x}, transport)["y"], expected)
    (result,) = amd.InferenceStage(client, "square", transport=transport).map([{"x": x}])
    assert np.array_equal(result["y"], expected)
    with pytest.raises(amd.RequestRejectedError, match=r"expected float32 \[-1, 2, 2\]"):
        client.infer("square", {"x": x.reshape(1, 8)}, transport)


def test_a_request_of_high_priority_overtakes_the_queue(server, client):
    order = []

    def call(name, **options):
        client.infer("priority_levels", {"x": shared(8, 1)}, parameters={"sleep": 0.2}, **options)
        order.append(name)

    with ThreadPoolExecutor(9) as threads:
        for _ in range(8):
            threads.submit(call, "low", priority=2)
        wait_until(lambda: metric(server, "nv_inference_pending_request_count", model="priority_levels") >= 5)
        threads.submit(call, "high", priority=1)
    assert len(order) == 9 and order[-2:] == ["low", "low"]


def test_scheduling_keywords_that_a_model_cannot_heed_are_named(client):
    with pytest.warns(UserWarning, match="priority has no effect: model 'saved' has no priority_levels"):
        client.infer("saved", {"x": [1]}, priority=1)
    with pytest.warns(UserWarning, match="sequence_id has no effect"):
        client.infer("saved", {"x": [1]}, sequence_id=4, sequence_start=True)
    for wrong in ({"sequence_end": True}, {"priority": -1}, {"sequence_id": 1.5}):
        with pytest.raises(amd.InvalidArgumentError, match=next(iter(wrong))):
            client.infer("saved", {"x": [1]}, **wrong)


def test_an_input_of_fixed_size_is_not_copied(client):
    result = client.infer("image", {"x": shared(3, 100_000)})
    assert (result.transport, result.reason, result["y"].min(), result["y"].shape[0]) == (
        "reference",
        "",
        2,
        3,
    )
    result = client.infer("frame", {"x": shared(1_000_000)})
    assert (result.transport, "placeholder" in result.reason, result["y"].min()) == ("lane", True, 2)
    result = client.infer("frame", {"x": shared(1_000_000)}, headers={"trace": "me"})
    assert (result.transport, result["y"].min(), shm.is_shared(result["y"])) == ("reference", 2, True)


def test_requests_with_one_row_of_placeholder_are_merged_only_up_to_the_batch_size(client):
    def call(n):
        return client.infer("image", {"x": shared(2, 100_000, value=n)}, parameters={"sleep": 0.02})

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(call, range(16)))
    assert [result["y"].max() for result in results] == list(range(0, 32, 2))
    assert max(result["batch"][0] for result in results) <= 8


def test_the_cache_answers_only_the_request_that_it_has_seen(server, client):
    hits = metric(server, "nv_cache_num_hits_per_model", model="cached")
    x, transports = shared(50_000), []
    for value in (1, 2, 1, 0, 2):
        x[:] = value
        result = client.infer("cached", {"x": x})
        assert (result["y"] == value + 1).all()
        transports.append(result.transport)
    assert transports == ["triton-shm"] * 5
    assert next(amd.InferenceStage(client, "cached").map([{"x": [7]}])).transport == "wire"
    wait_until(lambda: metric(server, "nv_cache_num_hits_per_model", model="cached") >= hits + 2)
    for transport in SHARING:
        with pytest.raises(amd.TransportError, match="response cache"):
            client.infer("cached", {"x": x}, transport)


def test_the_cached_answer_for_another_shape_is_not_taken(server):
    assert "model 'cached_rows': response_cache ignores shapes" in server.log()
    assert "model 'cached': response_cache" not in server.log()
    with amd.HttpClient(server.http) as client:
        assert client.infer("cached_rows", {"x": shared(2, 3)})["y"].shape == (2, 3)
        with pytest.raises(amd.BadStatus, match="same bytes in another shape"):
            client.infer("cached_rows", {"x": shared(3, 2)})


def test_a_cached_failure_is_still_a_failure(server):
    with amd.HttpClient(server.http) as client:
        for message in ("-1 is not welcome", "-1 is not welcome|failed on these inputs before"):
            with pytest.raises(amd.BadStatus, match=message):
                client.infer("cached", {"x": [-1]})


def test_a_cached_model_takes_no_parameters_as_the_key_leaves_them_out(server):
    client = amd.HttpClient(server.http)
    client.infer("cached", {"x": [3]})
    with pytest.raises(amd.RequestRejectedError, match="ignores a request's parameters"):
        client.infer("cached", {"x": [3]}, parameters={"extra": 2})
    x = tritonclient.grpc.InferInput("x", [1], "FP32").set_data_from_numpy(np.array([77], np.float32))
    refusal = pytest.raises(InferenceServerException, match="ignores a request's parameters")
    with tritonclient.grpc.InferenceServerClient(server.grpc) as plain, refusal:
        plain.infer("cached", [x], parameters={"extra": 2})


@pytest.mark.parametrize("feature", SCHEDULED)
def test_auto_does_not_pass_tritons_scheduler_by(client, feature):
    model = feature.replace(" ", "_")
    (result,) = amd.InferenceStage(client, model).map([{"x": shared(1, 2)}])
    assert (result.transport, feature in result.reason, result["y"].tolist()) == ("reference", True, [[2, 2]])
    assert client.infer(model, {"x": shared(1, 2)}, "lane").transport == "lane"


def test_a_plain_models_answer_to_a_placeholder_is_never_taken_for_the_result(server, repository, tmp_path):
    with amd.HttpClient(server.http) as caller, amd.HttpClient(server.http) as operator:
        assert caller.infer("swapped", {"x": shared(3)}).transport == "reference"
        add_foreign(tmp_path, "swapped", foreign_tensors(3))
        shutil.copyfile(tmp_path / "swapped/1/model.py", repository / "swapped/1/model.py")
        operator.modelLoad("swapped")
        result = caller.infer("swapped", {"x": shared(3, value=5)})
    assert (result.transport, result["y"].tolist()) == ("wire", [6, 6, 6])


@pytest.fixture(scope="module", params=["no supervisor", "no auto-complete", "neither"])
def stripped(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stripped")
    flags = [] if request.param == "no supervisor" else ["--disable-auto-complete-config"]
    add_worker(folder, "listed", "AddOne", foreign_tensors(-1) if flags else "")
    add_worker(folder, "saved", "AddOne", SAVED_FROM_0_1)
    add_foreign(folder, "plain", foreign_tensors(-1))
    if request.param == "no auto-complete":
        shutil.copytree(CHECKOUT / "model_repository/echo", folder / "echo")
        with RunningServer(folder, *flags, "--exit-on-error=false") as running:
            assert "--disable-auto-complete-config keeps its worker from filling them in" in running.log()
            yield running
    else:
        with bare_triton(folder, tmp_path_factory.mktemp("bare"), *flags) as running:
            yield running


def test_zero_copy_needs_neither_the_supervisor_nor_auto_complete(stripped):
    with (
        amd.HttpClient(stripped.http) as client,
        tritonclient.http.InferenceServerClient(stripped.http) as plain,
    ):
        assert [tensor["name"] for tensor in plain.get_model_metadata("listed")["inputs"]] == ["x"]
        for model in ("listed", "saved"):
            for asked, taken in (("auto", "reference"), ("lane", "lane")):
                result = client.infer(model, {"x": shared(50_000)}, asked)
                assert (result.transport, result.reason, result["y"].min()) == (taken, "", 2)
        assert client.infer("plain", {"x": shared(2)}).transport == "wire"
        # Triton counts a call after it has answered.
        runs = wait_until(
            lambda: plain.get_inference_statistics("plain")["model_stats"][0]["execution_count"]
        )
        assert runs == 1
