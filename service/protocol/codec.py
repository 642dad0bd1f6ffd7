"""From a request's body to validated tensors, and from outputs to a response's body."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import orjson

from engines.datatypes import BY_NAME, Array, Shape, Tensors
from engines.errors import InputError
from engines.signature import InputSpec, Signature
from service.errors import Headers, RequestError
from service.protocol import binary_tensors, json_tensors
from service.protocol.envelope import InferenceRequest, Input, Span, TensorParameters, read_envelope

HEADER_LENGTH = b"inference-header-content-length"

Response: TypeAlias = tuple[Headers, list[bytes | memoryview]]

_JSON_TYPE = (b"content-type", b"application/json")
_BINARY_TYPE = (b"content-type", b"application/octet-stream")


@dataclass(slots=True)
class Decoded:
    inputs: Tensors
    """In the signature's order."""
    id: str | None
    outputs: dict[str, bool]
    """The outputs that the caller wants, and whether it wants each as binary."""


def decode_request(body: bytes, json_length: int, signature: Signature) -> Decoded:
    """Shapes are checked before any data is read, so no request allocates more than the model allows."""
    request, spans = read_envelope(body, json_length, may_hold_strings=signature.takes_strings)
    shapes = {entry.name: entry.shape for entry in request.inputs}
    if len(shapes) < len(request.inputs):
        names = [entry.name for entry in request.inputs]
        repeated = next(name for name, other in zip(names, [*shapes, None], strict=False) if name != other)
        raise RequestError(f"input {repeated!r} is given twice; keep one")
    signature.check_shapes(shapes)
    inputs: Tensors = dict.fromkeys(signature.input_by_name)  # type: ignore[assignment]
    at = json_length
    for entry in request.inputs:
        spec = signature.input_by_name[entry.name]
        if entry.datatype != spec.datatype and entry.datatype.strip().upper() != spec.datatype:
            raise InputError(_wrong_type(entry, spec))
        size = _supported(entry.parameters, entry.name).binary_data_size if entry.parameters else None
        if (size is None) == (not entry.data):
            raise RequestError(f"input {entry.name!r} must set exactly one of `data` and `binary_data_size`")
        if size is None:
            inputs[entry.name] = _from_json(body, spans, bytes(entry.data), spec, entry.shape)
            continue
        if at + size > len(body):
            raise RequestError(
                f"input {entry.name!r} is expecting {at + size - len(body)} additional bytes after the JSON; "
                "check binary_data_size and Inference-Header-Content-Length"
            )
        inputs[entry.name] = binary_tensors.decode(
            memoryview(body)[at : at + size], spec.type, entry.shape, entry.name
        )
        at += size
    if at != len(body):
        raise RequestError(
            f"unexpected additional input data: no input claims the last {len(body) - at} bytes"
        )
    signature.check_values(inputs)
    return Decoded(inputs, request.id, _wanted_outputs(request, signature))


def encode_response(
    name: str, version: int, signature: Signature, request: Decoded, outputs: Tensors
) -> Response:
    entries, binary = [], []
    for output, as_binary in request.outputs.items():
        array, datatype = outputs[output], signature.output_by_name[output].type
        entry: dict[str, object] = {"name": output, "datatype": datatype.name, "shape": array.shape}
        if as_binary:
            binary.append(binary_tensors.encode(array, datatype))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            entry["data"] = orjson.Fragment(json_tensors.encode(array, datatype))
        entries.append(entry)
    document = {"model_name": name, "model_version": str(version), "outputs": entries}
    text = orjson.dumps({"id": request.id, **document} if request.id else document)
    if not binary:
        return [_JSON_TYPE], [text]
    return [_BINARY_TYPE, (HEADER_LENGTH, b"%d" % len(text))], [text, *binary]


def _from_json(body: bytes, spans: dict[bytes, Span], raw: bytes, spec: InputSpec, shape: Shape) -> Array:
    count, span = math.prod(shape), spans.get(raw)
    if spec.type.kind == "bytes":
        return json_tensors.decode_strings(body[slice(*span)] if span else raw, count, spec.name).reshape(
            shape
        )
    if span is None:
        raise json_tensors.wrong_values(spec.name, spec.type)
    return json_tensors.decode_numbers(body, *span, spec.type, count, spec.name).reshape(shape)


def _wanted_outputs(request: InferenceRequest, signature: Signature) -> dict[str, bool]:
    if not request.outputs:
        return dict.fromkeys(
            signature.output_by_name, bool(request.parameters and request.parameters.binary_data_output)
        )
    wanted = {}
    for entry in request.outputs:
        if entry.name not in signature.output_by_name:
            raise InputError(
                f"unknown output {entry.name!r}; the model gives {list(signature.output_by_name)}"
            )
        wanted[entry.name] = bool(entry.parameters and _supported(entry.parameters, entry.name).binary_data)
    return wanted


def _supported(parameters: TensorParameters, name: str) -> TensorParameters:
    """Ignoring either of these would give an answer other than the one asked for."""
    if parameters.shared_memory_region is not None:
        raise RequestError(f"{name!r} asks for shared memory, which is not supported; send it in the body")
    if parameters.classification:
        raise RequestError(f"{name!r} asks for classification, which is not supported; ask for the tensor")
    return parameters


def _wrong_type(entry: Input, spec: InputSpec) -> str:
    fault = "is" if entry.datatype in BY_NAME else "is the invalid datatype"
    return f"input {entry.name!r} data-type {fault} {entry.datatype[:20]!r}, but the model expects {spec.datatype!r}"
