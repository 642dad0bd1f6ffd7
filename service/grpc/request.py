"""Takes a ModelInferRequest apart into its tensors' data and the envelope around them, and checks the envelope."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engines.datatypes import DataType, Shape
from engines.signature import Signature
from service.errors import RequestError, TooLargeError
from service.grpc import wire
from service.inference.validation import (
    check_classifiable,
    check_datatype,
    check_input_shapes,
    check_output_name,
)
from service.store.layout import parse_version

_NAME, _VERSION, _ID, _INPUT, _RAW = map(wire.tag, (1, 2, 3, 5, 7))
_CONTENTS = wire.tag(5)
_MAX_KNOWN_HEADS = 256
_MAX_KNOWN_HEAD_BYTES = 4096
_MAX_INPUTS = 4096
_MAX_INPUT_FIELDS = 16_384
_STREAM_PARAMETER = "triton_enable_empty_final_response"
"""tritonclient adds it for the server, and a model does not see it."""
_VERSION_PADDING = re.compile(r"^\+?0{0,20}(?=[0-9])")


@dataclass(slots=True)
class SplitRequest:
    name: str
    version: str
    id: str
    envelope: bytes
    """The message without the three above and without data, so it repeats from one request to the next."""
    is_raw: bool
    data: list[memoryview]
    """Each of `raw_input_contents`, or else each input's `contents`."""
    size_bytes: int

    def number(self) -> int | None:
        return version_number(self.name, self.version)


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type: DataType
    shape: Shape
    position: int
    """Among the request's inputs."""
    in_place_bytes: int | None
    """The size of its raw data, if that is the array as NumPy lays it out."""


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    fields: list[Field]
    """In the signature's order."""
    outputs: dict[str, int]
    """The outputs that the caller wants, each with the number of its top classes, or 0 for the tensor."""
    timeout_s: float
    parameters: bytes
    """As a JSON object, or empty."""


def version_number(name: str, version: str) -> int | None:
    """Returns None for the default version, which a config calls -1. As in Triton, a number may be padded."""
    if (version := version.strip()) in ("", "-1"):
        return None
    return parse_version(name, _VERSION_PADDING.sub("", version) if version[0] in "+0" else version)


class Splitter:
    """Splits requests. Callers send the same few heads before new data, so each of those is read once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[bytes, str, str, str, bytes]] = {}
        """By a message's size: all that came before its one raw tensor, and its name, version, id and envelope."""

    def split(self, message: bytes) -> SplitRequest:
        size_bytes = len(message)
        if (known := self._known.get(size_bytes)) and message.startswith(known[0]):
            head, name, version, request_id, envelope = known
            return SplitRequest(
                name, version, request_id, envelope, True, [memoryview(message)[len(head) :]], size_bytes
            )
        request = split_request(message)
        if request.is_raw and len(request.data) == 1 and not request.id:
            self._remember(message, request)
        return request

    def _remember(self, message: bytes, request: SplitRequest) -> None:
        key, _, head_bytes, _ = wire.fields(memoryview(message))[-1]
        if key == _RAW and head_bytes <= _MAX_KNOWN_HEAD_BYTES:
            if len(self._known) >= _MAX_KNOWN_HEADS:
                self._known.clear()
            self._known[len(message)] = (
                message[:head_bytes],
                request.name,
                request.version,
                request.id,
                request.envelope,
            )


def split_request(message: bytes) -> SplitRequest:
    view, texts = memoryview(message), {_NAME: b"", _VERSION: b"", _ID: b""}
    raw, inputs, envelope = [], [], list[bytes | memoryview]()
    for key, start, content, end in wire.fields(view):
        if key == _RAW:
            raw.append(view[content:end])
        elif key in texts:
            texts[key] = message[content:end]
        elif key == _INPUT:
            inputs.append((start, content, end))
        else:
            envelope.append(view[start:end])
    if len(inputs) > _MAX_INPUTS:
        raise TooLargeError(f"the request has over {_MAX_INPUTS} inputs; send each once")
    if raw:
        data = raw
        envelope += [view[start:end] for start, _, end in inputs]
    else:
        data = _cut_out_contents([view[content:end] for _, content, end in inputs], envelope)
    if sum(map(len, envelope)) + sum(map(len, texts.values())) > wire.MAX_ENVELOPE_BYTES:
        raise TooLargeError(
            "the request has over 1 MiB beside its tensors' data; send all of them in raw_input_contents, or "
            "all in `contents`"
        )
    try:
        name, version, request_id = [text.decode() for text in texts.values()]
    except UnicodeDecodeError:
        raise wire.malformed("ModelInferRequest") from None
    return SplitRequest(name, version, request_id, b"".join(envelope), bool(raw), data, len(message))


