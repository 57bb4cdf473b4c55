"""The real amdinfer wheels, each in a cached environment of its own: they have no build past Python 3.10."""

import fcntl
import json
import shutil
import subprocess
from functools import cache

from amdinfer_worker.loading.cache import cache_folder
from tests.support.environments import is_python, make_environment

_SKIP_TEARDOWN = "\nimport os; os._exit(0)"  # the wheel can crash as the interpreter shuts down


def run_with_wheel(code, *arguments, timeout=120, release="0.3.0"):
    """Run `code` where `import amdinfer` is the real one, and return the JSON on its last line of output."""
    command = [wheel_python(release), "-I", "-u", "-c", code + _SKIP_TEARDOWN, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return json.loads(done.stdout.splitlines()[-1])


@cache
def wheel_python(release="0.3.0"):
    folder = cache_folder() / "tests" / f"amdinfer-{release}"
    folder.mkdir(parents=True, exist_ok=True)
    python, finished = folder / "venv/bin/python", folder / "finished"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (finished.exists() and is_python(python, "3.10")):
            finished.unlink(missing_ok=True)
            shutil.rmtree(folder / "venv", ignore_errors=True)
            # With NumPy 2 the wheel silently returns wrong data.
            make_environment(folder / "venv", "3.10", f"amdinfer=={release}", "numpy<2")
            finished.touch()
    return python
