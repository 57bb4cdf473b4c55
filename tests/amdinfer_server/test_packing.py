"""The packed graph of a text model, against the graph that it was made from."""

import numpy as np
import onnx
import onnxruntime

from amdinfer_server.adding.pretrained.packing import write_packed_graph
from amdinfer_worker.pretrained import packed
from tests.support.onnx_models import write_onnx

POOLED = """(int64[b, t] input_ids, float[b, t, 1] mask) => (float[b, t, 2] hidden, float[b, 2] total)
    <float[3, 2] table = {1, 2, -3, 5, 8, -1}, float[2, 2] w = {1, -2, 3, 4}, float[2] bias = {7, -9},
     int64[1] along = {1}> {
        x = Gather(table, input_ids)
        product = MatMul(x, w) dense = Add(product, bias) active = Relu(dense) hidden = Add(active, x)
        masked = Mul(hidden, mask) total = ReduceSum<keepdims = 0>(masked, along) }"""


def test_it_gives_the_same_answers_wherever_the_padding_is(tmp_path):
    file = write_onnx(tmp_path, POOLED)
    onnx.shape_inference.infer_shapes_path(file)
    write_packed_graph(tmp_path)
    nodes = onnx.load(tmp_path / packed.GRAPH_FILE).graph.node
    on_a_matrix = [node.op_type for node in nodes if node.output[0].endswith(".packed")]
    assert on_a_matrix == ["Gather", "MatMul", "Add", "Relu", "Add"]
    plain, tight = map(onnxruntime.InferenceSession, (file, tmp_path / packed.GRAPH_FILE))
    random = np.random.default_rng(0)
    for _ in range(50):
        ids = random.integers(0, 3, random.integers(1, 5, 2))
        mask = random.integers(0, 2, ids.shape)
        feeds = {"input_ids": ids, "mask": np.float32(mask[..., None])}
        hidden, total = plain.run(None, feeds)
        np.testing.assert_array_equal(tight.run(None, feeds | packed.indices(mask))[1], total)
        np.testing.assert_array_equal(tight.run(None, feeds | packed.indices(np.ones_like(mask)))[0], hidden)


def test_a_graph_with_no_dense_layer_gets_none(tmp_path):
    write_onnx(tmp_path, "(int64[b, t] input_ids) => (int64[b, t] y) { y = Neg(input_ids) }")
    write_packed_graph(tmp_path)
    assert not (tmp_path / packed.GRAPH_FILE).exists()
