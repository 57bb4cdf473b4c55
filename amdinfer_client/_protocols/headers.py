"""A caller's headers, joined to ours."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping

from amdinfer_client._errors import InvalidArgumentError
from amdinfer_client._protocols.base import API_KEY_HEADER, API_KEY_VARIABLE

HTTP = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+\n[\t\x20-\x7e]*")
GRPC = re.compile(r"[0-9a-z_.-]+(?<!-bin)\n[\x20-\x7e]*")
"""What each protocol can carry, as the name in lower case, a line break and the value."""
_FRAMING = (
    "content-(length|encoding)|(transfer|accept)-encoding|inference-header-content-length|te|expect|upgrade"
)
_OURS = {
    HTTP: re.compile(_FRAMING),
    GRPC: re.compile(f"{_FRAMING}|content-type|connection|keep-alive|grpc-(timeout|(accept-)?encoding)"),
}


def key_header(api_key: str | None) -> dict[str, str]:
    key = os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key
    return {API_KEY_HEADER: key} if key else {}


def joined(form: re.Pattern[str], *layers: Mapping[str, str] | None) -> dict[str, str]:
    """Each header once: a later one replaces an earlier one, whatever the case of their names."""
    headers = {}
    for name, value in (header for layer in layers for header in (layer or {}).items()):
        is_text = isinstance(name, str) and name.isascii() and isinstance(value, str)
        if not (is_text and form.fullmatch(f"{name.lower()}\n{value}")):
            raise InvalidArgumentError(
                f"the header {name!r} cannot be sent: names and values must be printable ASCII on one line"
                + (
                    ", and gRPC's names letters, digits and _.- with no -bin at the end"
                    if form is GRPC
                    else ""
                )
            )
        if _OURS[form].fullmatch(name.lower()):
            warnings.warn(
                f"the header {name!r} is not sent: the client frames its own messages", stacklevel=2
            )
        else:
            headers[name.lower()] = name.lower() if form is GRPC else name, value
    return dict(headers.values())
