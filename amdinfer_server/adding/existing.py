"""A model that is to get another version. All its versions share one config, which is the user's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.configs import amdinfer_steps, parse_triton, read_config
from amdinfer_server.repository.folders import CONFIG, config_file
from amdinfer_server.repository.versions import selected, versions_in

ONNX, TORCH, PYTHON = "amdinfer_onnxruntime", "amdinfer_ptzendnn", "python"
HUGGING_FACE = "amdinfer_huggingface"
_KINDS = {
    ONNX: ("an ONNX model", ("onnxruntime", "onnxruntime_onnx", "amdinfer_migraphx", "amdinfer_xmodel")),
    TORCH: ("a PyTorch model", ("pytorch", "pytorch_libtorch")),
    HUGGING_FACE: ("a model exported from Hugging Face", ()),
    PYTHON: ("a Python model", ()),
}
_OTHER_WAYS = "choose another --name, or replace it and all its versions with --force"


class Existing:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = config_file(folder) or folder / CONFIG
        self.versions = versions_in(folder)
        self.next_version = max(self.versions, default=0) + 1
        try:
            self.text = read_config(self.file) if self.file.exists() else ""
            if self.text and amdinfer_steps(self.text, self.file):
                raise InvalidRequest(
                    f"it is in amdinfer's dialect; copy the file into {folder / str(self.next_version)} "
                    f"yourself, {_OTHER_WAYS}"
                )
            message = parse_triton(self.text)
        except InvalidRequest as error:
            raise InvalidRequest(f"{self.file}: {error}") from None
        self.config: dict[str, Any] = json_format.MessageToDict(message, preserving_proto_field_name=True)
        self.serves_next = self.next_version in selected(
            message.version_policy, (*self.versions, self.next_version)
        )

    def check_takes(self, backend: str, batch_size: int | None, parameters: Mapping[str, str]) -> None:
        """Refuse what would change how the older versions run, as a rollback could not undo it."""
        kind, aliases = _KINDS[backend]
        if (own := self.backend()) not in (backend, *aliases, None):
            raise InvalidRequest(f"this is {kind}, but {self.folder} runs on '{own}'; {_OTHER_WAYS}")
        changes = [f"-p {key}" for key, value in parameters.items() if self._parameter(key) != value]
        if batch_size not in (None, self.config.get("max_batch_size")):
            changes.append("--batch-size")
        if changes:
            raise self.conflict(changes[0])

    def conflict(self, flag: str) -> InvalidRequest:
        return InvalidRequest(
            f"{flag} differs from {self.file}, which the older versions use too. Leave the flag out, "
            f"edit that file first, {_OTHER_WAYS}"
        )

    def placed(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """The files under the names that the config looks for. The first is the model itself."""
        (usual, model), *others = files.items()
        name = Path(self._parameter("model") or self.config.get("default_model_filename") or usual)
        if name.is_absolute() or ".." in name.parts or "$" in str(name):
            raise InvalidRequest(
                f"{self.file} names {name} for every version; remove that parameter, {_OTHER_WAYS}"
            )
        name = name if name.suffix else name.with_suffix(Path(usual).suffix)
        return {str(name): model, **{str(name.parent / other): file for other, file in others}}

    def _parameter(self, key: str) -> str | None:
        entry = self.config.get("parameters", {}).get(key)
        return None if entry is None else entry.get("string_value", "")

    def backend(self) -> str | None:
        """Triton's rule, when the config does not say: by the name of a file."""
        if named := self.config.get("backend") or self.config.get("platform"):
            return str(named)
        by_suffix = {".onnx": ONNX, ".pt": TORCH, ".pt2": TORCH, ".py": PYTHON}
        files = (file for version in self.versions for file in self.folder.glob(f"{version}/model.*"))
        return next((by_suffix.get(file.suffix, file.suffix[1:]) for file in files), None)
