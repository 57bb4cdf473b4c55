"""Downloads microsoft/resnet-50 once, and keeps it in the user's cache as ONNX."""

from __future__ import annotations

import fcntl
import json
from pathlib import Path

from amdinfer_server.downloads import hub_file
from amdinfer_server.errors import ServerError, require_extra
from amdinfer_server.inputs.labels import labels_in_json
from amdinfer_server.progress import step
from amdinfer_worker.loading.cache import resnet50_file

HUB_NAME = "microsoft/resnet-50"


def resnet50_onnx() -> Path:
    """Return the ONNX file, making it first if need be. `labels.txt` beside it names the classes."""
    model = resnet50_file()
    if model.exists():
        return model
    require_extra("demo", "the demo", "huggingface_hub", "safetensors")
    try:
        model.parent.mkdir(parents=True, exist_ok=True)
        with model.with_name(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not model.exists():
                with step(f"downloading {HUB_NAME} (100 MB; this happens once)"):
                    config, weights = (
                        hub_file(HUB_NAME, name) for name in ("config.json", "model.safetensors")
                    )
                with step("converting it to ONNX"):
                    _convert(config, weights, model)
    except OSError as error:
        raise ServerError(
            f"cannot write {model}: {error}; set AMDINFER_CACHE_DIR to a folder with 110 MB free"
        ) from error
    return model


def resnet50_labels() -> list[str]:
    """The name of each class, by index."""
    return resnet50_onnx().with_name("labels.txt").read_text(encoding="utf-8").splitlines()


def _convert(config_file: Path, weights_file: Path, model: Path) -> None:
    from safetensors.numpy import load_file

    from amdinfer_server.demo.resnet_graph import build

    config, names = json.loads(config_file.read_bytes()), labels_in_json(config_file)
    model.with_name("labels.txt").write_text("".join(f"{name}\n" for name in names), encoding="utf-8")
    # The model appears last and whole, so its presence means that the folder is complete.
    draft = model.with_suffix(".partial")
    draft.write_bytes(build(load_file(weights_file), config["depths"]).SerializeToString())
    draft.replace(model)
