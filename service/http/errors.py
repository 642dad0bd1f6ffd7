"""The one table from error to HTTP status."""

from typing import TypeAlias

import msgspec

from converters.errors import CancelledError, ConversionError, OptionError
from engines.errors import DeviceLostError, HostError, InputError
from service.errors import (
    BatchTimeoutError,
    CallerLeftError,
    ConflictError,
    EncodingError,
    HeadTooLargeError,
    MethodError,
    ModelError,
    NotFoundError,
    RequestError,
    StalledError,
    StorageError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    error_for_caller,
)

Headers: TypeAlias = list[tuple[bytes, bytes]]

_STATUSES: tuple[tuple[type[Exception], int], ...] = (
    (RequestError, 400),
    (CallerLeftError, 400),
    (InputError, 400),
    (OptionError, 400),
    (UnauthorizedError, 401),
    (NotFoundError, 404),
    (MethodError, 405),
    (StalledError, 408),
    (ConflictError, 409),
    (TooLargeError, 413),
    (ConversionError, 422),
    (HeadTooLargeError, 431),
    (EncodingError, 501),
    (UnavailableError, 503),
    (CancelledError, 503),
    (DeviceLostError, 503),
    (HostError, 503),
    (BatchTimeoutError, 504),
    (StorageError, 507),
)
_MODEL_STATUSES = {"INTERNAL": 500, "NOT_FOUND": 404, "UNAVAILABLE": 503, "UNSUPPORTED": 501}
"""As in Triton, a model's other codes are 400."""
_EXTRA_HEADERS = {
    401: (b"www-authenticate", b"Bearer"),
    405: (b"allow", b"POST"),
    501: (b"accept-encoding", b"gzip, deflate"),
    503: (b"retry-after", b"1"),
}


def error_response(error: Exception, *, as_openai: bool = False) -> tuple[int, Headers, bytes]:
    """Returns the status, headers and body that report an error. An unexpected error is also logged."""
    error = error_for_caller(error)
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    if isinstance(error, ModelError):
        status = _MODEL_STATUSES.get(error.code, 400)
    headers = [(b"content-type", b"application/json")]
    if status in _EXTRA_HEADERS:
        headers.append(_EXTRA_HEADERS[status])
    message = str(error).encode(errors="replace").decode()  # It may quote half of a UTF-16 pair.
    if not as_openai:
        return status, headers, msgspec.json.encode({"error": message})
    kind = "invalid_request_error" if status < 500 else "server_error"
    fault = {"message": message, "type": kind, "param": None, "code": None}
    return status, headers, msgspec.json.encode({"error": fault})
