"""Every bundled worker inside real Triton, on one server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

import amdinfer
from amdinfer_server.demo import sample_photos
from tests.support import resnet50_reference as reference
from tests.support.framework_models import PARAMETERS, tensorflow_classifier, torch_classifier
from tests.support.media import bgr_of, photo_video
from tests.support.models import add_model, resnet50_onnx
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.triton import RunningServer
from tests.support.workers import text

COFFEE = sample_photos()[1]
X = np.arange(12, dtype=np.float32).reshape(3, 4)
TRANSPORTS = ["wire", "reference", "lane"]
SMALL_MODELS = {
    "double": DOUBLE,
    "scaled": """(float[n, 4] x, float k) => (float[n, 4] y, float total) {
        y = Mul(x, k) total = ReduceSum<keepdims = 0>(y) }""",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model repository"
    shutil.copytree(Path(__file__).parents[2] / "model_repository", path)
    add_model(path, "resnet", resnet50_onnx())
    for name, graph in SMALL_MODELS.items():
        write_onnx(path / name / "1", graph)
    return path


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def server(repository, media):
    with RunningServer(repository, f"--allow-dir={media}") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with amdinfer.GrpcClient(server.grpc) as opened:
        yield opened


def first_output(client, endpoint, sample):
    return client.modelInfer(endpoint, amdinfer.ImageInferenceRequest(sample)).getOutputs()[0]


def test_the_default_repository_serves_plain_tritonclient(server):
    number = triton.InferInput("input", [1], "UINT32").set_data_from_numpy(np.array([41], np.uint32))
    with triton.InferenceServerClient(server.grpc) as plain:
        assert all(map(plain.is_model_ready, ["echo", "echomulti", "invertimage"]))
        assert plain.infer("echo", [number]).as_numpy("output").tolist() == [42]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_bare_onnx_file_is_served(client, transport):
    result = client.infer("resnet", {"pixel_values": reference.SYNTHETIC_INPUT}, transport=transport)
    np.testing.assert_allclose(result["logits"][0, :8], reference.SYNTHETIC_FIRST_LOGITS, rtol=0, atol=1e-3)
    result = client.infer("scaled", {"x": X, "k": np.array(2, np.float32)}, transport=transport)
    np.testing.assert_array_equal(result["y"], 2 * X, strict=True)
    np.testing.assert_array_equal(result["total"], np.array(132, np.float32), strict=True)


def test_triton_batches_only_the_model_whose_rows_are_independent(server):
    with triton.InferenceServerClient(server.grpc) as plain:
        double, scaled = (plain.get_model_config(name).config for name in SMALL_MODELS)
    assert (double.HasField("dynamic_batching"), scaled.max_batch_size) == (True, 0)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_concurrent_callers_get_their_own_rows(client, transport):
    inputs = [X[: 1 + n % 3] + n for n in range(48)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: client.infer("double", {"x": x}, transport=transport), inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result["y"], 2 * x)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_invertimage_takes_pixels(client, transport):
    image = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    result = client.infer("invertimage", {"image": image}, transport=transport)
    assert {name: array.tolist() for name, array in result.items()} == {"inverted": (255 - image).tolist()}


def test_the_image_workers_take_amdinfers_requests(client):
    as_file = amdinfer.ImageInferenceRequest(str(COFFEE), False)
    (negative,) = client.modelInfer("invertimage", as_file).getOutputs()
    assert bgr_of(bytes(negative.getStringData())).shape == (400, 600, 3)
    endpoint = client.workerLoad("resnet50")
    assert client.modelInfer(endpoint, as_file).getOutputs()[0].getUint32Data()[0] == 967
    assert first_output(client, endpoint, str(COFFEE)).getUint32Data()[0] == 967


def test_resnet50stream_streams_labels(client, media):
    endpoint = client.workerLoad("resnet50stream")
    video = {"video_text": text(photo_video(media / "clip.avi", [COFFEE], repeats=4))}
    answers = client.stream(endpoint, video, parameters={"key": "k"})
    _, *frames = (json.loads(answer["message_text"].tobytes()) for answer in answers)
    assert [(frame["key"], frame["data"]["labels"][0]["label"]) for frame in frames] == [("k", "967")] * 4


@pytest.mark.parametrize(
    ("worker", "save", "name", "shape"),
    [
        ("ptzendnn", torch_classifier, "net.pt", (3, 8, 8)),
        ("tfzendnn", tensorflow_classifier, "net.pb", (8, 8, 3)),
    ],
)
def test_each_request_of_a_batch_gets_the_frameworks_own_numbers(
    server, client, media, worker, save, name, shape
):
    in_process = save(media / name)
    endpoint = client.workerLoad(
        worker, {"model": str(media / name), "batch_size": 4, "timeout": 200, **PARAMETERS}
    )
    images = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    requests = [amdinfer.ImageInferenceRequest(image.ravel()) for image in images]
    outputs = [
        response.getOutputs()[0] for response in amdinfer.inferAsyncOrdered(client, endpoint, requests)
    ]
    assert [output.shape for output in outputs] == [[10]] * 4
    np.testing.assert_allclose([output.getFp32Data() for output in outputs], in_process(images), 1e-6, 1e-5)
    with triton.InferenceServerClient(server.grpc) as plain:
        (statistics,) = plain.get_inference_statistics(endpoint).model_stats
    assert statistics.execution_count < statistics.inference_count


def test_migraphx_pads_a_lone_sample_on_the_provider_that_was_chosen(client, media):
    model = write_onnx(media, "(float[4, 2, 2] x) => (float[4, 2, 2] y) { y = Neg(x) }")
    output = first_output(
        client, client.workerLoad("migraphx", {"model": str(model), "provider": "cpu"}), X[0]
    )
    assert (output.shape, output.getFp32Data().tolist()) == ([2, 2], [0, -1, -2, -3])


def test_a_refused_load_reaches_the_caller_with_the_way_forward(client, media):
    (media / "net.xmodel").touch()
    with pytest.raises(amdinfer.BadStatus, match="Vitis AI quantizer"):
        client.workerLoad("xmodel", {"model": str(media / "net.xmodel")})
    assert client.serverReady()
