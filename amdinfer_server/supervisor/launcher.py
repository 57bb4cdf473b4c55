"""Turns the options into a running Triton, as often as one is needed."""

from __future__ import annotations

import argparse
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from amdinfer_server.supervisor import relay
from amdinfer_server.supervisor.locks import Locks
from amdinfer_server.supervisor.network import Service, check_services, plan_services
from amdinfer_server.supervisor.options import Listener, Options
from amdinfer_server.supervisor.workspace import Workspace
from amdinfer_server.triton import quirks
from amdinfer_server.triton.backends import is_ours
from amdinfer_server.triton.installation import find_triton
from amdinfer_server.triton.process import TritonProcess
from amdinfer_server.triton.runtime import build_backend_folder, build_site_folder, python_environment
from amdinfer_worker import access
from amdinfer_worker.loading.cache import cache_folder
from amdinfer_worker.running import faults, pulse

_DEFAULTS = [
    # Otherwise the server is not ready while any model loads, or after one has failed to.
    "--strict-readiness=false",
    # With Triton's 4, a few slow loads would hold up the rest.
    "--model-load-thread-count=32",
    # Each instance has a pool in /dev/shm, which grows on demand. Older releases start it at 64 MB.
    "--backend-config=python,shm-default-byte-size=1048576",
    "--backend-config=python,shm-growth-byte-size=1048576",
    # Threads for a model's calls to other models. Each instance has its own, and a crash strands them.
    "--backend-config=python,thread-pool-size=4",
]

log = logging.getLogger(__name__)


class Launcher:
    def __init__(self, options: Options, workspace: Workspace) -> None:
        self._options = options
        self._workspace = workspace
        self._triton = find_triton(options.triton)
        self.check(options)
        self.locks = Locks(options)
        self.locks.hide(os.getpid())
        numpy_major = np.lib.NumpyVersion(np.__version__).major
        self.backends = build_backend_folder(
            self._triton, workspace.path, options.backend_directory, numpy_major
        )
        self._warn_of_backend_flags()
        self._site_folder = build_site_folder(workspace.path)
        self._defaults = [*_DEFAULTS, *quirks.flags(self._triton)]
        if (caches := self._triton.root / "caches").is_dir():
            self._defaults.append(f"--cache-directory={caches}")
        if options.metrics is None:  # The supervisor still reads the lengths of the queues.
            self._defaults += ["--allow-gpu-metrics=false", "--allow-cpu-metrics=false"]
        if options.quiet:
            self._defaults.append("--log-info=false")

    def _warn_of_backend_flags(self) -> None:
        """Triton hands a backend's own flags to no backend that is written in Python."""
        flags = "\0".join(self._options.triton_flags)
        for setting, backend in re.findall(r"--backend-config[=\0](([^,\0]+),[^\0]*)", flags):
            if is_ours(self.backends / backend):
                log.warning(
                    "--backend-config=%s has no effect, since our worker runs that backend's models; "
                    "set the model's own parameter (see docs/config-fields.md)",
                    setting,
                )

    def services(self) -> dict[str, Service]:
        return plan_services(self._options, self._workspace.path)

    def check(self, options: Options, already_open: Sequence[Listener | None] = ()) -> None:
        """Refuse addresses that may not or cannot be used."""
        services = list(plan_services(options, self._workspace.path).values())
        check_services(services, options.expose_vulnerable_triton or not self._triton.is_embedded)
        for service in services:
            if service.listener not in already_open:
                service.require_free()

    def launch(
        self, repositories: Sequence[str], models: Sequence[str], exit_on_error: bool
    ) -> TritonProcess:
        services = self.services()
        for service in services.values():
            service.require_free()
            if service.socket_path and Path(service.socket_path).is_socket() and not service.is_open():
                os.unlink(service.socket_path)
        # The last of a repeated flag wins: the operator's come after our defaults and before our rules.
        command = [
            str(self._triton.binary),
            *self._defaults,
            *self._options.triton_flags,
            *(f"--model-repository={repository}" for repository in repositories),
            "--model-control-mode=explicit",
            *(f"--load-model={model}" for model in models),
            f"--exit-on-error={exit_on_error}",
            f"--backend-directory={self.backends}",
            f"--backend-config=python,shm-region-prefix-name={self._workspace.pool_prefix}",
            *(f"--allow-{name}={name in services}" for name in ("http", "grpc", "metrics")),
            *(flag for service in services.values() for flag in service.flags()),
            *self.locks.flags(),
        ]
        return TritonProcess(command, self.environment(), self._options.quiet)

    def environment(self) -> dict[str, str]:
        options = self._options
        folders = [os.path.abspath(folder) for folder in [*options.repositories, *options.allowed_folders]]
        environment = {
            **os.environ,
            **python_environment(self._site_folder),
            **quirks.stub_environment(self._triton),
            access.FOLDERS_VARIABLE: json.dumps(folders),
            access.URLS_VARIABLE: "1" if options.allow_urls else "0",
            "AMDINFER_CACHE_DIR": str(cache_folder()),
            access.GRANTS_VARIABLE: str(self._workspace.grants),
            pulse.DIRECTORY_VARIABLE: str(self._workspace.pulses),
            relay.SOCKET_VARIABLE: str(self._workspace.relay_socket),
        }
        if log_file := _workers_log(options.triton_flags):
            environment[faults.LOG_FILE_VARIABLE] = log_file
        if options.fallback_provider:
            environment["AMDINFER_FALLBACK_PROVIDER"] = options.fallback_provider
        return environment


def _workers_log(flags: Sequence[str]) -> str:
    """Workers write their tracebacks themselves, where Triton's flags send its errors."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--log-file", nargs="?", const="", default="")
    parser.add_argument("--log-error", nargs="?", const="true", default="true")
    asked = parser.parse_known_args(flags)[0]
    if asked.log_error.lower() in ("0", "false", "off"):
        return os.devnull
    return os.path.abspath(asked.log_file) if asked.log_file else ""
