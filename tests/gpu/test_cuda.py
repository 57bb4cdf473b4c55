import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import amdinfer_client as amd
import shm
from shm.tensors.dtypes import BY_TRITON_NAME
from tests.support.exactness import TRANSPORTS, check_exact
from tests.support.observe import metric
from tests.support.probe_models import add_foreign, add_worker, foreign_tensors
from tests.support.triton import CHECKOUT, RunningServer, wait_until

pytestmark = pytest.mark.gpu
sharing = pytest.mark.parametrize("transport", ["reference", "lane"])
ON_GPU = "instance_group [{kind: KIND_GPU, gpus: [0]}]"
LENGTH = 1 << 20
SLOW_FILL = """
extern "C" __global__ void slow_fill(float* x, float value, int length) {
    for (long long start = clock64(); clock64() - start < 600000000LL;) {}
    for (int i = threadIdx.x; i < length; i += blockDim.x) x[i] = value;
}
"""


@pytest.fixture(scope="module")
def cupy():
    import cupy

    return cupy


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def add_bundled(repository, name, backend, config):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(f'backend: "amdinfer_{backend}"\n{ON_GPU}\n{config}')
    return repository / name / "1"


def parameters(**values):
    return "\n".join(
        f'parameters {{key: "{key}" value {{string_value: "{value}"}}}}' for key, value in values.items()
    )


