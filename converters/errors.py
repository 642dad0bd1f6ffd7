"""The errors that say why a model did not become a plan."""

from converters.report import Verification
from engines.errors import TrtserveError


class OptionError(TrtserveError, ValueError):
    """An option is unknown, or its value cannot be read."""


class ConversionError(TrtserveError):
    """The model cannot be converted with these options."""


class TaskError(ConversionError):
    """A model's Hugging Face files cannot be read or exported, or give no task that is implemented."""


class GpuFullError(ConversionError):
    """The build process found too little free memory on the GPU."""


class TooLargeError(GpuFullError):
    """The engine's activations would not fit even on the empty GPU."""


class WorkspaceError(ConversionError):
    """The engine needs more scratch memory than `workspace` allows."""

    def __init__(self, message: str, requested_bytes: int = 0) -> None:
        super().__init__(message)
        self.requested_bytes = requested_bytes
        """What TensorRT asked for, or 0 if its log does not say."""


class BuildMemoryError(ConversionError):
    """The build process needs more of the host's memory than `--build-memory` allows."""


class RejectedSizesError(ConversionError):
    """The model rejects sizes that the user gave."""


class SamplesError(ConversionError):
    """The samples do not fit the plan's signature, or the model rejects them."""


class RunTimeoutError(ConversionError):
    """One run of the model, during its build, passed its time limit."""


class VerificationError(ConversionError):
    """The converted model does not match the original."""

    def __init__(self, message: str, verification: Verification) -> None:
        super().__init__(message)
        self.verification = verification


class BuildNeededError(TrtserveError):
    """The cache holds no checked plan, and the caller's `Monitor` allows no build."""


class CancelledError(TrtserveError):
    """The caller cancelled the build."""
