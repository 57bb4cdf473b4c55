"""What a worker is told about the model that it serves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amdinfer_worker.errors import WorkerError
from amdinfer_worker.loading.fields import field_value
from shm.tensors.spec import Tensor

_TRUTH = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A model's config, as plain values. `Settings()` is enough to test most workers."""

    name: str = "model"
    version: str = "1"
    directory: Path = Path()
    """The version folder, such as `repository/name/1`."""
    filename: str = ""
    """The config's `default_model_filename`."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    device: str = "cpu"
    """Where Triton placed this instance: "cpu" or "cuda:N". Always "cpu" during `declare`."""
    inputs: tuple[Tensor, ...] = ()
    """The tensors that the config lists, batch axis included, with those that its scheduler adds."""
    outputs: tuple[Tensor, ...] = ()
    max_batch_size: int = 0
    is_ragged: bool = False
    """Whether one call takes a whole ragged batch, whose tensors do not share a first axis."""
    instances: int = 1
    """How many instances the model had when this one started."""
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The whole config, in Triton's JSON form."""
    fields_read: set[str] = field(default_factory=set, repr=False, compare=False)

    def config_field(self, path: str) -> Any:
        """A field such as "optimization.graph.level", or None. Reading it says that it is honoured."""
        self.fields_read.add(path)
        return field_value(self.config, path)

    def text(self, key: str, default: str | None = None) -> str:
        """A parameter, which is required unless it has a default."""
        value = self.parameters.get(key, default)
        if value is None:
            raise WorkerError(f"'{self.name}' needs the parameter '{key}'; set it in the config or at load")
        return value

    def integer(self, key: str, default: int | None = None) -> int:
        value = self.text(key, None if default is None else str(default))
        try:
            return int(value)
        except ValueError:
            raise WorkerError(f"the parameter '{key}' must be a whole number, not {value!r}") from None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.text(key, str(default))
        try:
            return _TRUTH[value.strip().lower()]
        except KeyError:
            raise WorkerError(f"the parameter '{key}' must be true or false, not {value!r}") from None
