import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import model_runtime as mr

A, B = np.float32([[1, 2], [3, 4]]), np.float32([[10, 20], [30, 40]])


def read_only(array):
    array.flags.writeable = False
    return array


def test_dicts_give_arrays_and_views_give_memory(arithmetic):
    runner = mr.ModelRunner(arithmetic)
    arrays = runner.execute({"a": A, "b": read_only(B.copy())})
    assert type(arrays) is dict
    assert (arrays["sum"].tolist(), arrays["product"].tolist()) == ((A + B).tolist(), (A * B).tolist())
    memory = runner.execute(mr.InputMemoryView(a=A, b=A))
    assert (type(memory), type(memory["sum"])) == (mr.OutputMemory, mr.TensorMemory)
    assert np.frombuffer(memory["sum"], np.float32).tolist() == [2, 4, 6, 8]
    assert arrays["sum"].tolist() == (A + B).tolist()


@pytest.mark.parametrize("inputs, outputs", [(dict, dict), (mr.InputMemoryView, mr.OutputMemoryView)])
def test_preallocated_outputs_with_changing_shapes(arithmetic, inputs, outputs):
    runner = mr.ModelRunner(arithmetic)
    for rows in (2, 1, 0, 2):
        total, product = np.zeros((2, rows, 2), np.float32)
        assert runner.execute(inputs(a=A[:rows], b=B[:rows]), outputs(sum=total, product=product)) is None
        assert (total.tolist(), product.tolist()) == ((A + B)[:rows].tolist(), (A * B)[:rows].tolist())


def test_some_outputs_preallocated(arithmetic):
    runner, product = mr.ModelRunner(arithmetic), np.zeros_like(A)
    first = runner.executeInto({"a": A, "b": B}, {"product": product})
    assert first["product"] is product and product.tolist() == (A * B).tolist()
    second = runner.executeInto({"a": A, "b": A}, {"product": product})
    runner.close()
    assert (first["sum"].tolist(), second["sum"].tolist()) == ((A + B).tolist(), (A + A).tolist())
    with pytest.raises(mr.InvalidTensorError, match=r"no memory for outputs \['sum'\]"):
        runner.execute({"a": A, "b": B}, {"product": product})


def test_no_reference_to_the_callers_memory_is_kept(negate):
    runner, source, target = mr.ModelRunner(negate), A.copy(), A.copy()
    runner.execute({"x": source}, {"y": target})
    references = weakref.ref(source), weakref.ref(target)
    del source, target
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    "product, message",
    [
        (bytearray(15), "has 15 bytes, and needs 16"),
        (np.zeros((1, 2), np.float32), r"float32 \[2, 2\] is refused: it is float32 \[1, 2\]"),
        (np.zeros((2, 2)), "it is float64"),
        (np.zeros((2, 2), ">f4"), "it is >f4"),
        (bytes(16), "read-only"),
        (read_only(np.zeros((2, 2), np.float32)), "read-only"),
        (np.zeros((2, 4), np.float32)[:, ::2], "strided"),
        (np.zeros((2, 2), np.float32, order="F"), "strided"),
    ],
)
def test_unsuitable_output_memory_is_refused_before_the_run(arithmetic, product, message):
    runner, total = mr.ModelRunner(arithmetic), np.zeros_like(A)
    for call in (runner.execute, runner.executeAsync):
        with pytest.raises(mr.InvalidTensorError, match=message):
            call({"a": A, "b": B}, {"sum": total, "product": product})
    runner.close()
    assert not total.any()


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"a": A}, "missing input 'b'"),
        ({"a": A, "b": B, "c": B}, "'c' is not an input.*'a' float32"),
        ({"a": A, "b": B.T}, "strided"),
        ({"a": A, "b": B.astype(np.int32)}, "it is int32"),
        ({"a": A, "b": B.view(np.uint8).ravel()}, "it is uint8"),
        ({"a": A, "b": B.reshape(1, 4)}, r"it is float32 \[1, 4\]"),
        ({"a": A, "b": bytes(12)}, "needs a multiple of 8"),
        ({"a": A, "b": None}, "NoneType"),
    ],
)
def test_unsuitable_inputs_are_refused_even_after_good_ones(arithmetic, inputs, message):
    runner = mr.ModelRunner(arithmetic)
    runner.execute({"a": A, "b": B})
    with pytest.raises(mr.InvalidTensorError, match=message):
        runner.execute(inputs)


def test_outputs_must_not_share_memory_or_be_unknown(arithmetic):
    runner, target = mr.ModelRunner(arithmetic), np.zeros_like(A)
    with pytest.raises(mr.InvalidTensorError, match="overlap"):
        runner.execute({"a": A, "b": B}, {"sum": target, "product": target})
    with pytest.raises(mr.InvalidTensorError, match="'total' is not an output"):
        runner.execute({"a": A, "b": B}, {"total": target, "product": A.copy()})


