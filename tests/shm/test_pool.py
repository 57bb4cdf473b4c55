import gc
import linecache
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shm
from shm.memory import exports, host, named
from shm.memory.pool import PAGE, Pool
from tests.support.triton import wait_until

ARENA = 1 << 20
BYTE = np.dtype(np.uint8)


def small_pool(spare=0):
    return Pool(host.HostRegion, ARENA, spare)


SIZES = st.integers(0, 2 * PAGE) | st.integers(0, 2 * ARENA)


@given(st.lists(st.tuples(SIZES, st.sampled_from(["keep", "free", "retire", "shrink"])), max_size=25))
def test_blocks_keep_their_bytes_and_the_pool_empties(steps):
    pool, held, before = small_pool(), [], set(exports.table)
    for mark, (size, action) in enumerate(steps):
        block = pool.allocate(size)
        assert size < PAGE or (block.region.address + block.offset) % PAGE == 0
        if action == "retire":
            block.retire()
        if action == "shrink":
            block.shrink(size := size // 3)
        held.append((mark, block.view((size,), BYTE)))
        held[-1][1][:] = mark
        del block
        if action != "keep":
            held.pop(size % len(held))
    assert all((array == mark).all() for mark, array in held)
    held.clear()
    pool.collect()
    assert set(exports.table) <= before


def test_a_freed_block_is_used_again_but_a_retired_one_is_not():
    pool = small_pool()
    anchor = pool.allocate(PAGE)
    offset = pool.allocate(PAGE).offset
    block = pool.allocate(PAGE)
    assert (block.region, block.offset) == (anchor.region, offset)
    block.retire()
    del block
    assert pool.allocate(PAGE).offset != offset


def test_a_view_keeps_its_block():
    view = shm.empty(100_000, np.uint8)[50_000:]
    view[:] = 7
    gc.collect()
    others = [shm.empty(100_000, np.uint8) for _ in range(20)]
    for other in others:
        other[:] = 9
    assert (view == 7).all()


def test_regions_stay_few_as_the_pool_grows():
    pool = small_pool()
    blocks = [pool.allocate(ARENA // 4) for _ in range(1000)]
    assert len({block.region for block in blocks}) < 30


def test_threads_never_share_a_block():
    pool = small_pool(spare=ARENA)

    def churn(mark):
        for size in range(1, 60_000, 97):
            array = pool.allocate(size).view((size,), BYTE)
            array[:] = mark
            assert (array == mark).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))


def test_only_contiguous_aligned_views_are_shared():
    array = shm.empty((8, 8), np.float32)
    assert all(map(shm.is_shared, [array, array[2:], array[3], array.reshape(-1), np.from_dlpack(array)]))
    unaligned = array.reshape(-1).view(np.uint8)[1:9].view(np.float32)
    assert not any(map(shm.is_shared, [array.T, array[:, :4], array[::2], unaligned, array.copy(), [1]]))
    place = host.locate(array[2:])
    array.flags.writeable = False
    assert place and host.locate(array[2:]) == place
    assert not shm.is_shared(array.T)


def test_a_region_cannot_be_cut_short():
    block = small_pool().allocate(PAGE)
    with pytest.raises(PermissionError):
        os.ftruncate(block.region.notice().fd, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((2, -1), "f4"), ValueError, "none negative"),
        (((1,) * 17, "f4"), ValueError, "up to 16 axes"),
        ((1 << 40, "f4"), ValueError, "the limit is"),
        ((4, "U3"), TypeError, "not a supported tensor type"),
        ((4, "f4", "fpga"), ValueError, "use 'cpu' or 'cuda:N'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        shm.empty(*arguments)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("RLIMIT_AS, (2 << 30,) * 2", "MemoryError: cannot get 4,294,967,296 bytes of shared memory"),
        ("RLIMIT_NOFILE, (3, 3)", "no file descriptor is left for shared memory"),
    ],
)
def test_running_out_is_an_error(limit, message):
    done = run_python(f"import shm, resource; resource.setrlimit(resource.{limit}); shm.empty(4 << 30, 'u1')")
    assert done.returncode == 1
    assert message in done.stderr


def test_more_than_the_machine_has_is_refused_before_a_page_is_touched():
    region = host.HostRegion(2 * host.available_bytes() // PAGE * PAGE)
    with pytest.raises(MemoryError, match="are available"):
        region.reserve(region.nbytes)
    region.close()


def test_a_gpu_that_cannot_be_used_names_the_cause():
    done = run_python("import os, shm; os.environ['CUDA_VISIBLE_DEVICES'] = ''; shm.empty(4, 'f4', 'cuda:0')")
    assert any(cause in done.stderr for cause in ("`cuda` extra", "no NVIDIA driver", "sees no GPU"))


def test_a_killed_owners_file_is_swept_and_a_live_one_is_not():
    code = "import os, shm.memory.named as n; r = n.NamedRegion(9); print(r.name, flush=True); "
    code += "os.kill(os.getpid(), 9)"
    alive = named.NamedRegion(9)
    dead = named.DIRECTORY / run_python(code).stdout.strip()
    assert dead.name.startswith("amdinfer-")
    named.sweep()
    assert not dead.exists()
    assert (named.DIRECTORY / alive.name).exists()
    alive.close()
    assert not (named.DIRECTORY / alive.name).exists()


def test_memory_beyond_the_spare_goes_back_with_no_further_call():
    pool = small_pool(spare=ARENA)
    block = pool.allocate(4 * ARENA)
    number = block.region.id
    del block
    wait_until(lambda: number not in exports.table)


def test_an_interrupt_at_any_step_is_seen_and_leaves_the_pool_sound():
    """A tracer raises at the nth line, as a signal handler would."""
    pool, chance, kept = small_pool(spare=ARENA), random.Random(14), []
    for mark in range(1500):
        lines = iter(range(chance.randrange(60), -1, -1))
        raised = []

        def tracer(frame, event, _, lines=lines, raised=raised):
            in_pool = frame.f_code.co_filename.endswith(("pool.py", "free_list.py"))
            # Python runs no handler between the last line of a `with` block and its `__exit__`.
            is_with = "with " in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
            if in_pool and event == "line" and not is_with and next(lines, None) == 0:
                raised.append(True)
                raise KeyboardInterrupt
            return tracer if in_pool and frame.f_code.co_filename != __file__ else None

        size, seen = chance.randrange(1, ARENA // 4), False
        sys.settrace(tracer)
        try:
            block = pool.allocate(size)
            block.shrink(size := size // 2)
            array = block.view((size,), BYTE)
            array[:] = mark % 256
            kept.append((mark % 256, array))
            del block, array
            if len(kept) > 5:
                del kept[chance.randrange(5)]
        except KeyboardInterrupt:
            seen = True
        finally:
            sys.settrace(None)
        assert (seen, pool.lock.locked()) == (bool(raised), False)
        assert all((array == value).all() for value, array in kept)
    block = array = None  # noqa: F841 - an interrupt may have left them set
    kept.clear()
    pool.trim()
    assert pool._arenas == []
