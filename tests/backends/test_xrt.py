"""The xrt worker: alone, through real Triton on real XRT (no-op driver), and through Triton on the double."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from amdinfer_xrt.model import XrtWorker

import shm
import shm.xrt
from amdinfer_client import GrpcClient
from amdinfer_worker import BadInput, Settings, WorkerError
from shm.wrappers import PooledModel
from tests.support.mappings import file_position
from tests.support.observe import memfds
from tests.support.triton import CHECKOUT, RunningServer, wait_until
from tests.support.xclbin import SCALE_ADD, write_xclbin
from tests.support.xrt import EXAMPLE, PLATFORMS, Card, double_environment, noop_environment, using

COUNT = 50_000

# The real worker, which also says what XRT mapped for each user-pointer buffer, and how much it copied.
WITNESS = f"""
import dataclasses, sys
import numpy as np
sys.path.insert(0, {str(CHECKOUT / "backends")!r})
from amdinfer_worker import Tensor, triton_model
from amdinfer_xrt.model import XrtWorker
from tests.support.mappings import file_position

class Witness(XrtWorker):
    @classmethod
    def declare(cls, settings):
        declared = super().declare(settings)
        extra = [Tensor("mapped", np.int64, [-1, 2]), Tensor("copied", np.int64, [1])]
        return dataclasses.replace(declared, outputs=[*declared.outputs, *extra])

    def run(self, inputs, out):
        self.runner.copied_bytes = 0
        result = super().run(inputs, out)
        mapped = [file_position(buffer.address) for buffer in self.runner._buffers._wrapped.values()]
        copied = np.int64([self.runner.copied_bytes])
        return dict(result, mapped=np.int64(mapped).reshape(-1, 2), copied=copied)

