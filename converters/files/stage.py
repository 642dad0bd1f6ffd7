"""Copies a model into a build's own folder, as a light graph and one file of weights.

Every later step then copies and edits the graph freely, whatever the model's size, and neither TensorRT
nor ONNX Runtime ever follows a path that the model chose.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto, helper, inliner, numpy_helper

from converters.errors import ConversionError
from converters.files.read import external_fields, load_model
from converters.graph.walk import all_tensors, name_nodes, prune, sort_nodes, weight_names
from converters.source import Source, content_digest, lookalike
from engines.datatypes import BY_ONNX_CODE, Array, Tensors
from engines.task_spec import TaskSpec

_WEIGHTS = "weights.bin"
INLINE_BYTES = 4096
_ALIGNMENT = 64
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Staged:
    """A staged graph, with what its build needs beside it."""

    model: ModelProto
    samples: Tensors | None
    """The user's, or else the task's examples."""
    task: TaskSpec | None = None
    labels: dict[str, list[str]] = field(default_factory=dict)


def stage(source: Source, directory: Path) -> ModelProto:
    model = load_model(source)
    with (directory / _WEIGHTS).open("wb") as weights:
        for tensor in all_tensors(model):
            if fields := external_fields(tensor):
                chunks = _read_external(tensor, fields, source.weights[fields["location"]])
                if _size_bytes(tensor) > INLINE_BYTES:
                    move_out(tensor, chunks, weights)
                else:
                    tensor.raw_data = b"".join(chunks)
                    tensor.ClearField("external_data")
                    tensor.ClearField("data_location")
        store_outside(model.graph.initializer, weights)
    check_unchanged(source)
    # A fresh copy, since protobuf keeps the memory of cleared fields.
    light: ModelProto = ModelProto.FromString(model.SerializeToString())
    if light.functions:
        light = inliner.inline_local_functions(light, convert_version=True)
    _normalise(light)
    return light


def check_unchanged(source: Source) -> None:
    if content_digest(source.graph, source.weights, source.companions) != source.digest:
        raise ConversionError(
            f"{source.name!r} has changed since it was first read; convert or upload it again"
        )


def store_outside(tensors: Iterable[TensorProto], weights: BinaryIO) -> None:
    for tensor in tensors:
        if len(raw := tensor.raw_data) > INLINE_BYTES:
            move_out(tensor, iter([raw]), weights)


def read_weight(tensor: TensorProto, directory: Path) -> Array:
    """Returns the values of a staged graph's weight."""
    copy = TensorProto()
    copy.CopyFrom(tensor)  # Reading loads the data into the tensor.
    return numpy_helper.to_array(copy, str(directory))


def save_graph(model: ModelProto, path: Path) -> Path:
    path.write_bytes(model.SerializeToString())
    return path


def read_saved_graph(path: Path) -> ModelProto:
    """Reads what `save_graph` wrote. A missing file is an OSError here, since the user is not at fault."""
    model: ModelProto = ModelProto.FromString(path.read_bytes())
    return model


def external_bytes(model: ModelProto) -> int:
    return sum(_size_bytes(tensor) for tensor in all_tensors(model) if external_fields(tensor))


def _normalise(model: ModelProto) -> None:
    graph = model.graph
    weights = weight_names(graph)
    inputs = [value for value in graph.input if value.name not in weights]
    graph.ClearField("input")
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # Before 4, every weight had to be an input.
    # Exporters write these for "unknown". TensorRT would take them for names, and demand equal sizes.
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0 or dim.dim_param in ("?", "-1", "None", "unk", "*"):
                dim.ClearField("value")
    for name in sorted(weights & {value.name for value in graph.output}):  # An output needs a node behind it.
        next(tensor for tensor in graph.initializer if tensor.name == name).name = f"{name}::weight"
        graph.node.append(helper.make_node("Identity", [f"{name}::weight"], [name]))
    name_nodes(graph)
    sort_nodes(graph)
    prune(model)


def _size_bytes(tensor: TensorProto) -> int:
    if tensor.data_type not in BY_ONNX_CODE or min(tensor.dims, default=0) < 0:
        raise ConversionError(
            f"the weight {tensor.name!r} has no usable type or shape; export the model again"
        )
    return BY_ONNX_CODE[tensor.data_type].size_bytes(math.prod(tensor.dims))


def _read_external(tensor: TensorProto, fields: dict[str, str], path: Path) -> Iterator[bytes]:
    offset, left = fields.get("offset", "0"), _size_bytes(tensor)
    if not offset.isdecimal() or int(offset) + left > path.stat().st_size:
        what, fix = lookalike(path) or ("too short", "use the file that was saved with this model, whole")
        raise ConversionError(
            f"the weight file {fields['location']!r} is {what}: {tensor.name!r} needs {left} bytes at "
            f"offset {offset}. To fix this, {fix}"
        )
    with path.open("rb") as file:
        file.seek(int(offset))
        while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk


def move_out(tensor: TensorProto, chunks: Iterator[bytes], weights: BinaryIO) -> None:
    weights.write(bytes(-weights.tell() % _ALIGNMENT))
    offset = weights.tell()
    weights.writelines(chunks)
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    fields = {"location": Path(weights.name).name, "offset": offset, "length": weights.tell() - offset}
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))
