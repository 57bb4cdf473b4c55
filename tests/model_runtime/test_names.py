"""Every name in Graphcore's Python reference is here, with its documented defaults."""

import operator
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest

import model_runtime as mr

MAPPING = "items keys values"
RING = """__repr__ getState invalidate isValid label numBuffers readAvailable readComplete readLock readReset
    reset write writeComplete writeLock"""
PREDICATES = """predAnchorsPolicies predProgramFlowLoad predProgramFlowMain predProgramFlowSave
    predProgramIndexes predProgramNotAssigned"""
DOCUMENTED = {
    "OptionFlags": "at clear set",
    "DeviceWaitStrategy": "NO_WAIT.name WAIT_WITH_TIMEOUT WAIT_FOREVER",
    "DeviceWaitConfig": "__repr__ sleepTime strategy timeout",
    "DeviceConstraints": "__repr__ requiresRemoteBuffersSupport",
    "Device": "__repr__ attach detach getId getNumIPUs ipuVersion",
    "DeviceManager": """createIpuModelDevice createSimulatorDevice createSmallIpuModelDevice getDevice
        getSpecificDevice ipuHardwareVersion tryGetDevice tryGetSpecificDevice""",
    "TensorMemoryView": "__repr__ data data_size_in_bytes",
    "ConstTensorMemoryView": "__repr__ data data_size_in_bytes",
    "TensorMemory": "__repr__ data data_size_in_bytes getView",
    "FuturePyArrayMemory": "get numpy wait",
    "FuturePyArrayMemoryView": "get numpy wait",
    "FutureTensorMemoryView": "get wait",
    "FutureTensorMemory": "get wait",
    "InputMemoryView": MAPPING,
    "OutputMemoryView": MAPPING,
    "OutputMemory": MAPPING,
    "OutputFutureMemoryView": f"{MAPPING} wait",
    "OutputFutureMemory": f"{MAPPING} wait",
    "OutputFuturePyArrayMemoryView": f"{MAPPING} wait",
    "OutputFuturePyArrayMemory": f"{MAPPING} wait",
    "ReplicaIdToOutputMemoryView": MAPPING,
    "ReplicaIdToDevice": MAPPING,
    "PopefPaths": "append clear count extend insert pop remove",
    "DataDesc": "__repr__ data_type name numpy_data_type popef_contains_tensor_data shape size_in_bytes",
    "ModelRunnerConfig": """__repr__ auto_reset batch_size_timeout_ns batching_dim check_package_hash
        data_parallel_timeout_ns device_wait_config flush_on_waiting_outputs frozen_inputs
        is_batch_size_timeout_enabled max_look_ahead replica_to_device replica_to_save_programs_outputs
        replication_factor request_tracepoints_buffer_size ring_buffer_size_multiplier run_save_programs
        thread_safe timeout_ns validate_io_params""",
    "ModelRunner": """__repr__ execute executeAsync getExecuteInputs getExecuteOutputs getModelInputs
        getModelOutputs""",
    "PopefDataUsagePolicy": "USE_POPEF_DATA_IF_ANY.name USE_USER_DATA",
    "AnchorCallbackPolicy": "BIND_USER_CB.name BIND_EMPTY_CB SKIP_CB",
    "predicate_factory.popef_data_usage": PREDICATES,
    "predicate_factory.anchor_callbacks": PREDICATES,
    "ring_size_multiplier_factory": "ringSizeMultForMainProgs ringSizeMultForProgs",
    "SpscRingBuffer": RING,
    "InputRingBuffer": RING,
    "OutputRingBuffer": RING,
    "InputData": "__repr__ data data_size readStartCallback",
    "OutputData": "__repr__ data data_size writeCompleteCallback",
    "InputQueue": "__repr__ enqueue",
    "OutputQueue": "__repr__ enqueue",
    "QueueManager": "__repr__ disconnectAll flushAll inputQueue inputs outputQueue outputs resetAll",
    "HandlerType": "Input.name Output",
    "LaunchPolicy": "Immediate.name Deferred",
    "SessionConfig": "__repr__ check_package_hash max_look_ahead policy pred_tensor_data wait_config",
    "Session": """anchorsNotConnectedToCallbacks bindToDevice createQueueManager
        errorIfAnchorsAreNotConnectedToCallbacks getInputAnchors getUserInputAnchors getUserOutputAnchors
        model reload runLoadPrograms runMainPrograms runPrograms runSavePrograms setCallbackForAnchor stop
        unloadFromDevice""",
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_documented_name(name, negate):
    assert name.split(".")[0] in mr.__all__
    owner = operator.attrgetter(name)(mr)
    if name == "DataDesc":
        owner = mr.DataDesc("x", 8, [2], mr.popef.DataType.F32)
    elif name == "QueueManager":
        owner = mr.Session(negate).createQueueManager()
    for member in DOCUMENTED[name].split():
        assert operator.attrgetter(member)(owner) is not object.__repr__


def test_null_predicates():
    assert mr.null_anchor_callback_predicate is None
    assert mr.null_popef_data_usage_predicate is None


def test_defaults():
    config, wait = mr.ModelRunnerConfig(), mr.DeviceWaitConfig()
    assert (config.replication_factor, config.ring_buffer_size_multiplier) == (1, 2)
    assert (config.timeout_ns, config.batching_dim) == (timedelta(seconds=5), 0xFFFFFFFF)
    assert config.validate_io_params and not (config.thread_safe or config.auto_reset)
    assert (wait.strategy.name, wait.timeout, wait.sleepTime) == (
        "NO_WAIT",
        timedelta(0),
        timedelta(seconds=15),
    )
    assert mr.SessionConfig().policy is mr.LaunchPolicy.Deferred


def test_a_misspelt_option_is_an_error():
    with pytest.raises(AttributeError):
        mr.ModelRunnerConfig().batch_dim = 0


@pytest.mark.parametrize(
    "option, value",
    [
        ("run_save_programs", True),
        ("check_package_hash", False),
        ("max_look_ahead", 3),
        ("data_parallel_timeout_ns", timedelta(seconds=1)),
        ("request_tracepoints_buffer_size", 5),
    ],
)
def test_an_ipu_option_warns_at_the_callers_line(negate, option, value):
    with pytest.warns(mr.IpuOptionWarning, match=option) as caught:
        runner = mr.ModelRunner(negate, mr.ModelRunnerConfig(**{option: value}))
    assert caught[0].filename == __file__
    assert runner.execute({"x": np.float32([[1, 2]])})["y"].tolist() == [[-1, -2]]


def test_ipu_options_elsewhere_warn_at_the_callers_line(negate):
    manager, flags = mr.DeviceManager(), mr.OptionFlags([("syncConfiguration", "intraReplicaAndAll")])
    on_cpu = mr.DeviceConstraints(kind="cpu")
    for option, call in [
        ("max_look_ahead", lambda: mr.Session(negate, mr.SessionConfig(max_look_ahead=1))),
        ("tiles_per_ipu", lambda: manager.createIpuModelDevice(mr.popef.Model(negate), 4)),
        ("tiles_per_ipu", lambda: manager.createSimulatorDevice(1, 4, 2)),
        ("syncConfiguration", lambda: manager.getDevice(1, flags, constrains=on_cpu)),
        ("syncConfiguration", lambda: manager.tryGetDevice(1, flags, constrains=on_cpu)),
    ]:
        with pytest.warns(mr.IpuOptionWarning, match=option) as caught:
            call()
        assert caught[0].filename == __file__


def test_reading_a_model_loads_no_large_library(negate, tmp_path):
    (tmp_path / "m.onnx").write_bytes(negate)
    program = (
        "import sys, model_runtime; print(model_runtime.popef.Model(sys.argv[1]).inputs[0].name,"
        "{'onnx', 'onnxruntime', 'torch', 'cupy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.onnx"], text=True)
    assert output == "x set()\n"


def test_popef_paths_takes_the_documented_keywords():
    paths = mr.PopefPaths()
    paths.extend(L=["a"])
    paths.append(x="c")
    paths.insert(i=1, x="b")
    paths.remove(x="a")
    assert (paths.count(x="b"), paths.pop(i=0), paths) == (1, "b", ["c"])
