"""The same seeded requests, good and bad, go to the gateway and to Triton. Only the listed answers differ."""

import copy
import gzip
import io
import json
import random
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor

from shm.tensors.dtypes import BY_TRITON_NAME
from tests.support.front_door import binary, call, floats, grpc_floats, grpc_stub, outcome

UNPACK = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}
PACK = {"gzip": gzip.compress, "deflate": zlib.compress}


def good_request(chance):
    """A model, its inputs, the outputs to name and the parameters. The model itself may still refuse."""
    numbers = np.random.default_rng(chance.getrandbits(32))

    def values(dtype, *shape):
        return (numbers.integers(0, 800, shape) / 8).astype(dtype)  # Triton misreads long decimals.

    model = chance.choice(["identity", "identity", "probe", "rows", "foreign", "pipeline", "reversewords"])
    parameters, names = {}, ["y"]
    if model == "identity":
        inputs = {}
        for name in chance.sample(list(BY_TRITON_NAME), chance.randint(1, 4)):
            kind, shape = chance.choice(
                [("scalar", [1]), ("flat", [chance.choice([0, 3, 20_001])]), ("cube", [2, 1, 3])]
            )
            inputs[f"{name}_{kind}"] = values(BY_TRITON_NAME[name], *shape)
        names = list(inputs)
    elif model == "reversewords":
        words = [
            chance.choice([b"", b"word", "é\0".encode(), b"x" * 9000]) for _ in range(chance.randint(1, 4))
        ]
        inputs, names = {"words": np.array(words, object)}, ["reversed"]
    elif model in ("rows", "foreign"):
        inputs = {"x": values("f4", chance.randint(1, 4), 3)}
        names += ["batch"] * (model == "rows")
    else:
        inputs = {"x": values("f4", chance.choice([1, 5, 30_000]))}
        wishes = [{}, {}, {"extra": 3}, {"refuse": "no"}, {"fault": "shape"}, {"priority": 1}, {"rate": 0.5}]
        parameters = chance.choice(wishes)
    return model, inputs, chance.sample(names, chance.randint(0, len(names))), parameters


def spoil(chance, model, inputs, outputs):
    """Still a well-formed request, but not one that the model takes."""
    name, array = next(iter(inputs.items()))
    return chance.choice(
        [
            ("absent", inputs, outputs),
            (model, {"other": array}, outputs),
            (model, {**inputs, "other": array}, outputs),
            (model, {name: np.zeros(array.shape, "i2" if array.dtype != "i2" else "i4")}, []),
            (model, {name: array.reshape(1, 1, 1, 1, -1)}, []),
            (model, inputs, ["other"]),
            ("rows", {"x": np.zeros((9, 1), "f4")}, []),
        ]
    )


def datatype_of(array):
    return tritonclient.utils.np_to_triton_dtype(array.dtype)


def raw_of(array):
    return serialize_byte_tensor(array).item() if array.dtype.hasobject else array.tobytes()


