"""Makes a Triton's Python backend run our workers in this Python environment."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_server.triton import embedded, quirks
from amdinfer_server.triton.backends import PREFIX, install_backends, is_ours
from amdinfer_server.triton.installation import Installation

STUB = "triton_python_backend_stub"
_PYTHON = sysconfig.get_python_version()
_LIBPYTHON = re.compile(rb"libpython3(?:-[0-9a-f]+)?\.(\d+)\.so\.1\.0")
_LIBRARY_FOLDERS = [
    Path(sys.base_prefix, root, system)
    for root in ("lib", "lib64", sysconfig.get_config_var("LIBDIR") or "lib")
    for system in ("", sysconfig.get_config_var("MULTIARCH") or "")
]


def build_backend_folder(
    triton: Installation, workspace: Path, theirs: Path | None = None, numpy_major: int = 1
) -> Path:
    """Gather Triton's backends (or those in `theirs`) and ours under `workspace`, and return the folder."""
    # At this depth the embedded binaries' run path leads to a library folder inside the workspace.
    backends = workspace / embedded.ROOT / "backends"
    backends.mkdir(parents=True)
    sources = [theirs or triton.root / "backends"]
    if not sources[0].is_dir():
        raise ServerError(f"the backend directory {sources[0]} does not exist")
    for entry in sources[0].absolute().iterdir():
        if entry.name != "python" and not entry.name.startswith(PREFIX) and not is_ours(entry):
            (backends / entry.name).symlink_to(entry)

    # Triton refuses a link to its Python backend.
    python = next((p for s in [*sources, triton.root / "backends"] if (p := s / "python").is_dir()), None)
    if python is None:
        raise ServerError(f"{sources[0]} has no Python backend, which our workers run on")
    (backends / "python").mkdir()
    for file in filter(Path.is_file, python.iterdir()):
        content = file.read_bytes()
        (backends / "python" / file.name).write_bytes(
            quirks.mend_backend(content) if file.suffix == ".so" else content
        )
    stub = backends / "python" / STUB
    if triton.is_embedded:
        _add_embedded_stub(triton, stub, workspace / embedded.LIBRARIES)
    elif (needed := _LIBPYTHON.search(stub.read_bytes())) and f"3.{needed[1].decode()}" != _PYTHON:
        raise ServerError(
            f"{triton.binary} runs models on Python 3.{needed[1].decode()}, and this is {_PYTHON}; "
            "install amdinfer-triton for that Python, or set AMDINFER_TRITON=embedded"
        )
    _mend_stub(triton, stub, numpy_major)
    install_backends(backends)
    return backends


def _add_embedded_stub(triton: Installation, stub: Path, libraries: Path) -> None:
    source = triton.root / "python_backend_stubs" / _PYTHON / STUB
    if not source.is_file():
        raise ServerError(f"the Triton in {triton.root} has no stub for Python {_PYTHON}")
    shutil.copyfile(source, stub)
    libraries.mkdir()
    for library in (triton.root.parent.parent / embedded.LIBRARIES).iterdir():
        if not library.name.startswith("libpython"):
            (libraries / library.name).symlink_to(library)
    # The wheel's own libpython would not match this environment's standard library.
    for name in {needed[0].decode() for needed in _LIBPYTHON.finditer(stub.read_bytes())}:
        (libraries / name).symlink_to(find_libpython(_LIBRARY_FOLDERS))


def _mend_stub(triton: Installation, stub: Path, numpy_major: int) -> None:
    """Where the other NumPy needs another stub, that goes beside it for `stub_site` to find."""
    original, other = stub.read_bytes(), 2 if numpy_major == 1 else 1
    usual, for_other = (quirks.mend_stub(triton, original, major) for major in (numpy_major, other))
    programs = {stub: usual} | ({stub.with_suffix(f".numpy{other}"): for_other} if for_other != usual else {})
    for path, program in programs.items():
        path.write_bytes(program)
        path.chmod(0o755)


def find_libpython(folders: Iterable[Path]) -> Path:
    name = f"libpython{_PYTHON}.so.1.0"
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise ServerError(
        f"Triton runs workers through {name}, which {sys.executable} does not have. Install it "
        f"(apt install libpython{_PYTHON}), or use a Python that was built with --enable-shared"
    )


def build_site_folder(workspace: Path) -> Path:
    """A folder that belongs first on the stubs' PYTHONPATH."""
    (workspace / "site").mkdir()
    shutil.copyfile(Path(__file__).with_name("stub_site.py"), workspace / "site/sitecustomize.py")
    return workspace / "site"


def python_environment(site_folder: Path | None = None) -> dict[str, str]:
    """The variables with which a child, Triton's stub included, imports the packages that we do."""
    # The stub takes its packages from the first python3 on PATH.
    path = [str(Path(sys.executable).parent), *os.get_exec_path()]
    imports = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    ours = Path(__file__).resolve().parents[2]
    if ours.name not in ("site-packages", "dist-packages"):
        imports.insert(0, str(ours))
    if site_folder:
        imports.insert(0, str(site_folder))
    return {"PATH": os.pathsep.join(path), "PYTHONPATH": os.pathsep.join(imports), "PYTHONUTF8": "1"}