@pytest.fixture(scope="module")
def scripts(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if bool(x.sum() > 0) else x - 1

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(144, 5)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(torch.nn.Sequential(*layers).eval()), torch.jit.script(Branching())


@pytest.fixture(scope="module")
def server(tmp_path_factory, scripts):
    repository = tmp_path_factory.mktemp("gpu")
    for name, worker in {
        "double": "GpuDouble",
        "rows": "GpuRows",
        "identity": "GpuIdentity",
        "host": "AddOne",
    }.items():
        add_worker(repository, name, worker)
    add_foreign(repository, "foreign", foreign_tensors(LENGTH))
    add_bundled(repository, "preprocess", "preprocess", parameters(height=20, width=30, bgr="true"))
    net = parameters(input_size=8, output_classes=5, batch_size=4)
    scripts[0].save(add_bundled(repository, "net", "ptzendnn", net) / "model.pt")
    scripts[1].save(add_bundled(repository, "branching", "ptzendnn", foreign_tensors(3)) / "model.pt")
    with RunningServer(repository) as running:
        yield running


@pytest.fixture
def client(server):
    with amd.HttpClient(server.http, timeout=120) as made:
        yield made


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_host_tensors_come_back_exact_from_a_gpu_worker(client, transport):
    check_exact(client, transport)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_device_tensors_come_back_exact_and_on_the_device(client, cupy, transport):
    for type_name, dtype in BY_TRITON_NAME.items():
        cube = cupy.asarray(np.random.default_rng(1).integers(0, 100, (20, 30, 50)).astype(dtype))
        views = cube, cube[3:], cube.T, cube[:, ::2], cube[:, :0]
        for rank, array in [
            *(("cube", view) for view in views),
            ("scalar", cube[1, 2, 3]),
            ("flat", cube[1, 2]),
        ]:
            (back,) = client.infer("identity", {f"{type_name}_{rank}": array}, transport).values()
            assert (type(back), back.dtype, back.shape) == (cupy.ndarray, dtype, array.shape)
            assert cupy.array_equal(back, array)


@sharing
@pytest.mark.parametrize("maker", ["shm", "cupy", "torch"])
def test_the_worker_reads_a_slice_of_the_callers_own_allocation(
    client, cupy, torch, transport, maker, tmp_path
):
    whole = {
        "shm": lambda: shm.empty(LENGTH, "float32", "cuda:0"),
        "cupy": lambda: cupy.empty(LENGTH, "float32"),
        "torch": lambda: torch.empty(LENGTH, device="cuda"),
    }[maker]()
    whole[:] = 0
    x = whole[1001:3001]
    x[:] = 1
    assert shm.is_shared(x)
    gate = {"started": str(tmp_path / "started"), "until": str(tmp_path / "go")}
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(client.infer, "double", {"x": x}, transport, parameters=gate)
        wait_until(lambda: pending.done() or (tmp_path / "started").exists())
        x[-1] = 21
        cupy.cuda.Device().synchronize()
        (tmp_path / "go").touch()
        result = pending.result()
    assert (result.reason, result["y"].get().tolist()) == ("", [2] * 1999 + [42])


@sharing
@pytest.mark.parametrize("allocator", ["malloc_async", "malloc_managed"])
def test_memory_that_cannot_be_exported_is_copied_once_and_says_so(client, cupy, transport, allocator):
    x = cupy.ndarray(LENGTH, "float32", getattr(cupy.cuda, allocator)(4 * LENGTH))
    x[:] = 3
    result = client.infer("double", {"x": x}, transport)
    assert "copied once on the GPU" in result.reason
    assert (result["y"] == 6).all()


@pytest.mark.parametrize("transport", ["reference", "lane", "triton-shm"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_long_kernel_on_the_producers_stream_finishes_first(client, cupy, torch, transport, library):
    x = cupy.zeros(LENGTH, "float32")
    client.infer("double", {"x": x}, transport)
    fill = cupy.RawKernel(SLOW_FILL, "slow_fill")
    for value in (5, 7):
        if library == "cupy":
            with cupy.cuda.Stream(non_blocking=True) as stream:
                fill((1,), (256,), (x, np.float32(value), np.int32(LENGTH)))
                assert not stream.done
                y = client.infer("double", {"x": x}, transport)["y"]
        else:
            tensor = torch.from_dlpack(x)
            with torch.cuda.stream(side := torch.cuda.Stream()):
                torch.cuda._sleep(600_000_000)
                tensor.fill_(value)
                assert not side.query()
                y = client.infer("double", {"x": tensor}, transport)["y"]
        assert (y == 2 * value).all()


@sharing
def test_a_freed_and_reused_address_never_serves_stale_data(server, client, cupy, transport):
    addresses = []
    for value in range(12):
        memory = cupy.cuda.Memory(4 * LENGTH)
        x = cupy.ndarray(LENGTH, "float32", cupy.cuda.MemoryPointer(memory, 0))
        x[:] = value
        addresses.append(memory.ptr)
        assert (client.infer("double", {"x": x}, transport)["y"] == 2 * value).all()
        del x, memory
    assert len(set(addresses)) < len(addresses)


def test_memory_that_the_caller_frees_returns_to_the_gpu(client, cupy):
    memory = cupy.cuda.Memory(4 << 30)
    client.infer("double", {"x": cupy.ndarray(4, "float32", cupy.cuda.MemoryPointer(memory, 0))}, "lane")
    free = cupy.cuda.runtime.memGetInfo()[0]
    del memory
    wait_until(lambda: cupy.cuda.runtime.memGetInfo()[0] > free + (3 << 30), 10)


@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
def test_a_stage_keeps_order_across_overlapped_uploads_and_batches(client, cupy, place):
    def slots(stage, shape):
        for n in range(60):
            slot = stage.borrow({"x": shape}, device=place)
            slot["x"][...] = n
            slot["x"][..., 0] = -n
            yield slot

    stage = amd.InferenceStage(client, "double")
    for n, result in enumerate(stage.map(slots(stage, (LENGTH,)))):
        assert (result["y"][0], result["y"][1:].min(), result["y"][1:].max()) == (-2 * n, 2 * n, 2 * n)
    stage = amd.InferenceStage(client, "rows")
    results = list(stage.map(slots(stage, (2, 5000))))
    assert [(float(each["y"][1, -1]), float(each["y"][0, 0])) for each in results] == [
        (-2 * n, 2 * n) for n in range(60)
    ]
    assert max(int(result["batch"][0]) for result in results) > 2


def test_a_foreign_model_gets_tritons_cuda_shared_memory(server, client, cupy):
    import tritonclient.http

    result = client.infer("foreign", {"x": cupy.ones(LENGTH, "float32")})
    assert (result.transport, type(result["y"]), float(result["y"].min())) == ("triton-shm", cupy.ndarray, 2)
    with tritonclient.http.InferenceServerClient(server.http) as plain:
        assert plain.get_cuda_shared_memory_status()


@sharing
def test_a_cpu_worker_takes_device_arrays_through_the_host(client, cupy, transport):
    result = client.infer("host", {"x": cupy.ones(2 * LENGTH, "float32")[::2]}, transport)
    assert "runs on the CPU" in result.reason
    assert (type(result["y"]), float(result["y"].min())) == (cupy.ndarray, 2)


def test_running_out_of_gpu_memory_is_named_on_both_sides(client, cupy):
    with pytest.raises(amd.BadStatus, match="the worker is out of memory"):
        client.infer("double", {"x": [1]}, "lane", parameters={"hoard": True})
    assert client.infer("double", {"x": [1]}, "lane")["y"] == 2
    held = []
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"):
        held.extend(shm.empty(60 << 30, "uint8", "cuda:0") for _ in range(100))
    held.clear()


def test_a_gpu_that_the_server_cannot_see_is_named(client, cupy, monkeypatch):
    from shm.cuda import memory

    client.infer("double", {"x": cupy.ones(LENGTH, "float32")})  # So that the pool is not renamed too.
    # With one GPU in the machine, the caller has to call it by another's UUID.
    monkeypatch.setattr(memory, "gpu_uuids", lambda: [bytes(range(16))])
    x = cupy.ndarray(LENGTH, "float32", cupy.cuda.MemoryPointer(cupy.cuda.Memory(4 * LENGTH), 0))
    with pytest.raises(amd.TransportError, match="cannot see GPU-00010203-"):
        client.infer("double", {"x": x})


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("shm.empty(4, 'f4', 'cuda:99')", "there is no cuda:99"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''; shm.empty(4, 'f4', 'cuda')", "sees no GPU"),
        ("a = shm.empty(4, 'f4', 'cuda'); os.wait() if os.fork() else shm.empty(4, 'f4', 'cuda')", "'spawn'"),
    ],
)
def test_a_gpu_that_the_caller_cannot_use_is_named(program, cause):
    command = [sys.executable, "-c", f"import os, shm; {program}"]
    assert cause in subprocess.run(command, capture_output=True, text=True, cwd=CHECKOUT, check=False).stderr


@pytest.mark.parametrize("size", [(1, 1), (11, 17), (20, 30), (1080, 1920)])
def test_preprocess_matches_torchs_bilinear_resize(client, torch, size):
    images = torch.randint(0, 256, (2, *size, 3), dtype=torch.uint8, device="cuda")
    rgb = images.flip(3).permute(0, 3, 1, 2).double() / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device="cuda")[
        ..., None, None
    ]
    expected = (torch.nn.functional.interpolate(rgb, (20, 30), mode="bilinear") - mean) / deviation
    for given in (images, images.cpu().numpy()):
        pixels = torch.from_dlpack(client.infer("preprocess", {"image": given})["pixel_values"])
        torch.testing.assert_close(pixels.cuda(), expected.float(), atol=1e-4, rtol=0)


@sharing
def test_the_pytorch_worker_matches_in_process_before_and_after_it_captures_a_graph(
    server, client, torch, scripts, transport
):
    net = scripts[0].cuda()
    for rows in (1, 3, 3, 4, 3, 1, 4, 4, 3):
        x = torch.randn(rows, 3, 8, 8, device="cuda")
        output = torch.from_dlpack(client.infer("net", {"input": x}, transport)["output"])
        torch.testing.assert_close(output, net(x).detach(), atol=1e-3, rtol=1e-3)
    assert server.log().count("cannot be a CUDA graph") <= 1  # Only the model that branches.
    assert metric(server, "amdinfer_worker_restarts_total", model="net") == 0


def test_a_model_that_branches_on_its_data_runs_without_a_graph(server, client):
    answers = [client.infer("branching", {"x": [x] * 3}, "lane")["y"][0] for x in (1, 2, -1, 3, -2)]
    assert answers == [2, 3, -2, 4, -3]
    assert "cannot be a CUDA graph" in server.log()