def seeded(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        model, inputs, outputs, parameters = good_request(chance)
        if chance.random() < 0.25:
            model, inputs, outputs = spoil(chance, model, inputs, outputs)
        yield chance, model, inputs, outputs, parameters


def as_http(chance, inputs, outputs, parameters):
    has_halves = any(array.dtype == np.float16 for array in inputs.values())
    request, tail, headers = {"inputs": [], "parameters": dict(parameters)}, b"", {}
    for name, array in inputs.items():
        entry = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
        if has_halves or chance.random() < 0.5:
            entry["parameters"] = {"binary_data_size": len(raw_of(array))}
            tail += raw_of(array)
        elif array.dtype.hasobject:
            entry["data"] = [word.decode() for word in array.flat]
        else:
            entry["data"] = chance.choice([array, array.ravel()]).tolist()
        request["inputs"].append(entry)
    request["parameters"]["binary_data_output"] = has_halves or chance.random() < 0.5
    for name in outputs:
        wish = {"binary_data": has_halves or chance.random() < 0.5}
        wish |= {"classification": 2} if name == "y" and chance.random() < 0.2 else {}
        request.setdefault("outputs", []).append({"name": name, "parameters": wish})
    if chance.random() < 0.3:
        request["id"] = f"é{chance.random()}"
    body = json.dumps(request).encode()
    if tail or chance.random() < 0.3:
        headers["Inference-Header-Content-Length"] = len(body)
    body += tail
    if chance.random() < 0.2:
        headers["Content-Encoding"] = chance.choice(list(PACK))
        body = PACK[headers["Content-Encoding"]](body)
    if chance.random() < 0.2:
        headers["Accept-Encoding"] = chance.choice(["gzip", "deflate", "br, gzip;q=0.5, deflate;q=0.7"])
    return body, headers | {"Content-Type": "application/octet-stream"}


def seen(answer):
    """All that a caller can tell from it, but for how numbers are spelled."""
    encoding = answer.headers.get("content-encoding")
    body = UNPACK[encoding](answer.body)
    length = int(answer.headers.get("inference-header-content-length", len(body)))
    document, rest = json.loads(body[:length]), io.BytesIO(body[length:])
    for output in document.get("outputs", ()):
        output["bytes"] = rest.read(output.get("parameters", {}).get("binary_data_size", 0))
    if document.get("model_name") == "identity":  # It keeps the order of its inputs, which Triton shuffles.
        document["outputs"].sort(key=lambda output: output["name"])
    return answer.status, sorted(answer.headers), encoding, document, rest.read()


def in_order(answer):
    if isinstance(answer, tuple) or answer.model_name != "identity":
        return answer
    return answer.id, sorted(zip(map(str, answer.outputs), answer.raw_output_contents, strict=True))


def test_http_inferences(pair):
    statuses = set()
    for chance, model, inputs, outputs, parameters in seeded("http", 300):
        body, headers = as_http(chance, inputs, outputs, parameters)
        path = f"/v2/models/{model}{chance.choice(['', '', '/versions/1', '/versions/01'])}/infer"
        is_chunked = chance.random() < 0.1
        ours = call(pair.gateway.http, path, iter([body[:7], body[7:]]) if is_chunked else body, headers)
        theirs = call(pair.triton.http, path, body, headers)
        assert seen(ours) == seen(theirs), (path, headers, body[:300])
        assert ours.status != 200 or ours.headers["content-type"] == theirs.headers["content-type"]
        statuses.add(ours.status)
    assert statuses >= {200, 400, 500}


def as_grpc(chance, model, inputs, outputs, parameters):
    fields = {
        "FP32": "fp32_contents",
        "INT8": "int_contents",
        "UINT64": "uint64_contents",
        "BYTES": "bytes_contents",
    }
    is_typed = all(datatype_of(array) in fields for array in inputs.values()) and chance.random() < 0.4
    request = service_pb2.ModelInferRequest(model_name=model, id=chance.choice(["", "é1"]))
    for name, array in inputs.items():
        entry = request.inputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        if is_typed:
            getattr(entry.contents, fields[entry.datatype]).extend(array.ravel().tolist())
        else:
            request.raw_input_contents.append(raw_of(array))
    for name in outputs:
        request.outputs.add(name=name)
    for key, value in parameters.items():
        field = {int: "int64_param", str: "string_param", float: "double_param"}[type(value)]
        setattr(request.parameters[key], field, value)
    return request


def test_grpc_inferences_one_by_one_and_in_a_stream(pair):
    requests = [as_grpc(*drawn) for drawn in seeded("grpc", 200)]
    with grpc_stub(pair.gateway.grpc) as ours, grpc_stub(pair.triton.grpc) as theirs:
        kinds = set()
        for request in requests:
            answer = outcome(ours.ModelInfer, request)
            assert in_order(answer) == in_order(outcome(theirs.ModelInfer, request)), str(request)[:500]
            kinds.add(answer[0] if isinstance(answer, tuple) else "OK")
        assert kinds >= {"OK", "INVALID_ARGUMENT", "INTERNAL"}
        counting = service_pb2.ModelInferRequest(
            model_name="count",
            inputs=[{"name": "n", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [3]}}],
        )
        for sent in ([each for each in requests if each.model_name == "probe"], [counting]):
            answers = [sorted(map(str, stub.ModelStreamInfer(iter(sent)))) for stub in (ours, theirs)]
            assert answers[0] == answers[1]
            assert len(answers[0]) >= len(sent)


