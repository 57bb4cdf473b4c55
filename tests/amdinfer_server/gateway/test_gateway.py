"""`amdinfer gateway` before a real Triton, called by the real amdinfer wheels, aiohttp and tritonclient."""

import asyncio
import base64
import gzip
import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import aiohttp
import cv2
import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.amdinfer_wheel import run_with_wheel
from tests.support.api_models import write_repository
from tests.support.triton import CHECKOUT, RunningServer, free_port, wait_until

COMMAND = [sys.executable, "-m", "amdinfer_server.cli", "gateway"]
HASTY = [
    sys.executable,
    "-c",
    "import sys; from amdinfer_server import cli; from amdinfer_server.gateway import app, upstream; "
    "app._SHUTDOWN_SECONDS = upstream._HEALTH_TIMEOUT = 0.2; sys.exit(cli.main(sys.argv[1:]))",
    "gateway",
]
"""The same, with shorter waits."""
KEY = {"amdinfer-api-key": "sesame"}
ECHO = {"inputs": [{"name": "n", "datatype": "UINT32", "shape": [1], "data": [1]}]}

OLD_SCRIPT = """
import json, sys
import numpy as np
import amdinfer

address, video = sys.argv[1:]
client = amdinfer.HttpClient(f"http://{address}")
seen = {}

def parameters(**values):
    made = amdinfer.RequestParameters()
    for key, value in values.items():
        made.put(key, value)
    return made

def text_request(data, **values):
    tensor = amdinfer.InferenceRequestInput()
    tensor.datatype = amdinfer.DataType.STRING
    tensor.setStringData(data)
    tensor.shape = [len(data)]
    request = amdinfer.InferenceRequest()
    request.addInputTensor(tensor)
    request.parameters = parameters(**values)
    return request

def refusal(call, *arguments):
    try:
        call(*arguments)
    except amdinfer.BadStatus as error:
        return json.loads(str(error))["error"]

amdinfer.waitUntilServerReady(client)
server = client.serverMetadata()
seen["server"] = [client.serverLive(), server.name, server.version, "statistics" in server.extensions]
seen["hardware"] = client.hasHardware("DPUCADF8H", 99)

endpoint = client.workerLoad("InvertImage", parameters(share=True, unused=-1))
amdinfer.waitUntilModelReady(client, endpoint)
client.modelLoad("mirror")
metadata = client.modelMetadata(endpoint)
seen["loaded"] = [endpoint, endpoint in client.modelList(), metadata.name, metadata.getPlatform()]

request = amdinfer.ImageInferenceRequest(np.arange(6, dtype=np.uint8).reshape(1, 2, 3))
request.id = "mine"
response = client.modelInfer(endpoint, request)
(output,) = response.getOutputs()
seen["image"] = [response.model, response.id, output.name, output.shape, output.getUint8Data().tolist()]
client.workerUnload(endpoint)
seen["unloaded"] = [client.modelReady(endpoint), endpoint in client.modelList()]

numbers = [amdinfer.ImageInferenceRequest(np.array([n], np.uint32)) for n in range(40)]
responses = amdinfer.inferAsyncOrdered(client, "echo", numbers)
seen["ordered"] = [int(one.getOutputs()[0].getUint32Data()[0]) for one in responses]

extremes = np.array([np.inf, -np.inf, 0.1, 1e-30, 3e38, -1], np.float32)
request = amdinfer.ImageInferenceRequest([extremes.clip(-3e38, 3e38), -extremes.clip(-3e38, 3e38)])
output = client.modelInfer("subtract", request).getOutputs()[0]
seen["floats"] = [output.shape, output.getFp32Data().tolist()]

payloads = [b"", b"zeros\\0\\0", bytes(range(256))]
outputs = [client.modelInfer("mirror", text_request(one)).getOutputs()[0] for one in payloads]
seen["bytes"] = [one.getStringData().tobytes() == payload for one, payload in zip(outputs, payloads)]

seen["refusals"] = [
    refusal(client.modelInfer, "absent", numbers[0]),
    refusal(client.workerLoad, "absent"),
    refusal(client.modelInfer, "mirror", text_request(b"x", refuse="not today")),
]

socket = amdinfer.WebSocketClient(f"ws://{address}", f"http://{address}")
socket.modelInferWs("InvertVideo", text_request(video.encode(), key="k", count=2))
seen["video"] = [json.loads(socket.modelRecv()) for _ in range(3)]
socket.modelInferWs("absent", text_request(b"x"))
seen["unknown"] = socket.modelRecv()
for key in (b"a", b"b"):
    socket.modelInferWs("count", text_request(key, count=3))
seen["order"] = [socket.modelRecv() for _ in range(6)]
socket.close()
print(json.dumps(seen))
"""