def id_of_refused(message: bytes) -> str:
    """Returns the id of a request that could not be split, or "" if that too is unreadable or too large."""
    with suppress(RequestError, TooLargeError, UnicodeDecodeError):
        for key, _, content, end in reversed(wire.fields(memoryview(message))):
            if key == _ID:
                return message[content:end].decode() if end - content <= wire.MAX_ENVELOPE_BYTES else ""
    return ""


def _cut_out_contents(inputs: list[memoryview], envelope: list[bytes | memoryview]) -> list[memoryview]:
    """Returns each input's `contents`, and adds the rest of the input to the envelope."""
    data, field_count = [], 0
    for entry in inputs:
        rest, pieces = [], []
        for key, start, content, end in wire.fields(entry):
            if key == _CONTENTS:
                pieces.append(entry[content:end])
            else:
                rest.append(entry[start:end])
        if (field_count := field_count + len(rest) + len(pieces)) > _MAX_INPUT_FIELDS:
            raise TooLargeError(f"the inputs have over {_MAX_INPUT_FIELDS} fields; send each tensor once")
        envelope += [wire.field_head(_INPUT, sum(map(len, rest))), *rest]
        data.append(pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces)))
    return data


def check_envelope(envelope: bytes, signature: Signature) -> ParsedRequest:
    request = wire.parse("ModelInferRequest", envelope)
    shapes = [(entry.name, tuple(entry.shape)) for entry in request.inputs]
    for name, shape in shapes:
        if min(shape, default=0) < 0:
            raise RequestError(f"input {name[:140]!r} has a negative size in its shape; give its real sizes")
    check_input_shapes(signature, shapes)
    fields = {}
    for position, (entry, (name, shape)) in enumerate(zip(request.inputs, shapes, strict=True)):
        spec = signature.input_by_name[name]
        check_datatype(spec, entry.datatype)
        _refuse_shared_memory(entry)
        if entry.contents.ByteSize():
            raise RequestError(
                f"input {name!r} has `contents`, and the request has raw_input_contents; use one for all inputs"
            )
        in_place_bytes = spec.type.size_bytes(math.prod(shape)) if spec.type.is_whole_byte_number else None
        fields[name] = Field(name, spec.type, shape, position, in_place_bytes)
    parameters = {key: _value(each) for key, each in request.parameters.items() if key != _STREAM_PARAMETER}
    return ParsedRequest(
        [fields[spec.name] for spec in signature.inputs if spec.name in fields],
        _wanted_outputs(request, signature),
        _count(request.parameters, "timeout") / 1e6 or math.inf,
        json.dumps(parameters).encode() if parameters else b"",  # Unlike msgspec, it keeps infinity and NaN.
    )


def _wanted_outputs(request: Any, signature: Signature) -> dict[str, int]:
    wanted: dict[str, int] = {}
    for entry in request.outputs:
        check_output_name(signature, entry.name)
        _refuse_shared_memory(entry)
        classes = _count(entry.parameters, "classification")
        wanted[entry.name] = wanted.get(entry.name) or classes  # As in Triton, the first count holds.
        if wanted[entry.name]:
            check_classifiable(signature, entry.name)
    return wanted or dict.fromkeys(signature.output_by_name, 0)


def _count(parameters: Any, key: str) -> int:
    value = _value(parameters[key]) if key in parameters else 0
    if type(value) is not int or value < 0:
        raise RequestError(f"the parameter `{key}` is not a count; give it as an int64_param, from 0 up")
    return value


def _value(parameter: Any) -> Any:
    kind = parameter.WhichOneof("parameter_choice")
    return kind and getattr(parameter, kind)


def _refuse_shared_memory(tensor: Any) -> None:
    """Ignoring the parameter would give another answer than the one asked for."""
    if "shared_memory_region" in tensor.parameters:
        raise RequestError(
            f"{tensor.name!r} has a `shared_memory_region`, and shared memory is not supported; send it in the "
            "message"
        )
