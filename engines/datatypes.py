"""The one table of data types: their names on the wire, in ONNX, in NumPy and in TensorRT."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class DataType:
    name: str
    onnx_code: int
    dtype: np.dtype[Any]
    kind: Literal["bool", "int", "float", "bytes"]
    bits: int
    tensorrt_name: str | None = None

    @property
    def is_native(self) -> bool:
        """Whether NumPy itself knows the type, and so other libraries exchange it as an array."""
        return self.dtype.type.__module__ == "numpy"

    @property
    def is_whole_byte_number(self) -> bool:
        """Whether each value is a number that fills whole bytes, so that raw bytes can be read as an array."""
        return self.kind in ("int", "float") and self.bits >= 8

    @property
    def limits(self) -> tuple[int, int]:
        """The smallest and largest value of an integer type."""
        info = ml_dtypes.iinfo(self.dtype)
        return int(info.min), int(info.max)

    def size_bytes(self, count: int) -> int:
        return (count * self.bits + 7) // 8

    def pack(self, array: Array) -> Array:
        """Returns the array as flat bytes, with values under 8 bits packed. NumPy spends a byte on each."""
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self.bits >= 8:
            return flat
        bits = np.unpackbits(flat[:, None], axis=1, count=self.bits, bitorder="little")
        return np.packbits(bits, bitorder="little")

    def unpack(self, buffer: Any, shape: Shape) -> Array:
        """Reverses `pack`. The array shares the buffer's memory where the layouts agree."""
        if self.bits >= 8:
            return np.frombuffer(buffer, self.dtype).reshape(shape)
        count = int(np.prod(shape))
        bits = np.unpackbits(np.frombuffer(buffer, np.uint8), count=count * self.bits, bitorder="little")
        values = np.packbits(bits.reshape(count, self.bits), axis=1, bitorder="little")
        return values.view(self.dtype).reshape(shape)


# The names through BYTES are the Open Inference Protocol's, which has none for the rest.
_TABLE = (
    DataType("BOOL", 9, np.dtype(np.bool_), "bool", 8, "BOOL"),
    DataType("UINT8", 2, np.dtype(np.uint8), "int", 8, "UINT8"),
    DataType("UINT16", 4, np.dtype(np.uint16), "int", 16),
    DataType("UINT32", 12, np.dtype(np.uint32), "int", 32),
    DataType("UINT64", 13, np.dtype(np.uint64), "int", 64),
    DataType("INT8", 3, np.dtype(np.int8), "int", 8, "INT8"),
    DataType("INT16", 5, np.dtype(np.int16), "int", 16),
    DataType("INT32", 6, np.dtype(np.int32), "int", 32, "INT32"),
    DataType("INT64", 7, np.dtype(np.int64), "int", 64, "INT64"),
    DataType("FP16", 10, np.dtype(np.float16), "float", 16, "HALF"),
    DataType("BF16", 16, np.dtype(ml_dtypes.bfloat16), "float", 16, "BF16"),
    DataType("FP32", 1, np.dtype(np.float32), "float", 32, "FLOAT"),
    DataType("FP64", 11, np.dtype(np.float64), "float", 64),
    DataType("BYTES", 8, np.dtype(object), "bytes", 64),
    DataType("FP8", 17, np.dtype(ml_dtypes.float8_e4m3fn), "float", 8, "FP8"),
    DataType("FP8E4M3FNUZ", 18, np.dtype(ml_dtypes.float8_e4m3fnuz), "float", 8),
    DataType("FP8E5M2", 19, np.dtype(ml_dtypes.float8_e5m2), "float", 8),
    DataType("FP8E5M2FNUZ", 20, np.dtype(ml_dtypes.float8_e5m2fnuz), "float", 8),
    DataType("E8M0", 24, np.dtype(ml_dtypes.float8_e8m0fnu), "float", 8, "E8M0"),
    DataType("FP4", 23, np.dtype(ml_dtypes.float4_e2m1fn), "float", 4, "FP4"),
    DataType("INT4", 22, np.dtype(ml_dtypes.int4), "int", 4, "INT4"),
    DataType("UINT4", 21, np.dtype(ml_dtypes.uint4), "int", 4),
    DataType("INT2", 26, np.dtype(ml_dtypes.int2), "int", 2),
    DataType("UINT2", 25, np.dtype(ml_dtypes.uint2), "int", 2),
)

BY_NAME = {entry.name: entry for entry in _TABLE}
BY_DTYPE = {entry.dtype: entry for entry in _TABLE}
BY_ONNX_CODE = {entry.onnx_code: entry for entry in _TABLE}
BY_TENSORRT_NAME = {entry.tensorrt_name: entry for entry in _TABLE if entry.tensorrt_name}
