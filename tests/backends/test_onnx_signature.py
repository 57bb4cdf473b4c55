"""What the ONNX worker declares for a file that comes with no config."""

import numpy as np
import pytest
from amdinfer_migraphx.model import MigraphxWorker
from amdinfer_onnxruntime.model import OnnxWorker

from amdinfer_worker import Settings, Tensor, WorkerError
from amdinfer_worker.config import complete, settings_from
from amdinfer_worker.onnx_serving import trial
from tests.support.models import minilm_onnx, resnet50_onnx
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.workers import settings

X_TO_Y = "(float[n, 4] x) => (float[n, 4] y)"
INDEPENDENT = {
    "elementwise": DOUBLE,
    "softmax of each row": X_TO_Y + "{ y = Softmax<axis = 1>(x) }",
    "unnamed axes": "(float[?, 4] x) => (float[?, 4] y) { y = Relu(x) }",
    "another name on the output": "(float[n, 4] x) => (float[unk__7, 4] y) { y = Relu(x) }",
    "output exported with one row": "(float[n, 4] x) => (float[1, 4] y) { y = Relu(x) }",
    "a number each": "(float[n, 4] x) => (float[n] y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }",
    "half precision": "(float16[n, 4] x) => (float16[n, 4] y) { y = Mul(x, x) }",
    "two inputs": "(int32[n, 4] a, float[n, 4] b) => (float[n, 4] y) { c = Cast<to = 1>(a) y = Add(b, c) }",
    "images of round sizes": """(float[n, 1, h, w] x) => (float[n, 1024, a, b] y) {
        y = SpaceToDepth<blocksize = 32>(x) }""",
}
COUPLED = {
    "softmax down the batch": X_TO_Y + "{ y = Softmax<axis = 0>(x) }",
    "softmax down the batch, by a negative axis": X_TO_Y + "{ y = Softmax<axis = -2>(x) }",
    "attention across rows": X_TO_Y + "{ t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x) }",
    "scaled by the batch size": X_TO_Y + "{ s = Size(x) f = Cast<to = 1>(s) y = Div(x, f) }",
    "rows reversed": X_TO_Y
    + "<int64[1] a = {-1}, int64[1] b = {-99999}, int64[1] z = {-2}> { y = Slice(x, a, b, z, a) }",
    "coupled only by large values": X_TO_Y
    + "<float big = {1e6}> { m = ReduceMax(x) c = Max(m, big) y = Div(x, c) }",
    "quantised with one scale": "(float[n, 4] x) => (uint8[n, 4] y) { y, s, z = DynamicQuantizeLinear(x) }",
    "outputs that ignore the trial": X_TO_Y + "{ y = Sub(x, x) }",
    "a fixed batch": "(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }",
    "an input for the whole batch": "(float[n, 4] x, float k) => (float[n, 4] y) { y = Mul(x, k) }",
    "inputs of different lengths": "(float[n, 4] a, float[m, 4] b) => (float[n, 4] y) { y = Add(a, b) }",
    "an output with no rows": "(float[n, 4] x) => (float[n, 4] y, int64[2] s) { y = Relu(x) s = Shape(x) }",
    "a signal": "(float[n] x) => (float[n] y) { y = Relu(x) }",
}


def declared(folder, graph, **parameters):
    write_onnx(folder, graph)
    return OnnxWorker.declare(settings(folder, **parameters))


def configured(folder, graph, **config):
    write_onnx(folder, graph)
    return OnnxWorker.declare(Settings(directory=folder, **config))


def shapes(declaration):
    return [tensor.shape for tensor in (*declaration.inputs, *declaration.outputs)]


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_rows_are_batched(tmp_path, case, capfd):
    declaration = declared(tmp_path, INDEPENDENT[case])
    assert declaration.max_batch_size >= 8
    assert {tensor.shape[0] for tensor in (declaration.inputs[0], *declaration.outputs)} == {"batch"}
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("case", COUPLED)
def test_other_models_are_not_batched(tmp_path, case):
    assert declared(tmp_path, COUPLED[case]).max_batch_size == 0


def test_resnet50_and_minilm_are_batched_into_the_callers_memory(tmp_path):
    (tmp_path / "resnet.onnx").symlink_to(resnet50_onnx())
    (tmp_path / "minilm.onnx").symlink_to(minilm_onnx())
    resnet, minilm = (OnnxWorker.declare(settings(tmp_path, model=name)) for name in ("resnet", "minilm"))
    assert (resnet.max_batch_size, minilm.max_batch_size) == (128, 128)
    assert shapes(resnet) == [("batch", 3, 224, 224), ("batch", 1000)]
    assert minilm.outputs[0].shape == (*minilm.inputs[0].shape, 384)
    assert all(isinstance(axis, str) for axis in minilm.inputs[0].shape)


