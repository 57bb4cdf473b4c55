"""Options that all tests share."""

import gc
import os
import sys
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tests.support.triton import RunningServer

# ONNX Runtime's telemetry thread makes a forked child hang at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The tests start thousands of processes. Each would compile our sources again, and let OpenBLAS spin.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


# Slow files go first and quick ones last, so that the parallel runs end together.
_FIRST = ("test_huggingface", "test_ray", "test_stage", "test_recovery", "test_installed", "test_served")
_LAST = ("tests/model_runtime/", "tests/shm/", "tests/fuzz/")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would order the files by their number of tests.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.nodeid.startswith(_LAST) - (item.path.stem in _FIRST))
    gc.freeze()  # With PyTorch imported, each full collection would take a good part of a second.


@cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU and CuPy")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure comes with the end of each server's log, which says why a server went away."""
    report = yield
    if report.failed:
        for name, fixture in (getattr(item, "funcargs", None) or {}).items():
            if isinstance(fixture, RunningServer):
                report.sections.append((f"The log of {name}", fixture.log()[-4000:]))
    return report


@pytest.fixture(scope="session")
def probes(tmp_path_factory):
    """One server with the probe models, for every test that leaves them as they were."""
    from tests.support.probe_models import add_standard_probes

    repository = tmp_path_factory.mktemp("probes")
    add_standard_probes(repository)
    with RunningServer(repository) as server:
        yield server
