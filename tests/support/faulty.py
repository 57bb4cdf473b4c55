"""A worker that misbehaves on demand, for the tests of the supervisor."""

from pathlib import Path

import numpy as np
import psutil

from tests.support.suspension import suspend

# With its tensors in its config a model needs no auto-complete, which starts a second process.
QUICK = "--disable-auto-complete-config"
TENSORS = """
input { name: "seconds" data_type: TYPE_FP64 dims: 1 }
output { name: "pid" data_type: TYPE_INT64 dims: 1 }
"""

SOURCE = '''
import os, time
from pathlib import Path

import numpy as np

from amdinfer_worker import StreamingWorker, Tensor, Worker, triton_model


class Faulty(Worker):
    """Sleeps for "seconds", or dies if that is negative, and answers with its process id."""

    inputs = (Tensor("seconds", np.float64, [1]),)
    outputs = (Tensor("pid", np.int64, [1]),)

    @classmethod
    def declare(cls, settings):
        if settings.text("fault", "") == "die_declaring":
            time.sleep(0.3)
            os._exit(7)
        return super().declare(settings)

    def __init__(self, settings):
        super().__init__(settings)
        self.folder = Path(os.path.realpath(settings.directory))
        if (origin := settings.directory.with_name(".amdinfer-origin")).exists():  # It runs from a copy.
            self.folder = Path(os.fsdecode(origin.read_bytes()), settings.directory.name)
        if settings.text("fault", "") == "raise" or (self.folder / "broken").exists():
            raise ZeroDivisionError("the weights are upside down")
        while settings.text("gate", "") and not os.path.exists(settings.text("gate")):
            time.sleep(0.02)

    def run(self, inputs, out):
        seconds = inputs["seconds"].item()
        if seconds < 0:
            os._exit(7)
        if seconds:
            (self.folder / "busy").touch()
            time.sleep(seconds)
        return {"pid": np.array([os.getpid()])}

    def close(self):
        (self.folder / "closed").touch()


class Ticker(StreamingWorker):
    """Answers with its process id, again and again."""

    inputs, outputs = Faulty.inputs, Faulty.outputs

    def stream(self, inputs):
        while True:
            yield {"pid": np.array([os.getpid()])}
            time.sleep(inputs["seconds"].item())
'''


def add_faulty(repository, name, config="", worker="Faulty"):
    """Returns the version folder, in which the worker leaves `busy` and `closed`, and looks for `broken`."""
    version = Path(repository, name, "1")
    version.mkdir(parents=True)
    (version / "model.py").write_text(f"{SOURCE}\n\nTritonPythonModel = triton_model({worker})\n")
    (version.parent / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    return version


def call(client, model, seconds=0.0, **options):
    """The id of the process that answered."""
    return client.infer(model, {"seconds": np.array([seconds], np.float64)}, **options)["pid"].item()


def kill(pid):
    suspend(pid).kill()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def descendants(pid):
    return [process.pid for process in psutil.Process(pid).children(recursive=True)]


def workspace_of(triton_pid):
    """The supervisor's private folder."""
    flag = next(
        flag for flag in psutil.Process(triton_pid).cmdline() if flag.startswith("--model-repository=")
    )
    return Path(flag.partition("=")[2]).parent


def shared_memory_of(workspace):
    return sorted(Path("/dev/shm").glob(f"*{workspace.name}*"))
