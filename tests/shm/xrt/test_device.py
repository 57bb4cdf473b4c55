"""The contract of Device, Buffer and Kernel, on real XRT's no-op driver and on the double."""

import gc
import mmap
import sys
import weakref

import numpy as np
import pytest

from shm import xrt
from tests.support.xclbin import write_xclbin
from tests.support.xrt import COMPUTING, PLATFORMS, Card, open_device, using

PAGE = mmap.PAGESIZE


@pytest.fixture(params=PLATFORMS)
def device(request):
    with open_device(request.param) as device:
        yield device


@pytest.fixture(scope="module")
def xclbin(tmp_path_factory):
    return write_xclbin(tmp_path_factory.mktemp("xrt") / "kernels é with space.xclbin")


def scale_add_values(kernel, count=4):
    buffers = [kernel.device.allocate(4 * count, bank) for bank in kernel.banks[:3]]
    return [*buffers, np.float32(2), np.uint32(count)]


def test_kernel_gives_its_arguments_and_banks(device, xclbin):
    kernel = device.open_kernel(xclbin, "scale_add")
    assert [argument.name for argument in kernel.arguments] == ["a", "b", "c", "gain", "n"]
    assert kernel.banks == (0, 1, 0, -1, -1)


def test_streams_are_not_arguments(device, xclbin):
    kernel = device.open_kernel(xclbin, "add_in_place:{add_in_place_1}")
    assert [(argument.index, argument.name) for argument in kernel.arguments] == [
        (1, "x"),
        (2, "amount"),
        (3, "n"),
    ]


def test_the_only_kernel_needs_no_name(device, tmp_path):
    assert device.open_kernel(write_xclbin(tmp_path / "one.xclbin", ["scale_add"])).name == "scale_add"


@pytest.mark.parametrize("name", ["", "vadd"])
def test_unknown_kernel_lists_the_known_ones(device, xclbin, name):
    with pytest.raises(xrt.XrtError, match="it holds: scale_add, add_in_place"):
        device.open_kernel(xclbin, name)


def test_a_run_completes_and_can_be_repeated(device, xclbin):
    kernel = device.open_kernel(xclbin, "scale_add")
    values = scale_add_values(kernel)
    for _ in range(3):
        kernel.run(values, timeout=1e-6)
        assert not kernel.busy


def test_what_xrt_would_accept_silently_is_refused(device, xclbin):
    kernel = device.open_kernel(xclbin, "scale_add")
    a, b, c, gain, n = scale_add_values(kernel)
    for values, message in [
        ([a, b, c, gain], "takes 5 arguments, not 4"),
        ([b, b, c, gain, n], "'a' needs a buffer in bank 0"),
        ([a, b, c, n, n], "cannot take a uint32 scalar for 'gain'"),
        ([a, b, c, gain, np.uint64(4)], "cannot take a uint64 scalar for 'n'"),
        ([a, b, c, gain, c], "cannot take a tensor for 'n'"),
        ([n, b, c, gain, n], "cannot take a uint32 scalar for 'a'"),
    ]:
        with pytest.raises(xrt.XrtError, match=message):
            kernel.run(values, timeout=1)
    with pytest.raises(TypeError, match="NumPy scalars"):
        kernel.run([a, b, c, 2.0, 4], timeout=1)
    with pytest.raises(ValueError, match="timeout"):
        kernel.run([a, b, c, gain, n], timeout=0)


def test_buffer_bounds_are_checked(device):
    buffer = device.allocate(100, 0)
    for misuse in (
        lambda: buffer.write(np.zeros(101, np.uint8)),
        lambda: buffer.read(np.zeros(1, np.uint8), 100),
        lambda: buffer.sync_to_device(101),
        lambda: buffer.sync_from_device(4, -1),
        lambda: buffer.slice(96, 8),
        lambda: device.allocate(0, 0),
    ):
        with pytest.raises(ValueError):
            misuse()


def test_a_slice_shares_its_parent_and_closes_with_it(device):
    whole = device.allocate(2 * PAGE, 1)
    part = whole.slice(PAGE, 8)
    part.write(np.array([7, 9], np.int32))
    seen = np.zeros(2, np.int32)
    whole.read(seen, PAGE)
    assert seen.tolist() == [7, 9]
    whole.close()
    with pytest.raises(xrt.XrtError, match="closed"):
        part.read(seen)