TritonPythonModel = triton_model(Witness)
"""


def add_model(repository, name, backend="amdinfer_xrt", **parameters):
    write_xclbin(repository / name / "1/model.xclbin")
    lines = [
        f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}'
        for key, text in parameters.items()
    ]
    (repository / name / "config.pbtxt").write_text("\n".join([f'backend: "{backend}"', *lines]))


def example_repository(folder):
    repository = Path(shutil.copytree(EXAMPLE / "repository", folder / "repository"))
    write_xclbin(repository / "scale_add/1/scale_add.xclbin")
    return repository


def shared_vectors(seed=0):
    a, b = shm.empty([COUNT], np.float32), shm.empty([COUNT], np.float32)
    a[...], b[...] = np.random.default_rng(seed).integers(0, 1000, (2, COUNT))
    return {"a": a, "b": b}


class TestAlone:
    @pytest.fixture
    def settings(self, tmp_path):
        write_xclbin(tmp_path / "model.xclbin")
        defaults = {"kernel": "scale_add", "arguments": SCALE_ADD}
        return lambda **parameters: Settings(directory=tmp_path, parameters=defaults | parameters)

    @pytest.mark.parametrize("platform", PLATFORMS)
    def test_it_runs_and_blames_the_right_side(self, settings, platform):
        ones = np.ones(3, np.float32)
        with using(platform) as binding:
            worker = XrtWorker(settings(binding=binding.upper(), run_timeout="250"))
            assert (
                worker.run({"a": ones, "b": ones}, {})["c"].tolist() == [0 if "noop" in platform else 3.5] * 3
            )
            with pytest.raises(BadInput, match="axis 'n'"):
                worker.run({"a": ones, "b": ones[:2]}, {})
            if "double" in platform:
                Card().end_state = 8
                with pytest.raises(WorkerError, match=r"did not finish within 0\.25 s"):
                    worker.run({"a": ones, "b": ones}, {})
            worker.close()

    @pytest.mark.parametrize(
        ("parameters", "message"),
        [
            ({"arguments": "a, b, c"}, "'arguments' is wrong: cannot read the argument 'a'"),
            ({"arguments": SCALE_ADD.replace("uint32", "float32")}, "cannot take a float32 scalar for 'n'"),
            ({"kernel": "vadd"}, "has no kernel 'vadd'"),
            ({"model": "../elsewhere.xclbin"}, "not in the model's folder"),
            ({"binding": "opencl"}, "use 'c' or 'pyxrt'"),
            ({"device": "3"}, "could not open device 3"),
            ({"run_timeout": "0"}, "'run_timeout' must be from 1"),
        ],
    )
    def test_a_bad_config_is_refused_and_leaves_nothing_open(self, settings, parameters, message):
        with using("double-c"), pytest.raises(WorkerError, match=message):
            XrtWorker(settings(**parameters))

    def test_batching_needs_a_common_first_axis(self, settings):
        assert XrtWorker.declare(settings(batch_size="8")).max_batch_size == 8
        with pytest.raises(WorkerError, match="'gain' is"):
            XrtWorker.declare(settings(batch_size="8", arguments=SCALE_ADD + ", input float32 gain"))


class TestOnRealXrt:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        repository = example_repository(tmp_path_factory.mktemp("noop"))
        add_model(
            repository, "witness", "python", model="model.xclbin", kernel="scale_add", arguments=SCALE_ADD
        )
        (repository / "witness/1/model.py").write_text(WITNESS)
        with RunningServer(repository, env=noop_environment()) as server:
            yield server

    @pytest.mark.parametrize("transport", ["reference", "lane"])
    def test_xrts_mapped_address_is_the_callers_shared_mapping(self, server, transport):
        inputs = shared_vectors()
        with GrpcClient(server.grpc) as client:
            result = client.infer("witness", inputs, transport)
        mapped = set(map(tuple, result["mapped"].tolist()))
        assert {file_position(array.ctypes.data) for array in (*inputs.values(), result["c"])} <= mapped
        assert result["copied"].tolist() == [0]

    def test_tensors_from_the_wire_are_copied_once(self, server):
        with GrpcClient(server.grpc) as client:
            # A timeout sends it through Triton. The gateway's own blocks need no copy.
            result = client.infer("witness", shared_vectors(), "wire", parameters={"timeout": 0})
            assert result["copied"].tolist() == [3 * 4 * COUNT]

    def test_the_example_runs_and_stops_without_a_crash(self, server):
        (pid,) = server.worker_pids("scale_add")
        assert "libxrt_noop" in Path(f"/proc/{pid}/maps").read_text()
        with GrpcClient(server.grpc) as client:
            assert client.infer("scale_add", shared_vectors())["c"].shape == (COUNT,)
            client.modelUnload("scale_add")
            wait_until(lambda: not psutil.pid_exists(pid))
            assert client.infer("witness", shared_vectors())["c"].shape == (COUNT,)
        wait_until(lambda: "successfully unloaded 'scale_add'" in server.log())
        log = server.log()
        assert not any(sign in log for sign in ("Signal (", "terminate called", "Traceback", "[XRT] ERROR"))


class TestOnTheDouble:
    @pytest.fixture(scope="class")
    @classmethod
    def repository(cls, tmp_path_factory):
        return example_repository(tmp_path_factory.mktemp("double"))

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, repository):
        arguments = "inout int32 x[rows, 2] -> y, int32 5, uint32 2*rows"
        add_model(
            repository, "add", kernel="add_in_place", arguments=arguments, binding="pyxrt", batch_size=4
        )
        with RunningServer(repository, env=double_environment()) as server:
            yield server
            assert "XRT double:" not in server.log()

    @pytest.mark.parametrize("transport", ["wire", "reference", "lane"])
    def test_the_numbers_are_right(self, server, transport):
        with GrpcClient(server.grpc, transport=transport) as client:
            for seed in range(3):
                inputs = shared_vectors(seed)
                np.testing.assert_array_equal(
                    client.infer("scale_add", inputs)["c"], 2.5 * inputs["a"] + inputs["b"]
                )
            assert client.infer("add", {"x": np.int32([[1, 2]])})["y"].tolist() == [[6, 7]]

    def test_plain_tritonclient_can_call_it(self, server):
        x = np.arange(20, dtype=np.int32).reshape(10, 2)
        with (
            tritonclient.grpc.InferenceServerClient(server.grpc) as client,
            PooledModel(client, "add", device="cpu") as model,
        ):
            np.testing.assert_array_equal(model.infer({"x": x})["y"], x + 5)

    def test_a_pyxrt_bo_is_an_input(self, server):
        with using("double-pyxrt"), GrpcClient(server.grpc) as client:
            pyxrt = sys.modules["pyxrt"]
            bo = pyxrt.bo(pyxrt.device(0), 64, pyxrt.bo.normal, 0)
            shm.xrt.as_array(bo, np.float32)[...] = 2
            assert client.infer("scale_add", {"a": bo, "b": bo})["c"].tolist() == [7] * 16
            del bo

    def test_the_example_client_checks_the_example_kernel_and_its_pages_are_let_go(self, server):
        (pid,) = server.worker_pids("scale_add")
        before = memfds(pid)
        command = [sys.executable, EXAMPLE / "client.py", "--address", server.grpc]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.stdout == "1048576 elements are right (transport: reference)\n", done.stderr
        wait_until(lambda: memfds(pid) <= before, what="the worker to free its user-pointer buffers")

    def test_a_worker_can_be_loaded_from_parameters_alone(self, server, repository):
        xclbin = repository / "scale_add/1/scale_add.xclbin"
        parameters = {"model": str(xclbin), "kernel": "scale_add", "arguments": SCALE_ADD}
        inputs = shared_vectors()
        with GrpcClient(server.grpc) as client:
            result = client.infer(client.workerLoad("xrt", parameters), inputs)
        np.testing.assert_array_equal(result["c"], 2.5 * inputs["a"] + inputs["b"])