def test_without_validation_arrays_are_bytes_but_sizes_still_count(negate):
    runner = mr.ModelRunner(negate, mr.ModelRunnerConfig(validate_io_params=False))
    target = np.zeros(16, np.uint8)
    runner.execute({"x": A.view(np.int16)}, {"y": target})
    assert target.view(np.float32).tolist() == [-1, -2, -3, -4]
    with pytest.raises(mr.InvalidTensorError, match="needs 16"):
        runner.execute({"x": A}, {"y": target[:15]})


def test_an_output_may_overwrite_an_input(build):
    runner = mr.ModelRunner(build("(float[n, n] x) => (float[n, n] y) { y = Transpose(x) }"))
    square = np.arange(81, dtype=np.float32).reshape(9, 9)
    expected = square.T.tolist()
    runner.execute({"x": square}, {"y": square})
    assert square.tolist() == expected


def test_outputs_that_are_inputs_or_weights(build):
    graph = "(float[2] x) => (float[2] x, float[2] w, float[2] y) <float[2] w = {5, 6}> { y = Add(x, w) }"
    runner, source = mr.ModelRunner(build(graph)), np.float32([1, 2])
    for given in ("", "y", "xwy", ""):
        targets = {name: np.zeros(2, np.float32) for name in given}
        results = {**runner.executeInto({"x": source}, targets), **targets}
        assert {name: each.tolist() for name, each in results.items()} == {
            "x": [1, 2],
            "w": [5, 6],
            "y": [6, 8],
        }
        for each in results.values():
            each[:] = 0


def test_an_output_whose_size_depends_on_the_data(build):
    runner = mr.ModelRunner(build("(float[n] x) => (int64[1, found] y) { y = NonZero(x) }"))
    inputs, room = {"x": np.float32([0, 5, 0, 7])}, mr.TensorMemory(32)
    assert np.frombuffer(runner.executeAsync(inputs)["y"], np.int64).tolist() == [1, 3]
    assert runner.executeInto(inputs, {"y": room})["y"].tolist() == [[1, 3]]
    assert np.frombuffer(room, np.int64).tolist() == [1, 3, 0, 0]
    with pytest.raises(mr.ExecutionError, match="came to 16 bytes, and its memory has 8"):
        runner.execute(inputs, {"y": bytearray(8)})
    guarded = np.full(4, -1)
    with pytest.raises(mr.ExecutionError):
        runner.execute(inputs, {"y": guarded[:1].reshape(1, 1)})
    assert guarded.tolist() == [-1] * 4


@pytest.mark.parametrize(
    "onnx_type, dtype",
    [("bool", bool), ("float16", np.float16), ("uint64", np.uint64), ("bfloat16", ml_dtypes.bfloat16)],
)
@pytest.mark.parametrize("axes, value", [("", 1), ("[2]", [0, 1])])
def test_element_types_and_scalars(build, onnx_type, dtype, axes, value):
    runner = mr.ModelRunner(build(f"({onnx_type}{axes} x) => ({onnx_type}{axes} y) {{ y = Identity(x) }}"))
    source = np.array(value, dtype)
    target = np.zeros_like(source)
    runner.execute({"x": source}, {"y": target})
    allocated = runner.execute({"x": source[()]})["y"]
    assert (allocated.dtype, allocated.tolist(), target.tolist()) == (dtype, value, value)