# Runs on either release and either protocol. Each ends its text with a NUL, as its gRPC client needs.
EITHER_SCRIPT = """
import json, sys
import numpy as np
import amdinfer

is_0_4 = hasattr(amdinfer, "ParameterMap")
version = ["1"] * is_0_4
seen = {}

def parameters(**values):
    made = amdinfer.ParameterMap() if is_0_4 else amdinfer.RequestParameters()
    for key, value in values.items():
        made.put(key, value)
    return made

def text_request(data, **values):
    tensor = amdinfer.InferenceRequestInput()
    tensor.datatype = amdinfer.DataType.BYTES if is_0_4 else amdinfer.DataType.STRING
    tensor.setStringData(np.frombuffer(data + b"more\\0", np.uint8) if is_0_4 else data)
    tensor.shape = [len(data)]
    request = amdinfer.InferenceRequest()
    request.addInputTensor(tensor)
    request.parameters = parameters(**values)
    return request

def refusal(call, *arguments):
    try:
        call(*arguments)
    except amdinfer.BadStatus as error:
        return str(error)

client = (amdinfer.HttpClient if "://" in sys.argv[1] else amdinfer.GrpcClient)(sys.argv[1])
server = client.serverMetadata()
seen["server"] = [client.serverLive(), client.serverReady(), server.name, "statistics" in server.extensions]
seen["hardware"] = [client.hasHardware("DPUCADF8H", 99), client.hasHardware("cpu", 1)]
client.modelLoad("mirror", parameters(share=True), *version)
endpoint = client.workerLoad("InvertImage", parameters(share=True))
seen["models"] = [endpoint, endpoint in client.modelList(), client.modelMetadata("mirror", *version).name]
seen["ready"] = [client.modelReady("echo", *version), client.modelReady(*["echo", "7"] if is_0_4 else ["no"])]

request = amdinfer.ImageInferenceRequest(np.arange(6, dtype=np.uint8).reshape(1, 2, 3))
request.id = "mine"
response = client.modelInfer(endpoint, request, *version)
(output,) = response.getOutputs()
seen["image"] = [response.model, response.id, output.shape, output.getUint8Data().tolist()]
request = amdinfer.ImageInferenceRequest([np.arange(6, dtype="f") / 4, np.ones(6, "f")])
floats, rows = client.modelInfer("subtract", request).getOutputs()
seen["numbers"] = [floats.getFp32Data().tolist(), rows.getInt32Data().tolist()]
outputs = client.modelInfer("mirror", text_request(b"\\xc3\\xa9i", n=3, x=0.5, s="s", b=True)).getOutputs()
seen["text"] = [outputs[0].shape, str(outputs[0].datatype)]
if is_0_4:  # 0.3's gRPC client reads the address of the text in its place.
    same, given = (output.getStringData().tobytes() for output in outputs)
    seen["text"] += [same.hex(), json.loads(given)]
seen["refusals"] = [
    refusal(client.modelInfer, "absent", request),
    refusal(client.modelLoad, "absent", parameters(a=1), *version),
    refusal(client.modelLoad, "mirror", parameters(share="perhaps"), *version),
    refusal(client.modelInfer, "mirror", text_request(b"x", refuse="not today" + "\\xe9" * 4000)),
]
client.modelUnload("absent", *version)
print(json.dumps(seen))
"""


class Address(str):
    grpc = ""


