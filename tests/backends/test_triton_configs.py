"""Model folders as Triton's users write them, served by our workers and called with tritonclient."""

import re

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import model_config_pb2

import amdinfer
from amdinfer_worker.loading.fields import LEFT_TO_THE_BACKEND
from tests.support.onnx_models import write_onnx
from tests.support.triton import CHECKOUT, RunningServer

X = np.float32([[3, 1, 2]])
ONNX = 'platform: "onnxruntime_onnx" instance_group { kind: KIND_CPU }'
SCALED = "(float[n, 3] x, float[n, 3] w) => (float[n, 3] y) <float[1, 3] w = {10, 10, 10}> { y = Mul(x, w) }"
PLAIN = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        rows = (pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)]) for x in rows]
"""
REMEMBERS = """
import numpy as np
from amdinfer_worker import Worker, triton_model

class Remembers(Worker):
    total = 0

    def run(self, inputs, out):
        self.total += inputs["x"].sum(axis=0)
        return {"y": self.total + 0 * inputs["x"]}

TritonPythonModel = triton_model(Remembers)
"""


def tensors(more_input="", more_output=""):
    return f"""max_batch_size: 4
        input {{ name: "x" data_type: TYPE_FP32 dims: 3 }} {more_input}
        output {{ name: "y" data_type: TYPE_FP32 dims: 3 {more_output} }}"""


def step(model, source, target):
    return f"""step {{ model_name: "{model}" model_version: -1
        input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }} }}"""


def warmup(data):
    return f"""model_warmup {{ name: "w" batch_size: 2 count: 3
        inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: 3 {data} }} }} }}"""


OPTIONAL = 'input { name: "w" data_type: TYPE_FP32 dims: 3 optional: true }'
STEPS = step("plain", "x", "a") + step("scaled", "a", "b") + step("plain", "b", "y")
FILES = {
    "scaled/config.pbtxt": f"""{ONNX} {tensors(OPTIONAL, 'label_filename: "names.txt"')}
        {warmup("random_data: true")} optimization {{ graph {{ level: 1 }} eager_batching: true }}""",
    "scaled/names.txt": "café\ntea: green\nwater\n",
    "plain/config.pbtxt": f'backend: "python" {tensors()}',
    "plain/1/model.py": PLAIN,
    "mixed/config.pbtxt": f'platform: "ensemble" {tensors()} ensemble_scheduling {{ {STEPS} }}',
    "mixed/1/.keep": "",
    "warm/config.pbtxt": f"""backend: "python" {tensors()} {warmup('input_data_file: "row"')}""",
    "warm/1/model.py": REMEMBERS,
    "warm/warmup/row": X.tobytes(),
    "words/config.pbtxt": ONNX,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    for name, content in FILES.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    write_onnx(repository / "scaled/1/model.onnx", SCALED, **external)
    write_onnx(
        repository / "words/1",
        "(string[n] x) => (string[m] y) { y = Concat<axis = 0>(x, x) }",
    )
    with RunningServer(repository) as running:
        yield running


@pytest.fixture(scope="module")
def plain(server):
    with triton.InferenceServerClient(server.grpc) as client:
        yield client


@pytest.fixture(scope="module")
def client(server):
    with amdinfer.HttpClient(server.http) as opened:
        yield opened


def given(**arrays):
    kinds = {"f": "FP32", "O": "BYTES"}
    return [
        triton.InferInput(name, array.shape, kinds[array.dtype.kind]).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def test_an_initializer_is_an_optional_input(plain):
    for more, expected in (({}, 10 * X), ({"w": -X}, -X * X), ({}, 10 * X)):
        np.testing.assert_array_equal(plain.infer("scaled", given(x=X, **more)).as_numpy("y"), expected)


@pytest.mark.parametrize("transport", ["wire", "reference", "lane"])
def test_an_initializer_is_optional_on_each_transport(client, transport):
    for more, expected in (({}, 10 * X), ({"w": -X}, -X * X), ({}, 10 * X)):
        np.testing.assert_array_equal(client.infer("scaled", {"x": X, **more}, transport)["y"], expected)


def test_classification_names_the_classes(plain):
    result = plain.infer("scaled", given(x=X), outputs=[triton.InferRequestedOutput("y", class_count=2)])
    assert result.as_numpy("y").tolist() == [["30.000000:0:café".encode(), b"20.000000:2:water"]]


def test_an_ensemble_mixes_our_workers_with_plain_models(plain, client):
    np.testing.assert_array_equal(plain.infer("mixed", given(x=X)).as_numpy("y"), (X + 1) * 10 + 1)
    np.testing.assert_array_equal(client.infer("mixed", {"x": X})["y"], (X + 1) * 10 + 1)


def test_warm_up_requests_reach_the_worker_before_any_caller(plain):
    np.testing.assert_array_equal(plain.infer("warm", given(x=0 * X)).as_numpy("y"), 2 * 3 * X)


def test_onnx_strings_come_back_byte_for_byte(plain):
    words = [b"", b"a\0", b"\xff", "é".encode()]
    assert plain.infer("words", given(x=np.array(words, object))).as_numpy("y").tolist() == words * 2


def test_only_the_field_without_effect_is_warned_of(server):
    assert set(re.findall(r"the config field '(\S+)'", server.log())) == {"optimization.eager_batching"}


def test_the_docs_account_for_every_field_of_the_schema():
    def names(message):
        for field in message.fields:
            yield field.name
            if field.message_type and not field.message_type.GetOptions().map_entry:
                yield from names(field.message_type)

    page = (CHECKOUT / "docs/config-fields.md").read_text()
    listed = {word for code in re.findall("`(.+?)`", page) for word in re.findall(r"\w+", code)}
    schema = set(names(model_config_pb2.ModelConfig.DESCRIPTOR))
    assert schema - listed == set()
    assert {word for path in LEFT_TO_THE_BACKEND for word in path.split(".")} <= schema
