"""Convert an ONNX model to a cached TensorRT engine, and run it.

plan = trtserve.convert("model.onnx", max_batch_size=32)
with trtserve.load(plan) as model:
    outputs = model.run({"x": x})
"""

import sys
from typing import TYPE_CHECKING

import _trtserve_start

if __name__ == "__main__":
    sys.exit(_trtserve_start.main())
if _refusal := _trtserve_start.describe_unsupported_system():
    raise ImportError(_refusal)
# `service` is checked only for `ray_app`, so that a user's own service.py can import trtserve.
if _shadowing := _trtserve_start.describe_shadowing("converters", "engines"):
    raise ImportError(_shadowing)

from converters.api import convert, load
from converters.converter import Conversion as Plan
from converters.errors import ConversionError, OptionError
from engines.errors import BackendError, InputError, TrtserveError

if TYPE_CHECKING:
    from service.process.ray import ray_app as ray_app

__all__ = [
    "BackendError",
    "ConversionError",
    "InputError",
    "OptionError",
    "Plan",
    "TrtserveError",
    "convert",
    "load",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """`ray_app` brings in the whole server, so it is imported only when asked for."""
        if name != "ray_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if shadowing := _trtserve_start.describe_shadowing("service"):
            raise ImportError(shadowing)
        from service.process.ray import ray_app

        return ray_app