ROUTES = [
    *("", "/", "/v2", "/v2/", "/v2?a=b", "/v2/health/live", "/v2/health/ready", "/v2/health", "/v2/logging"),
    *(
        f"/v2/models/{model}{version}{end}"
        for model in ("probe", "absent", "a%20b")
        for version in ("", "/versions/1", "/versions/7", "/versions/x")
        for end in ("", "/ready", "/config", "/trace/setting", "/other")
    ),
    *("/v2/models/absent/stats", "/v2/trace/setting", "/v2/systemsharedmemory/region/absent/status"),
    *("/v2/systemsharedmemory/status", "/v2/cudasharedmemory/status"),
]


def test_other_http_routes(pair):
    for path in filter(None, ROUTES):
        for method in ("GET", "POST", "DELETE"):
            ours, theirs = (call(server.http, path, method=method) for server in (pair.gateway, pair.triton))
            assert (ours.status, ours.body) == (theirs.status, theirs.body), (method, path)
    for path, body in [
        ("/v2/models/probe/infer", None),
        ("/v2/models/probe/generate", {"x": [1, 2.5], "parameters": {"extra": 2}}),
        ("/v2/models/probe/generate", {"other": 1}),
        ("/v2/models/count/generate_stream", {"n": 3}),
        ("/v2/models/count/generate_stream", {"n": 3, "parameters": {"fail_at": 1}}),
        ("/v2/models/count/infer", floats([1])),
        ("/v2/systemsharedmemory/region/r/register", {"key": "/absent", "byte_size": 8}),
        ("/v2/systemsharedmemory/region/r/unregister", b""),
    ]:
        ours, theirs = (call(server.http, path, body) for server in (pair.gateway, pair.triton))
        assert (ours.status, ours.body) == (theirs.status, theirs.body), path
        assert ours.status != 200 or ours.headers["content-type"] == theirs.headers["content-type"]
    raw = np.float32([1, 2]).tobytes(), {"Inference-Header-Content-Length": 0}
    ours, theirs = (
        call(server.http, "/v2/models/probe/infer", *raw) for server in (pair.gateway, pair.triton)
    )
    assert seen(ours) == seen(theirs)


def test_other_grpc_methods(pair):
    calls = [
        (name, {}) for name in ("ServerLive", "ServerReady", "ServerMetadata", "SystemSharedMemoryStatus")
    ]
    calls += [("LogSettings", {}), ("TraceSetting", {}), ("ModelStatistics", {"name": "absent"})]
    calls += [
        (method, {"name": name, "version": version})
        for method in ("ModelReady", "ModelMetadata", "ModelConfig")
        for name in ("probe", "absent")
        for version in ("", "1", "x")
    ]
    with grpc_stub(pair.gateway.grpc) as ours, grpc_stub(pair.triton.grpc) as theirs:
        for method, fields in calls:
            request = getattr(service_pb2, f"{method}Request")(**fields)
            assert outcome(getattr(ours, method), request) == outcome(getattr(theirs, method), request), (
                method
            )
    for server in (pair.gateway, pair.triton):
        with grpc.insecure_channel(server.grpc) as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


@pytest.mark.parametrize("library", [tritonclient.http, tritonclient.grpc])
def test_tritonclient_with_tritons_shared_memory(gateway, library):
    from tritonclient.utils import shared_memory

    client = library.InferenceServerClient(gateway.http if library is tritonclient.http else gateway.grpc)
    key = f"/front-door-test-{gateway.pid}"
    region = shared_memory.create_shared_memory_region("io", key, 16)
    try:
        shared_memory.set_shared_memory_region(region, [np.float32([1, 2])])
        client.register_system_shared_memory("io", key, 16)
        x, y = library.InferInput("x", [2], "FP32"), library.InferRequestedOutput("y")
        x.set_shared_memory("io", 8)
        y.set_shared_memory("io", 8, offset=8)
        client.infer("probe", [x], outputs=[y])
        assert shared_memory.get_contents_as_numpy(region, np.float32, [4]).tolist() == [1, 2, 2, 3]
    finally:
        client.unregister_system_shared_memory("io")
        client.close()
        shared_memory.destroy_shared_memory_region(region)


