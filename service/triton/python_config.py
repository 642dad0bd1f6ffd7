"""A Python model's config in the form that Triton hands to its code, and the instances that the config asks for."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from converters.errors import ConversionError
from service.errors import RequestError
from service.store.records import ModelConfig
from service.triton.config import read_config

MAX_INSTANCES = 256

_COMPLETED = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")
"""The settings that Triton takes from `auto_complete_config`. It drops a change to any other."""


class InstanceSpec(NamedTuple):
    """One instance, as `initialize` is told of it."""

    name: str
    kind: str
    device_id: int


def full_config(name: str, file_name: str, document: dict[str, Any], gpus: Sequence[int]) -> dict[str, Any]:
    """Returns the config with every default filled in, and with its numbers as numbers."""
    from service.triton import schema  # protobuf would slow every start.

    pinned = {"input_pinned_memory": {"enable": True}, "output_pinned_memory": {"enable": True}}
    groups = document.get("instance_group") or [{"name": name}]
    filled = document | {
        "name": name,
        "backend": "python",
        "default_model_filename": file_name,
        "version_policy": document.get("version_policy") or {"latest": {"num_versions": 1}},
        "optimization": pinned | document.get("optimization", {}),
        "instance_group": [_group(f"{name}_{index}", group, gpus) for index, group in enumerate(groups)],
    }
    if "dynamic_batching" in document and (rows := document.get("max_batch_size")):
        filled["dynamic_batching"] = {"preferred_batch_size": [rows]} | document["dynamic_batching"]
    return _every_field(schema.message_of(filled))


def completed_config(name: str, given: dict[str, Any], completed: dict[str, Any]) -> ModelConfig:
    """Returns the config that was given, with what `auto_complete_config` may change of it, checked afresh."""
    document = given | {"backend": "python"} | {key: completed[key] for key in _COMPLETED if key in completed}
    try:
        return read_config(name, json.dumps(document), is_json=True).model
    except RequestError as error:
        raise ConversionError(f"as auto_complete_config left it, {error}") from None


def placements(config: dict[str, Any]) -> list[InstanceSpec]:
    """Takes a full config. A passive instance would get no request, so it is left out."""
    groups = [group for group in config["instance_group"] if not group["passive"]]
    total = sum(group["count"] * (len(group["gpus"]) or 1) for group in groups)
    if not 1 <= total <= MAX_INSTANCES:
        raise ConversionError(f"instance_group asks for {total} instances; give from 1 to {MAX_INSTANCES}")
    return [
        InstanceSpec(f"{group['name']}_{number}", group["kind"].removeprefix("KIND_"), device_id)
        for group in groups
        for number in range(group["count"])
        for device_id in group["gpus"] or [0]
    ]


def _group(default_name: str, group: dict[str, Any], gpus: Sequence[int]) -> dict[str, Any]:
    kind, named = group.get("kind", "KIND_AUTO"), group.get("gpus", [])
    has_them = bool(gpus) and set(named) <= set(gpus)
    if kind == "KIND_AUTO":
        kind = "KIND_GPU" if has_them else "KIND_CPU"
    elif kind == "KIND_GPU" and not gpus:
        kind = "KIND_CPU"
    elif kind == "KIND_GPU" and not has_them:
        raise ConversionError(
            f"instance_group asks for GPUs {named}, and this server uses GPUs {list(gpus)}; write KIND_CPU, or "
            "see --devices"
        )
    return group | {
        "name": group.get("name") or default_name,
        "kind": kind,
        "count": max(group.get("count", 1), 1),
        "gpus": (named or list(gpus)) if kind == "KIND_GPU" else [],
    }


def _every_field(message: Any) -> dict[str, Any]:
    """Unlike protobuf's own JSON, this has 64-bit numbers as numbers."""
    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            values = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _plain(values, value[key]) for key in sorted(value)}
        elif isinstance(value, Sequence) and not isinstance(value, str):
            document[field.name] = [_plain(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = _plain(field, value)
    return document


def _plain(field: Any, value: Any) -> Any:
    if field.message_type is not None:
        return _every_field(value)
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value
