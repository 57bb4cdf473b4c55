"""One contract for host, CUDA and XRT buffers. test_wrappers.py runs the same kinds through Triton."""

import gc
import mmap
import os
import sys

import numpy as np
import pytest

from shm.tensors.dtypes import TRITON_NAMES
from shm.wrappers import CudaBuffer, XrtBuffer
from shm.wrappers.devices import buffer_factory
from shm.xrt import XrtError
from tests.support.buffers import to_host
from tests.support.xrt import open_device, using

PAGE = mmap.PAGESIZE
NUMBERS = np.arange(1, 7, dtype=np.float32)


@pytest.fixture
def buffer(memory):
    with memory.buffer(2 * PAGE + 10) as buffer:
        yield buffer


def test_every_type_comes_back_as_written(buffer, memory):
    for dtype in TRITON_NAMES:
        array = NUMBERS.reshape(2, 3).astype(dtype)
        for source in (array, memory.xp.asarray(array[::-1].copy())):
            buffer.write(PAGE, source)
            copy = buffer.read(PAGE, (2, 3), dtype)
            assert isinstance(copy, memory.xp.ndarray) and copy.dtype == dtype
            np.testing.assert_array_equal(to_host(copy), to_host(source))


def test_strided_scalar_empty_and_cast_arrays(buffer, memory):
    strided = memory.xp.arange(24, dtype="int16").reshape(4, 6).T[::2]
    for source in (strided, memory.xp.asarray(7), memory.xp.zeros((0, 3)), NUMBERS.astype(">f4")):
        buffer.write(8, source, np.float64)
        np.testing.assert_array_equal(to_host(buffer.read(8, source.shape, np.float64)), to_host(source))


def test_a_view_is_the_memory_and_a_read_is_a_copy(buffer):
    buffer.write(0, NUMBERS)
    view, copy = buffer.view(0, [6], np.float32), buffer.read(0, [6], np.float32)
    buffer.write(0, -NUMBERS)
    assert (view.tolist(), copy.tolist()) == ((-NUMBERS).tolist(), NUMBERS.tolist())


def test_a_write_reaches_the_device(buffer, memory):
    buffer.write(PAGE, NUMBERS)
    assert memory.load(buffer.pointer(PAGE, 24), 6, np.float32).tolist() == NUMBERS.tolist()


def test_refresh_shows_the_device_what_triton_wrote(buffer, memory):
    buffer.view(PAGE, [6], np.float32)[...] = 4
    buffer.refresh(PAGE, 24)
    assert memory.load(buffer.pointer(PAGE, 24), 6, np.float32).tolist() == [4] * 6


def test_flush_shows_triton_what_the_device_wrote_and_no_more(buffer, memory):
    buffer.view(PAGE, [7], np.float32)[...] = -1
    memory.store(buffer.pointer(PAGE, 24), NUMBERS)
    buffer.flush(PAGE, 24)
    assert buffer.view(PAGE, [7], np.float32).tolist() == [*NUMBERS, -1]


def test_nothing_reaches_outside_the_buffer(buffer, memory):
    for misuse in (
        lambda: buffer.write(2 * PAGE, NUMBERS),
        lambda: buffer.view(-4, [1], np.float32),
        lambda: buffer.view(0, [-1, -1], np.float32),
        lambda: buffer.view(2, [1], np.float32),
        lambda: buffer.pointer(2 * PAGE, 11),
        lambda: buffer.flush(0, 3 * PAGE),
        lambda: buffer.refresh(0, -1),
        lambda: memory.buffer(0),
        lambda: memory.buffer(1 << 50),
    ):
        with pytest.raises(ValueError):
            misuse()
    with pytest.raises(TypeError, match="not a supported tensor type"):
        buffer.view(0, [1], object)


def test_closing_is_final_and_arrays_outlive_it(buffer):
    buffer.write(0, NUMBERS)
    view = buffer.view(0, [6], np.float32)
    buffer.close()
    buffer.close()
    gc.collect(0)
    assert view.tolist() == NUMBERS.tolist()
    assert not os.path.exists(f"/dev/shm/{buffer.name}")
    with pytest.raises(ValueError, match="closed"):
        buffer.write(0, NUMBERS)


def test_xrts_mapped_address_is_the_region_that_triton_opens():
    with open_device("noop-c") as device, XrtBuffer(2 * PAGE, device) as buffer:
        pointer = buffer.pointer(PAGE, 24)
        assert pointer.address == buffer.view(PAGE, [6], np.float32).ctypes.data
        pointer.write(NUMBERS)
        assert np.fromfile(f"/dev/shm/{buffer.name}", np.float32, 6, offset=PAGE).tolist() == NUMBERS.tolist()


def test_an_xrt_device_by_name_is_opened_and_closed_with_the_buffer():
    with using("double-c"), buffer_factory("xrt:0")(16) as buffer:
        card = buffer.pointer(0, 16).device
        assert buffer.device == "xrt:0"
    with pytest.raises(XrtError, match="the device is closed"):
        card.allocate(16, 0)


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(ValueError, match="'cpu', 'cuda:N' or 'xrt:N'"):
        buffer_factory("gpu")


def test_missing_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="'cuda' extra"):
        CudaBuffer(16)
