"""Numbers, copies and caching. Only the double computes; real XRT runs the same calls."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from shm import xrt
from shm.xrt import buffer_cache
from tests.support.xclbin import SCALE_ADD, write_xclbin
from tests.support.xrt import COMPUTING, NOOP, PLATFORMS, Card, open_device

PAGE = mmap.PAGESIZE
COUNT = PAGE // 4
TIMED_OUT = 8


class Pages:
    """A shared mapping that announces its end, as a worker's regions do."""

    def __init__(self, count=8):
        self.callbacks = []
        self.memory = mmap.mmap(-1, count * PAGE)
        self.floats = np.frombuffer(self.memory, np.float32).reshape(count, COUNT)
        self.floats[...] = np.random.default_rng(count).integers(0, 100, self.floats.shape)

    def on_close(self, callback):
        self.callbacks.append(callback)

    def close(self):
        while self.callbacks:
            self.callbacks.pop()()

    def region_of(self, array):
        return self if np.may_share_memory(array, self.floats) else None


@pytest.fixture(scope="module")
def xclbin(tmp_path_factory):
    return write_xclbin(tmp_path_factory.mktemp("xrt") / "test.xclbin")


@pytest.fixture
def pages():
    return Pages()


@pytest.fixture
def runner_for(platform, pages, xclbin):
    with open_device(platform) as device:

        def make(kernel="scale_add", arguments=SCALE_ADD):
            prototype = xrt.Prototype(arguments)
            return xrt.KernelRunner(device.open_kernel(xclbin, kernel), prototype, region_of=pages.region_of)

        yield make


def on(*platforms):
    return pytest.mark.parametrize("platform", platforms)


def assert_right(runner, a, b, c=None):
    expected = 2.5 * a + b
    result = runner.run({"a": a, "b": b}, None if c is None else {"c": c})["c"]
    np.testing.assert_array_equal(result, expected)
    assert c is None or result is c


@on(*COMPUTING)
@pytest.mark.parametrize("count", [0, 1, 17, 5 * COUNT + 3])
def test_private_arrays_are_copied_once(runner_for, count):
    runner = runner_for()
    assert_right(runner, np.arange(count, dtype=np.float32), np.ones(count, np.float32))
    assert runner.copied_bytes == 3 * 4 * count


@on(*PLATFORMS)
def test_shared_pages_are_not_copied_where_there_are_user_pointers(runner_for, pages, platform):
    runner = runner_for()
    a, b, c = pages.floats[:3]
    a.flags.writeable = False
    runner.run({"a": a, "b": b}, {"c": c})
    assert runner.copied_bytes == (0 if platform.endswith("-c") else 3 * PAGE)


@on(*COMPUTING)
def test_each_run_sees_the_latest_values(runner_for, pages):
    runner = runner_for()
    a, b, c = pages.floats[:3]
    for step in range(3):
        a[...] = step
        assert_right(runner, a, b, c)


@on(*COMPUTING)
def test_unaligned_and_strided_arrays_are_right(runner_for, pages):
    flat = pages.floats.ravel()
    assert_right(runner_for(), flat[1:101], flat[COUNT : COUNT + 200 : 2], pages.floats[4, :200:2])


@on(*COMPUTING)
def test_sizes_may_change_at_one_address_and_neighbours_are_untouched(runner_for, pages):
    runner = runner_for()
    a, b, c = pages.floats.reshape(4, -1)[:3]
    for count in (10, 2 * COUNT, 5):
        c[...] = -1
        assert_right(runner, a[:count], b[:count], c[:count])
        assert (c[count:] == -1).all()


@on(*COMPUTING)
def test_one_array_may_be_two_arguments(runner_for, pages):
    assert_right(runner_for(), pages.floats[0], pages.floats[0], pages.floats[1])


@on(*COMPUTING)
@pytest.mark.parametrize("shared", [False, True])
def test_inout_leaves_the_input_alone_and_takes_a_scalar_from_the_request(runner_for, pages, shared):
    runner = runner_for("add_in_place", "inout int32 x[rows, 4] -> y, input int32 amount, uint32 rows * 4")
    x, y = (page.view(np.int32).reshape(-1, 4) for page in pages.floats[:2])
    before = x.copy()
    result = runner.run({"x": x, "amount": np.array([-7], np.int32)}, {"y": y} if shared else None)
    np.testing.assert_array_equal(result["y"], before - 7)
    np.testing.assert_array_equal(x, before)


NARROW = "inout uint32 x[5] -> bits, int32 -2, uint32 0xFFFFFFFE, float32 -0.1, float32 3.5, int8 -3"
WIDE = "inout uint64 x[3] -> bits, int64 -5000000000, uint64 18446744073709551614, float64 0.1"


@on(*COMPUTING)
def test_narrow_scalars_arrive_intact(runner_for):
    bits = runner_for("narrow_scalars", NARROW).run({"x": np.zeros(5, np.uint32)})["bits"]
    assert (bits.view(np.int32)[0], bits[1], bits.view(np.int8)[16]) == (-2, 0xFFFFFFFE, -3)
    assert bits.view(np.float32)[2:4].tolist() == [np.float32(-0.1), 3.5]


@on("double-c")
def test_wide_scalars_arrive_intact(runner_for):
    bits = runner_for("wide_scalars", WIDE).run({"x": np.zeros(3, np.uint64)})["bits"]
    assert (bits.view(np.int64)[0], int(bits[1]), bits.view(np.float64)[2]) == (-5000000000, 2**64 - 2, 0.1)


