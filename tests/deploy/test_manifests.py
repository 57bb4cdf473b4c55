"""The Kubernetes manifests, against Kubernetes' own validation and KServe's schema."""

import copy
import json
import subprocess

import pytest

from tests.support.kserve_schema import kserve_faults
from tests.support.kubernetes import FOLDER, api_server, manifests
from tests.support.programs import output_of

KSERVE_CLASSES = {"ServingRuntime": "V1alpha1ServingRuntime", "InferenceService": "V1beta1InferenceService"}


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """Applies in a namespace with the strictest pod security, where a warning is a failure."""
    with api_server(tmp_path_factory.mktemp("cluster")) as kubectl:
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "test", "labels": labels}}
        output_of(*kubectl, "create", "-f", "-", input=json.dumps(namespace))
        command = [
            *kubectl,
            "apply",
            "-n",
            "test",
            "--dry-run=server",
            "--validate=strict",
            "--warnings-as-errors",
        ]

        def run(*flags, document=None):
            return subprocess.run(
                [*command, *flags], input=json.dumps(document), capture_output=True, text=True
            )

        yield run


@pytest.mark.parametrize(("folder", "count"), [("sidecar", 1), ("replicated", 5)])
def test_kubernetes_accepts(apply, folder, count):
    done = apply("-k", FOLDER / folder)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("created") == count


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"livenesProbe": {}}, "livenesProbe"), ({"securityContext": {"runAsUser": 0}}, "PodSecurity")],
)
def test_kubernetes_refuses_a_spoiled_copy(apply, change, complaint):
    deployment = copy.deepcopy(manifests("replicated")["Deployment"])
    deployment["spec"]["template"]["spec"]["containers"][0].update(change)
    done = apply("-f", "-", document=deployment)
    assert done.returncode and complaint in done.stderr


@pytest.mark.parametrize("kind", KSERVE_CLASSES)
def test_kserves_schema_accepts(kind):
    document = manifests("kserve")[kind]
    assert document["apiVersion"] == f"serving.kserve.io/{KSERVE_CLASSES[kind].removesuffix(kind).lower()}"
    assert kserve_faults(document, KSERVE_CLASSES[kind]) == []


def test_kserves_schema_refuses_a_spoiled_copy():
    runtime = copy.deepcopy(manifests("kserve")["ServingRuntime"])
    runtime["spec"]["container"] = runtime["spec"].pop("containers")
    runtime["spec"]["supportedModelFormats"][0]["version"] = 2
    assert sorted(kserve_faults(runtime, KSERVE_CLASSES["ServingRuntime"])) == [
        ".spec.container is unknown",
        ".spec.containers is missing",
        ".spec.supportedModelFormats.0.version is not a str",
    ]


def test_kubernetes_accepts_the_pod_in_the_kserve_runtime(apply):
    runtime = manifests("kserve")["ServingRuntime"]["spec"]
    spec = {key: runtime[key] for key in ("containers", "volumes")}
    done = apply(
        "-f", "-", document={"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_objects_refer_to_each_other():
    """Kubernetes accepts a name that leads nowhere."""
    objects = manifests("replicated")
    deployment, service = objects["Deployment"], objects["Service"]
    pod = deployment["spec"]["template"]
    (server,) = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert objects["PodDisruptionBudget"]["spec"]["selector"] == deployment["spec"]["selector"]
    assert {port["targetPort"] for port in service["spec"]["ports"]} <= set(ports)
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(ports["metrics"])
    assert (
        objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    )
    backend = objects["Ingress"]["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
    assert backend["name"] == service["metadata"]["name"]
    assert backend["port"]["name"] in [port["name"] for port in service["spec"]["ports"]]

    runtime, model = manifests("kserve")["ServingRuntime"], manifests("kserve")["InferenceService"]
    model = model["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["modelFormat"]["name"] in [
        known["name"] for known in runtime["spec"]["supportedModelFormats"]
    ]
