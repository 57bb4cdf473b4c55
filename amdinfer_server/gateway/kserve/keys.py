"""Who may call which API: the rules that Triton has been given, applied before anything is read."""

from __future__ import annotations

import hmac
import os
from collections.abc import Mapping
from typing import NamedTuple

from amdinfer_server.gateway.kserve.faults import LOCKED, Fault

REPOSITORY = "model-repository"
_KEY_HEADER, _SECRET_HEADER = "amdinfer-api-key", "amdinfer-secret"
_GRPC_PREFIX = "triton-grpc-protocol-"


class _Rule(NamedTuple):
    header: str
    key: str


class Keys:
    """For one protocol. An API is named as in Triton's --http-restricted-api."""

    def __init__(self, protocol: str, flags: list[str], api_key: str | None) -> None:
        self._prefix = _GRPC_PREFIX if protocol == "grpc" else ""
        self._noun = "protocol" if protocol == "grpc" else "API"
        self._tritons: dict[str, _Rule] = {}
        for flag in flags:
            if flag.startswith(f"--{protocol}-"):
                apis, _, lock = flag.partition("=")[2].partition(":")
                header, _, key = lock.partition("=")
                self._tritons |= dict.fromkeys(apis.split(","), _Rule(header, key))
        self._rules = dict(self._tritons)
        self.has_own_repository_key = self._rules[REPOSITORY].header != _SECRET_HEADER
        """Whether the operator has a key that opens Triton's own repository API."""
        if not self.has_own_repository_key:
            del self._rules[REPOSITORY]
            if api_key:
                self._rules[REPOSITORY] = _Rule(_KEY_HEADER, api_key)

    def locks(self, api: str) -> bool:
        return api in self._rules

    def check(self, api: str, headers: Mapping[str, str]) -> None:
        """`headers` have lower-case names."""
        if (rule := self._rules.get(api)) is None:
            return
        shown = [headers.get(self._prefix + rule.header.lower())]
        if rule.header == _KEY_HEADER:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            shown.append(token.strip() if scheme.lower() == "bearer" else None)
        key = rule.key.encode(errors="surrogateescape")
        if not any(
            text is not None and hmac.compare_digest(text.encode("latin-1", "backslashreplace"), key)
            for text in shown
        ):
            header = self._prefix + rule.header
            raise Fault(LOCKED, f"This {self._noun} is restricted, expecting header '{header}'")

    def for_triton(self, *apis: str) -> dict[str, str]:
        """What opens these APIs and no other, since Triton may show a request's headers to its model."""
        rules = filter(None, map(self._tritons.get, apis))
        return {self._prefix + header.lower(): os.fsencode(key).decode("latin-1") for header, key in rules}
