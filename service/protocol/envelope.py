"""The JSON around an inference request's tensors."""

import re
import secrets
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct

from service.errors import RequestError, TooLargeError

Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Span: TypeAlias = tuple[int, int]

_ENVELOPE_LIMIT_BYTES = 1 << 20
_MOST_ARRAYS = 4096
_BOM = re.compile(rb" {0,64}\xef\xbb\xbf")
_DATA = re.compile(rb'"data"[ \t\r\n]*:[ \t\r\n]*\[')
# What stands in for an array. Random, so that a caller's own number is never taken for one.
_MARKS = b"1%d%%d" % secrets.randbits(40)


class TensorParameters(Struct, gc=False):
    binary_data_size: Size | None = None
    binary_data: bool = False
    classification: Size = 0
    shared_memory_region: str | None = None


class Input(Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[Size, ...]
    parameters: TensorParameters | None = None
    data: Raw = msgspec.field(default_factory=Raw)


class Output(Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class Parameters(Struct, gc=False):
    binary_data_output: bool = False


class InferenceRequest(Struct, gc=False):
    inputs: list[Input]
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[Output] | None = None


_decoder = msgspec.json.Decoder(InferenceRequest)


def read_envelope(
    body: bytes, end: int, *, may_hold_strings: bool
) -> tuple[InferenceRequest, dict[bytes, Span]]:
    """Reads `body[:end]`, less its number arrays.

    Those are nearly all of the text, and may hold NaN, which is not JSON. Each is replaced by a mark, and
    the second result says where in the body each mark's array is.
    """
    pieces, spans = list[bytes](), dict[bytes, Span]()
    kept = at = match.end() if (match := _BOM.match(body)) else 0
    for _ in range(_MOST_ARRAYS):
        if (match := _DATA.search(body, at, end)) is None:
            break
        at = match.end()
        if stop := _end_of_numbers(body, at, end):
            mark = _MARKS % len(spans)
            spans[mark] = (at - 1, stop)
            pieces += (body[kept : at - 1], mark, b" ")
            kept = at = stop
    if not may_hold_strings and end - kept + sum(map(len, pieces)) > _ENVELOPE_LIMIT_BYTES:
        raise TooLargeError(
            "the request has over 1 MiB of JSON beside its arrays of numbers. If it holds binary tensors, "
            "send the header Inference-Header-Content-Length"
        )
    pieces.append(body[kept:end])
    try:
        return _decoder.decode(b"".join(pieces)), spans
    except msgspec.ValidationError as error:
        raise RequestError(f"the request does not follow the Open Inference Protocol: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = str(error).partition(" (byte")[0]
        raise RequestError(
            f'the request is not valid UTF-8 JSON ({fault}); send {{"inputs": [{{"name", "datatype", "shape", '
            '"data"}]}, and the header Inference-Header-Content-Length if binary tensors follow'
        ) from None


def _end_of_numbers(body: bytes, start: int, end: int) -> int | None:
    """Where the array that opened before `start` closes, if no string or object comes first."""
    for stopper in (b'"', b"}", b"{"):
        if (found := body.find(stopper, start, end)) >= 0:
            end = found
    stop = body.rfind(b"]", start, end) + 1
    if not stop:
        return None
    if body.find(b"[", start, stop) < 0:
        return body.find(b"]", start, stop) + 1
    return stop if body.count(b"[", start, stop) + 1 == body.count(b"]", start, stop) else None
