"""That interrupts leave these whole is shown on real calls, in tests/faults."""

import threading

import pytest

from shm.interruptible import Condition, start_thread
from tests.support.triton import wait_until


def test_a_wait_that_times_out_holds_the_lock_again_and_leaves_nothing():
    changed = Condition()
    with changed:
        assert not changed.wait_for(lambda: False, 0.01)
        assert changed.wait_for(lambda: True, 0)
    assert not changed._bells


def test_waiters_are_woken_in_the_order_that_they_came():
    changed, tokens, woken = Condition(), [], []

    def wait(number):
        with changed:
            changed.wait_for(lambda: tokens, 60)
            woken.append((number, tokens.pop()))

    for number in range(4):
        start_thread(threading.Thread(target=wait, args=(number,), daemon=True))
        wait_until(lambda number=number: len(changed._bells) == number + 1)
    for number in range(2):
        with changed:
            tokens.append(number)
            changed.notify()
        wait_until(lambda number=number: len(woken) > number)
    assert woken == [(0, 0), (1, 1)]
    with changed:
        tokens += 2, 3
        changed.notify_all()
    wait_until(lambda: len(woken) == 4)


def test_a_thread_that_cannot_start_says_why():
    start_thread(thread := threading.Thread())
    thread.join()
    with pytest.raises(RuntimeError, match="only be started once"):
        start_thread(thread)
