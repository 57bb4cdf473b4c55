"""BYTES and BF16, which NumPy has no native form for, and the limits on what a request holds."""

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http
from hypothesis import given
from hypothesis import strategies as st

import amdinfer_client as amd
import shm
from shm.tensors import strings

AWKWARD = [b"", b"a\0\0", b"\0", b"\xff\xfe", "é", "plain", np.bytes_(b"np"), np.str_("text")]
AS_SENT = [b"", b"a\0\0", b"\0", b"\xff\xfe", "é".encode(), b"plain", b"np", b"text"]


@given(st.lists(st.binary(max_size=300), max_size=12), st.integers(0, 400))
def test_strings_survive_their_flat_form_and_a_cut_is_noticed(items, cut):
    array = strings.as_bytes(items)
    flat, size = strings.flatten(array), strings.size_of(array)
    assert size <= flat.size <= size + max(size // 8, 256)
    assert strings.unflatten(flat, array.shape).tolist() == items
    if cut < size:
        with pytest.raises(ValueError, match="string"):
            strings.unflatten(flat[:cut], array.shape)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([AWKWARD], [AS_SENT]),
        (np.array([AWKWARD, AWKWARD[::-1]], object).T[:2], [[b"", b"text"], [b"a\0\0", b"np"]]),
        (np.array([["é", "b"]]), [["é".encode(), b"b"]]),
        ("one", [[b"one"]]),
        ([[]], [[]]),
        ([[bytes(range(256)) * 1000, b""]], [[bytes(range(256)) * 1000, b""]]),
    ],
    ids=["awkward", "strided", "unicode array", "lone", "none", "large"],
)
def test_strings_come_back_byte_for_byte(client, transport, words, expected):
    for _ in range(2):  # The second time, a large answer has room in shared memory.
        result = client.infer("texts", {"words": words}, transport)
        assert (result["same"].dtype, result["same"].tolist()) == (object, expected)
        assert (result.transport, result.version) == (transport, "1")


def test_auto_judges_strings_by_their_length(http):
    assert http.infer("texts", {"words": [["short"]]}).transport == "wire"
    assert http.infer("texts", {"words": [["long" * 20_000]]}).transport == "reference"


@pytest.mark.parametrize("words", [[[1]], [[None]], [["\ud800"]], np.ones((1, 1))])
def test_what_is_not_text_is_refused(http, transport, words):
    with pytest.raises(amd.RequestRejectedError, match="input 'words'"):
        http.infer("texts", {"words": words}, transport)


def test_plain_tritonclient_sends_strings_to_a_worker(probes):
    words = tritonclient.http.InferInput("words", [1, 8], "BYTES")
    words.set_data_from_numpy(np.array([AS_SENT], object))
    with tritonclient.http.InferenceServerClient(probes.http) as plain:
        assert plain.infer("texts", [words]).as_numpy("same").tolist() == [AS_SENT]


@pytest.mark.parametrize("length", [0, 3, 50_000])
def test_bf16_is_exact(client, transport, length):
    values = np.random.default_rng(1).normal(0, 1e6, (2, length)).astype(ml_dtypes.bfloat16)
    shared = shm.empty(values.shape, "bfloat16")
    shared[:] = values
    for half in (values, shared, values[:, ::-1]):
        twice = client.infer("texts", {"words": [["a"], ["b"]], "half": half}, transport)["twice"]
        assert (twice.dtype, twice.shape, twice.tobytes()) == (
            half.dtype,
            half.shape,
            (half + half).tobytes(),
        )


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_an_oversized_strided_input_is_refused_before_it_is_copied(http, transport, dtype):
    with pytest.raises(amd.RequestRejectedError, match="is 4,398,046,511,104 bytes; the limit is"):
        http.infer("touch", {"x": np.broadcast_to(np.ones(1, dtype), 1 << 40)}, transport)


def test_a_strided_input_too_large_for_the_wire_is_not_copied(http, monkeypatch):
    monkeypatch.delattr(np, "ascontiguousarray")
    with pytest.raises(amd.RequestRejectedError, match="the wire carries"):
        http.infer("touch", {"x": np.broadcast_to(np.float32(1), 1 << 33)}, "wire")


def test_parameters_are_counted_in_utf8_bytes(client, transport):
    with pytest.raises(amd.RequestRejectedError, match="é" * 3000):
        client.infer("probe", {"x": [1]}, transport, parameters={"refuse": "é" * 15_000})
    with pytest.raises(amd.InvalidArgumentError, match="these have 34,0"):
        client.infer("probe", {"x": [1]}, transport, parameters={"refuse": "é" * 17_000})
