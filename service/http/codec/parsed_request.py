"""All of a request but its data, checked against the model's signature."""

import math
from dataclasses import dataclass

from engines.datatypes import DataType, Shape
from engines.signature import Signature
from service.errors import RequestError
from service.http.codec.envelope import InferenceRequest, TensorParameters, array_number, parse_parameters
from service.inference.validation import (
    check_classifiable,
    check_datatype,
    check_input_shapes,
    check_output_name,
)

_MAX_TIMEOUT_US = 2**64


@dataclass(frozen=True, slots=True)
class Field:
    """An input, and where its data is: in one of the JSON's arrays of numbers, in other JSON, or in bytes."""

    name: str
    type: DataType
    shape: Shape
    count: int
    array_number: int | None
    json: bytes
    binary: slice
    """Counted from the end of the JSON."""
    is_in_place: bool
    """Whether those bytes are the array as NumPy lays it out, and are as many as its shape needs."""


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    fields: list[Field]
    """In the signature's order."""
    binary_bytes: int
    id: str | None
    outputs: dict[str, bool]
    """The outputs that the caller wants, and whether it wants each as binary."""
    classes: dict[str, int]
    """Those of them that it wants as their top classes, and how many."""
    timeout_s: float
    parameters: bytes = b""
    """As the JSON has them."""


def check_request(request: InferenceRequest, signature: Signature) -> ParsedRequest:
    parameters = parse_parameters(request.parameters)
    check_input_shapes(signature, [(entry.name, entry.shape) for entry in request.inputs])
    fields, at = {}, 0
    for entry in request.inputs:
        spec, json = signature.input_by_name[entry.name], bytes(entry.data)
        check_datatype(spec, entry.datatype)
        size = _supported(entry.parameters, entry.name).binary_data_size if entry.parameters else None
        if (size is None) == (not json):
            raise RequestError(f"input {entry.name!r} must set exactly one of `data` and `binary_data_size`")
        binary = slice(at, at := at + (size or 0))
        count = math.prod(entry.shape)
        is_in_place = spec.type.is_whole_byte_number and size == spec.type.size_bytes(count)
        fields[entry.name] = Field(
            entry.name, spec.type, entry.shape, count, array_number(json), json, binary, is_in_place
        )
    return ParsedRequest(
        [fields[spec.name] for spec in signature.inputs if spec.name in fields],
        at,
        request.id,
        _wanted_outputs(request, signature, parameters.binary_data_output),
        _wanted_classes(request, signature),
        min(parameters.timeout, _MAX_TIMEOUT_US) / 1e6 or math.inf,
        bytes(request.parameters),
    )


def _wanted_outputs(request: InferenceRequest, signature: Signature, as_binary: bool) -> dict[str, bool]:
    if not request.outputs:
        return dict.fromkeys(signature.output_by_name, as_binary)
    wanted = {}
    for entry in request.outputs:
        check_output_name(signature, entry.name)
        wanted[entry.name] = bool(entry.parameters and _supported(entry.parameters, entry.name).binary_data)
    return wanted


def _wanted_classes(request: InferenceRequest, signature: Signature) -> dict[str, int]:
    classes = {}
    for entry in request.outputs or ():
        if entry.parameters and entry.parameters.classification:
            check_classifiable(signature, entry.name)
            classes[entry.name] = entry.parameters.classification
    return classes


def _supported(parameters: TensorParameters, name: str) -> TensorParameters:
    """Refuses shared memory, since ignoring the parameter would give another answer than the one asked for."""
    if parameters.shared_memory_region is not None:
        raise RequestError(
            f"{name!r} has a `shared_memory_region`, and shared memory is not supported; send it in the body"
        )
    return parameters