@pytest.mark.parametrize(
    "graph",
    [
        "(float[n] x) => (float[n] y) { y = Concat<axis = 0>(x, x) }",
        "(float[n] x) => (float[10] y) { y = Concat<axis = 0>(x, x) }",
        "(float[n] x) => (float[n] y) { k = Cast<to = 9>(x) y = Compress(x, k) }",
        "(float[n] x) => (float[n] y) <int64[1] a = {0}, int64[1] b = {512}> { y = Slice(x, a, b) }",
        "(float[n] x) => (float[m] y) { y = Softmax<axis = 0>(x) }",
    ],
)
def test_an_axis_that_cannot_be_trusted_is_left_open(tmp_path, graph):
    assert shapes(declared(tmp_path, graph)) == [(-1,), (-1,)]


def test_an_axis_that_is_rounded_down_is_left_open(tmp_path):
    graph = """(float[1, 1, n] x) => (float[1, 1, n] y) <float[3] s = {1, 1, 16}> {
        p = MaxPool<kernel_shape = [16], strides = [16]>(x) y = Resize(p, "", s) }"""
    assert shapes(declared(tmp_path, graph)) == [(1, 1, -1), (1, 1, -1)]


@pytest.mark.parametrize("graph", [*INDEPENDENT.values(), *COUPLED.values()], ids=[*INDEPENDENT, *COUPLED])
def test_an_instance_reads_the_completed_config_the_same_way(tmp_path, graph):
    write_onnx(tmp_path, graph)
    config = {"name": "net"}
    at_load = complete(config, OnnxWorker, tmp_path)
    in_instance = OnnxWorker.declare(settings_from(config, tmp_path))
    assert (shapes(in_instance), in_instance.max_batch_size) == (shapes(at_load), at_load.max_batch_size)


def test_a_trusted_axis_keeps_a_name_wherever_it_moves(tmp_path):
    x, y = shapes(declared(tmp_path, "(float[a, b] x) => (float[b, a] y) { y = Transpose(x) }"))
    assert x == y[::-1] == ("batch", "x[1]")


def test_a_model_too_large_to_try_is_served_unbatched(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "MAX_MODEL_BYTES", 10)
    declaration = declared(tmp_path, DOUBLE)
    assert (declaration.max_batch_size, shapes(declaration)) == (0, [("batch", 4), ("batch", 4)])
    strict = MigraphxWorker.declare(settings(tmp_path))
    assert (strict.max_batch_size, shapes(strict)) == (0, [(-1, 4), (-1, 4)])


def test_the_operator_has_the_last_word_on_batching(tmp_path):
    coupled = COUPLED["quantised with one scale"]
    assert configured(tmp_path, coupled, max_batch_size=5).max_batch_size == 5
    asked = declared(tmp_path, coupled, batch_size=6, timeout=2)
    assert (asked.max_batch_size, asked.batch_delay) == (6, 0.002)
    assert declared(tmp_path, DOUBLE, batching="false").max_batch_size == 0
    assert configured(tmp_path, DOUBLE, inputs=(Tensor("x", np.float32, [-1, 4]),)).max_batch_size == 0


def test_a_fixed_batch_cannot_be_given_a_batch_size(tmp_path):
    with pytest.raises(WorkerError, match="dynamic batch axis"):
        configured(tmp_path, COUPLED["a fixed batch"], max_batch_size=4)


def test_a_config_may_fix_an_axis_or_give_a_missing_shape(tmp_path):
    listed = (Tensor("x", np.float32, [2, 4]),)
    assert shapes(configured(tmp_path, DOUBLE, inputs=listed))[0] == (2, 4)
    shapeless = "(float[] x) => (float[] y) { y = Relu(x) }"
    assert shapes(configured(tmp_path, shapeless, inputs=listed)) == [(2, 4), (-1, -1)]
    with pytest.raises(WorkerError, match="no shape for the input 'x'; list it in the config"):
        declared(tmp_path, shapeless)


@pytest.mark.parametrize(
    ("tensor", "error"),
    [
        (Tensor("z", np.float32, [-1, 4]), r"inputs are \['x'\]"),
        (Tensor("x", np.int32, [-1, 4]), "the model has 'x' float32"),
        (Tensor("x", np.float32, [-1, 5]), r"the model has 'x' float32 \['n', 4\]"),
        (Tensor("x", np.float32, [4]), "max_batch_size adds a first axis"),
    ],
)
def test_a_config_that_contradicts_the_file_is_refused(tmp_path, tensor, error):
    with pytest.raises(WorkerError, match=error):
        configured(tmp_path, DOUBLE, inputs=(tensor,))


def test_a_model_too_large_to_try_still_writes_into_the_callers_memory(tmp_path):
    graph = "(uint8[n, 2160, 3840, 3] x) => (uint8[n, 2160, 3840, 3] y) { y = Identity(x) }"
    declaration = declared(tmp_path, graph)
    assert shapes(declaration) == [("batch", 2160, 3840, 3)] * 2 and not declaration.max_batch_size
