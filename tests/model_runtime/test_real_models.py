"""ResNet-50 and MiniLM give what plain ONNX Runtime gives, by every route."""

import numpy as np
import pytest

import model_runtime as mr
from model_runtime._core.providers import import_onnxruntime
from tests.support import models


def resnet50():
    path = models.resnet50_onnx()
    (spec,) = mr.popef.Model(path).inputs
    return path, {spec.name: np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)}


def minilm():
    ids = np.int64([[101, 1037, 4937, 25126, 102], [101, 4207, 3638, 102, 0], [101, 4542, 102, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": np.zeros_like(ids)}
    return models.minilm_onnx(), inputs


@pytest.fixture(scope="module", params=[resnet50, minilm])
def case(request):
    path, inputs = request.param()
    reference = import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in reference.get_outputs()]
    return path, inputs, dict(zip(names, reference.run(names, inputs), strict=True))


def blank(expected):
    return {name: np.zeros_like(array) for name, array in expected.items()}


def assert_matches(actual, expected, tolerance=0):
    for name, array in expected.items():
        np.testing.assert_allclose(np.asarray(actual[name]), array, rtol=0, atol=tolerance)


def test_execute_and_execute_async(case):
    path, inputs, expected = case
    runner = mr.ModelRunner(path, mr.ModelRunnerConfig(onnx=mr.OnnxOptions("cpu")))
    assert_matches(runner.execute(inputs), expected)
    runner.execute(mr.InputMemoryView(inputs), mr.OutputMemoryView(outputs := blank(expected)))
    assert_matches(outputs, expected)
    futures = runner.executeAsync(mr.InputMemoryView(inputs))
    futures.wait()
    read = {
        name: np.frombuffer(futures[name], each.dtype).reshape(each.shape) for name, each in expected.items()
    }
    assert_matches(read, expected)


def test_rows_merged_from_separate_requests(case):
    path, inputs, expected = case
    rows = len(next(iter(inputs.values())))
    config = mr.ModelRunnerConfig(
        batching_dim=0, is_batch_size_timeout_enabled=True, onnx=mr.OnnxOptions("cpu")
    )
    with mr.ModelRunner(path, config) as runner:
        results = [
            runner.executeAsync({n: a[row : row + 1] for n, a in inputs.items()}) for row in range(rows)
        ]
    merged = {name: np.concatenate([result[name].numpy() for result in results]) for name in expected}
    assert_matches(merged, expected, tolerance=1e-4)


def test_queue_manager(case):
    path, inputs, expected = case
    session = mr.Session(path, mr.SessionConfig(mr.LaunchPolicy.Immediate, onnx=mr.OnnxOptions("cpu")))
    queues, outputs = session.createQueueManager(), blank(expected)
    for name, array in inputs.items():
        queues.inputQueue(name).enqueue(array)
    for name, array in outputs.items():
        queues.outputQueue(name).enqueue(array)
    session.runLoadPrograms()
    session.runMainPrograms()
    assert_matches(outputs, expected)
