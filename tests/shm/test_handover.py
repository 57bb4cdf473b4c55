"""Shared arrays that cross to other processes. Each story runs as a program, so that it may fork and die."""

import copy
import pickle
import subprocess
import sys
import textwrap
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shm
from shm.memory import host
from tests.support.faulty import is_gone
from tests.support.triton import CHECKOUT, wait_until

PRELUDE = """
import multiprocessing, os, signal, sys, time
import numpy as np, psutil, shm
from shm.memory import host
from tests.support.observe import memfds
from tests.support.triton import wait_until

def frame(value, length=1_000_000):
    array = shm.empty(length, np.int32)
    array[:] = value
    return array

def place_of_next():
    shm.trim()
    return host.locate(frame(-1))[1]

def keepers():
    every = psutil.process_iter(["cmdline"])
    mine = [p for p in every if (p.info["cmdline"] or [""])[-1] == str(os.getpgrp())]
    return [p for p in mine if "keeper.py" in "".join(p.info["cmdline"])]

def start(context, target, *args):
    process = multiprocessing.get_context(context).Process(target=target, args=args)
    process.start()
    return process
"""


@pytest.fixture
def program(tmp_path):
    def run(story, *arguments):
        script = tmp_path / "story.py"
        script.write_text(
            f"import sys; sys.path.insert(0, {str(CHECKOUT)!r})\n{PRELUDE}{textwrap.dedent(story)}"
        )
        command = [sys.executable, "-W", "error::ResourceWarning", script, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, start_new_session=True)
        assert (done.returncode, done.stderr) == (0, "")

    return run


def across(array):
    return pickle.loads(ForkingPickler.dumps(array))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16", "int64"])
def test_only_multiprocessing_gives_the_same_pages(dtype):
    original = shm.empty((3, 5), dtype)
    original[:] = 0
    shared = shm.share(original)
    same, row = across(shared), across(shared[1])
    copies = [pickle.loads(pickle.dumps(shared, protocol)) for protocol in (2, 5)]
    copies += copy.deepcopy(shared), across(original)
    original[:] = 1
    assert (type(same), same.dtype, same.shape, shm.is_shared(same)) == (
        np.ndarray,
        original.dtype,
        (3, 5),
        True,
    )
    assert same.all() and row.all() and not any(each.any() for each in copies)
    assert type(copies[0]) is np.ndarray


def test_any_other_array_is_copied_once_and_behaves_as_before():
    ordinary = np.arange(12.0).reshape(3, 4)
    shared = shm.share(ordinary)
    for array in (shared, shared.T, shared[:, 1], shared[:0], shared[1, 1, ...], shared.astype(object)):
        assert np.array_equal(across(array), array)
    assert (type(shared + 1), type(shared.sum()), shared.sum()) == (np.ndarray, np.float64, 66)
    with pytest.raises(TypeError, match="not a supported tensor type"):
        shm.share(np.array(["text"]))


def test_a_message_can_be_received_only_once():
    message = ForkingPickler.dumps(shm.share(np.ones(4)))
    assert pickle.loads(message).sum() == 4
    with pytest.raises(OSError, match="received before"):
        pickle.loads(message)


def test_a_stream_reuses_its_blocks_and_never_one_that_is_held():
    rng, held, places = np.random.default_rng(0), {}, set()
    for number in range(3000):
        array = shm.empty(20_000, np.int32)
        array[:] = number
        places.add(host.locate(array))
        arrived = across(shm.share(array))
        held[number] = across(shm.share(arrived[5:])) if rng.random() < 0.3 else arrived
        if len(held) > 10:
            value = rng.choice(list(held))
            assert (held.pop(value) == value).all()
    assert len(places) < 200


@pytest.mark.parametrize(("context", "ending"), [("fork", "exit"), ("spawn", "kill")])
def test_arrays_outlive_their_sender_even_while_they_are_queued(program, probes, context, ending):
    program(
        """
        import amdinfer_client

        def decode(queue, ending):
            for value in range(3):
                queue.put({"x": shm.share(frame(value).astype(np.float32))})
            if ending == "kill":
                os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            queue = multiprocessing.get_context(sys.argv[1]).SimpleQueue()
            start(sys.argv[1], decode, queue, sys.argv[2]).join()
            items = [queue.get() for _ in range(3)]
            with amdinfer_client.InferenceStage(sys.argv[3], "touch") as stage:
                assert [each["y"][0] for each in stage.map(items)] == [0, 2, 4]
            assert stage.stats().copies == 0 and len(keepers()) == 1
            inodes = memfds(os.getpid())
            del items
            wait_until(lambda: shm.trim() or memfds(os.getpid()) < inodes and not keepers())
        """,
        context,
        ending,
        probes.http,
    )


def test_the_sender_has_its_memory_back_when_the_last_holder_lets_go_or_dies(program):
    program("""
        def hold(inbox, onward):
            array = inbox.get()
            array[0] += 1
            onward.put(shm.share(array))
            time.sleep(200)

        queues = [multiprocessing.SimpleQueue() for _ in range(3)]
        holders = [start("fork", hold, *queues[n : n + 2]) for n in range(2)]
        try:
            anchor, array = frame(0), frame(7)
            place = host.locate(array)[1]
            queues[0].put(shm.share(array))
            back = queues[2].get()
            assert array[0] == 9
            del array
            for holder in holders:
                holder.kill()
                holder.join()
                assert place_of_next() != place and back[1:].min() == 7
            del back
            assert place_of_next() == place
        finally:
            for holder in holders:
                holder.kill()
    """)


def test_a_child_keeps_what_its_parent_had_received(program):
    program("""
        def check(array, go):
            go.wait()
            assert (array == 7).all()

        queue, go = multiprocessing.SimpleQueue(), multiprocessing.Event()
        def decode():
            queue.put(shm.share(frame(7)))
            released.wait()
            shm.trim()
            junk = [frame(0) for _ in range(4)]
            go.set()

        released = multiprocessing.Event()
        decoder = start("fork", decode)
        child = start("fork", check, queue.get(), go)
        shm.trim()
        released.set()
        decoder.join(), child.join()
        assert (decoder.exitcode, child.exitcode) == (0, 0)
    """)


def test_a_keeper_that_was_killed_is_replaced_and_none_outlives_the_program(program, tmp_path):
    program(
        """
        queue = multiprocessing.SimpleQueue()
        shm.share(frame(0))
        (keeper,) = keepers()
        keeper.kill()
        wait_until(lambda: not keepers())
        queue.put(shm.share(frame(5)))
        assert queue.get()[0] == 5
        queue.put(shm.share(frame(6)))  # Nobody takes this one.
        with open(sys.argv[1], "w") as file:
            file.write(str(keepers()[0].pid))
        """,
        tmp_path / "pid",
    )
    wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_dataloaders_workers_return_the_same_pages(program):
    program("""
        from torch.utils.data import DataLoader

        def collate(numbers):
            batch = shm.empty((len(numbers), 100_000), np.float32)
            batch[:] = np.array(numbers)[:, None]
            return shm.share(batch)

        batches = list(DataLoader(range(8), batch_size=2, num_workers=1, collate_fn=collate))
        assert [batch[:, -1].tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5], [6, 7]]
        assert all(map(shm.is_shared, batches))
    """)
