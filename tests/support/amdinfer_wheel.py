"""The real amdinfer 0.3.0 wheel, in a cached environment of its own: it has no build past Python 3.10."""

import fcntl
import json
import shutil
import subprocess
from functools import cache

from amdinfer_worker.loading.cache import cache_folder
from tests.support.environments import is_python, make_environment

_SKIP_TEARDOWN = "\nimport os; os._exit(0)"  # the wheel can crash as the interpreter shuts down


def run_with_wheel(code, *arguments, timeout=120):
    """Run `code` where `import amdinfer` is the real one, and return the JSON on its last line of output."""
    command = [wheel_python(), "-I", "-u", "-c", code + _SKIP_TEARDOWN, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return json.loads(done.stdout.splitlines()[-1])


@cache
def wheel_python():
    folder = cache_folder() / "tests" / "amdinfer-0.3.0"
    folder.mkdir(parents=True, exist_ok=True)
    python, finished = folder / "venv/bin/python", folder / "finished"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (finished.exists() and is_python(python, "3.10")):
            finished.unlink(missing_ok=True)
            shutil.rmtree(folder / "venv", ignore_errors=True)
            # With NumPy 2 the wheel silently returns wrong data.
            make_environment(folder / "venv", "3.10", "amdinfer==0.3.0", "numpy<2")
            finished.touch()
    return python
