import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shm.tensors.spec import Tensor
from shm.xrt import Prototype, ShapeError

MATMUL = "input float32 a[m, k], input float32 b[k, n], output float32 c[m, n], uint32 m, uint32 4*k*n"
IN_OUT = "input int32 x[n], output int32 y[n], "


def test_tensors_are_declared_with_named_axes():
    prototype = Prototype(MATMUL)
    assert prototype.inputs == (Tensor("a", "f4", ["m", "k"]), Tensor("b", "f4", ["k", "n"]))
    assert prototype.outputs == (Tensor("c", "f4", ["m", "n"]),)


def test_sizes_follow_from_the_inputs():
    prototype = Prototype(MATMUL + ", output uint8 d[2 * m, 3]")
    axes = prototype.measure({"a": np.zeros((2, 3), "f4"), "b": np.zeros((3, 5), "f4")})
    *_, c, rows, nbytes, d = prototype.arguments
    assert (c.shape_for(axes), d.shape_for(axes)) == ((2, 5), (4, 3))
    assert (rows.value_for({}, axes), nbytes.value_for({}, axes)) == (2, 60)
    assert prototype.outputs[1].shape == (-1, 3)


def test_text_as_people_type_it_reads_the_same():
    typed = (
        "# a comment, with a comma\r\n INPUT FP32 a [ m,k ] ;\r\n\r\n\tinput  Float32 b[k,\r\n n],\r\n"
        "Output fp32 c[m, n]  # the result\r\nUINT32 m, uint32 k * 4 * n,"
    )
    assert Prototype(typed).arguments == Prototype(MATMUL).arguments


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("int32 -7", -7),
        ("int32 010", 10),
        ("uint32 0xFF", 255),
        ("uint64 18446744073709551615", 2**64 - 1),
        ("float32 -1e-2", np.float32(-0.01)),
        ("float64 3", 3.0),
        ("float16 -inf", -np.inf),
        ("bool True", True),
    ],
)
def test_constants(text, value):
    constant = Prototype(IN_OUT + text).arguments[-1].value_for({}, {})
    assert constant.item() == value and constant.dtype == text.split()[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least one input and one output"),
        (IN_OUT + "n", "write 'input TYPE"),
        (IN_OUT + "input x[n]", "write 'input TYPE"),
        (IN_OUT + "float 1", "'float' is not a type"),
        (IN_OUT + "uint32 m", "'m' is not an axis of any input"),
        (IN_OUT + "uint32 -1", "-1 does not fit in uint32"),
        (IN_OUT + "int32 2.5", "2.5 is not a value of type int32"),
        (IN_OUT + "float32 1e39", "does not fit in float32"),
        (IN_OUT + "float32 2,5", "argument '5'"),
        (IN_OUT + "input int32 z[-1]", "'-1' is not a size"),
        (IN_OUT + "input int32 z[2*n]", "one number or one name"),
        (IN_OUT + "output int32 z", "needs a shape"),
        (IN_OUT + "inout int32 z[n]", "names its output"),
        (IN_OUT + "input int32 y[n]", "'y' is used twice"),
    ],
)
def test_bad_text_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        Prototype(text)


def test_a_size_that_overflows_its_scalar_is_refused():
    scalar = Prototype(IN_OUT + "uint8 n").arguments[-1]
    with pytest.raises(ShapeError, match="256 does not fit in uint8"):
        scalar.value_for({}, {"n": 256})


WORDS = [
    "input ",
    "output ",
    "inout ",
    "int8 ",
    "fp16 ",
    "bool ",
    "n",
    "z",
    "[",
    "]",
    ",",
    "*",
    "->",
    "9",
    "²",
    ".",
]


@given(st.lists(st.sampled_from(WORDS)).map("".join) | st.binary().map(lambda raw: raw.decode("latin-1")))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(ValueError):
        assert Prototype(IN_OUT + text).inputs[0].name == "x"