def test_a_closed_slice_is_not_kept_by_its_parent(device):
    part = device.allocate(2 * PAGE, 1).slice(PAGE, 8)
    part.close()
    watched = weakref.ref(part)
    del part
    assert watched() is None


def test_closing_the_device_closes_what_it_made(device, xclbin):
    kernel = device.open_kernel(xclbin, "scale_add")
    values = scale_add_values(kernel)
    device.close()
    for use in (lambda: kernel.run(values, 1), values[0].sync_to_device, lambda: device.allocate(4, 0)):
        with pytest.raises(xrt.XrtError, match="closed"):
            use()
    kernel.close()
    values[0].close()


@pytest.mark.parametrize("platform", ["noop-c", "double-c"])
def test_xrt_maps_the_very_pages_that_it_is_given(platform):
    pages = np.frombuffer(mmap.mmap(-1, 2 * PAGE), np.uint8)
    with open_device(platform) as device:
        buffer = device.wrap(pages.ctypes.data + PAGE, 10, bank=0)
        assert buffer.address == pages.ctypes.data + PAGE
        buffer.write(np.array([5], np.uint8))
        assert pages[PAGE] == 5
        assert device.wrap(pages.ctypes.data + 64, 10, bank=0) is None


@pytest.mark.parametrize("platform", COMPUTING)
@pytest.mark.parametrize("missed", [None, "sync_to_device", "sync_from_device"])
def test_the_double_catches_a_missed_sync(platform, missed, xclbin):
    with open_device(platform) as device:
        kernel = device.open_kernel(xclbin, "scale_add")
        values = scale_add_values(kernel)
        for buffer in values[:2]:
            buffer.write(np.ones(4, np.float32))
            if missed != "sync_to_device":
                buffer.sync_to_device()
        kernel.run(values, timeout=1)
        if missed != "sync_from_device":
            values[2].sync_from_device()
        values[2].read(result := np.empty(4, np.float32))
    assert (result.tolist() == [3, 3, 3, 3]) == (missed is None)


@pytest.mark.parametrize("platform", COMPUTING)
@pytest.mark.parametrize("state", [1, 2, 3, 5, 6, 7, 9, 10, 11, 99])
def test_only_the_completed_state_is_success(platform, state, xclbin):
    with open_device(platform) as device:
        kernel = device.open_kernel(xclbin, "scale_add")
        Card().end_state = state
        with pytest.raises(xrt.XrtError, match=f"state {state}|did not finish"):
            kernel.run(scale_add_values(kernel), timeout=1)


@pytest.mark.parametrize("platform", ["double-c", "double-pyxrt"])
def test_devices_are_named_by_index_or_pci_address(platform):
    with using(platform) as binding:
        with xrt.Device("0000:3B:00.1", binding=binding) as device:
            assert device.name == "0000:3b:00.1"
        with pytest.raises(xrt.XrtError, match="could not open device 1"):
            xrt.Device(1, binding=binding)
        with pytest.raises(xrt.XrtError, match="index or a PCI address"):
            xrt.Device(-1, binding=binding)


@pytest.mark.parametrize("platform", [platform for platform in PLATFORMS if "pyxrt" in platform])
def test_a_pyxrt_bo_is_an_array_without_a_copy(platform):
    with open_device(platform):
        pyxrt = sys.modules["pyxrt"]
        bo = pyxrt.bo(pyxrt.device(0), 64, pyxrt.bo.normal, 0)
        assert xrt.is_bo(bo) and not xrt.is_bo(np.zeros(1))
        array = xrt.as_array(bo, np.float32, [-1, 4])
        array[...] = 1.5
        assert np.frombuffer(bo.map(), np.float32).tolist() == [1.5] * 16
        with pytest.raises(ValueError, match="64 bytes cannot be read as float32"):
            xrt.as_array(bo, np.float32, [-1, 3])
        del bo
        gc.collect(0)
        assert array.tolist() == [[1.5] * 4] * 4
        del array
