"""The gateway's parsers: amdinfer's JSON, and origins."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import amdinfer
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.gateway import codec
from amdinfer_server.gateway.guard import Guard
from shm.tensors import dtypes
from tests.support.api_models import tensor, text

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=[]))
)
JUNK = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2)
)
NEARLY_INPUTS = st.fixed_dictionaries(
    {
        "datatype": st.sampled_from([*dtypes.BY_TRITON_NAME, "STRING", "float"]),
        "shape": st.lists(st.integers(-1, 3), max_size=2),
        "data": st.lists(SCALARS, max_size=3),
    },
    optional={"name": JUNK, "parameters": JUNK},
)


def read(document):
    return codec.read_request(codec.loads(json.dumps(document)))


def round_trip(output):
    response = amdinfer.InferenceResponse()
    response.addOutput(output)
    outputs = codec.loads(codec.dumps(codec.response_document(response)))["outputs"]
    return np.asarray(codec.read_request({"inputs": outputs}).getInputs()[0])


@given(arrays(st.sampled_from(list(dtypes.TRITON_NAMES)), array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_numbers_survive(array):
    if array.dtype == np.float64:
        array = np.clip(array, np.finfo(float).min, np.finfo(float).max)  # JSON has no infinity
    np.testing.assert_array_equal(round_trip(tensor(array, array.dtype)), array, strict=True)


@given(st.binary())
def test_any_bytes_survive(payload):
    assert round_trip(text(payload)).tobytes() == payload


@settings(max_examples=150)
@given(
    st.fixed_dictionaries({"inputs": st.lists(NEARLY_INPUTS, max_size=2)}, optional={"outputs": JUNK}) | JUNK
)
def test_any_document_is_read_or_refused_with_our_error(document):
    try:
        request = read(document)
    except amdinfer.InvalidArgumentError:
        return
    assert request.getInputSize() == len(document["inputs"])


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("UINT8", [256]),
        ("UINT32", [-1]),
        ("INT32", [1.5]),
        ("INT32", [None]),
        ("BOOL", [2]),
        ("FP32", ["1"]),
        ("FP32", [[1]]),
        ("FP64", [10**400]),
        ("STRING", ["a", "b"]),
        ("STRING", ["\ud800"]),
    ],
)
def test_values_are_never_bent_to_fit(datatype, data):
    with pytest.raises(amdinfer.InvalidArgumentError, match=datatype):
        read({"inputs": [{"datatype": datatype, "shape": [1], "data": data}]})


def test_what_inference_request_to_dict_gives_can_be_sent():
    request = amdinfer.InferenceRequest()
    request.addInputTensor(text("żółw"))
    assert (
        bytes(read(amdinfer.inference_request_to_dict(request)).getInputs()[0].getStringData()).decode()
        == "żółw"
    )


def test_bodies_as_people_save_them():
    assert codec.loads(b'\xef\xbb\xbf{"a":\r\n1}\r\n') == {"a": 1}
    assert codec.loads(b"") == codec.loads(b"null\n") == {}
    with pytest.raises(amdinfer.InvalidArgumentError, match="not JSON"):
        codec.loads(b"[" * 100_000)


@pytest.mark.parametrize(
    ("origin", "host", "accepted"),
    [
        (None, "gateway.test", True),
        ("https://app.test", "gateway.test", True),
        ("https://APP.test:443", "gateway.test", True),
        ("http://app.test", "gateway.test", False),
        ("https://app.test:444", "gateway.test", False),
        ("https://app.test.other.test", "gateway.test", False),
        ("null", "gateway.test", False),
        ("http://127.0.0.1:8998", "127.0.0.1:8998", True),
        ("http://[::1]:8998", "[::1]:8998", True),
        ("http://127.0.0.1:3000", "127.0.0.1:8998", False),
        ("http://rebound.test:8998", "rebound.test:8998", False),
    ],
)
def test_origins(origin, host, accepted):
    assert Guard(None, ["https://App.test/"]).accepts_origin(origin, host) is accepted


@given(st.text() | st.text("http:/[]@.1a", max_size=12).map("http://".__add__))
def test_no_other_text_passes_for_an_origin(origin):
    assert not Guard(None, ["https://app.test"]).accepts_origin(origin, "gateway.test")


@pytest.mark.parametrize("origin", ["*", "app.test", "https://*.test", "https://app.test/page"])
def test_an_origin_that_would_never_match_is_refused_at_start(origin):
    with pytest.raises(InvalidRequest, match="is not an origin"):
        Guard(None, [origin])


def test_bfloat16_travels_as_numbers():
    entry = {"datatype": "BF16", "shape": [3], "data": [1.5, None, -2]}
    response = amdinfer.InferenceResponse()
    response.addOutput(codec.read_request({"inputs": [entry]}).getInputs()[0])
    assert entry.items() <= codec.response_document(response)["outputs"][0].items()
