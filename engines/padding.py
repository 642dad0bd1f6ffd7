"""Joins requests of different lengths into one batch, and cuts each request's answer out again."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from engines.datatypes import BY_DTYPE, Array, Shape, Tensors
from engines.signature import Padding, Signature

BatchShapes: TypeAlias = Mapping[str, Shape]
"""The shape that each input of a batch is padded to."""


def length_if_paddable(padding: Padding, inputs: Tensors) -> int | None:
    """Returns the request's length, or None if the request breaks a condition of the padding proof."""
    lengths: set[int] = {inputs[name].shape[axis] for name, axis in padding.inputs.items()}
    if len(lengths) > 1 or not (length := lengths.pop()):
        return None
    for name, limit in padding.max_magnitudes.items():
        if not largest_magnitude(inputs[name]) <= limit:
            return None
    if padding.mask is None:
        return length
    mask = inputs[padding.mask]
    if mask.tobytes() == _one(mask.dtype) * mask.size:  # The usual mask, at a tenth of NumPy's cost.
        return length
    kept = mask == 1 if padding.max_mask_value == 1 else (mask > 0) & (mask <= padding.max_mask_value)
    if (count := np.count_nonzero(kept)) == mask.size:
        return length
    if padding.needs_full_mask or count != np.count_nonzero(mask):
        return None
    return length if kept.any(axis=padding.inputs[padding.mask]).all() else None


def largest_magnitude(array: Array) -> float:
    """Returns the largest absolute value, or NaN if the array holds one."""
    return max(-float(array.min()), float(array.max())) if array.size else 0.0


def holds_nan(outputs: Tensors) -> bool:
    floats = (array for array in outputs.values() if array.size and BY_DTYPE[array.dtype].kind == "float")
    return any(np.isnan(array).any() for array in floats)


def batch_shapes(signature: Signature, first: Tensors, rows: int, length: int | None = None) -> BatchShapes:
    """Returns the shapes of a batch of requests like `first`, with these rows and, if given, this length."""
    shapes = {name: [rows, *array.shape[1:]] for name, array in first.items()}
    if length is not None:
        assert signature.padding is not None
        for name, axis in signature.padding.inputs.items():
            shapes[name][axis] = length
    return {name: tuple(shape) for name, shape in shapes.items()}


def join_rows(parts: Sequence[Tensors]) -> Tensors:
    """Concatenates each input of the parts along axis 0, with no padding."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def join_padded(parts: Sequence[Array], place: Array) -> Array:
    """Writes the parts into `place` one below the other, with zeros after each, and returns `place`.

    Rows that are left over repeat the first row, since a model may reject a row of zeros.
    """
    if any(part.shape[1:] != place.shape[1:] for part in parts):
        place.fill(0)
    row = 0
    for part in parts:
        start, row = row, row + len(part)
        if part.ndim == 2:  # Token ids, which are small enough for the slices to cost more than the copy.
            place[start:row, : part.shape[1]] = part
        else:
            place[(slice(start, row), *map(slice, part.shape[1:]))] = part
    place[row:] = place[:1]
    return place


def trim(padding: Padding, outputs: Tensors, length: int) -> Tensors:
    """Returns views of the outputs that end at a request's own length."""
    trimmed = dict(outputs)
    for name, axes in padding.outputs.items():
        if name in outputs:
            trimmed[name] = outputs[name][_cuts(axes, length)]
    return trimmed


@cache
def _one(dtype: np.dtype[Any]) -> bytes:
    return np.ones(1, dtype).tobytes()


@lru_cache(4096)
def _cuts(axes: tuple[int, ...], length: int) -> tuple[slice, ...]:
    return tuple(slice(length if axis in axes else None) for axis in range(max(axes) + 1))
