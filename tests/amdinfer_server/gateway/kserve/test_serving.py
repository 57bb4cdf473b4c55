"""What the gateway adds: lanes for strangers, model control, one set of books, and its pages."""

import html
import json
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

import shm
from amdinfer_client import BadStatus, GrpcClient, HttpClient
from amdinfer_server.cli import main
from shm.protocol import descriptor, frames
from shm.protocol.reserved import DESCRIPTOR_PARAMETER
from tests.support.front_door import binary, call, floats, grpc_floats, grpc_stub
from tests.support.suspension import suspended
from tests.support.triton import wait_until


@pytest.fixture(params=["http", "grpc"])
def stock(request, gateway):
    client = getattr(tritonclient, request.param).InferenceServerClient(getattr(gateway, request.param))
    yield client
    client.unload_model("spare")
    client.close()


def index(client):
    if isinstance(client, tritonclient.grpc.InferenceServerClient):
        return {row["name"]: row for row in client.get_model_repository_index(as_json=True)["models"]}
    return {row["name"]: row for row in client.get_model_repository_index()}


def load(server, name, config=None):
    parameters = {"config": json.dumps(config)} if config else {}
    return call(server.http, f"/v2/repository/models/{name}/load", {"parameters": parameters})


def metrics(server, model):
    totals = Counter()
    for name, labels, value in re.findall(
        r"^(\w+)\{(.*)\} (\S+)$", call(server.metrics, "/metrics").body.decode(), re.M
    ):
        if f'model="{model}"' in labels:
            totals[(name, *re.findall(r'transport="(.*?)"', labels))] += float(value)
    return totals


def test_tritonclient_lists_loads_and_unloads(gateway, stock):
    assert index(stock)["probe"] == {"name": "probe", "version": "1", "state": "READY"}
    assert index(stock)["spare"].get("state") != "READY"
    stock.load_model("spare")
    assert call(gateway.http, "/v2/models/spare/infer", floats([[1]])).status == 200
    stock.unload_model("spare")
    assert "unknown model" in call(gateway.http, "/v2/models/spare/infer", floats([[1]])).error
    assert index(stock)["spare"] == {
        "name": "spare",
        "version": "1",
        "state": "UNAVAILABLE",
        "reason": "unloaded",
    }
    stock.unload_model("absent")
    with pytest.raises(InferenceServerException, match="failed to load 'absent'"):
        stock.load_model("absent")
    with pytest.raises(InferenceServerException, match="files are not uploaded"):
        stock.load_model("spare", config="{}", files={"file:1/model.py": b"raise SystemExit"})
    with pytest.raises(InferenceServerException, match="part of the server"):
        stock.unload_model("_amdinfer_control")


def test_a_config_override_sets_only_what_is_safe(gateway):
    assert load(gateway, "spare").status == 200
    config = call(gateway.http, "/v2/models/spare/config").json
    for unsafe in [
        {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "/tmp/env"}}},
        {"default_model_filename": "../other.py"},
        {"backend": "other"},
        {"runtime": "other.so"},
        {"instance_group": [{"count": 1000}]},
        {"instance_group": [{"name": "a; true"}]},
        {"instance_group": [{"host_policy": "a"}]},
        {"no_such_field": 1},
    ]:
        assert load(gateway, "spare", config | unsafe).status == 400, unsafe
    assert load(gateway, "spare", config | {"max_batch_size": 2, "dynamic_batching": {}}).status == 200
    assert "batch-size must be <= 2" in call(gateway.http, "/v2/models/spare/infer", floats([[1]] * 3)).error
    assert load(gateway, "spare").status == 200
    assert call(gateway.http, "/v2/models/spare/infer", floats([[1]] * 3)).status == 200
    assert call(gateway.http, "/v2/repository/models/spare/unload", b"").status == 200


