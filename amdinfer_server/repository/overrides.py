"""A config that a caller sends with a load. It may tune a model, but never choose its code or files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format, text_format

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.repository.configs import check_triton_config, parse_triton
from amdinfer_server.repository.recipes import Recipe
from amdinfer_server.repository.versions import listed, selected, versions_in

SAFE_FIELDS = ("max_batch_size", "dynamic_batching", "instance_group", "version_policy")
MAX_INSTANCES, MAX_BATCH_SIZE = 16, 1 << 16
_SAFE_IN_A_GROUP = {"kind", "count", "gpus"}


def overridden(recipe: Recipe, override: Any, running: Mapping[str, Any]) -> tuple[str, tuple[int, ...]]:
    """The folder's config with the safe fields of `override`, and the versions that it serves.

    Other fields may repeat the folder's config or the `running` one, as they do when a caller edits that.
    """
    assert recipe.folder
    config = parse_triton(recipe.text)
    asked, completed = parse_triton(""), parse_triton("")
    try:
        json_format.ParseDict({**override}, asked)
    except (json_format.ParseError, TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the parameter 'config' is not a model config: {error!s:.200}") from None
    json_format.ParseDict(running or {"name": recipe.family}, completed, ignore_unknown_fields=True)
    for group in asked.instance_group:  # Triton makes up a name, and puts it on a shell line.
        if group.name in [known.name for known in (*config.instance_group, *completed.instance_group)]:
            group.ClearField("name")
    for field, value in asked.ListFields():
        if field.name in SAFE_FIELDS:
            config.ClearField(field.name)
        elif any(_is_same(value, getattr(other, field.name)) for other in (config, completed)):
            asked.ClearField(field.name)
        else:
            raise InvalidRequest(
                f"a load's config cannot change '{field.name}', only {', '.join(SAFE_FIELDS)}; "
                "edit the model's config.pbtxt"
            )
    config.MergeFrom(asked)
    _check_sizes(asked)
    check_triton_config(config, recipe.folder, {})
    present = versions_in(recipe.folder)
    versions = (
        selected(asked.version_policy, present) if asked.HasField("version_policy") else recipe.versions
    )
    if not versions:
        raise NotFound(f"that version_policy picks none of the model's versions, which are {listed(present)}")
    return str(text_format.MessageToString(config)), versions


def _is_same(value: Any, other: Any) -> bool:
    """Triton's JSON spells out sub-messages that are empty, and its gRPC does not."""
    return bool(value == other) or _said(value) == _said(other)


def _said(value: Any) -> Any:
    if hasattr(value, "ListFields"):
        return {field.name: said for field, each in value.ListFields() if (said := _said(each))}
    if hasattr(value, "items"):
        return {key: _said(each) for key, each in value.items()}
    return list(map(_said, value)) if hasattr(value, "extend") else value


def _check_sizes(asked: Any) -> None:
    for group in asked.instance_group:
        for field, _ in group.ListFields():
            if field.name not in _SAFE_IN_A_GROUP:
                raise InvalidRequest(f"a load's config cannot set '{field.name}' in an instance_group")
    instances = sum(max(group.count, 1) * max(len(group.gpus), 1) for group in asked.instance_group)
    if instances > MAX_INSTANCES or asked.max_batch_size > MAX_BATCH_SIZE:
        raise InvalidRequest(
            f"a load's config may ask for {MAX_INSTANCES} instances and batches of {MAX_BATCH_SIZE:,}; "
            "put more in the model's config.pbtxt"
        )
    if asked.dynamic_batching.priority_levels > MAX_BATCH_SIZE:
        raise InvalidRequest(f"a load's config may ask for {MAX_BATCH_SIZE:,} priority_levels")
