"""Copied for Triton's stubs as `sitecustomize`, so it runs in each before the model does.

It may run in a model's own environment, and so imports nothing of ours.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib.machinery as machinery
import importlib.util
import os
import signal
import sys
import types

CLOSE_SIGNAL = signal.SIGRTMIN + 7
EXIT_WITH_PYTHON = "AMDINFER_STUB_EXITS_WITH_PYTHON"
COMPLETED, COMPLETER = "completed", ".socket"
"""A folder beside the one that holds this file, and a socket in it. See the supervisor's modules so named."""
BACKEND_MARK = ".amdinfer-backend"
_REMEDY = (
    "this Triton's Python backend garbles arrays under NumPy {}. Install 'numpy<2' beside it, "
    "use Triton 2.52 or later, or set AMDINFER_TRITON=embedded"
)


class _Imports:
    """An import hook only because nothing else runs between the stub's steps."""

    def __init__(self, checks_numpy: bool) -> None:
        self._checks_numpy = checks_numpy
        self._is_reordered = False

    def find_spec(self, name: str, *_: object) -> None:
        # A stub puts the working directory first on the path and the backend last, then imports `model`.
        # Any model.py or numpy.py where the server was started would be run in place of the real one.
        if not self._is_reordered and sys.path[0] == "":
            self._is_reordered = True
            if name == "model":
                sys.path.insert(0, sys.path.pop(-2))
            sys.path.remove("")
            sys.path.append("")
        # Not before: a model may set NumPy's variables first.
        if name == "triton_python_backend_utils" and self._checks_numpy:
            _check_round_trip()


def _check_round_trip() -> None:
    import numpy as np

    tensor = importlib.import_module("c_python_backend_utils").Tensor
    sent = np.arange(6, dtype=np.float32).reshape(2, 3)
    # A tensor that was made from an array would only hand that array back.
    if tensor.from_dlpack("back", tensor("there", sent)).as_numpy().tolist() != sent.tolist():
        raise ImportError(_REMEDY.format(np.__version__))


def _of_this_process(name: str) -> list[str]:
    """Its "cmdline" or "environ", as it was started."""
    with open(f"/proc/self/{name}", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def _change_to_the_stub_for_this_numpy() -> None:
    """A model's own environment may hold another NumPy than the supervisor's."""
    if (numpy := importlib.util.find_spec("numpy")) and numpy.origin:
        is_old = os.path.exists(os.path.join(os.path.dirname(numpy.origin), "core/_methods.py"))
        if os.path.exists(other := f"{os.readlink('/proc/self/exe')}.numpy{1 if is_old else 2}"):
            environment = dict(entry.partition("=")[::2] for entry in _of_this_process("environ"))
            os.execve(other, _of_this_process("cmdline"), environment)


def _shorten_auto_complete() -> bool:
    """Whether this is an auto-complete stub that gets its answer elsewhere, and so imports no model."""
    _, model_file, *_, name, backend = _of_this_process("cmdline")[:10]
    *_, model, version, file = model_file.split("/")
    if name != model:
        return False
    import json

    completed = os.path.join(os.path.dirname(os.path.dirname(__file__)), COMPLETED)
    completer, fields = os.path.join(completed, COMPLETER), None
    with contextlib.suppress(OSError), open(os.path.join(completed, model)) as record:
        fields = json.load(record).get(version)
    is_ours = os.path.exists(os.path.join(backend, BACKEND_MARK))
    if is_ours or fields is not None:
        # The load waits for its end, and no user's code has left anything for Python to take apart.
        atexit.register(os._exit, 0)
        atexit.register(sys.stdout.flush)
    if fields is None and not (is_ours and backend.endswith("onnxruntime") and os.path.exists(completer)):
        return False

    def complete(config: types.SimpleNamespace) -> object:
        try:
            known = (
                _ask(completer, os.path.dirname(model_file), config.as_dict()) if fields is None else fields
            )
        except (OSError, ValueError):
            del sys.modules["numpy"], sys.modules["model"]
            sys.path.insert(0, backend)
            return importlib.import_module("model").TritonPythonModel.auto_complete_config(config)
        config.as_dict().update(known)
        return config

    stand_in = types.ModuleType("model")
    # It also stands in for NumPy, of which Triton's own module then reads only the names of types.
    vars(stand_in).update(
        TritonPythonModel=types.SimpleNamespace(auto_complete_config=complete), __getattr__=lambda _: None
    )
    names = ["model"] if backend != "DEFAULT" else [version, f"{version}.{file.removesuffix('.py')}"]
    sys.modules.update(dict.fromkeys([*names, "numpy"], stand_in))
    return True


def _ask(path: str, *request: object) -> object:
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as reply:
        connection.connect(path)
        connection.sendall(json.dumps(request).encode())
        connection.shutdown(socket.SHUT_WR)
        return json.load(reply)


class _NoBytecode(machinery.SourceFileLoader):
    def set_data(self, *_: object, **__: object) -> None:
        pass


def _write_no_bytecode_beside(model_file: str) -> None:
    """Triton would take a new __pycache__ for an edit, and load the whole model again at the next change."""
    folder = os.path.dirname(os.path.dirname(model_file))

    def finder(path: str) -> machinery.FileFinder:
        if not os.path.join(path, "").startswith(os.path.join(folder, "")) or not os.path.isdir(path):
            raise ImportError
        return machinery.FileFinder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_NoBytecode, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, finder)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _close(_: int) -> None:
    """For an idle stub that Triton will never end. A handler of Python's would not run while it waits."""
    try:
        kinds = {
            getattr(each, "__dict__", {}).get("TritonPythonModel") for each in list(sys.modules.values())
        }
        for model in gc.get_objects():
            if type(model) in kinds and hasattr(model, "finalize"):
                model.finalize()
                break
        sys.stdout.flush()
    finally:
        os._exit(0)


def _step_aside() -> None:
    """Leave the path, also for a worker's children, and run the sitecustomize that this one hid."""
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].removeprefix(folder).lstrip(os.pathsep)
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _step_aside()
    if "c_python_backend_utils" in sys.builtin_module_names:
        is_shortened = _shorten_auto_complete()
        if not is_shortened:
            _change_to_the_stub_for_this_numpy()
        _write_no_bytecode_beside(_of_this_process("cmdline")[1])
        sys.meta_path.insert(0, _Imports(checks_numpy=not is_shortened))
        ctypes.CDLL(None).signal(CLOSE_SIGNAL, _close)
        if os.environ.pop(EXIT_WITH_PYTHON, ""):
            ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).exit)  # With any status: Triton does not read it.
