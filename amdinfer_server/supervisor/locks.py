"""Which of Triton's APIs need which key. Both protocols get the same locks."""

from __future__ import annotations

import logging
import os
import re
import secrets
from pathlib import Path

from amdinfer_client.admin import LOCK_HEADER
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.supervisor.options import Options

# The first accepts uploaded code; the others can make Triton write files.
_SUPERVISOR_ONLY = ("model-repository", "trace", "logging")
# Health stays open, for the probes of a container platform.
_KEYED = ("metadata", "inference", "shared-memory", "model-config", "statistics")
_FLAGS = {"http": "--http-restricted-api", "grpc": "--grpc-restricted-protocol"}
_RULE = re.compile(r"([^:]+):([^=]+)=(.*)")

log = logging.getLogger(__name__)


class Locks:
    def __init__(self, options: Options) -> None:
        ours = [(_SUPERVISOR_ONLY, LOCK_HEADER, secrets.token_hex(24))]
        keyed = [(_KEYED, "amdinfer-api-key", options.api_key)] if options.api_key else []
        self._rules: dict[str, list[tuple[list[str], str, str]]] = {}
        for protocol, given in (("http", options.http_restrictions), ("grpc", options.grpc_restrictions)):
            rules = [_parse(_FLAGS[protocol], text) for text in given]
            # Triton takes one rule for each API, and the operator's own come first.
            taken = {api for apis, _, _ in rules for api in apis}
            for apis, header, key in [*ours, *keyed]:
                if free := [api for api in apis if api not in taken]:
                    rules.append((free, header, key))
            self._rules[protocol] = rules

    def flags(self) -> list[str]:
        return [
            f"{_FLAGS[protocol]}={','.join(apis)}:{header}={key}"
            for protocol, rules in self._rules.items()
            for apis, header, key in rules
        ]

    def headers(self, protocol: str) -> dict[str, str]:
        """What opens every lock."""
        prefix = "triton-grpc-protocol-" if protocol == "grpc" else ""
        return {prefix + header.lower(): key for _, header, key in self._rules[protocol]}

    def hide(self, pid: int) -> None:
        """Blank the keys in a command line that has been read, since any user can list it."""
        keys = "|".join(re.escape(key) for rules in self._rules.values() for _, _, key in rules)
        try:
            start = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[45])
            line = Path(f"/proc/{pid}/cmdline").read_bytes()
            for match in re.finditer(os.fsencode(f"(?<==)({keys})(?=\0)"), line):
                with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
                    os.pwrite(memory.fileno(), b"*" * len(match[0]), start + match.start())
        except (FileNotFoundError, ProcessLookupError):  # It has ended.
            return
        except OSError as error:
            log.warning(
                "other local users can read the server's keys in the command line of process %d, which "
                "could not be overwritten (%s); mount /proc with hidepid=2, or use a container",
                *(pid, error.strerror),
            )


def _parse(flag: str, text: str) -> tuple[list[str], str, str]:
    if not (rule := _RULE.fullmatch(text)):
        raise InvalidRequest(f"{flag} takes API[,API...]:HEADER=KEY")
    return rule[1].split(","), rule[2], rule[3]
