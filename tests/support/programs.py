"""Programs that tests run beside the server: from PATH, or else installed once from conda-forge."""

import fcntl
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache

import pytest

from amdinfer_worker.loading.cache import cache_folder
from tests.support.triton import wait_until

_PACKAGES = {
    "bwrap": "bubblewrap",
    "docker-compose": "docker-compose",
    "etcd": "etcd",
    "kube-apiserver": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "prometheus": "prometheus",
    "traefik": "traefik",
}


@cache
def program(name):
    if found := shutil.which(name):
        return found
    package = _PACKAGES[name]

    def install(folder):
        if not shutil.which("micromamba"):
            pytest.fail(
                f"this test needs {name} on PATH, or micromamba to install '{package}' from conda-forge",
                pytrace=False,
            )
        output_of(
            "micromamba", "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", package
        )

    return str(installed_once(package, install) / "bin" / name)


def installed_once(name, install):
    """A folder in the user's cache that `install(folder)` has made."""
    folder = cache_folder() / "tests" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "finished").exists():
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            (folder / "finished").touch()
    return folder


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def running(name, *flags, until):
    """Run a program for the length of the block, which starts once `until()` is true."""
    with tempfile.TemporaryFile("a+") as log:
        process = subprocess.Popen([program(name), *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def is_up():
            if process.poll() is not None:
                log.seek(0)
                pytest.fail(f"{name} exited with {process.returncode}:\n{log.read()[-4000:]}", pytrace=False)
            return until()

        try:
            wait_until(is_up, 120, f"{name} to start")
            yield
        finally:
            process.kill()
            process.wait()
