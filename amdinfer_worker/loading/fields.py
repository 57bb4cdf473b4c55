"""The config fields that Triton leaves to a backend, and so does nothing with itself."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

LEFT_TO_THE_BACKEND = (
    "cc_model_filenames",
    "instance_group.secondary_devices",
    "model_operations.op_library_filename",
    "optimization.cuda.busy_wait_events",
    "optimization.cuda.graph_spec",
    "optimization.cuda.graphs",
    "optimization.cuda.output_copy_stream",
    "optimization.eager_batching",
    "optimization.execution_accelerators.cpu_execution_accelerator",
    "optimization.execution_accelerators.gpu_execution_accelerator",
    "optimization.gather_kernel_buffer_threshold",
    "optimization.graph.level",
    "optimization.priority",
)


def field_value(config: Any, path: str) -> Any:
    """The value at a dotted path, or None for a default. Of a list of messages, the first that sets it."""
    for name in path.split("."):
        messages = config if isinstance(config, list) else [config or {}]
        config = next((each[name] for each in messages if each.get(name)), None)
    return None if config == "PRIORITY_DEFAULT" else config


def unread_fields(config: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """A warning for each such field that is set, and that the worker did not ask for as it loaded."""
    warnings = [
        f"the config field '{path}' has no effect on this model as it runs here; remove it"
        for path in LEFT_TO_THE_BACKEND
        if path not in read and field_value(config, path) is not None
    ]
    if any(group.get("kind") == "KIND_MODEL" for group in config.get("instance_group", ())):
        warnings.append("an instance of KIND_MODEL is placed on the CPU here; use KIND_CPU or KIND_GPU")
    return warnings
