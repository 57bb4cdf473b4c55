"""A worker's status at the end of its error's text, which is all of an error that Triton always passes on."""

from __future__ import annotations

import re

_SUFFIX = re.compile(r" \[amdinfer: ([a-z-]+)\]\Z")


def with_status(status: str, message: str) -> str:
    return f"{message} [amdinfer: {status}]"


def split_status(text: str) -> tuple[str, str]:
    """The `frames.Status` and the message. The status is empty if no worker of ours wrote the text."""
    found = _SUFFIX.search(text)
    return (found[1], text[: found.start()]) if found else ("", text)