@contextmanager
def gateway(server, *flags, program=COMMAND):
    command = [*program, "--port=0", f"--server={server}", *map(str, flags)]
    with subprocess.Popen(
        command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            line = run.stdout.readline()
            assert line.startswith("HTTP server starting at port "), run.stderr.read()
            address = Address(f"127.0.0.1:{line.split()[-1]}")
            if "--grpc-port=0" in flags:
                address.grpc = f"127.0.0.1:{run.stdout.readline().split()[-1]}"
            yield address
        finally:
            run.terminate()
        assert "Traceback" not in run.stderr.read()
        assert run.wait() == 0


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = write_repository(tmp_path_factory.mktemp("repository"), "mirror", "count", "subtract")
    for worker in ("echo", "invertvideo"):
        (folder / worker / "1").mkdir(parents=True)
        (folder / worker / "config.pbtxt").write_text(f'backend: "amdinfer_{worker}"')
    video = cv2.VideoWriter(str(folder / "echo/1/grey.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 15, (32, 16))
    for shade in (0, 100, 200):
        video.write(np.full((16, 32, 3), shade, np.uint8))
    video.release()
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with RunningServer(repository, "--http-header-forward-pattern=traceparent") as running:
        yield running


@pytest.fixture(scope="module")
def address(server):
    with gateway(server.http, "--grpc-port=0") as listening:
        yield listening


@pytest.fixture(scope="module")
def guarded(server, tmp_path_factory):
    key = tmp_path_factory.mktemp("secrets") / "key"
    key.write_text("sesame\r\n")
    flags = [
        "--api-key-file",
        key,
        "--max-body-mb=1",
        "--allow-origin=https://app.test",
        "--grpc-port=0",
        "--api-version=0.4",
    ]
    with gateway(f"grpc://{server.grpc}", *flags) as listening:
        yield listening


@pytest.fixture(scope="module")
def seen(address, repository):
    return run_with_wheel(OLD_SCRIPT, address, repository / "echo/1/grey.avi")


def call(address, path, body=None, headers=None):
    connection = http.client.HTTPConnection(address)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    with connection.getresponse() as response:
        answer = response.status, response.read().decode()
    connection.close()
    return answer


def converse(address, frames, answers, **options):
    async def run():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"ws://{address}/models/infer", **options) as connection,
        ):
            for frame in frames:
                await connection.send_str(frame if isinstance(frame, str) else json.dumps(frame))
            return [(await connection.receive(30)).data for _ in range(answers)]

    return asyncio.run(run())


def counting(count, **parameters):
    text = {"datatype": "STRING", "shape": [1], "data": ["n"], "parameters": {"count": count}}
    return {"model": "count", "inputs": [text], "parameters": parameters}


class TestTheRealWheel:
    def test_server_and_endpoints(self, seen):
        assert seen["server"] == [True, "amdinfer", "0.3.0", True]
        assert seen["hardware"] is False
        assert seen["loaded"] == ["invertimage", True, "InvertImage", "CPU"]
        assert seen["unloaded"] == [False, False]

    def test_inference(self, seen):
        assert seen["image"] == ["invert_image", "mine", "input0", [1, 2, 3], [255, 254, 253, 252, 251, 250]]
        assert seen["ordered"] == list(range(1, 41))
        assert seen["floats"] == [[2, 3], np.float32([np.inf, -np.inf, 0.2, 2e-30, np.inf, -2]).tolist()]
        assert seen["bytes"] == [True, True, True]

    def test_errors_have_text(self, seen):
        unknown_model, unknown_worker, refused = seen["refusals"]
        assert "absent" in unknown_model and "absent" in unknown_worker and "not today" in refused
        assert "absent" in seen["unknown"]

    def test_websocket(self, seen):
        rate, *frames = seen["video"]
        assert rate == {"key": "k", "data": {"img": "15.000000", "labels": []}}
        for frame, shade in zip(frames, (255, 155), strict=True):
            jpeg = base64.b64decode(frame["data"]["img"].removeprefix("data:image/jpg;base64,"))
            assert abs(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).mean() - shade) < 3
        assert seen["order"] == ["a0", "a1", "a2", "b0", "b1", "b2"]


