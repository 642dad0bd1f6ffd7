"""Why the server refuses or fails a request. Each front end maps these to its own status codes."""

import logging
from typing import Literal, TypeAlias

from engines.errors import HostError, TrtserveError
from engines.files import describe_error, is_disk_full, is_read_only

logger = logging.getLogger("trtserve")

ErrorCode: TypeAlias = Literal[
    "UNKNOWN",
    "INTERNAL",
    "NOT_FOUND",
    "INVALID_ARG",
    "UNAVAILABLE",
    "UNSUPPORTED",
    "ALREADY_EXISTS",
    "CANCELLED",
]


class RequestError(TrtserveError):
    """The request is malformed."""


class UnauthorizedError(TrtserveError):
    """The token is missing or wrong."""


class NotFoundError(TrtserveError):
    """There is no such model, version or engine."""


class MethodError(TrtserveError):
    """The route takes only POST."""


class StalledError(TrtserveError):
    """The caller stopped sending."""


class ConflictError(TrtserveError):
    """The request does not fit the present state of what it names."""


class TooLargeError(TrtserveError):
    """The request is past a size limit."""


class HeadTooLargeError(TrtserveError):
    """The request line and headers are past their limit."""


class EncodingError(TrtserveError):
    """The body's Content-Encoding is not one that the server reads."""


class UnavailableError(TrtserveError):
    """The same request may succeed later."""


class BatchTimeoutError(TrtserveError):
    """The request's batch ran past --run-timeout. Sending it again would do the same."""


class StorageError(TrtserveError):
    """The data directory is full or read-only."""


class CallerLeftError(TrtserveError):
    """The caller disconnected before its answer was ready."""


class ModelError(TrtserveError):
    """A Python model or an ensemble failed a request. `code` is Triton's name for the kind of failure."""

    def __init__(self, message: str, code: ErrorCode = "INTERNAL") -> None:
        super().__init__(message)
        self.code = code


def error_for_caller(error: Exception) -> TrtserveError:
    """Returns the error that a caller is told of. An OSError or an unexpected error is logged, and replaced."""
    if isinstance(error, OSError):
        logger.error("a request failed: %s", error)
        is_storage = is_disk_full(error) or is_read_only(error)
        return (StorageError if is_storage else HostError)(describe_error(error))
    if not isinstance(error, TrtserveError):
        logger.error("a request failed unexpectedly", exc_info=error)
        return TrtserveError(f"the server failed unexpectedly ({type(error).__name__}); see its log")
    return error
