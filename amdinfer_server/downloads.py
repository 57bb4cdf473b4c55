"""Fetches files from Hugging Face, with errors that say what to do."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from amdinfer_server.errors import NotFound, ServerError


def hub_file(name: str, path: str, revision: str | None = None) -> Path:
    with asking_hub(name, f"{path} of {name}") as hub:
        return Path(hub.hf_hub_download(name, path, revision=revision))


@contextmanager
def asking_hub(name: str, wanted: str) -> Iterator[Any]:
    import huggingface_hub.utils

    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    try:
        yield huggingface_hub
    except Exception as error:  # The hub's errors have no common base, and vary with its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise NotFound(
                f"there is no file {name} here, and Hugging Face has no such model or revision for you "
                f"(HTTP {status}); check the spelling, or set HF_TOKEN if it is private or gated"
            ) from error
        raise ServerError(
            f"cannot download {wanted} from Hugging Face; "
            f"check the network, or set HF_ENDPOINT to a mirror ({error})"
        ) from error
