"""The wrappers with a plain tritonclient and plain models. Defects are numbered as in docs/morpheus.md."""

import gc
import logging
import mmap
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

import shm.memory.named
from shm.wrappers import (
    InputWrapper,
    LossyConversionError,
    PooledModel,
    ResourcePool,
    ShmInputWrapper,
    TritonInOut,
)
from tests.support.buffers import memory_of, to_host
from tests.support.plain_models import tensors, write_plain_models
from tests.support.triton import RunningServer, free_port, wait_until
from tests.support.xrt import open_device

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FLAG = np.ones((2, 1), bool)
MIXED_SHAPES = {"wide": [8], "wide_out": [8]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = write_plain_models(tmp_path_factory.mktemp("repository"))
    (repository / "echo/1").mkdir(parents=True)
    (repository / "echo/config.pbtxt").write_text('backend: "amdinfer_echo"')
    shutil.copytree(repository / "unbatched", repository / "namesake")
    namesakes = tensors("input", ("same", "INT32", [2])) + tensors("output", ("same", "INT32", [-1]))
    (repository / "namesake/config.pbtxt").write_text(f'backend: "python"\n{namesakes}')
    with RunningServer(repository) as server:
        yield server


@pytest.fixture
def grpc(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        yield client
        assert regions(client) == set()


@pytest.fixture(params=["grpc", "http"])
def client(request, server, grpc):
    if request.param == "grpc":
        yield grpc
    else:
        with tritonclient.http.InferenceServerClient(server.http) as client:
            yield client


def regions(grpc):
    return {*grpc.get_system_shared_memory_status().regions, *grpc.get_cuda_shared_memory_status().regions}


def wrapper_for(client, model="batched", device="cpu", kind=ShmInputWrapper, **sizing):
    return kind(client, model, TritonInOut.from_model(client, model, **sizing), device=device)


def assert_equal(array, expected):
    np.testing.assert_array_equal(to_host(array), expected, strict=True)


class TestEveryMemory:
    @pytest.mark.parametrize("kind", [InputWrapper, ShmInputWrapper])
    def test_a_request_goes_through_the_region(self, client, memory, kind):
        with wrapper_for(client, device=memory.buffer, kind=kind) as wrapper:
            result = wrapper.infer({"x": memory.xp.asarray(X)})
            assert wrapper.transport == ("system" if memory.xp is np else "cuda")
        assert list(result) == ["x_out"] and isinstance(result["x_out"], memory.xp.ndarray)
        assert_equal(result["x_out"], X)

    def test_a_kernel_writes_the_input_and_reads_the_output_in_place(self, grpc, memory):
        with wrapper_for(grpc, device=memory.buffer) as wrapper:
            memory.store(wrapper.get_ptr("x"), X)
            inputs = [wrapper.build_input_from_ptr("x", X.shape)]
            result = grpc.infer("batched", inputs, outputs=[wrapper.build_output("x_out")])
            assert_equal(wrapper.get_output("x_out", result), X)
            assert_equal(memory.load(wrapper.get_ptr("x_out"), 6, np.float32), X.ravel())

    def test_a_producer_fills_the_inputs_array(self, grpc, memory):
        with wrapper_for(grpc, device=memory.buffer) as wrapper:
            slot = wrapper.get_array("x", X.shape)
            slot[...] = memory.xp.asarray(X)
            assert_equal(wrapper.infer({"x": slot})["x_out"], X)

    def test_defect_1_wrappers_of_one_config_share_nothing(self, grpc, memory):
        config = TritonInOut.from_model(grpc, "batched")
        make = partial(ShmInputWrapper, grpc, "batched", config, device=memory.buffer)
        with make() as first, make() as second:
            for wrapper, value in ((first, X), (second, -X)):
                memory.store(wrapper.get_ptr("x"), value)
            result = grpc.infer("batched", [first.build_input_from_ptr("x", X.shape)])
        assert_equal(result.as_numpy("x_out"), X)
        assert config == TritonInOut.from_model(grpc, "batched")

    def test_defect_4_size_and_shape_are_checked_and_strides_followed(self, grpc, memory):
        config = TritonInOut.from_model(grpc, "batched") | {"ids": TritonInOut("ids", 16, "INT32", [4, -1])}
        with ShmInputWrapper(grpc, "batched", config, device=memory.buffer) as wrapper:
            for shape in ((5, 3), (2, 6), (6,)):
                with pytest.raises(ValueError, match=r"does not fit in \[4, 3\]"):
                    wrapper.build_input("x", memory.xp.zeros(shape, "float32"))
            with pytest.raises(ValueError, match="needs 20 bytes, but has room for 16"):
                wrapper.build_input("ids", memory.xp.zeros((1, 5), "int32"))
            strided = memory.xp.arange(24, dtype="float32").reshape(3, 8).T[::2]
            assert_equal(wrapper.infer({"x": strided})["x_out"], to_host(strided))

    def test_defect_5_tensors_start_on_page_boundaries(self, grpc, memory):
        with wrapper_for(grpc, "unbatched", memory.buffer, shapes=MIXED_SHAPES) as wrapper:
            assert (wrapper.get_bytes("small"), wrapper.get_offset("small")) == (3, 0)
            assert (wrapper.get_bytes("wide"), wrapper.get_offset("wide")) == (64, mmap.PAGESIZE)
            result = wrapper.infer({"small": np.int8([1, 2, 3]), "wide": np.array([0.1, 0.2])})
        assert_equal(result["wide_out"], np.array([0.1, 0.2]))


def test_morpheuss_own_calls_work_unchanged(grpc):
    theirs = SimpleNamespace(
        name="x", bytes=48, datatype="FP32", shape=[4, 3], mapped_name="x", offset=0, ptr=None
    )
    answers = queue.Queue()

    def done(wrapper, result, error):
        pool.return_obj(wrapper)
        answers.put(error or result.as_numpy("x_out")[0, 0])

    with ResourcePool(create_fn=lambda: ShmInputWrapper(grpc, "batched", {"x": theirs}), max_size=2) as pool:
        for number in range(10):
            wrapper = pool.borrow_obj()
            inputs = [wrapper.build_input("x", X + number, force_convert_inputs=False)]
            outputs = [tritonclient.grpc.InferRequestedOutput("x_out")]
            grpc.async_infer(wrapper.model_name, inputs, partial(done, wrapper), outputs=outputs)
        assert sorted(answers.get(timeout=30) for _ in range(10)) == list(range(10))
    assert theirs.ptr is None


def test_our_own_workers_take_the_wrappers_too(client):
    with PooledModel(client, "echo", max_batch_size=4, require_shared_memory=True, device="cpu") as model:
        assert (list(model.inputs), list(model.outputs)) == (["input"], ["output"])
        assert_equal(model.infer({"input": np.uint32([41])})["output"], np.uint32([42]))


class TestConversion:
    @pytest.fixture
    def send(self, grpc):
        with wrapper_for(grpc, "unbatched", shapes=MIXED_SHAPES) as wrapper:
            yield lambda name, data, **options: wrapper.infer({name: data}, **options)

    @pytest.mark.parametrize("dtype", ["float32", "bool", "uint32", "int64", "uint64", ">f8"])
    def test_lossless_is_automatic(self, send, dtype):
        assert_equal(send("wide", np.array([0, 1], dtype))["wide_out"], np.array([0.0, 1.0]))

    @pytest.mark.parametrize(
        ("name", "output", "data", "forced"),
        [
            ("same", "same", np.array([1.5, 2.0]), np.int32([1, 2])),
            ("same", "same", np.int64([1, 2]), np.int32([1, 2])),
            ("same", "same", np.uint32([1, 2]), np.int32([1, 2])),
            ("wide", "wide_out", np.int64([-(2**53) - 1]), np.array([-(2.0**53)])),
        ],
    )
    def test_lossy_needs_force(self, send, name, output, data, forced):
        with pytest.raises(LossyConversionError, match=f"'{name}'.*force_convert_inputs"):
            send(name, data)
        assert_equal(send(name, data, force_convert_inputs=True)[output], forced)

    def test_what_is_no_real_number_is_never_converted(self, send):
        for data in (np.array(["1"]), np.array([1j])):
            with pytest.raises(TypeError, match="cannot become float64"):
                send("wide", data, force_convert_inputs=True)

    def test_a_conversion_is_logged_once(self, send, caplog):
        with caplog.at_level(logging.INFO, "shm"):
            for _ in range(2):
                send("wide", np.int16([1]))
        assert caplog.messages == ["converting input 'wide' of 'unbatched' from int16 to float64"]


def test_a_pyxrt_bo_is_an_input(grpc):
    rows = np.arange(48, dtype=np.float32).reshape(16, 3)
    with open_device("double-pyxrt") as device, PooledModel(grpc, "batched", device="cpu") as model:
        buffer = device.allocate(rows.nbytes, 0)
        buffer.write(rows)
        assert_equal(model.infer({"x": buffer.handle})["x_out"], rows)


def test_an_empty_tensor_keeps_its_type(client):
    with wrapper_for(client, "unbatched", shapes=MIXED_SHAPES) as wrapper:
        assert_equal(wrapper.infer({"wide": np.zeros(0)})["wide_out"], np.zeros(0))


def test_mistakes_name_their_cause(grpc):
    with pytest.raises(TypeError, match="InferenceServerClient"):
        InputWrapper("localhost:8001", "batched", {})
    with pytest.raises(ValueError, match="use Triton's names"):
        InputWrapper(grpc, "batched", {"x": TritonInOut("x", 4, "float32", [1])})
    with wrapper_for(grpc) as wrapper, pytest.raises(KeyError, match="which has x, ids"):
        wrapper.get_bytes("y")
    with pytest.raises(ValueError, match="closed"):
        wrapper.get_ptr("x")
    for sizing, message in [
        ({"max_batch_size": 5}, "from 1 to 4"),
        ({"shapes": {"y": [1]}}, "the model's tensors are"),
        ({"shapes": {"x": [4, 4]}}, r"declares as \[-1, 3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            TritonInOut.from_model(grpc, "batched", **sizing)


class TestWithoutSharedMemory:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        repository = write_plain_models(tmp_path_factory.mktemp("refusing"), ["batched"])
        flags = [
            f"--{flag}=shared-memory:key=secret"
            for flag in ("http-restricted-api", "grpc-restricted-protocol")
        ]
        with RunningServer(repository, *flags) as server:
            yield server

    @pytest.fixture
    def grpc(self, server):
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            yield client

    def test_a_server_that_refuses_gets_the_wire_or_an_error(self, client):
        with wrapper_for(client, kind=InputWrapper) as wrapper:
            assert wrapper.transport == "wire" and "restricted" in wrapper.reason
            assert_equal(wrapper.infer({"x": X.astype(np.float16)})["x_out"], X)
            wrapper.get_ptr("x")[: X.nbytes] = (-X).tobytes()
            result = client.infer("batched", [wrapper.build_input_from_ptr("x", X.shape)])
            assert_equal(result.as_numpy("x_out"), -X)
        with pytest.raises(InferenceServerException, match="restricted"):
            wrapper_for(client)

    def test_a_server_that_is_down_is_an_error(self):
        with (
            tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{free_port()}") as client,
            pytest.raises(InferenceServerException, match="UNAVAILABLE"),
        ):
            InputWrapper(client, "batched", {}, device="cpu")

    def test_a_full_dev_shm_gets_the_wire_or_an_error(self, grpc, monkeypatch):
        monkeypatch.setattr(shm.memory.named.shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        with wrapper_for(grpc, kind=InputWrapper) as wrapper:
            assert wrapper.transport == "wire" and "--shm-size" in wrapper.reason
            assert_equal(wrapper.infer({"x": X})["x_out"], X)
        with pytest.raises(MemoryError, match="--shm-size"):
            wrapper_for(grpc)


def test_defect_2_other_clients_regions_are_left_alone(client, grpc):
    with wrapper_for(grpc) as other:
        with PooledModel(client, "batched", device="cpu") as model:
            model.infer({"x": X})
            assert len(regions(grpc)) == 2
        assert regions(grpc) == {other.region_name}


def test_defect_2_a_region_that_another_client_dropped_is_registered_again(client, grpc):
    with wrapper_for(client) as wrapper:
        grpc.unregister_system_shared_memory()
        assert_equal(wrapper.infer({"x": X})["x_out"], X)


def test_defect_3_names_differ_between_processes_and_exit_unregisters(server, grpc):
    code = f"""
import sys, tritonclient.grpc
from shm.wrappers import ShmInputWrapper
wrapper = ShmInputWrapper(tritonclient.grpc.InferenceServerClient("{server.grpc}"), "batched", {{}})
print(wrapper.region_name, flush=True)
sys.stdin.read()
"""
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with start([sys.executable, "-c", code]) as first, start([sys.executable, "-c", code]) as second:
        names = {process.stdout.readline().strip() for process in (first, second)}
        assert len(names) == 2 and regions(grpc) == names
    assert (first.returncode, second.returncode, regions(grpc)) == (0, 0, set())


def test_defect_3_closing_waits_until_triton_lets_go(grpc):
    with wrapper_for(grpc) as wrapper:
        inputs = [wrapper.build_input("x", X), wrapper.build_input("stall", FLAG)]
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            grpc.infer("batched", inputs, outputs=[wrapper.build_output("x_out")], client_timeout=0.1)
    assert regions(grpc) == set()


def test_defect_3_a_dropped_wrapper_is_unregistered_once_its_inputs_are_gone(grpc):
    built = wrapper_for(grpc).build_input("x", X)
    wrapper_for(grpc).close()
    assert_equal(grpc.infer("batched", [built]).as_numpy("x_out"), X)
    del built
    gc.collect(0)
    assert len(regions(grpc)) == 1  # The collector may run on any thread, so it makes no call.
    with wrapper_for(grpc) as wrapper:
        assert regions(grpc) == {wrapper.region_name}


@pytest.mark.parametrize(("shapes", "room"), [({}, 0), ({"ids": [4, 100]}, 1600)])
def test_defect_6_a_variable_length_is_not_the_batch_size(client, shapes, room):
    with wrapper_for(client, shapes=shapes) as wrapper:
        assert wrapper.get_bytes("ids") == room
        for length in (1, 100):
            ids = np.arange(4 * length, dtype=np.int32).reshape(4, length)
            assert_equal(wrapper.infer({"ids": ids})["ids_out"], ids)


def test_defect_6_bytes_travel_in_the_message(grpc):
    sized_as_pointers = {"words": TritonInOut("words", 16, "BYTES", [2])}
    with ShmInputWrapper(grpc, "unbatched", sized_as_pointers, device="cpu") as wrapper:
        built = wrapper.build_input("words", ["é" * 20, b"a\0"])
        assert (wrapper.get_bytes("words"), built.shape()) == (0, [2])
    assert built._get_content() == b"\x28\0\0\0" + "é".encode() * 20 + b"\x02\0\0\0a\0"


def test_defect_7_the_device_is_the_callers_and_its_copy_ends_before_the_request(grpc):
    """On an FPGA's terms, which need no GPU; the next three tests are on CUDA's."""
    with memory_of("double-c") as memory, wrapper_for(grpc, device=memory.buffer) as wrapper:
        assert (wrapper.device, wrapper.get_ptr("x").bank) == ("xrt:0", 1)
        wrapper.build_input("x", X)
        assert_equal(memory.load(wrapper.get_ptr("x"), 6, np.float32), X.ravel())


@pytest.mark.gpu
def test_defect_7_the_region_is_on_the_current_gpu(grpc):
    import cupy

    index = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(index), wrapper_for(grpc, device="auto", kind=InputWrapper) as wrapper:
        pointer = wrapper.get_ptr("x")
        assert isinstance(pointer, cupy.cuda.MemoryPointer) and pointer.device_id == index
        assert grpc.get_cuda_shared_memory_status().regions[wrapper.region_name].device_id == index


@pytest.mark.gpu
def test_defect_7_the_region_is_not_a_block_of_cupys_pool(grpc):
    import cupy

    pool = cupy.get_default_memory_pool()
    cupy.empty(64 << 20, "uint8")  # leaves a free block, whose start the next array takes
    neighbour = cupy.zeros(1000, "float32")
    used = pool.used_bytes()
    with wrapper_for(grpc, device="cuda:0") as wrapper:
        assert pool.used_bytes() == used
        assert_equal(wrapper.infer({"x": X})["x_out"], X)
    assert not neighbour.any()


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
def test_defect_7_a_request_waits_for_the_producers_stream(grpc, in_place):
    import cupy

    source = """extern "C" __global__ void late(float* x) {
        for (long long start = clock64(); clock64() - start < 300000000;) {}
        x[threadIdx.x] = threadIdx.x;
    }"""
    with wrapper_for(grpc, device="cuda:0") as wrapper, cupy.cuda.Stream(non_blocking=True):
        wrapper.build_input("x", -X)
        x = wrapper.get_array("x", X.shape) if in_place else cupy.zeros(X.shape, "float32")
        cupy.RawKernel(source, "late")((1,), (6,), (x,))
        built = wrapper.build_input_from_ptr("x", X.shape) if in_place else wrapper.build_input("x", x)
        assert_equal(grpc.infer("batched", [built]).as_numpy("x_out"), X)


def test_defect_8_outputs_arrive_in_the_region(client):
    with wrapper_for(client) as wrapper:
        result = client.infer(
            "batched", [wrapper.build_input("x", X)], outputs=[wrapper.build_output("x_out")]
        )
        assert_equal(wrapper.get_array("x_out", X.shape), X)
        view = wrapper.get_output("x_out", result, copy=False)
        assert np.shares_memory(view, wrapper.get_array("x_out"))
        # An output that was not asked for in the region is not read from it.
        result = client.infer("batched", [wrapper.build_input("x", -X)])
        assert_equal(wrapper.get_output("x_out", result), -X)


def test_defect_9_errors_reach_the_caller_and_the_wrapper_returns(client):
    with PooledModel(client, "batched", device="cpu", pool_size=1, timeout=10) as model:
        with model.pool.borrow() as before:
            pass
        with pytest.raises(InferenceServerException, match="asked to fail"):
            model.infer({"x": X, "fail": FLAG})
        with pytest.raises(LossyConversionError):
            model.infer({"x": X.astype(np.float64)})
        assert_equal(model.infer({"x": X})["x_out"], X)
        with model.pool.borrow(0) as after:
            assert after is before


def test_defect_9_a_request_times_out_and_its_memory_is_not_used_again(grpc):
    with PooledModel(grpc, "batched", device="cpu", pool_size=1) as model:
        with model.pool.borrow() as late, pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            late.infer({"x": -X, "stall": FLAG}, timeout=0.1)
        assert late.closed
        assert_equal(model.infer({"x": X})["x_out"], X)

    # Triton refuses to drop a region in use, so a later wrapper does it.
    wait_until(lambda: wrapper_for(grpc).close() or not regions(grpc))


def test_defect_11_mappings_stay_with_their_model(grpc):
    inputs, outputs = {"x": "features"}, {"x_out": "probs"}
    with PooledModel(grpc, "batched", input_mapping=inputs, output_mapping=outputs, device="cpu") as mapped:
        assert (inputs, outputs) == ({"x": "features"}, {"x_out": "probs"})
        inputs.clear()
        assert_equal(mapped.infer({"features": X, "seq_ids": X})["probs"], X)
    with PooledModel(grpc, "batched", device="cpu") as plain:
        assert list(plain.infer({"x": X})) == ["x_out"]
        with pytest.raises(KeyError, match=r"takes x, .* but got features"):
            plain.infer({"features": X})


def test_an_output_with_an_inputs_name_is_described_as_itself(grpc):
    with PooledModel(grpc, "namesake", input_mapping={"same": "in"}, output_mapping={"same": "out"}) as model:
        assert model.inputs == {"same": TritonInOut("same", 8, "INT32", [2], "in")}
        assert model.outputs == {"same": TritonInOut("same", 0, "INT32", [-1], "out")}
        assert_equal(model.infer({"in": np.int32([4, 5])})["out"], np.int32([4, 5]))


def test_defect_12_a_model_that_does_not_batch(client):
    wide = np.arange(100.0)
    with PooledModel(client, "unbatched", device="cpu") as model:
        result = model.infer({"wide": wide, "same": np.int32([4, 5])})
    assert_equal(result["wide_out"], wide)
    assert_equal(result["same"], np.int32([4, 5]))


def test_defect_12_no_batch_is_above_the_limit(grpc, memory):
    rows = np.arange(33, dtype=np.float32).reshape(11, 3)
    ids = np.zeros((11, 2), np.int32)
    with PooledModel(grpc, "batched", device=memory.buffer) as model:
        result = model.infer({"x": memory.xp.asarray(rows), "ids": ids})
        with pytest.raises(ValueError, match="equal rows"):
            model.infer({"x": rows, "ids": ids[:3]})
    assert_equal(result["x_out"], rows)
    assert_equal(result["ids_out"], ids)


def test_threads_each_get_their_own_answer(grpc):
    with PooledModel(grpc, "batched", device="cpu", pool_size=3) as model, ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda number: model.infer({"x": X + number})["x_out"], range(100))
        assert [result[0, 0] for result in results] == list(range(100))
