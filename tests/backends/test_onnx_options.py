"""A config written for NVIDIA's ONNX Runtime backend, as it reaches ONNX Runtime."""

import os

import numpy as np
import onnxruntime
import psutil
import pytest
from amdinfer_onnxruntime.model import OnnxWorker
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from amdinfer_worker import WorkerError
from amdinfer_worker.config import settings_from
from amdinfer_worker.loading.cores import usable_cores
from amdinfer_worker.loading.fields import unread_fields
from amdinfer_worker.onnx_serving.options import gpu_provider, onnx_options
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.workers import run

TENSORRT = """optimization { execution_accelerators { gpu_execution_accelerator [
    { name: "tensorrt"
      parameters { key: "precision_mode" value: "FP16" }
      parameters { key: "max_workspace_size_bytes" value: "1024" }
      parameters { key: "trt_engine_cache_enable" value: "0" } },
    { name: "cuda" parameters { key: "use_tf32" value: "0" } } ] } }"""


@pytest.fixture
def configured(tmp_path):
    write_onnx(tmp_path, DOUBLE)

    def settings(text="", device="cpu", **parameters):
        message = text_format.Parse(f'name: "m" {text}', model_config_pb2.ModelConfig())
        for key, value in parameters.items():
            message.parameters[key].string_value = str(value)
        config = json_format.MessageToDict(message, preserving_proto_field_name=True)
        return settings_from(config, tmp_path, device)

    return settings


def engine_of(worker):
    return worker._session._runner._replicas[0]._engine


def test_tritons_parameters_reach_the_session(configured):
    shrinkage, allocator = (
        "memory.enable_memory_arena_shrinkage",
        "session.use_device_allocator_for_initializers",
    )
    parameters = {"intra_op_thread_count": 3, "inter_op_thread_count": 5, "execution_mode": 1}
    worker = OnnxWorker(
        configured(enable_mem_pattern="off", **parameters, **{shrinkage: "cpu:0", allocator: 1})
    )
    options = engine_of(worker)._wrapper.get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 5)
    assert (options.execution_mode, options.enable_mem_pattern) == (
        onnxruntime.ExecutionMode.ORT_PARALLEL,
        False,
    )
    assert options.get_session_config_entry(allocator) == "1"
    assert engine_of(worker).run_options.get_run_config_entry(shrinkage) == "cpu:0"
    assert run(worker, x=np.ones((1, 4), np.float32))["y"].tolist() == [[2] * 4]
    assert (
        not engine_of(OnnxWorker(configured(enable_mem_arena=0)))
        ._wrapper.get_session_options()
        .enable_cpu_mem_arena
    )


@pytest.mark.parametrize(
    ("level", "name"), [(-1, "ENABLE_BASIC"), (0, "ENABLE_ALL"), (1, "ENABLE_EXTENDED"), (2, "DISABLE_ALL")]
)
def test_the_graph_level_means_what_it_does_on_triton(configured, level, name):
    worker = OnnxWorker(configured(f"optimization {{ graph {{ level: {level} }} }}"))
    assert engine_of(worker)._wrapper.get_session_options().graph_optimization_level.name == f"ORT_{name}"
    assert unread_fields(worker.settings.config, worker.settings.fields_read) == []


def test_accelerators_become_provider_options(configured):
    settings = configured(TENSORRT, "cuda:1", cudnn_conv_algo_search=1, gpu_mem_limit=4096)
    options = onnx_options(settings, gpu_provider(settings), {})
    assert (options.provider, options.device_id, options.follow_default_stream) == ("tensorrt", 1, True)
    expected = {
        "trt_fp16_enable": "True",
        "trt_max_workspace_size": "1024",
        "trt_engine_cache_enable": "False",
    }
    assert options.provider_options.items() >= expected.items()
    assert options.cuda_options == {
        "use_tf32": "0",
        "cudnn_conv_algo_search": "HEURISTIC",
        "gpu_mem_limit": "4096",
    }


@pytest.mark.parametrize("device", ["cpu", "cuda:99"])
def test_fields_that_have_no_effect_are_named(configured, device):
    text = TENSORRT.replace("{ gpu_", '{ cpu_execution_accelerator { name: "openvino" } gpu_')
    settings = OnnxWorker(
        configured(f'{text} cc_model_filenames {{ key: "7.5" value: "a" }}', device)
    ).settings
    named = [
        line.split("'")[1].rpartition(".")[2] for line in unread_fields(settings.config, settings.fields_read)
    ]
    assert named == ["cc_model_filenames", "cpu_execution_accelerator", "gpu_execution_accelerator"]


@pytest.mark.parametrize(
    ("text", "parameters", "error"),
    [
        (TENSORRT.replace("FP16", "FP4"), {}, "precision_mode must be one of"),
        (TENSORRT.replace("max_workspace", "workspace"), {}, "no parameter 'workspace_size_bytes'"),
        (TENSORRT.replace('"cuda"', '"abacus"'), {}, "'abacus' is unknown"),
        ("", {"execution_mode": 2}, "'execution_mode' must be from 0 to 1"),
        ("", {"intra_op_thread_count": "many"}, "'intra_op_thread_count' must be a whole number"),
        ('model_operations { op_library_filename: "ops.so" }', {}, "'ops.so', which was not found"),
        ('model_operations { op_library_filename: "model.onnx" }', {}, "cannot load the operators in"),
    ],
)
def test_a_wrong_option_is_refused_by_name(configured, text, parameters, error):
    with pytest.raises(WorkerError, match=error):
        OnnxWorker(configured(text, "cuda:99" if "accelerator" in text else "cpu", **parameters))


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 32),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        (
            "3:cpu,cpuacct:/docker/a1",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_the_default_thread_count_keeps_within_the_cpu_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**contents, "proc/self/cgroup": f"4:cpuset:/\n{membership}"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores
