"""The compose file's two services, each in namespaces of its own and with Docker's 64 MB of /dev/shm."""

import os
import shutil
import socket
import stat
from functools import partial

import pytest

from shm.protocol.handshake import connect_to_file
from tests.support.compose import compose_config, start_service
from tests.support.containers import CHANGES_USER, as_program, checkout_image
from tests.support.observe import memfds
from tests.support.probe_models import add_foreign, add_worker
from tests.support.suspension import suspended
from tests.support.triton import CHECKOUT, wait_until

ADDRESS = "unix:/run/amdinfer/http"
LARGE = 154_000_000
FOREIGN = """
input [{name: "x", data_type: TYPE_FP32, dims: [-1]}]
output [{name: "y", data_type: TYPE_FP32, dims: [-1]}]
"""


def add_one(address, model, nbytes, transport="auto"):
    import numpy as np

    import amdinfer
    import shm

    x = shm.empty(nbytes // 4, np.float32)
    x[:] = np.arange(x.size) % 1000
    try:
        result = amdinfer.HttpClient(address).infer(model, {"x": x}, transport)
    except (amdinfer.RuntimeError, MemoryError) as error:
        return {"error": str(error)}
    assert np.array_equal(result["y"], x + 1)
    return {"transport": result.transport, "reason": result.reason}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèles partagés")
    folder.chmod(0o755)
    shutil.copytree(CHECKOUT / "model_repository/invertimage", folder / "invertimage")
    add_worker(folder, "probe", "Probe")
    add_foreign(folder, "foreign", FOREIGN)
    return folder


@pytest.fixture(scope="module")
def services(repository):
    return compose_config(AMDINFER_MODELS=str(repository))["services"]


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    return tmp_path_factory.mktemp("volumes")


@pytest.fixture(scope="module")
def server(services, volumes):
    with start_service(checkout_image(), services["server"], volumes) as container:
        yield container.wait_for("tritonserver: ready")


@pytest.fixture
def pipeline(server, services, volumes):
    return partial(start_service, checkout_image(), services["pipeline"], volumes)


def test_the_sample_pipeline_uses_a_lane(pipeline):
    assert pipeline().output() == "20 frames by lane\n"


def hold_a_tensor(address):
    import signal

    import numpy as np

    import amdinfer
    import shm

    x = shm.empty(1 << 20, np.float32)
    x[:] = 0
    client = amdinfer.HttpClient(address)
    assert client.infer("probe", {"x": x})["y"][0] == 1
    print("the tensor was sent")
    signal.pause()


def nobody_listens_on(path):
    """The server's gateway has a socket in the volume too."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            connect_to_file(probe, path)
        except ConnectionRefusedError:
            return True


def test_the_worker_maps_the_pipelines_own_pages_and_lets_go_when_it_dies(server, pipeline, volumes):
    (worker,) = [p for p in server.main_process.children(True) if "/probe/" in "".join(p.cmdline()[1:2])]
    with pipeline(command=as_program(hold_a_tensor, ADDRESS)) as container:
        caller = container.wait_for("the tensor was sent").main_process
        for kind in ("net", "ipc", "mnt", "pid"):
            namespaces = {os.readlink(f"/proc/{pid}/ns/{kind}") for pid in (worker.pid, caller.pid, "self")}
            assert len(namespaces) == 3, kind
        if CHANGES_USER:
            assert (worker.uids().real, caller.uids().real) == (10001, 10002)
        shared = memfds(caller.pid) & memfds(worker.pid)
        assert shared
        assert all(stat.S_ISSOCK(file.stat().st_mode) for file in (volumes / "sockets").iterdir())
    wait_until(lambda: not shared & memfds(worker.pid))

    (left_behind,) = filter(nobody_listens_on, (volumes / "sockets").glob("amdinfer-*"))
    pipeline(command=as_program(add_one, ADDRESS, "probe", 1 << 20)).result()
    assert not left_behind.exists()


@pytest.mark.parametrize(("asked", "used"), [("auto", "reference"), ("lane", "lane")])
def test_tensors_larger_than_dev_shm_are_shared(pipeline, asked, used):
    answer = pipeline(command=as_program(add_one, ADDRESS, "probe", LARGE, asked)).result()
    assert answer == {"transport": used, "reason": ""}


@pytest.mark.parametrize(
    ("model", "transport"), [("probe", "triton-shm"), ("foreign", "wire"), ("foreign", "auto")]
)
def test_a_transport_that_cannot_fit_says_what_it_needs(server, model, transport):
    error = server.call(add_one, ADDRESS, model, 80_000_000, transport)["error"]
    assert "error" not in server.call(add_one, ADDRESS, model, 1 << 20, transport)
    assert all(part in error for part in ("80,00", "/dev/shm", "--shm-size")), error


def test_the_gateway_needs_no_room_in_dev_shm(server):
    assert server.call(add_one, ADDRESS, "probe", 80_000_000, "wire")["transport"] == "wire"


def test_a_model_that_is_not_ours_takes_the_wire(pipeline):
    answer = pipeline(command=as_program(add_one, ADDRESS, "foreign", 1 << 20)).result()
    assert answer["transport"] == "wire" and "same /dev/shm" in answer["reason"]


@pytest.mark.parametrize("transport", ["auto", "stage"])
@pytest.mark.parametrize("variable", ["AMDINFER_SHM_DIR", "AMDINFER_SHM_ALLOW_UIDS"][: 1 + CHANGES_USER])
def test_a_missing_setting_means_the_wire_and_is_named(pipeline, services, variable, transport):
    environment = {k: v for k, v in services["pipeline"]["environment"].items() if k != variable}
    if transport == "stage":
        command = [*services["pipeline"]["command"], "--frames=1"]
        said = pipeline(command=command, environment=environment).output()
    else:
        said = pipeline(
            command=as_program(add_one, ADDRESS, "probe", 1 << 20), environment=environment
        ).output()
    assert "wire" in said and variable in said


def test_the_health_check_follows_the_server(server, repository):
    assert server.exec(["amdinfer-healthcheck"]).returncode == 0
    assert server.exec(["amdinfer-healthcheck", "--models-in", "/models"]).returncode == 0

    add_worker(repository, "late", "Touch")
    check = server.exec(["amdinfer-healthcheck", "--models-in", "/models"])
    assert (check.returncode, check.stderr) == (1, "unhealthy: not ready: late\n")

    (triton,) = [process for process in server.main_process.children() if process.name() == "tritonserver"]
    with suspended(triton.pid):
        check = server.exec(["amdinfer-healthcheck", "--timeout=0.2"])
    assert check.returncode == 1 and check.stderr.startswith("unhealthy: ")


def test_sigterm_ends_the_server_cleanly(server):
    assert server.stop() == 0
