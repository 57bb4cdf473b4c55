"""Which Triton to run: the one that the user names, else an installed one, else the embedded one."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_server.triton import embedded

VARIABLE = "AMDINFER_TRITON"
_USUAL_FOLDER = "/opt/tritonserver/bin"


@dataclass(frozen=True)
class Installation:
    binary: Path

    @property
    def root(self) -> Path:
        return self.binary.parent.parent

    @property
    def is_embedded(self) -> bool:
        return (self.root / "python_backend_stubs").is_dir()

    @property
    def release(self) -> tuple[int, int] | None:
        """None for a build that does not say."""
        file = self.root / "TRITON_VERSION"
        if file.is_file() and (found := re.match(rb"(\d+)\.(\d+)", file.read_bytes())):
            return int(found[1]), int(found[2])
        return embedded.RELEASE if self.is_embedded else None

    def usage(self) -> str:
        try:
            result = subprocess.run([self.binary, "--help"], capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise ServerError(f"cannot run {self.binary}: {error.strerror}") from error
        return result.stdout + result.stderr


def find_triton(choice: str | None = None) -> Installation:
    """`choice` is "embedded", a binary, Triton's folder, or the PyTriton wheel, packed or unpacked."""
    return present_triton(choice) or _named(embedded.fetch())


def present_triton(choice: str | None = None) -> Installation | None:
    """The same, but None rather than a download."""
    choice = choice or os.environ.get(VARIABLE)
    if choice and choice != "embedded":
        return _named(Path(choice).expanduser())
    if not choice:
        for folder in [*os.get_exec_path(), _USUAL_FOLDER]:
            if _is_native_program(binary := Path(folder, "tritonserver")):
                return Installation(binary.resolve())
    unpacked = embedded.fetched()
    return _named(unpacked) if unpacked else None


def _named(path: Path) -> Installation:
    if path.suffix == ".whl" and path.is_file():
        path = embedded.unpack(path)
    for binary in (path, path / "bin/tritonserver", path / embedded.ROOT / "bin/tritonserver"):
        if _is_native_program(binary):
            found = Installation(binary.resolve())
            if found.is_embedded:
                embedded.check_platform(platform.machine(), platform.libc_ver())
            if not os.access(binary, os.X_OK):
                raise ServerError(f"{binary} is not executable; run chmod +x on it")
            return found
    raise ServerError(
        f"there is no Triton at {path}; --triton and {VARIABLE} take Triton's own binary, its folder, "
        f"the {embedded.REQUIREMENT} wheel (packed or unpacked), or the word 'embedded'"
    )


def _is_native_program(path: Path) -> bool:
    """False for a script, such as our own `tritonserver` command."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False
