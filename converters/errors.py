"""Why a model did not become a plan."""

from engines.errors import TrtserveError


class OptionError(TrtserveError, ValueError):
    """An option is unknown, or its value cannot be read."""


class ConversionError(TrtserveError):
    """The model cannot be converted with these options."""


class CancelledError(TrtserveError):
    """Whoever asked for the build no longer wants it."""
