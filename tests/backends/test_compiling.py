"""What TensorRT and MIGraphX would be given. Their providers need hardware, so the runs are the CPU's."""

import os
from pathlib import Path

import numpy as np
import pytest
from amdinfer_migraphx.model import MigraphxWorker
from amdinfer_onnxruntime.model import OnnxWorker

from amdinfer_server.cli.doctor import NOTE, OK, gpu
from amdinfer_worker.config import complete, settings_from
from amdinfer_worker.onnx_serving.compiling import compiling
from amdinfer_worker.onnx_serving.session import Session
from model_runtime import (
    DeviceFaultError,
    DeviceUnavailableError,
    ExecutionError,
    ModelRunner,
    ModelRunnerConfig,
    OnnxOptions,
    available_providers,
)
from model_runtime._core import providers
from model_runtime._core.providers import behind_default_stream
from model_runtime._devices.engine import _failure
from model_runtime.popef import Model
from tests.support.onnx_models import DOUBLE, write_onnx

WEIGHTED = "(float[n, 4] x) => (float[n, 4] y) <float[4] w = {1, 2, 3, %d}> { y = Mul(x, w) }"
FREE = "(float[n, t] x) => (float[n, t] y) { y = Neg(x) }"
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """A model and its settings, as an instance gets them."""
    monkeypatch.setenv("AMDINFER_CACHE_DIR", str(tmp_path / "cache"))
    folders = (tmp_path / str(number) for number in range(1, 99))

    def load(graph, worker=OnnxWorker, saving=None, **parameters):
        file = write_onnx(next(folders), graph, **saving or {})
        config = {"name": "m", "parameters": {key: {"string_value": str(v)} for key, v in parameters.items()}}
        complete(config, worker, file.parent)
        return Model(file), settings_from(config, file.parent)

    return load


def tensorrt_options(model_and_settings, **own):
    with compiling(*model_and_settings, OnnxOptions("tensorrt", provider_options=own)) as options:
        return options.provider_options


def test_tensorrt_gets_fp16_and_one_profile_for_every_batch(loaded):
    options = tensorrt_options(loaded(DOUBLE, batch_size=8, fp16="true"))
    assert Path(options.pop("trt_engine_cache_path")).is_dir()
    assert options == {
        "trt_fp16_enable": "True",
        "trt_engine_cache_enable": "True",
        "trt_profile_min_shapes": "x:1x4",
        "trt_profile_opt_shapes": "x:8x4",
        "trt_profile_max_shapes": "x:8x4",
    }
    assert tensorrt_options(loaded(FREE, engine_cache="false")) == {}
    own = {"trt_engine_cache_path": "mine", "trt_profile_min_shapes": "x:2x4"}
    assert tensorrt_options(loaded(DOUBLE), **own) == own


def test_an_engine_is_kept_for_the_same_weights_and_options_only(loaded):
    def folder(last_weight, **parameters):
        model = loaded(WEIGHTED % last_weight, saving=EXTERNAL, **parameters)
        return tensorrt_options(model)["trt_engine_cache_path"]

    assert folder(4) == folder(4)
    assert len({folder(4), folder(5), folder(4, fp16=1), folder(4, batch_size=2)}) == 4


def test_migraphx_gets_its_cache_and_does_without_one_that_cannot_be_written(loaded, monkeypatch, caplog):
    model = loaded(DOUBLE, MigraphxWorker, fp16="on")
    with compiling(*model, OnnxOptions("migraphx")) as options:
        assert options.provider_options == {"migraphx_fp16_enable": "True"}
        assert Path(os.environ["ORT_MIGRAPHX_MODEL_CACHE_PATH"]).is_dir()
    monkeypatch.setenv("AMDINFER_CACHE_DIR", os.devnull)
    with compiling(*model, OnnxOptions("migraphx")):
        assert "ORT_MIGRAPHX_MODEL_CACHE_PATH" not in os.environ and "compiles at every load" in caplog.text


@pytest.mark.parametrize(
    ("graph", "shapes"), [(DOUBLE, [(64, 4)]), (DOUBLE.replace("n, ", "3, "), [(3, 4)]), (FREE, [])]
)
def test_the_load_runs_a_full_batch_or_says_that_it_cannot(loaded, monkeypatch, caplog, graph, shapes):
    seen, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda *given: seen.append(given[1]["x"].shape) or run(*given))
    MigraphxWorker(loaded(graph, MigraphxWorker, provider="cpu", warm_up="true")[1])
    assert seen == shapes and ("was not warmed up" in caplog.text) == (not shapes)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("TensorRT EP execution context enqueue failed.", DeviceFaultError),
        ("TensorRT EP failed to create engine from network.", DeviceFaultError),
        ("while running MGXKernel_graph_1 node. Status Message: Failed to call function", DeviceFaultError),
        ("TensorRT EP failed to call nvinfer1::IExecutionContext::setInputShape() for input", ExecutionError),
    ],
)
def test_a_providers_failure_is_not_blamed_on_the_input(message, kind):
    assert type(_failure(RuntimeError(f"Error in execution: {message}"))) is kind


def test_doctor_runs_a_provider_rather_than_trust_its_name():
    absent = next(name for name in ("migraphx", "tensorrt") if name not in available_providers())
    good, bad = (gpu._tried(name, name, "a fix", os.environ) for name in ("cpu", absent))
    assert (good.status, bad.status) == (OK, NOTE) and "has no" in bad.detail


def test_a_stream_of_the_callers_own_is_not_replaced_silently():
    options = OnnxOptions("tensorrt", cuda_options={"user_compute_stream": "7"}, follow_default_stream=True)
    with pytest.raises(ValueError, match="leave user_compute_stream out"):
        behind_default_stream(0, options)


@pytest.mark.gpu
@pytest.mark.parametrize("follows", [True, False])
def test_tensorrt_waits_for_a_copy_that_is_still_queued(loaded, follows):
    import cupy

    if "tensorrt" not in available_providers():
        pytest.skip("needs an onnxruntime with the tensorrt provider")
    config = ModelRunnerConfig(onnx=OnnxOptions("tensorrt", 0, follow_default_stream=follows))
    x, busy = cupy.zeros((8, 4), np.float32), cupy.ones((8192, 8192), np.float32)
    with ModelRunner(loaded(DOUBLE)[0], config) as runner:
        runner.executeInto({"x": x}, None)  # Building the engine would outlast the copy.
        with cupy.cuda.Stream.null if follows else cupy.cuda.Stream(non_blocking=True):
            x[...] = (busy @ busy)[:8, :4]
        assert (cupy.asarray(runner.executeInto({"x": x}, None)["y"]) == 2 * 8192).all()


def test_tensorrt_on_a_gpu_that_is_not_there_is_unavailable(monkeypatch):
    monkeypatch.setattr(providers, "require_provider", lambda _: None)  # As in the GPU build.
    with pytest.raises(DeviceUnavailableError, match="did not start"):
        behind_default_stream(99, OnnxOptions("tensorrt", follow_default_stream=True))