def test_the_control_model_is_in_no_listing(gateway):
    listings = [
        ("/v2/repository/index", b""),
        ("/v2/models/stats", None),
        ("/docs", None),
        ("/openapi.json", None),
    ]
    for answer in [*(call(gateway.http, *each) for each in listings), call(gateway.metrics, "/metrics")]:
        assert b"reversewords" in answer.body
        assert b"_amdinfer_control" not in answer.body


def test_every_request_is_counted_once(gateway):
    assert load(gateway, "counted").status == 200
    rows, shared = np.ones((2, 3), "f4"), shm.empty((2, 30_000), "f4")
    shared[:] = 1
    with grpc_stub(gateway.grpc) as stub, HttpClient(gateway.http) as http, GrpcClient(gateway.grpc) as grpc:
        for parameters in ({}, {"priority": 1}):
            assert (
                call(gateway.http, "/v2/models/counted/infer", floats(rows, parameters=parameters)).status
                == 200
            )
            assert (
                call(gateway.http, "/v2/models/counted/infer", floats(-rows, parameters=parameters)).status
                == 400
            )
        stub.ModelInfer(grpc_floats("counted", rows))
        list(stub.ModelStreamInfer(iter([grpc_floats("counted", rows)])))
        for client in (http, grpc):
            for transport in ("wire", "triton-shm", "reference", "lane"):
                assert (client.infer("counted", {"x": shared}, transport=transport)["y"] == 2).all()
                with pytest.raises(BadStatus, match="not welcome"):
                    client.infer("counted", {"x": -rows}, transport=transport)

    def counts():
        stats = call(gateway.http, "/v2/models/counted/stats").json["model_stats"][0]
        steps = stats["inference_stats"]
        return (
            steps["success"]["count"],
            steps["fail"]["count"],
            stats["inference_count"],
            stats["execution_count"],
        )

    wait_until(lambda: sum(counts()[:2]) >= 22, 5)
    assert counts() == (12, 10, 24, 22)
    names = ("request_success", "request_failure", "count", "exec_count")
    assert tuple(metrics(gateway, "counted")[f"nv_inference_{name}",] for name in names) == counts()
    by_transport = {"wire": 10, "triton-shm": 4, "reference": 4, "lane": 4}
    wait_until(
        lambda: all(
            metrics(gateway, "counted")["amdinfer_requests_total", name] == count
            for name, count in by_transport.items()
        ),
        10,
    )
    with tritonclient.grpc.InferenceServerClient(gateway.grpc) as client:
        (stats,) = client.get_inference_statistics("counted").model_stats
    assert (stats.inference_stats.success.count, stats.inference_stats.compute_infer.count) == (12, 12)
    assert call(gateway.http, "/v2/repository/models/counted/unload", b"").status == 200


def test_plain_requests_and_descriptors_pass_triton_by(gateway):
    def call_each_way():
        for transport in ("wire", "reference"):
            assert client.infer("rows", {"x": shared}, transport=transport)["y"][0, -1] == 2
        request = grpc_floats("rows", [[1]])
        request.parameters["triton_enable_empty_final_response"].bool_param = False  # As perf_analyzer does.
        assert stub.ModelInfer(request, timeout=5).outputs

    shared = shm.empty((1, 30_000), "f4")
    shared[:] = 1
    with HttpClient(gateway.http, timeout=5) as client, grpc_stub(gateway.grpc) as stub:
        call_each_way()
        with suspended(gateway.triton_pid):
            call_each_way()


def test_a_batch_delay_is_honoured(gateway):
    assert load(gateway, "patient").status == 200
    with ThreadPoolExecutor(2) as pool:
        answers = list(
            pool.map(lambda _: call(gateway.http, "/v2/models/patient/infer", floats([[1]] * 4)), "ab")
        )
    assert [answer.json["outputs"][1]["data"] for answer in answers] == [[8] * 4] * 2


