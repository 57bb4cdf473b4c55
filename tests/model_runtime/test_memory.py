import array
import ctypes
import mmap
from multiprocessing import shared_memory

import numpy as np
import pytest

import model_runtime as mr


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self):
        return self._array.__dlpack__()


def test_tensor_memory_and_its_views_are_the_same_bytes():
    memory = mr.TensorMemory(8)
    assert bytes(memory) == bytes(8)
    np.frombuffer(memory.getView(), np.float32)[:] = 1, 2
    through_capsule = mr.ConstTensorMemoryView(memory.data, memory.data_size_in_bytes)
    assert np.frombuffer(through_capsule, np.float32).tolist() == [1, 2]
    assert memoryview(through_capsule).readonly and not memoryview(memory).readonly
    assert np.shares_memory(np.asarray(through_capsule), memory.numpy())


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack, OldDLPack, np.ndarray.__dlpack__])
def test_views_do_not_copy(wrap):
    source = np.zeros((2, 3), np.int16)
    view = mr.TensorMemoryView(wrap(source))
    view.numpy()[1, 2] = 7
    assert (source[1, 2], view.data_size_in_bytes) == (7, 12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(8),
        lambda: mmap.mmap(-1, 8),
        lambda: array.array("f", [0, 0]),
        lambda: (ctypes.c_float * 2)(),
        lambda: mr.TensorMemory(8),
        lambda: memoryview(bytearray(9))[1:],
    ],
)
def test_any_buffer_serves_as_input_and_output(negate, make):
    source, target = make(), make()
    np.frombuffer(source, np.float32)[:] = 1, 2
    mr.ModelRunner(negate).execute({"x": source}, {"y": target})
    assert np.frombuffer(target, np.float32).tolist() == [-1, -2]


def test_shared_memory_is_used_in_place_and_let_go(negate):
    owner = shared_memory.SharedMemory(create=True, size=16)
    other = shared_memory.SharedMemory(owner.name)
    try:
        runner = mr.ModelRunner(negate)
        inputs, outputs = mr.InputMemoryView(x=owner.buf[:8]), mr.OutputMemoryView(y=owner.buf[8:])
        other.buf[:8] = np.float32([3, 4]).tobytes()
        runner.execute(inputs, outputs)
        assert bytes(other.buf[8:]) == np.float32([-3, -4]).tobytes()
        del inputs, outputs
        owner.close()  # BufferError, if the runner still held it
    finally:
        other.close()
        owner.unlink()


def test_torch_tensors_in_and_out(build):
    import torch

    runner = mr.ModelRunner(build("(bfloat16[n] x) => (float[n] y) { y = Cast<to=1>(x) }"))
    source, target = torch.tensor([0.0, 1.5, -2], dtype=torch.bfloat16), torch.zeros(2)
    runner.execute({"x": source[1:]}, {"y": target})
    assert target.tolist() == [1.5, -2]
    with pytest.raises(mr.InvalidTensorError, match="strided"):
        runner.execute({"x": source[::2]})
    with pytest.raises(mr.InvalidTensorError, match="DLPack"):
        runner.execute({"x": source[1:]}, {"y": torch.zeros(2, requires_grad=True)})


def test_a_capsule_from_another_library():
    source = np.float32([5, 6])
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    capsule = new(source.ctypes.data, None, None)
    assert np.frombuffer(mr.TensorMemoryView(capsule, 8), np.float32).tolist() == [5, 6]
    with pytest.raises(mr.InvalidTensorError, match="needs its size"):
        mr.TensorMemoryView(capsule)


def test_our_capsules_know_their_bounds_and_lifetime():
    memory = mr.TensorMemory(8)
    capsule = memory.data
    assert mr.TensorMemoryView(capsule, 4).data_size_in_bytes == 4
    with pytest.raises(mr.InvalidTensorError, match="has 8 bytes"):
        mr.TensorMemoryView(capsule, 9)
    with pytest.raises(mr.InvalidTensorError, match="read-only"):
        mr.TensorMemoryView((const := mr.ConstTensorMemoryView(memory)).data, 8)
    del memory, const
    with pytest.raises(mr.InvalidTensorError, match="freed"):
        mr.TensorMemoryView(capsule, 8)


def test_containers_wrap_and_check_what_is_assigned():
    inputs, outputs = mr.InputMemoryView(), mr.OutputMemoryView()
    inputs["x"] = b"abcd"
    assert [(name, type(view), bytes(view)) for name, view in inputs.items()] == [
        ("x", mr.ConstTensorMemoryView, b"abcd")
    ]
    with pytest.raises(mr.InvalidTensorError, match=r"'y'.*read-only"):
        outputs["y"] = b"abcd"
    for strided in (np.zeros(4)[::2], OnlyDLPack(np.zeros((2, 2)).T), memoryview(b"abcd")[::2]):
        with pytest.raises(mr.InvalidTensorError, match=r"'x'.*strided"):
            inputs["x"] = strided
    with pytest.raises(mr.InvalidTensorError, match="it is a list"):
        inputs["x"] = [1.0]
    assert (list(inputs.keys()), len(outputs)) == (["x"], 0)


def test_memory_that_was_closed_is_refused_by_name(negate):
    closed = mmap.mmap(-1, 8)
    closed.close()
    with pytest.raises(mr.InvalidTensorError, match=r"'x'.*closed"):
        mr.ModelRunner(negate).execute({"x": closed})
