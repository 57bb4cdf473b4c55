"""Holds a process still."""

import contextlib
import re
from pathlib import Path

import psutil

from tests.support.triton import wait_until

_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
# glibc's robust, shared mutex. It starts with its owner's thread id, and has its kind at byte 16.
_MUTEX = re.compile(rb"(?=(...)[\0\x80].{12}\x90\0\0\0)", re.DOTALL)


def suspend(pid):
    """Stops a worker outside the locks that it shares with Triton, which aborts if their owner dies.

    A worker may still hold one when its caller already has the answer.
    """
    process = psutil.Process(pid)

    def has_stopped_cleanly():
        process.suspend()
        # SIGSTOP wakes one thread, which then stops the rest. Until it gets a core, they go on working.
        wait_until(lambda: all(_is_still(thread.id) for thread in process.threads()), what=f"{pid} to stop")
        if is_holding := holds_a_lock_of_tritons(process):
            process.resume()
        return not is_holding

    wait_until(has_stopped_cleanly, what=f"{pid} to let go of Triton's locks")
    return process


def holds_a_lock_of_tritons(process):
    try:
        argv = process.cmdline()
        if not (argv and argv[0].endswith("_stub")):
            return False
        with Path("/dev/shm", argv[2]).open("rb") as pool:
            owners = {int.from_bytes(owner, "little") for owner in _MUTEX.findall(pool.read(1 << 18))}
    except (psutil.ZombieProcess, FileNotFoundError):
        return False
    return any(thread.id in owners for thread in process.threads())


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