def test_no_reply_holds_bytes_of_an_earlier_request(gateway):
    assert load(gateway, "forgetful").status == 200
    for count in (100, 5000, 300_000):
        for wishes, value in [({}, 12345), ({"forget": True}, 2)] * 3:
            answer = call(
                gateway.http, "/v2/models/forgetful/infer", *binary(np.full(count, value, "f4"), **wishes)
            )
            assert answer.status == 200
            assert (np.float32(12345).tobytes() in answer.body) == (not wishes), count


def test_a_descriptor_cannot_name_the_gateways_memory(gateway):
    """The gateway's regions have small numbers, and its lanes have them attached."""
    assert call(gateway.http, "/v2/models/probe/infer", *binary(np.full(50_000, 7, "f4"))).status == 200
    layout = frames.Layout([("x", np.dtype("f4"), (4,), True)], has_offer=True)
    for region in range(1, 6):
        frame = layout.pack(layout.head, region, 0, 0, 0, 0, 0)
        text = descriptor.Descriptor(descriptor.Purpose.INFER, frame=frame).encode("probe")
        outputs = [{"name": "y", "parameters": {"binary_data": True}}]
        request = floats([0], parameters={DESCRIPTOR_PARAMETER: text}, outputs=outputs)
        answer = call(gateway.http, "/v2/models/probe/infer", request)
        reply = descriptor.unwrap_reply(answer.body[int(answer.headers["inference-header-content-length"]) :])
        assert frames.parse_head(frames.head_of(reply)).note["status"] in ("unreachable", "not-attached")


def test_only_the_gateway_can_reach_triton(gateway):
    sockets = psutil.Process(gateway.triton_pid).net_connections("inet")
    assert [each for each in sockets if each.status == psutil.CONN_LISTEN] == []
    pools = [
        each.path for each in psutil.Process(gateway.triton_pid).memory_maps() if "/dev/shm/" in each.path
    ]
    region = {"key": pools[0].removeprefix("/dev/shm"), "byte_size": 8}
    assert "server's own" in call(gateway.http, "/v2/systemsharedmemory/region/r/register", region).error
    with tritonclient.grpc.InferenceServerClient(gateway.grpc) as client:  # noqa: SIM117
        with pytest.raises(InferenceServerException, match="server's own"):
            client.register_system_shared_memory("r", region["key"], 8)


def test_doctor_tells_whether_a_server_has_the_gateway(pair, capsys):
    for server in (pair.gateway, pair.triton):
        assert main(["doctor", "--server", server.http, "probe"]) == 0
        assert ("behind the gateway" in capsys.readouterr().out) == (server is pair.gateway)


def test_large_json_with_a_forms_content_type_is_answered(gateway):
    before = gateway.triton_pid
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    request = floats(np.full(1_300_000, 0.5), outputs=[{"name": "y", "parameters": {"binary_data": True}}])
    assert (
        call(gateway.http, "/v2/models/pipeline/infer", request, headers).body[-4:]
        == np.float32(1.5).tobytes()
    )
    assert gateway.triton_pid == before


def test_each_curl_line_of_the_docs_works(gateway):
    page = call(gateway.http, "/docs").body.decode()
    assert not re.search(r"src=|<link|<script|url\(", page)
    lines = [html.unescape(line) for line in re.findall(r"<pre>(.*?)</pre>", page) if "patient" not in line]
    assert len(lines) >= 7
    for line in lines:
        printed = subprocess.run(
            ["sh", "-c", f"{line} -sS --noproxy '*' --fail"], capture_output=True, timeout=60
        )
        assert printed.returncode == 0, (line, printed.stderr)


def test_the_openapi_examples_and_their_answers_fit_its_schemas(gateway):
    document = call(gateway.http, "/openapi.json").json
    for path in ("/v2/models/probe/infer", "/v2/models/reversewords/infer"):
        operation = document["paths"][path]["post"]
        sent = operation["requestBody"]["content"]["application/json"]
        answered = operation["responses"]["200"]["content"]["application/json"]
        jsonschema.validate(sent["example"], document | sent["schema"])
        jsonschema.validate(call(gateway.http, path, sent["example"]).json, document | answered["schema"])