@on(*NOOP)
def test_real_xrt_takes_the_scalars_and_leaves_the_data(runner_for):
    x = np.arange(5, dtype=np.uint32)
    np.testing.assert_array_equal(runner_for("narrow_scalars", NARROW).run({"x": x})["bits"], x)


@on("double-pyxrt")
def test_pyxrt_refuses_wide_scalars_at_once(runner_for):
    with pytest.raises(xrt.XrtError, match="use the 'c' binding"):
        runner_for("wide_scalars", WIDE)


@on(*PLATFORMS)
def test_inputs_of_unequal_length_never_reach_the_kernel(runner_for):
    with pytest.raises(xrt.ShapeError, match="axis 'n' is 2 in 'b' but 3 before it"):
        runner_for().run({"a": np.zeros(3, np.float32), "b": np.zeros(2, np.float32)})


@on("double-c")
def test_pages_are_pinned_once(runner_for, pages):
    runner = runner_for()
    for _ in range(5):
        assert_right(runner, *pages.floats[:3])
    assert (Card().wraps, len(pages.callbacks)) == (3, 1)


@on("double-c-nodma")
def test_a_platform_without_user_pointers_is_asked_once_for_each_bank(runner_for, pages):
    runner = runner_for()
    for _ in range(5):
        assert_right(runner, *pages.floats[:3])
    assert Card().wraps == 2


@on("double-c")
@pytest.mark.parametrize("announced", [True, False])
def test_a_reused_address_serves_the_new_pages(runner_for, pages, announced):
    runner = runner_for()
    a, b = pages.floats[:2]
    assert_right(runner, a, b)
    if announced:
        pages.close()
    map_fixed = ctypes.CDLL(None).mmap
    map_fixed.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | 0x10  # MAP_FIXED
    map_fixed(a.ctypes.data, 2 * PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    a[...], b[...] = 2, 1
    # Unannounced, the old pages are served: the proof that this test can fail.
    assert (runner.run({"a": a, "b": b})["c"] == 6).all() == announced


@on("double-c")
def test_the_cache_is_bounded(runner_for, pages, monkeypatch):
    monkeypatch.setattr(buffer_cache, "MAX_WRAPPED", 2)
    runner, used = runner_for(), Card().used_bytes
    for first in range(6):
        assert_right(runner, *pages.floats[first : first + 3])
    assert (Card().used_bytes - used, runner.copied_bytes) == (2 * PAGE, 0)


@on("double-c")
def test_a_full_card_is_emptied_of_idle_buffers(runner_for, pages):
    runner = runner_for()
    Card().capacity = Card().used_bytes + 4 * PAGE
    for first in range(6):
        assert_right(runner, *pages.floats[first : first + 3])
    assert runner.copied_bytes == 0
    ones = np.ones(2 * COUNT, np.float32)
    with pytest.raises(xrt.XrtError, match=f"could not allocate {2 * PAGE} bytes in bank 0"):
        runner.run({"a": ones, "b": ones})
    assert_right(runner, ones[:COUNT], ones[:COUNT])


@on(*COMPUTING)
def test_after_a_timeout_nothing_is_touched_until_the_kernel_ends(runner_for, pages):
    runner = runner_for()
    a, b, c = pages.floats[:3]
    before = c.copy()
    Card().end_state = TIMED_OUT
    with pytest.raises(xrt.XrtTimeout, match="did not finish within 10 s"):
        runner.run({"a": a, "b": b}, {"c": c})
    pages.close()  # The double counts a buffer that is freed under a running kernel as a fault.
    with pytest.raises(xrt.XrtError, match="still busy"):
        runner.run({"a": a, "b": b})
    np.testing.assert_array_equal(c, before)
    Card().end_state = 0
    assert_right(runner, b, a)


@on(*COMPUTING)
def test_closing_under_a_hung_kernel_frees_everything(runner_for, pages):
    used, runner = Card().used_bytes, runner_for()
    Card().end_state = TIMED_OUT
    with pytest.raises(xrt.XrtTimeout):
        runner.run({"a": pages.floats[0], "b": pages.floats[1]})
    runner.close()
    assert Card().used_bytes == used


@pytest.mark.parametrize("platform", ["noop-c", "double-c", "double-pyxrt"])
def test_a_bank_in_host_memory_gets_buffers_of_its_own_kind(platform, pages, tmp_path):
    xclbin = write_xclbin(tmp_path / "host.xclbin", tags=(b"bank0", b"HOST[0]"))
    a, b, c = pages.floats[:3]
    with open_device(platform) as device:
        if platform in COMPUTING:
            Card().host_bank = 1
        kernel = device.open_kernel(xclbin, "scale_add")
        runner = xrt.KernelRunner(kernel, xrt.Prototype(SCALE_ADD), region_of=pages.region_of)
        runner.run({"a": a, "b": b}, {"c": c})
    assert runner.copied_bytes == PAGE * (3 if platform.endswith("pyxrt") else 1)
    if platform in COMPUTING:
        np.testing.assert_array_equal(c, 2.5 * a + b)


def test_a_new_pyxrt_gets_none_of_the_calls_that_it_deprecates(pages, xclbin, monkeypatch):
    a, b = pages.floats[:2]
    with open_device("double-pyxrt") as device:
        pyxrt = sys.modules["pyxrt"]
        monkeypatch.setattr(pyxrt.hw_context, "access_mode", None, raising=False)
        monkeypatch.delattr(pyxrt.device, "load_xclbin")
        runner = xrt.KernelRunner(device.open_kernel(xclbin, "scale_add"), xrt.Prototype(SCALE_ADD))
        np.testing.assert_array_equal(runner.run({"a": a, "b": b})["c"], 2.5 * a + b)
