"""The one table from error to gRPC status."""

from grpc import StatusCode

from converters.errors import CancelledError, ConversionError, OptionError
from engines.errors import DeviceLostError, HostError, InputError, TrtserveError
from service.errors import (
    BatchTimeoutError,
    CallerLeftError,
    ConflictError,
    ErrorCode,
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


class UnsupportedError(TrtserveError):
    """The server does not have this method."""


_CODES: tuple[tuple[type[Exception], StatusCode], ...] = (
    (RequestError, StatusCode.INVALID_ARGUMENT),
    (InputError, StatusCode.INVALID_ARGUMENT),
    (OptionError, StatusCode.INVALID_ARGUMENT),
    (ConversionError, StatusCode.INVALID_ARGUMENT),
    (CallerLeftError, StatusCode.CANCELLED),
    (UnauthorizedError, StatusCode.UNAUTHENTICATED),
    (NotFoundError, StatusCode.NOT_FOUND),
    (ConflictError, StatusCode.FAILED_PRECONDITION),
    (TooLargeError, StatusCode.RESOURCE_EXHAUSTED),
    (StorageError, StatusCode.RESOURCE_EXHAUSTED),
    (UnsupportedError, StatusCode.UNIMPLEMENTED),
    (UnavailableError, StatusCode.UNAVAILABLE),
    (CancelledError, StatusCode.UNAVAILABLE),
    (DeviceLostError, StatusCode.UNAVAILABLE),
    (HostError, StatusCode.UNAVAILABLE),
    (StalledError, StatusCode.DEADLINE_EXCEEDED),
    (BatchTimeoutError, StatusCode.DEADLINE_EXCEEDED),
)
_MODEL_CODES: dict[ErrorCode, StatusCode] = {
    "UNKNOWN": StatusCode.UNKNOWN,
    "INTERNAL": StatusCode.INTERNAL,
    "NOT_FOUND": StatusCode.NOT_FOUND,
    "INVALID_ARG": StatusCode.INVALID_ARGUMENT,
    "UNAVAILABLE": StatusCode.UNAVAILABLE,
    "UNSUPPORTED": StatusCode.UNIMPLEMENTED,
    "ALREADY_EXISTS": StatusCode.ALREADY_EXISTS,
    "CANCELLED": StatusCode.CANCELLED,
}
_MAX_MESSAGE_BYTES = 2000
"""The text travels in a header, where each byte may take three. Past 8 KiB, clients drop the whole status."""


def error_status(error: Exception) -> tuple[StatusCode, str]:
    """Returns the code and the text that report an error. An unexpected error is also logged."""
    error = error_for_caller(error)
    if isinstance(error, ModelError):
        code = _MODEL_CODES[error.code]
    else:
        code = next((code for kind, code in _CODES if isinstance(error, kind)), StatusCode.INTERNAL)
    return code, _shortened(str(error) or code.name)


def _shortened(text: str) -> str:
    """Keeps both ends, since a message ends with its fix."""
    data, half = text.encode(errors="replace"), _MAX_MESSAGE_BYTES // 2
    if len(data) > _MAX_MESSAGE_BYTES:
        data = b"%b ... %b" % (data[:half], data[-half:])
    return data.decode(errors="ignore")
