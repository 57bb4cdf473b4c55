"""The user's model that is being tuned: copies of it to try, and the one change to it."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import webencodings

from amdinfer_server.cli.bench.config_edits import with_parameter, with_value
from amdinfer_server.cli.saving import whole_file
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.configs import amdinfer_steps, parse_triton, read_config
from amdinfer_server.repository.folders import CONFIG, NOT_THE_MODELS, config_file, find_model
from shm.limits import ANY_ROWS

DELAY = "max_queue_delay_microseconds"
_UNTUNABLE = {
    "ensemble_scheduling": "it is an ensemble; tune each of its steps",
    "sequence_batching": "it keeps state for each sequence, and tuning repeats one request",
}


@dataclass(frozen=True)
class Change:
    """What to set in a config. 0 leaves a setting as it is."""

    instances: int = 0
    threads: int = 0
    batch_size: int = 0
    threads_parameter: str = ""
    takes_any_rows: bool = False
    """If so, it must go on taking them, and only its merging is bounded."""
    batch_delay: int = 0
    """In microseconds. A worker's own delay holds only while the config has no `dynamic_batching`."""

    def applied_to(self, text: str) -> str:
        if self.instances:
            text = with_value(text, "instance_group.count", str(self.instances))
        if self.batch_size and self.takes_any_rows:
            text = with_value(text, "max_batch_size", str(ANY_ROWS))  # Triton checks before it fills that in.
            text = with_value(text, "dynamic_batching.preferred_batch_size", f"[{self.batch_size}]")
            if self.batch_delay:
                text = with_value(text, f"dynamic_batching.{DELAY}", str(self.batch_delay))
        elif self.batch_size:
            text = with_value(text, "max_batch_size", str(self.batch_size))
        return with_parameter(text, self.threads_parameter, str(self.threads)) if self.threads else text


class ModelFolder:
    def __init__(self, model: str, repository: Path) -> None:
        """`model` is a name in the repository, or else a folder's path."""
        place = Path(os.path.abspath(os.path.expanduser(model) if "/" in model else repository / model))
        if not os.path.isdir(place) and os.path.isfile(os.path.expanduser(model)):
            raise InvalidRequest(
                f"{model} is a file; name its model's folder, or first put it in one with `amdinfer add`"
            )
        self.path = find_model([str(place.parent)], place.name)
        self.file = config_file(self.path) or self.path / CONFIG
        self.text = self._checked_text()
        self.config = parse_triton(self.text)

    def link_into(self, repository: Path) -> Path:
        """Returns where its config belongs. The folders are new, so a load's bytecode lands in them."""
        copy = repository / self.path.name
        shutil.copytree(
            self.path,
            copy,
            ignore=_left_out,
            copy_function=lambda file, link: os.symlink(file, link),
        )
        for folder, _, _ in os.walk(copy):
            os.chmod(folder, 0o700)
        (copy / self.file.name).unlink(missing_ok=True)
        return copy / CONFIG

    def check_writable(self) -> None:
        file = self.file.resolve()
        if not all(os.access(each, os.W_OK) for each in (file, file.parent) if each.exists()):
            raise InvalidRequest(f"cannot write {self.file}; leave --write out, and copy what is printed")

    def write(self, change: Change) -> None:
        """To the file as it is by now, in its own encoding."""
        self._checked_text()
        file = self.file.resolve()
        content = file.read_bytes() if file.exists() else b""
        encoding = webencodings.decode(content, "utf-8")[1].name
        text = change.applied_to(content.decode(encoding, "surrogateescape"))
        with whole_file(file) as stream:
            stream.write(text.encode(encoding, "surrogateescape"))
            if file.exists():
                shutil.copymode(file, stream.name)

    def _checked_text(self) -> str:
        try:
            text = read_config(self.file) if self.file.exists() else ""
            if text and amdinfer_steps(text, self.file):
                raise InvalidRequest("it is in amdinfer's dialect; put the model in with `amdinfer add`")
            config = parse_triton(text)
            for field, reason in _UNTUNABLE.items():
                if config.HasField(field):
                    raise InvalidRequest(reason)
            if config.response_cache.enable:
                raise InvalidRequest("its response_cache would answer every trial; turn that off meanwhile")
        except InvalidRequest as error:
            raise InvalidRequest(f"cannot tune {self.file}: {error}") from None
        return text


def _left_out(folder: str, names: list[str]) -> set[str]:
    """`copytree`'s own test for a broken link reads a relative one from the current folder."""
    broken = {name for name in names if not os.path.exists(os.path.join(folder, name))}
    return broken | shutil.ignore_patterns(*NOT_THE_MODELS)(folder, names)
