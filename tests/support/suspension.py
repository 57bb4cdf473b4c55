"""Holds a process still."""

import contextlib

import psutil

from tests.support.triton import wait_until

_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def suspend(pid):
    """SIGSTOP wakes one thread, which then stops the rest. Until it gets a core, they go on working."""
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: all(_is_still(thread.id) for thread in process.threads()), what=f"{pid} to stop")
    return process


@contextlib.contextmanager
def suspended(pid):
    process = suspend(pid)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def _is_still(thread):
    try:
        return psutil.Process(thread).status() in _STILL
    except psutil.NoSuchProcess:
        return True
