"""Shows that work is going on: on standard error, and only on a terminal."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress(label: str, **options: Any) -> Iterator[Any]:
    """A tqdm bar that goes when the work is done."""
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
    done = threading.Event()
    with progress(label, bar_format="{desc} ... {elapsed}") as bar:

        def tick() -> None:
            while not done.wait(0.5):
                bar.refresh()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
