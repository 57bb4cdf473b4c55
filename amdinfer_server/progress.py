"""Shows on standard error that work is going on."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

LOG_INTERVAL = 5.0

log = logging.getLogger(__name__)


@contextmanager
def progress(label: str, **options: Any) -> Iterator[Any]:
    """A tqdm bar, on a terminal only, that goes when the work is done."""
    from tqdm import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    with (
        tqdm(desc=label, disable=None, leave=False, **options) as bar,
        logging_redirect_tqdm([logging.getLogger("amdinfer_server")] if not bar.disable else []),
    ):
        yield bar


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """A running clock, for work of unknown length."""
    with progress(label, bar_format="{desc} ... {elapsed}") as bar, _every(0.5, bar.refresh):
        yield


@contextmanager
def step(label: str) -> Iterator[None]:
    """`waiting` for a person who may be reading a log: it leaves a line, and there repeats it."""
    start = time.monotonic()

    def remind() -> None:
        log.info("still %s (%.0f s)", label, time.monotonic() - start)

    log.info("%s", label)
    with waiting("working") if sys.stderr.isatty() else _every(LOG_INTERVAL, remind):
        yield


@contextmanager
def _every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def tick() -> None:
        while not done.wait(seconds):
            action()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