def with_input(**changes):
    request = copy.deepcopy(floats([1, 2]))
    request["inputs"][0] = {k: v for k, v in (request["inputs"][0] | changes).items() if v is not ...}
    return request


MALFORMED = [
    ({"x": [[1, 2]]}, "'inputs' must be an array of objects"),
    (b"", "not JSON"),
    (b"{'inputs': []}", "not JSON"),
    (b"[" * 100_000, "not JSON"),
    ([], "must be a JSON object"),
    ({"inputs": [1]}, "array of objects"),
    ({"inputs": [{}] * 129}, "128 inputs, and this one has 129"),
    (with_input(name=...), "'name'"),
    (with_input(name="\ud800"), "'name'"),
    (with_input(datatype="float"), "one of BOOL"),
    (with_input(shape=[-1]), "'shape'"),
    (with_input(shape=[2.0]), "'shape'"),
    (with_input(shape=[2**62, 4, 0]), "'shape'"),
    (with_input(shape=[3]), "has 2 values"),
    (with_input(data=...), "exactly one of"),
    (with_input(data="12"), "must be an array"),
    (with_input(data=[1, None]), "must be numbers"),
    (with_input(data=[1, 10**400]), "outside the range"),
    (with_input(datatype="UINT8", data=[1, 256]), "outside the range of UINT8"),
    (with_input(datatype="INT32", data=[1, 1.5]), "whole numbers"),
    (with_input(data=..., parameters={"binary_data_size": 8}), "Inference-Header-Content-Length"),
    (with_input(data=..., parameters={"binary_data_size": 7}), "takes 8"),
    (with_input(data=..., parameters={"shared_memory_region": "r"}), "shared_memory_byte_size"),
    (floats([1], id=7), "'id' must be a string"),
    (floats([1], parameters={"a": [1]}), "must be a string, a number"),
    (floats([1], parameters={"priority": -1}), "0 or more"),
    (floats([1], outputs=["y"]), "'outputs' must be"),
]


def test_a_malformed_request_is_a_400_that_says_what_is_wanted(pair):
    for body, wanted in MALFORMED:
        answer = call(pair.gateway.http, "/v2/models/probe/infer", body)
        assert (answer.status, wanted in answer.error) == (400, True), answer
    body, headers = binary(np.ones(2, "f4"))
    for changes in (
        {"Inference-Header-Content-Length": "-1"},
        {"Content-Encoding": "gzip"},
        {"Content-Encoding": "br"},
    ):
        assert call(pair.gateway.http, "/v2/models/probe/infer", body, headers | changes).status == 400
    assert call(pair.triton.http, "/v2/models/probe/infer", MALFORMED[0][0]).status == 500


def test_a_malformed_grpc_request_fails_alone(gateway):
    short, words = grpc_floats("probe", [1, 2]), grpc_floats("reversewords", [1, 2])
    short.id, short.raw_input_contents[0] = "short", b"1234"
    words.inputs[0].name, words.inputs[0].datatype = "words", "BYTES"
    with grpc_stub(gateway.grpc) as stub:
        assert outcome(stub.ModelInfer, short) == (
            "INVALID_ARGUMENT",
            "input 'x' has 4 bytes, and FP32 of shape [2] takes 8",
        )
        assert "each after its length" in outcome(stub.ModelInfer, words)[1]
        answers = [
            MessageToDict(each) for each in stub.ModelStreamInfer(iter([short, grpc_floats("probe", [1])]))
        ]
    assert "takes 8" in answers[0]["errorMessage"]
    assert answers[0]["inferResponse"]["id"] == "short"
    assert answers[1]["inferResponse"]["outputs"][0]["name"] == "y"


@pytest.mark.parametrize("parameters", [{}, {"priority": 1}], ids=["by lane", "through Triton"])
def test_fp16_works_in_json_and_nan_is_bare(gateway, parameters):
    entry = {"name": "FP16_flat", "datatype": "FP16", "shape": [3], "data": [0.1, 1e9, float("nan")]}
    answer = call(gateway.http, "/v2/models/identity/infer", {"inputs": [entry], "parameters": parameters})
    assert answer.body.endswith(b'"datatype":"FP16","shape":[3],"data":[0.0999755859375,Infinity,NaN]}]}')
