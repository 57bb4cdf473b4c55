"""A lane's short cut: shared pages through which a frame and its reply pass while both ends are spinning.

The caller writes a frame, then its size into ASKED. The worker clears ASKED before it runs the frame, and
writes the reply, then its size into ANSWERED, which the caller clears.

A caller that stops spinning sends RING on the lane's socket, and the worker always answers that there: with
the reply if it is not in the mailbox, and with RING if it is. So no wake-up can be lost, and LISTENING is
only a hint. Only x86 keeps stores in order without a fence, which Python lacks; elsewhere lanes have none.
"""

from __future__ import annotations

import mmap
import os
from typing import Any

from shm.memory import host
from shm.protocol import frames

IS_SUPPORTED = os.uname().machine == "x86_64"
ASK = frames.note_frame(mailbox=True)
"""Sent on the socket. The answer is RING, with the mailbox's file if the worker will give one."""
RING = frames.SIZES.pack(frames.SIZES.size, 0)
ASKED, ANSWERED, LISTENING = 0, 16, 32
"""Cells on cache lines of their own."""
FRAME_BYTES = 32 << 10
REQUEST, REPLY = 512, 512 + FRAME_BYTES
_BYTES = REPLY + FRAME_BYTES


class Mailbox:
    __slots__ = ("cells", "pages", "view")

    def __init__(self, fd: int) -> None:
        self.pages = mmap.mmap(fd, _BYTES)
        self.view = memoryview(self.pages)
        self.cells: Any = self.view.cast("q")

    def request(self) -> bytes:
        """A copy of the waiting frame. Empty if there is none, or if its two sizes differ."""
        size = self.cells[ASKED]
        frame = self.pages[REQUEST : REQUEST + size] if frames.SIZES.size < size <= FRAME_BYTES else b""
        return frame if frame and frames.SIZES.unpack_from(frame)[0] == size else b""

    def answer(self, reply: bytes) -> bool:
        """False if it does not fit."""
        self.cells[ASKED] = 0
        if (size := len(reply)) > FRAME_BYTES:
            return False
        self.pages[REPLY : REPLY + size] = reply
        self.cells[ANSWERED] = size
        return True


def new_file() -> int:
    return host.sealed_file(_BYTES)