def test_strings(build):
    runner = mr.ModelRunner(build("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    target = np.empty(2, object)
    runner.execute({"x": np.array(["é", "ab"])}, {"y": target})
    assert target.tolist() == ["éé", "abab"]
    with pytest.raises(mr.InvalidTensorError, match="uint8"):
        runner.execute({"x": bytes(8)})


@pytest.mark.parametrize("preallocated", [False, True])
def test_a_weight_is_replaced_for_one_request_only(scale, preallocated):
    runner = mr.ModelRunner(scale)
    for weights, factor in (({}, 10), ({"factor": np.float32(3)}, 3), ({}, 10)):
        results = runner.executeInto({"x": A, **weights}, {"y": np.zeros_like(A)} if preallocated else {})
        assert results["y"].tolist() == (A * factor).tolist()


def test_frozen_inputs_keep_the_value_that_they_had(arithmetic, scale):
    config, frozen = mr.ModelRunnerConfig(), B.copy()
    config.frozen_inputs["b"] = frozen
    runner = mr.ModelRunner(arithmetic, config=config)
    frozen[:] = 0
    assert [each.name for each in runner.getExecuteInputs()] == ["a"]
    assert [each.name for each in runner.getModelInputs()] == ["a", "b"]
    for outputs in ({}, {"sum": np.zeros_like(A)}, {"sum": np.zeros_like(A)}):
        assert runner.executeInto({"a": A}, outputs)["sum"].tolist() == (A + B).tolist()
    with pytest.raises(mr.InvalidTensorError, match="'b' is not an input to give"):
        runner.execute({"a": A, "b": B})

    runner = mr.ModelRunner(scale, mr.ModelRunnerConfig(frozen_inputs={"factor": np.float32(2)}))
    assert runner.execute({"x": A})["y"].tolist() == (A * 2).tolist()


def test_descriptions(scale):
    runner = mr.ModelRunner(scale)
    source, factor = runner.getModelInputs()
    source.shape[0] = 9
    assert (source.shape, source.declared_shape, source.size_in_bytes) == ([1, 2], ("n", 2), 8)
    assert (source.data_type, source.numpy_data_type()) == (mr.popef.DataType.F32, np.float32)
    assert (source.popef_contains_tensor_data, factor.popef_contains_tensor_data) == (False, True)
    assert [each.name for each in runner.getExecuteInputs() + runner.getModelOutputs()] == ["x", "y"]


def test_replicas_are_separate_copies_on_their_own_devices(build):
    model = build("(float[2] x) => (float[2] y) { y = RandomUniformLike<seed=1.0>(x) }")
    device = mr.DeviceManager().createIpuModelDevice(1)
    runner = mr.ModelRunner(model, mr.ModelRunnerConfig(replication_factor=2, replica_to_device={1: device}))
    inputs = {"x": A[0]}
    first, second = (runner.execute(inputs)["y"].tolist() for _ in range(2))
    assert first != second
    assert runner.execute(inputs, 1)["y"].tolist() == first
    assert runner.executeAsync(inputs, replica_id=1)["y"].numpy().tolist() == second

    device.detach()
    with pytest.raises(mr.StateError, match="detached"):
        runner.execute(inputs, replica_id=1)
    assert runner.execute(inputs)["y"].shape == (2,)
    for replica_id in (2, -1):
        with pytest.raises(ValueError, match="has 0 to 1"):
            runner.execute(inputs, replica_id=replica_id)


@pytest.mark.parametrize("thread_safe", [False, True])
def test_threads_get_their_own_answers(negate, thread_safe):
    runner = mr.ModelRunner(negate, mr.ModelRunnerConfig(thread_safe=thread_safe))

    def call(number):
        target = np.zeros((number % 7 + 1, 2), np.float32)
        runner.execute({"x": np.full_like(target, number)}, {"y": target})
        return set(target.flat)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(800))) == [{-number} for number in range(800)]


@pytest.mark.parametrize("auto_reset", [False, True])
def test_auto_reset_loads_the_model_again_after_a_fault(build, auto_reset):
    # The seeded generator starts over in a new session, which shows whether there was a reset.
    model = build(
        "(int64[1] n) => (float[m] y) { x = ConstantOfShape(n) y = RandomUniformLike<seed=1.0>(x) }"
    )
    runner = mr.ModelRunner(model, mr.ModelRunnerConfig(auto_reset=auto_reset))

    def draw(count):
        return runner.execute({"n": np.int64([count])})["y"].tolist()

    first = draw(2)
    with pytest.raises(mr.ExecutionError) as bad_request:
        draw(-1)
    assert bad_request.type is mr.ExecutionError and draw(2) != first
    with pytest.raises(mr.DeviceFaultError):
        draw(2**56)
    assert (draw(2) == first) is auto_reset


@pytest.mark.parametrize(
    "options, message",
    [
        ({"replication_factor": 0}, "at least 1"),
        ({"ring_buffer_size_multiplier": 0}, "at least 1"),
        ({"batching_dim": -1}, "give an axis"),
        ({"timeout_ns": -1}, "negative"),
        ({"replica_to_device": {1: None}}, "names replica 1"),
        ({"replica_to_save_programs_outputs": {0: {"y": A}}}, "never be written"),
        ({"frozen_inputs": {"z": A}}, "'z' is not an input"),
    ],
)
def test_bad_options(negate, options, message):
    with pytest.raises(ValueError, match=message):
        mr.ModelRunner(negate, mr.ModelRunnerConfig(**options))


@pytest.mark.parametrize(
    "provider, package",
    [
        ("CUDAExecutionProvider", "onnxruntime-gpu"),
        ("TensorRT", "TensorRT"),
        ("migraphx", "onnxruntime-migraphx"),
        ("Vitis-AI", "onnxruntime-vitisai"),
    ],
)
def test_an_absent_provider_never_runs_on_the_cpu(negate, provider, package):
    options = mr.OnnxOptions(provider, device_id=0)
    if options.provider in mr.available_providers():
        pytest.skip("this vendor runtime is installed")
    with pytest.raises(mr.DeviceUnavailableError, match=package):
        mr.ModelRunner(negate, mr.ModelRunnerConfig(onnx=options))


def test_onnx_options_reach_the_session(negate):
    with pytest.raises(ValueError, match="choose from auto, cpu, cuda"):
        mr.OnnxOptions("tpu")
    options = mr.OnnxOptions("cpu", threads=1, optimization="none")
    runner = mr.ModelRunner(negate, mr.ModelRunnerConfig(onnx=options))
    settings = runner._replicas[0]._engine._wrapper.get_session_options()
    assert (settings.intra_op_num_threads, settings.graph_optimization_level.name) == (1, "ORT_DISABLE_ALL")
    options = mr.OnnxOptions("cpu", session_config={"session.disable_cpu_ep_fallback": "1"})
    with pytest.raises(mr.ModelFileError, match="fallback"):
        mr.ModelRunner(negate, mr.ModelRunnerConfig(onnx=options))
