"""Callers who leave in the middle of a request, or before its answer, or who send nonsense."""

from __future__ import annotations

import contextlib
import random
import threading

import numpy as np

from tests.support.front_door import binary, connect, head_for

_PAUSE_SECONDS = 0.05


class Strangers(threading.Thread):
    """Their tensor is of a type that the model refuses, so none of their requests is in the ledger."""

    def __init__(self, address: str, seed: int) -> None:
        super().__init__(daemon=True)
        self.is_over = threading.Event()
        self.calls = 0
        self._address, self._chance = address, random.Random(seed)

    def run(self) -> None:
        chance = self._chance
        while not self.is_over.wait(_PAUSE_SECONDS):
            body, headers = binary(np.ones((1, chance.choice((1, 10_000, 500_000))), np.float32))
            request = head_for("/v2/models/spared/infer", {**headers, "Content-Length": len(body)}) + body
            cut = chance.choice((len(request), chance.randrange(len(request)), chance.randrange(200)))
            with contextlib.suppress(OSError), connect(self._address) as connection:
                connection.sendall(request[:cut] + chance.randbytes(chance.choice((0, 0, 50))))
                self.calls += 1
