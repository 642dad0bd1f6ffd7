"""Convert an ONNX model to a cached TensorRT engine, and run it.

plan = trtserve.convert("model.onnx", max_batch_size=32)
with trtserve.load(plan) as model:
    outputs = model.run({"x": x})
"""

from converters.api import convert, load
from converters.errors import ConversionError, OptionError
from converters.pipeline import Conversion as Plan
from engines.errors import BackendError, InputError, TrtserveError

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
