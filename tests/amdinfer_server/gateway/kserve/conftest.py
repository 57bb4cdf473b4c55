from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.probe_models import add_foreign, add_worker, foreign_tensors
from tests.support.triton import RunningServer

FORGETFUL = """
class Forgetful(Probe):
    def run(self, inputs, out):
        if "forget" not in inputs.parameters:
            out["y"][:] = inputs["x"]
        out["y"][0] = out["y"][-1] = 1
        return out

TritonPythonModel = triton_model(Forgetful)
"""
PIPELINE = """
platform: "ensemble"
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
ensemble_scheduling { step {
  model_name: "probe" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
} }
"""


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The same models behind the gateway, and on Triton alone."""
    repository = tmp_path_factory.mktemp("pair")
    for worker in ("Identity", "Probe", "Rows", "Count", "ReverseWords"):
        add_worker(repository, worker.lower(), worker)
    add_foreign(repository, "foreign", f"max_batch_size: 4 {foreign_tensors(3)}")
    (repository / "pipeline/1").mkdir(parents=True)
    (repository / "pipeline/config.pbtxt").write_text(PIPELINE)
    spare = tmp_path_factory.mktemp("spare")
    add_worker(spare, "spare", "Rows")
    add_worker(spare, "mortal", "Probe")
    add_worker(spare, "counted", "Rows")
    add_worker(spare, "patient", "Rows", "dynamic_batching { max_queue_delay_microseconds: 60000000 }")
    add_worker(spare, "forgetful", "Probe")
    with (spare / "forgetful/1/model.py").open("a") as file:
        file.write(FORGETFUL)
    flags = [
        f"--model-repository={spare}",
        *(f"--load-model={folder.name}" for folder in repository.iterdir()),
    ]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        starts = [pool.submit(RunningServer, repository, f"--gateway={on}", *flags) for on in (True, False)]
        servers = [stack.enter_context(start.result()) for start in starts if not start.exception()]
        assert len(servers) == 2, [start.exception() for start in starts]
        yield SimpleNamespace(gateway=servers[0], triton=servers[1])


@pytest.fixture(scope="session")
def gateway(pair):
    return pair.gateway
