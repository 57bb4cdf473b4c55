"""The migraphx and xmodel workers, on the CPU provider: AMD's providers need their hardware."""

import numpy as np
import pytest
from amdinfer_migraphx.model import MigraphxWorker
from amdinfer_xmodel.model import VitisWorker

from amdinfer_worker import BadInput, Settings, WorkerError
from amdinfer_worker.onnx_serving import accelerator
from amdinfer_worker.onnx_serving.accelerator import FALLBACK_VARIABLE
from model_runtime import available_providers
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.workers import run, settings

X = np.arange(8, dtype=np.float32).reshape(2, 4)
ABSENT = [worker for worker in (MigraphxWorker, VitisWorker) if worker.provider not in available_providers()]


@pytest.mark.parametrize("worker", ABSENT)
def test_an_absent_provider_is_an_error_until_another_is_allowed(folder, worker, monkeypatch, caplog):
    monkeypatch.delenv(FALLBACK_VARIABLE, raising=False)
    model = write_onnx(folder, DOUBLE)
    with pytest.raises(WorkerError, match=f"onnxruntime-{worker.provider}.*--fallback-provider"):
        worker(settings(model=model))
    np.testing.assert_array_equal(run(worker(settings(model=model, provider="CPU")), x=X)["y"], 2 * X)
    monkeypatch.setenv(FALLBACK_VARIABLE, "CPUExecutionProvider")
    np.testing.assert_array_equal(run(worker(settings(model=model)), x=X)["y"], 2 * X)
    assert "fallback provider" in caplog.text


@pytest.mark.parametrize(
    ("worker", "graph", "parameters", "rows"),
    [
        (MigraphxWorker, DOUBLE, {}, 64),
        (MigraphxWorker, DOUBLE, {"batch": 2, "batch_size": 9}, 2),
        (MigraphxWorker, "(float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }", {}, 1),
        (MigraphxWorker, "(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }", {"batch": 8}, 1),
        (MigraphxWorker, "(float[n, 4] x, float k) => (float[n, 4] y) { y = Mul(x, k) }", {"batch": 8}, 0),
        (VitisWorker, DOUBLE, {}, 1),
    ],
)
def test_the_batch_size(tmp_path, worker, graph, parameters, rows):
    write_onnx(tmp_path, graph)
    assert worker.declare(settings(tmp_path, **parameters)).max_batch_size == rows


@pytest.mark.parametrize("rows", [1, 3, 4])
def test_a_short_batch_is_padded_for_a_model_with_a_fixed_one(tmp_path, rows):
    graph = "(int32[4, 2] a, int32[4, 2] b) => (int32[4, 2] y, int32[4, 2] z) { y = Div(a, b) z = Neg(a) }"
    write_onnx(tmp_path, graph)
    worker = MigraphxWorker(settings(tmp_path, provider="cpu"))
    assert worker.declare(worker.settings).inputs[0].dims == (-1, 2)
    a = np.arange(2, 2 + 2 * rows, dtype=np.int32).reshape(rows, 2)
    outputs = run(worker, a=6 * a, b=a)
    np.testing.assert_array_equal(outputs["y"], np.full_like(a, 6), strict=True)
    np.testing.assert_array_equal(outputs["z"], -6 * a, strict=True)


def test_a_batch_with_no_row_to_pad_with_is_the_callers_fault(tmp_path):
    write_onnx(tmp_path, "(float[4, 4] x) => (float[4, 4] y) { y = Neg(x) }")
    with pytest.raises(BadInput, match="at least one row"):
        run(MigraphxWorker(settings(tmp_path, provider="cpu")), x=X[:0])


@pytest.mark.parametrize(("pad_batch", "rows"), [("true", 8), ("false", 2)])
def test_migraphx_sees_one_batch_size_unless_padding_is_off(tmp_path, monkeypatch, pad_batch, rows):
    seen = []

    class OnMigraphx:
        provider = "migraphx"

        def run(self, inputs, out):
            seen.append(len(inputs["x"]))
            return {"y": 2 * inputs["x"]}

    monkeypatch.setattr(accelerator, "Session", lambda *_, **__: OnMigraphx())
    write_onnx(tmp_path, DOUBLE)
    chosen = Settings(directory=tmp_path, max_batch_size=8, parameters={"pad_batch": pad_batch})
    np.testing.assert_array_equal(run(MigraphxWorker(chosen), x=X)["y"], 2 * X, strict=True)
    assert seen == [rows]


@pytest.mark.parametrize(
    ("worker", "way_forward"), [(MigraphxWorker, "compiled from"), (VitisWorker, "as ONNX")]
)
def test_a_compiled_model_is_refused_unless_its_onnx_file_is_beside_it(folder, worker, way_forward):
    compiled = folder / f"saved_model{worker.compiled_suffix}"
    compiled.touch()
    for chosen in (settings(model=compiled), settings(folder)):
        with pytest.raises(WorkerError, match=f"compiled model.*{way_forward}"):
            worker.declare(chosen)
    write_onnx(folder, DOUBLE, "saved_model.onnx")
    np.testing.assert_array_equal(run(worker(settings(model=compiled, provider="cpu")), x=X)["y"], 2 * X)