@pytest.mark.parametrize(("release", "protocol"), [("0.3.0", "grpc"), ("0.4.0", "grpc"), ("0.4.0", "http")])
def test_each_wheels_other_clients(address, seen, release, protocol):
    """`seen` first, since it checks that a worker is gone which these leave loaded."""
    saw = run_with_wheel(
        EITHER_SCRIPT, address.grpc if protocol == "grpc" else f"http://{address}", release=release
    )
    assert saw["server"] == [True, True, "amdinfer", True]
    assert saw["hardware"] == [False, True]
    assert saw["models"] == ["invertimage", True, "mirror"]
    assert saw["ready"] == [True, False]
    assert saw["image"] == ["invert_image", "mine", [1, 2, 3], [255, 254, 253, 252, 251, 250]]
    assert saw["numbers"] == [[-1, -0.75, -0.5, -0.25, 0, 0.25], [1]]
    parameters = {"n": 3, "x": 0.5, "s": "s", "b": True}
    assert saw["text"] == ([[3], "STRING"] if release == "0.3.0" else [[3], "BYTES", "c3a969", parameters])
    for refusal, cause in zip(saw["refusals"], ["absent", "absent", "share", "not today"], strict=True):
        assert cause in refusal


def test_grpc_takes_raw_contents_and_has_the_same_guards(guarded):
    def infer(values, datatype="UINT32", headers=KEY):
        tensor = triton.InferInput("n", values.shape, datatype).set_data_from_numpy(values)
        return client.infer("echo", [tensor], headers=headers).get_response()

    with triton.InferenceServerClient(guarded.grpc) as client:
        assert client.is_server_ready()
        assert infer(np.uint32([41])).outputs[0].contents.uint_contents == [42]
        for arguments, status in [
            ((np.uint32([41]), "UINT32", {}), "UNAUTHENTICATED"),
            ((np.zeros(2**18 + 1, np.uint32),), "RESOURCE_EXHAUSTED"),
            ((np.float32([1]), "FP32"), "INVALID_ARGUMENT"),
            ((np.array([b"a", b"b"], object), "BYTES"), "INVALID_ARGUMENT"),
        ]:
            with pytest.raises(triton.InferenceServerException, match=status):
                infer(*arguments)


def test_the_release_decides_what_a_request_does_not_show(address, guarded):
    def answers(gateway):
        text = json.loads(call(gateway, "/v2/models/mirror", headers=KEY)[1])["inputs"][0]["datatype"]
        name = json.loads(call(gateway, "/v2/models/echo/infer", ECHO, KEY)[1])["outputs"][0]["name"]
        return text, name

    assert answers(address) == ("STRING", "n")
    assert answers(guarded) == ("BYTES", "")


