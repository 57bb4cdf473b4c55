"""What PyTorch, scikit-learn and odd ONNX files give, from `amdinfer add` to every kind of caller."""

import json

import numpy as np
import pytest
import tritonclient.http as triton

import amdinfer as api
import shm
from amdinfer_server.cli import main
from tests.support.framework_models import export_scorer, scorer_model
from tests.support.onnx_models import write_onnx
from tests.support.triton import RunningServer

TRANSPORTS = ["wire", "reference", "lane"]
PEOPLE = {"age": np.float32([[20], [35], [50], [65]]), "city": np.array([["Köln"], ["Oslo"]] * 2, object)}
ODD = {
    "relu": "(float[n, h, w] x) => (float[n, h, w] y) { y = Relu(x) }",
    "empty": """(float[0, 3] x, float[5000] w) => (float[0, 3] y, float[3] total, int64[1, 5000] found)
        <int64[1] first = {0}> { y = Neg(x) total = ReduceSum<keepdims = 0>(x, first) found = NonZero(w) }""",
}


@pytest.fixture(scope="module")
def pipeline():
    import pandas
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    table = pandas.DataFrame({name: column.ravel() for name, column in PEOPLE.items()})
    columns = make_column_transformer((StandardScaler(), ["age"]), (OneHotEncoder(), ["city"]))
    fitted = make_pipeline(columns, LogisticRegression()).fit(table, ["tea", "café", "water", "café"])
    return fitted, fitted.predict(table).tolist(), fitted.predict_proba(table)


@pytest.fixture(scope="module")
def server(tmp_path_factory, pipeline):
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

    sources, repository = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("repository")
    types = [("age", FloatTensorType([None, 1])), ("city", StringTensorType([None, 1]))]
    (sources / "drinks.onnx").write_bytes(
        convert_sklearn(pipeline[0], initial_types=types).SerializeToString()
    )
    export_scorer(sources / "scorer.pt2")
    for name, graph in ODD.items():
        write_onnx(sources, graph, f"{name}.onnx")
    for file in sources.iterdir():
        assert main(["add", str(file), "-r", str(repository)]) == 0
    with RunningServer(repository) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with api.GrpcClient(server.grpc) as opened:
        yield opened


@pytest.fixture
def callers(server, client):
    """Each takes a model's name and its inputs, and gives its outputs."""

    def plain(model, arrays):
        inputs = [
            triton.InferInput(name, list(a.shape), triton.np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in arrays.items()
        ]
        with triton.InferenceServerClient(server.http) as opened:
            result = opened.infer(model, inputs)
        return {each["name"]: result.as_numpy(each["name"]) for each in result.get_response()["outputs"]}

    def staged(model, arrays):
        (result,) = api.InferenceStage(client, model).map([arrays])
        return result

    direct = [lambda model, arrays, way=way: client.infer(model, arrays, way) for way in TRANSPORTS]
    return [plain, staged, *direct]


def test_a_scikit_learn_pipeline_gives_its_labels_and_a_matrix(amdinfer, server, callers, pipeline):
    _, labels, probabilities = pipeline
    for call in callers:
        result = call("drinks", PEOPLE)
        assert [label.decode() for label in result["output_label"]] == labels
        np.testing.assert_allclose(result["output_probability"], probabilities, atol=1e-6)
    outputs = amdinfer("infer", "drinks", "age=20", "city=Köln", "-s", server.http, "--json").json["outputs"]
    assert (
        outputs["output_label"]["data"] == [outputs["output_probability"]["top"][0][0]["label"]] == labels[:1]
    )


def test_a_torch_export_gives_torchs_own_numbers(amdinfer, server, callers):
    import torch

    inputs = {"ids": np.int64([[1, 2], [3, 4], [5, 6]]), "gain": np.float32([1, 2, 3])}
    expected = scorer_model()(**{name: torch.tensor(array) for name, array in inputs.items()})
    for call in callers:
        assert {n: a.tolist() for n, a in call("scorer", inputs).items()} == {
            n: t.tolist() for n, t in expected.items()
        }
    as_json = json.dumps({name: array.tolist() for name, array in inputs.items()})
    outputs = amdinfer("infer", "scorer", as_json, "-s", server.http, "--json").json["outputs"]
    assert outputs["score"]["data"] == expected["score"].tolist()


@pytest.mark.parametrize("side", [2, 100])
def test_a_batch_limit_that_nobody_set_refuses_nothing(callers, side):
    x = np.random.default_rng(0).standard_normal((200, side, 2), np.float32)
    for call in callers:
        np.testing.assert_array_equal(call("relu", {"x": x})["y"], np.maximum(x, 0))


def test_the_guessed_size_still_bounds_merging_and_the_wrappers_room(server):
    with triton.InferenceServerClient(server.http) as plain:
        assert plain.get_model_config("relu")["dynamic_batching"]["preferred_batch_size"] == [64]
        assert shm.TritonInOut.from_model(plain, "relu")["x"].shape == [64, -1, -1]


def test_empty_tensors_work_and_a_misstated_shape_comes_back_as_it_is(callers):
    for call in callers:
        result = call("empty", {"x": np.zeros((0, 3), np.float32), "w": np.float32(np.arange(5000) % 2)})
        assert (result["y"].shape, result["total"].tolist()) == ((0, 3), [0, 0, 0])
        assert result["found"].tolist() == [list(range(1, 5000, 2))]
