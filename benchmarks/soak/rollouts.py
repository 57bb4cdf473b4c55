"""Ships, rolls back and spoils versions of one model while the soak's clients call it."""

from __future__ import annotations

import itertools
import random
import shutil
import threading
from collections import Counter
from pathlib import Path

from amdinfer_client import BadStatus, HttpClient
from benchmarks.soak.ledger import Ledger

_ATTEMPTS = 20


def write_version(folder: Path, version: int, is_broken: bool = False) -> None:
    source = Path(__file__).with_name("model.py").read_text().replace("VERSION = 1", f"VERSION = {version}")
    (folder / str(version)).mkdir(parents=True)
    (folder / str(version) / "model.py").write_text(source + "raise ImportError('spoilt')\n" * is_broken)


class Rollouts(threading.Thread):
    def __init__(self, folder: Path, address: str, ledger: Ledger, seconds: float, seed: int) -> None:
        super().__init__(daemon=True)
        self.done: Counter[str] = Counter()
        self.problems: list[str] = []
        self.is_over = threading.Event()
        self._folder, self._ledger, self._seconds = folder, ledger, seconds
        self._client = HttpClient(address)
        self._chance = random.Random(seed)
        self._good, self._newest = [1], 1

    def run(self) -> None:
        # A spoilt or unloaded version stays on disk as the newest, where a careless restart would find it.
        steps = itertools.cycle((self._ship, self._roll_back, self._spoil, self._ship, self._only_copy))
        with self._client:
            while not self.is_over.wait(self._seconds * self._chance.uniform(0.5, 1.5)):
                self.done[next(steps)()] += 1

    def _ship(self) -> str:
        self._good.append(self._add())
        self._serve(self._newest)
        for folder in self._folder.glob("[0-9]*"):
            if int(folder.name) not in self._good[-2:]:
                shutil.rmtree(folder)
        return "versions shipped"

    def _roll_back(self) -> str:
        self._serve(self._good[-2], version=str(self._good[-2]), switch=True)
        return "rollbacks"

    def _spoil(self) -> str:
        self._add(is_broken=True)
        try:
            self._client.modelLoad(self._folder.name)
        except BadStatus:
            return "versions refused"
        self.problems.append(f"the spoilt version {self._newest} was loaded")
        return "versions wrongly loaded"

    def _only_copy(self) -> str:
        self._add()
        return "versions left unloaded"

    def _add(self, is_broken: bool = False) -> int:
        self._newest += 1
        write_version(self._folder, self._newest, is_broken)
        return self._newest

    def _serve(self, number: int, **wish: object) -> None:
        self._ledger.begin_rollout(number)
        for _ in range(_ATTEMPTS):
            try:
                self._client.modelLoad(self._folder.name, **wish)  # type: ignore[arg-type]
            except BadStatus as error:  # Its new process may have been killed.
                cause = str(error)
            else:
                self._ledger.end_rollout()
                return
        self.problems.append(f"version {number} did not load: {cause}")
        self.is_over.set()
