"""The rules that fit a script's tensor to a declared one, on declarations that no test server has."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import amdinfer
from amdinfer import DataType, InferenceRequestInput
from amdinfer_client._compat.translation.inputs import plan_inputs
from amdinfer_client._compat.translation.shapes import fit_shape
from shm.tensors.spec import Tensor
from tests.support.api_models import tensor, text

IMAGE = (-1, 3, 4, 5)


def as_sent(one, dtype, dims, backend="python"):
    model = SimpleNamespace(
        config={}, name="m", backend=backend, max_batch_size=0, inputs=[Tensor("x", dtype, dims)]
    )
    (step,) = plan_inputs(model, [one])
    return step.convert(one._data) if step.convert else one._data


@pytest.mark.parametrize(
    ("given", "declared", "batched", "expected"),
    [
        ((60,), IMAGE, True, ((1, 3, 4, 5), True)),
        ((1, 60), IMAGE, True, ((1, 3, 4, 5), False)),
        ((7, 3, 4, 5), IMAGE, True, ((7, 3, 4, 5), False)),
        ((120,), IMAGE, True, None),  # two samples need their batch axis
        ((4, 5, 3), IMAGE, True, None),  # channels last
        ((60,), (-1, 3, -1, -1), True, None),  # no telling the height from the width
        ((28, 28), (1, 1, 28, 28), False, ((1, 1, 28, 28), True)),
        ((6,), (-1, 3), False, ((2, 3), False)),
        ((9,), (-1, -1), True, ((1, 9), True)),
        ((1, 2, 2, 3), (-1, -1, -1), False, ((2, 2, 3), False)),
        ((), (1,), False, ((1,), False)),
        ((1,), (), False, ((), False)),
        ((0,), (-1, 3), False, ((0, 3), False)),
    ],
)
def test_shapes(given, declared, batched, expected):
    assert fit_shape(given, declared, batched=batched, any_layout=False) == expected


@given(
    st.lists(st.integers(0, 4), max_size=4),
    st.lists(st.integers(-1, 4), max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_a_fit_is_as_declared_and_keeps_every_element(shape, declared, batched, any_layout):
    if fit := fit_shape(tuple(shape), tuple(declared), batched=batched, any_layout=any_layout):
        assert math.prod(fit.shape) == math.prod(shape)
        assert Tensor("x", "f", declared).accepts(np.dtype("f"), fit.shape)
        assert not fit.added_batch or fit.shape[0] == 1


def test_data_is_viewed_and_not_copied():
    data = np.arange(60, dtype=np.float32)
    assert np.shares_memory(as_sent(tensor(data, "f"), "f", IMAGE), data)


@pytest.mark.parametrize(
    ("setter", "data", "datatype", "expected"),
    [
        ("setFp32Data", [1.5], DataType.UINT32, np.float32([1.5])),  # the datatype was never set
        ("setUint16Data", np.float16([1.5]).view(np.uint16), DataType.FP16, np.float16([1.5])),
        ("setUint8Data", [1], DataType.BOOL, np.array([True])),
        ("setUint8Data", np.float32([1.5]).view(np.uint8), DataType.FP32, np.float32([1.5])),
        ("setInt32Data", [7], DataType.UINT32, np.uint32([7])),
    ],
)
def test_mismatches_that_work_in_amdinfer_still_work(setter, data, datatype, expected):
    one = InferenceRequestInput(None, [1], datatype)
    getattr(one, setter)(data)
    np.testing.assert_array_equal(as_sent(one, expected.dtype, [1]), expected, strict=True)


def test_integers_are_not_passed_off_as_floats():
    one = tensor([1], "i")
    one.datatype = DataType.FP32
    with pytest.raises(amdinfer.RequestRejectedError, match="holds INT32 data, but its datatype is FP32"):
        as_sent(one, "f", [1])


def test_only_amdinfers_workers_overlook_the_sign():
    assert as_sent(tensor([3], "i"), "I", [1], "amdinfer_echo").dtype == np.uint32
    with pytest.raises(amdinfer.RequestRejectedError, match="is INT32; expected 'x' UINT32"):
        as_sent(tensor([3], "i"), "I", [1])


def test_surplus_rows_are_left_out_with_a_warning():
    one = InferenceRequestInput(np.arange(6).reshape(3, 2), [1, 2], DataType.INT64)
    with pytest.warns(UserWarning, match="more rows"):
        assert as_sent(one, "q", [-1, 2]).tolist() == [[0, 1]]


def test_text_is_never_cut_to_a_count_of_characters():
    one = text("żółw")
    one.shape = [4]
    with pytest.raises(amdinfer.RequestRejectedError, match=r"holds 7 bytes of STRING, but its shape \[4\]"):
        as_sent(one, "B", [-1])
    one.shape = [1]
    assert as_sent(one, "B", [-1]).tobytes().decode() == "żółw"
