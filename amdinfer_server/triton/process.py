"""One run of Triton, with the stubs that it starts. None of them outlives the supervisor."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from amdinfer_client.admin import wording

# The guard waits on a pipe that only the supervisor holds, and kills the whole group when that closes.
# The kernel's parent-death signal would reach Triton alone, and follows a thread, not the process.
# It is a new shell, since a forked one would keep Triton's command line, with its keys.
_GUARDED = 'exec 3<&0; /bin/sh -c "read _; kill -KILL 0" <&3 >/dev/null 2>&1 & exec "$@" 3<&- </dev/null'
_PR_SET_CHILD_SUBREAPER = 36
_LOCK_OWNER_DIED = "a worker died while it held a lock on the memory that it shares with Triton"


class TritonProcess:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], quiet: bool = False) -> None:
        # Orphaned stubs then become our children, so that `kill` can wait until they are really gone.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._child = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
        self.pid = self._child.pid
        self.has_logged = False
        self._killed = False
        self._crashed_at = math.inf
        self._fatal_signal = 0
        self._tail: collections.deque[str] = collections.deque(maxlen=200)
        self._reader = threading.Thread(target=self._relay_output, args=(quiet,), daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        """False after a fatal signal too: Triton's handler for those can deadlock as it prints a trace."""
        return self._child.poll() is None and time.monotonic() < self._crashed_at + 1

    def interrupt(self, grace: float) -> None:
        """Ask Triton to exit, which lets it flush its traces, and give it `grace` seconds."""
        self._child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(grace)

    def kill(self) -> None:
        """End Triton and all that it started, and wait for them. Harmless to repeat."""
        if self._killed:
            return
        self._killed = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self.pid, 0)
        assert self._child.stdin
        self._child.stdin.close()
        self._reader.join(1)

    def cause_of_exit(self) -> str:
        """How it ended, with the lines of its log that say why. Call it after `kill`."""
        code = -self._fatal_signal or self._child.returncode  # After a crash, the last blow may be ours.
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        lines = [line for line in list(self._tail) if not wording.LOG_NO_GPU.match(line)]
        faults = [line for line in lines if wording.LOG_FAULT.match(line)] or lines
        if any(map(wording.LOG_LOCK_OWNER_DIED.match, lines)):
            ending += f", because {_LOCK_OWNER_DIED}"
        return "\n  ".join([f"Triton {ending}", *dict.fromkeys(faults[-8:])])

    def find_in_log(self, pattern: str | re.Pattern[str]) -> str | None:
        """The first group of the latest match among the recent lines."""
        time.sleep(0.05)  # Triton has written the line, but our reader may not have had its turn.
        matches = (re.match(pattern, line) for line in reversed(list(self._tail)))
        return next((match[1] for match in matches if match), None)

    def _relay_output(self, quiet: bool) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            while line := output.readline(1 << 16):
                text = line.decode(errors="replace").rstrip()
                if wording.LOG_HARMLESS.match(text):
                    continue
                # Its tables, and the 400 lines of usage after a bad flag, would push the cause out.
                if not wording.LOG_TABLE_OR_USAGE.match(text) and text:
                    self._tail.append(text)
                self.has_logged = self.has_logged or bool(wording.LOG_LINE.match(text))
                if fatal := wording.LOG_FATAL_SIGNAL.match(text):
                    self._crashed_at, self._fatal_signal = time.monotonic(), int(fatal[1])
                if not (quiet and wording.LOG_NO_GPU.match(text)):
                    with contextlib.suppress(OSError, ValueError):  # Keep draining, or Triton would block.
                        sys.stderr.buffer.write(line)
                        sys.stderr.buffer.flush()