def test_metadata_lists_outputs_as_outputs(address):
    metadata = json.loads(call(address, "/v2/models/echo")[1])
    assert metadata["outputs"] == [{"name": "output", "datatype": "UINT32", "shape": [1]}]
    assert [one["name"] for one in metadata["inputs"]] == ["input"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v2/models/absent", None, 400, "absent"),
        ("/v2/models/a%00%2F..%20%C5%BC", None, 400, "is not loaded"),
        ("/v2/models/echo/infer", "{", 400, "not JSON"),
        ("/v2/models/echo/infer", {}, 400, "'inputs'"),
        ("/v2/models/echo/infer", {"inputs": [{**ECHO["inputs"][0], "shape": [2**62, 4]}]}, 400, "holds 1"),
        ("/v2/workers/echo/load", {"a": [1]}, 400, "'a'"),
        ("/v2/hardware", {"name": 1}, 400, "'name'"),
        ("/v2/repository/index", {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_gets_a_json_error(address, path, body, status, cause):
    answer = call(address, path, body)
    assert answer[0] == status and cause in json.loads(answer[1])["error"], answer


def test_a_bad_frame_is_answered_and_the_socket_stays_open(address):
    bad_json, no_model, *answers = converse(address, ["{", ECHO, counting(2, refuse="cut")], 5)
    assert "not JSON" in bad_json and "'model'" in no_model
    assert answers[:2] == ["n0", "n1"] and "cut" in answers[2]


def test_an_answer_that_is_not_text_is_a_binary_frame(address):
    frame = {"model": "echo", "inputs": [{**ECHO["inputs"][0], "data": [254]}]}
    assert converse(address, [frame], 1) == [b"\xff\0\0\0"]


def test_leaving_ends_a_stream(guarded):
    def in_flight():
        return call(guarded, "/metrics", headers=KEY)[1].partition('stage="batcher"} ')[2].split()[0]

    assert converse(guarded, [counting(10**9, sleep=0.01)], 2, headers=KEY) == ["n0", "n1"]
    wait_until(lambda: in_flight() == "0")


def test_metrics(address):
    def count():
        samples = dict(line.rsplit(" ", 1) for line in call(address, "/metrics")[1].splitlines())
        names = 'requests_ingress_total{api="rest",method="POST"}', "request_latency_count"
        return np.array([int(samples[f"amdinfer_{name}"]) for name in names])

    before = count()
    assert call(address, "/v2/models/echo/infer", ECHO)[0] == 200
    assert (count() - before).tolist() == [1, 1]


def test_trace_headers_are_passed_on(address):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    answer = call(address, "/v2/models/mirror/infer", {"inputs": counting(1)["inputs"]}, trace)[1]
    assert json.loads(json.loads(answer)["outputs"][1]["data"][0]) == {"count": 1, **trace}


def test_unanswered_requests_are_bounded(guarded):
    frame = json.dumps(counting(1, sleep=1)).ljust(600_000)
    refusal, answer = converse(guarded, [frame, frame], 2, headers=KEY)
    assert "too many requests" in refusal and answer == "n0"


def test_the_api_key(guarded):
    assert call(guarded, "/v2/health/ready")[0] == 200
    for headers in ({}, {"amdinfer-api-key": "sésame"}):
        assert call(guarded, "/v2/models", headers=headers)[0] == 401
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        converse(guarded, [], 0)
    models = f"amdinfer.HttpClient('http://{guarded}', {KEY}).modelList()"
    assert "echo" in run_with_wheel(f"import amdinfer, json; print(json.dumps({models}))")


def test_the_key_is_shown_to_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("AMDINFER_API_KEY", "sesame")
    port = free_port()
    with gateway(f"127.0.0.1:{port}") as address:
        assert call(address, "/v2/health/live")[0] == call(address, "/v2/models", headers=KEY)[0] == 503
        with RunningServer(tmp_path, f"--http-port={port}"):
            assert call(address, "/v2/models", headers=KEY) == (200, '{"models":[]}')


def test_only_listed_origins(guarded):
    assert converse(guarded, [counting(1)], 1, headers=KEY, origin="https://app.test") == ["n0"]
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        converse(guarded, [], 0, headers=KEY, origin="https://other.test")
    assert call(guarded, "/v2/workers/echo/unload", "", {**KEY, "Origin": "https://other.test"})[0] == 403


def test_the_size_limit(guarded):
    padded = json.dumps(ECHO).encode().ljust(2**20 + 1)
    assert call(guarded, "/v2/models/echo/infer", padded[:-2], KEY)[0] == 200
    for body, headers in [
        (padded, {}),
        (iter([padded]), {}),
        (gzip.compress(padded), {"Content-Encoding": "gzip"}),
    ]:
        status, text = call(guarded, "/v2/models/echo/infer", body, {**KEY, **headers})
        assert status == 413 and "--max-body-mb" in text
    assert converse(guarded, [padded.decode()], 1, headers=KEY) == [aiohttp.WSCloseCode.MESSAGE_TOO_BIG]


def test_a_stalled_server_is_not_ready_and_does_not_keep_the_gateway_from_ending():
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        with (
            gateway(f"127.0.0.1:{stalled.getsockname()[1]}", "--timeout=120", program=HASTY) as address,
            closing(http.client.HTTPConnection(address)) as caller,
        ):
            caller.request("GET", "/v2/models")
            assert call(address, "/v2/health/ready")[0] == 503
            stopped = time.monotonic()
        assert time.monotonic() - stopped < 60


def test_the_timeout_may_be_endless(server):
    with gateway(server.http, "--timeout=inf") as address:
        assert call(address, "/v2/models")[0] == 200


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port_is_named(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [*COMMAND, "--port=0", f"{flag}={port}", f"--server=127.0.0.1:{free_port()}"]
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 1 and f"cannot listen on 127.0.0.1:{port}" in done.stderr
