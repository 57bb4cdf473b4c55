"""The manifests' own commands and probes, run in namespaces as a kubelet would run them."""

import shutil

import pytest

from tests.support.containers import Container, checkout_image
from tests.support.kubernetes import manifests
from tests.support.triton import CHECKOUT


@pytest.fixture
def repository(tmp_path):
    shutil.copytree(CHECKOUT / "model_repository/invertimage", tmp_path / "models/invertimage")
    return tmp_path / "models"


def start(container, *flags, env=None, **options):
    security = container["securityContext"]
    user = f"{security['runAsUser']}:{security['runAsGroup']}" if "runAsUser" in security else None
    env = {entry["name"]: entry.get("value") for entry in container.get("env", [])} | (env or {})
    return Container(checkout_image(), [*container["args"], *flags], user=user, env=env, **options)


def http_status(port, path):
    import http.client

    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", path)
    return connection.getresponse().status


def passes(running, container, name):
    probe = container[name]
    if "exec" in probe:
        return running.exec(probe["exec"]["command"]).returncode == 0
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
    port = probe["httpGet"]["port"]
    return running.call(http_status, ports.get(port, port), probe["httpGet"]["path"]) == 200


def test_a_sidecar_is_called_with_no_copy_and_no_volume(repository):
    pod = manifests("sidecar")["Pod"]["spec"]
    (server,), (pipeline,) = pod["initContainers"], pod["containers"]
    with start(server, volumes={"/models:ro": repository}).wait_for("tritonserver: ready") as running:
        assert passes(running, server, "startupProbe") and passes(running, server, "livenessProbe")
        assert start(pipeline, "--frames=3", network=running).output() == "3 frames by lane\n"


def try_to_change_the_endpoints():
    import amdinfer

    client = amdinfer.HttpClient("127.0.0.1:8000")
    refusals = []
    for change in (client.workerLoad, client.modelLoad, client.workerUnload, client.modelUnload):
        try:
            change("invertimage")
        except amdinfer.RuntimeError as error:
            refusals.append(str(error))
    return refusals, client.modelList()


def test_a_replica_keeps_its_endpoints_and_its_probes_notice_a_lost_model(repository):
    (server,) = manifests("replicated")["Deployment"]["spec"]["template"]["spec"]["containers"]
    options = {"env": {"AMDINFER_API_KEY": "secret"}, "volumes": {"/models:ro": repository}}
    with start(server, "--restart-limit=0", **options).wait_for("tritonserver: ready") as running:
        assert all(passes(running, server, f"{kind}Probe") for kind in ("startup", "readiness", "liveness"))
        assert running.call(http_status, 8000, "/v2/models/invertimage") == 403

        refusals, models = running.call(try_to_change_the_endpoints)
        assert ["--model-control-mode=none" in refusal for refusal in refusals] == [True] * 4
        assert models == ["invertimage"]

        for process in running.main_process.children(recursive=True):
            if "/invertimage/" in "".join(process.cmdline()[1:2]):
                process.kill()
        running.wait_for("gave up")
        assert not passes(running, server, "readinessProbe")
        assert not passes(running, server, "livenessProbe")


def invert_on_both_protocols():
    import numpy as np

    import amdinfer

    clients = amdinfer.HttpClient("127.0.0.1:8080"), amdinfer.GrpcClient("127.0.0.1:9000")
    image = np.full((1, 1, 3), 5, np.uint8)
    return [client.infer("invertimage", {"image": image})["inverted"].ravel().tolist() for client in clients]


def test_the_kserve_runtime_serves_kserves_folder_on_kserves_ports(repository):
    (server,) = manifests("kserve")["ServingRuntime"]["spec"]["containers"]
    with start(server, volumes={"/mnt/models:ro": repository}) as running:
        assert passes(running.wait_for("tritonserver: ready"), server, "readinessProbe")
        assert running.call(invert_on_both_protocols) == [[250] * 3] * 2
