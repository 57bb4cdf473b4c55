"""Who may call the gateway."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from amdinfer_server.errors import InvalidRequest

API_KEY_HEADER = "amdinfer-api-key"
WRONG_KEY = f"the API key is missing or wrong; send it in the header {API_KEY_HEADER}"
_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}

Origin = tuple[str, str, int]


class Guard:
    def __init__(self, api_key: str | None, origins: Iterable[str]) -> None:
        self._api_key = api_key
        self._origins: set[Origin] = set()
        for text in origins:
            if (origin := parse_origin(text)) is None:
                raise InvalidRequest(f"{text!r} is not an origin; write it like https://app.example:8443")
            self._origins.add(origin)

    def accepts_key(self, key: str) -> bool:
        if not self._api_key:
            return True
        return hmac.compare_digest(key.encode(errors="surrogateescape"), self._api_key.encode())

    def accepts_origin(self, text: str | None, host: str) -> bool:
        """A browser names the page that makes a request. Without this, any site could call a local port."""
        if text is None:
            return True
        if (origin := parse_origin(text)) is None:
            return False
        # Some WebSocket libraries give the gateway itself as their origin. A name does not prove that,
        # since a site can point its own at any address.
        is_the_gateway = origin == parse_origin(f"{origin[0]}://{host}") and _is_fixed(origin[1])
        return is_the_gateway or origin in self._origins


def parse_origin(text: str) -> Origin | None:
    try:
        url = urlsplit(text.strip())
        port = url.port
    except ValueError:
        return None
    if url.scheme not in _DEFAULT_PORTS or not url.hostname or "*" in url.netloc or "@" in url.netloc:
        return None
    if url.path.strip("/") or url.query or url.fragment:
        return None
    return url.scheme, url.hostname, port or _DEFAULT_PORTS[url.scheme]


def _is_fixed(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
