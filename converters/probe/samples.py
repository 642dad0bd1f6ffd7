"""Real inputs from an .npz file: one array for each input, with rows on axis 0."""

import copy
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
from onnx import ModelProto

from converters.errors import ConversionError, SamplesError
from converters.graph.walk import declared_shape
from converters.host_faults import quoted_host_error
from converters.source import SAMPLES_LIMIT_BYTES
from engines.datatypes import BY_ONNX_CODE, Array, DataType, Shape, Tensors
from engines.errors import InputError
from engines.signature import InputSpec, Signature
from engines.sizes import format_size

_HOW = "save one array for each input, as in np.savez('samples.npz', NAME=array)"
_HELD_OUT_SHARE = 4
"""One sample in this many is held out."""
_MAX_HELD_OUT_BATCHES = 8
MIN_SAMPLES_TO_SPLIT = 8


class Samples:
    def __init__(self, arrays: Tensors, model: ModelProto) -> None:
        self._arrays = dict(arrays)
        self._stacked: set[str] = set()
        """The arrays with one axis more than their input: each row is then a whole input."""
        names = [value.name for value in model.graph.input]
        if wrong := [f"array {name!r} is no input" for name in self._arrays if name not in names][:5] + [
            f"array {name!r} is missing" for name in names if name not in self._arrays
        ]:
            raise ConversionError(f"samples: {', '.join(wrong)}; the model takes {names}, so {_HOW}")
        for value in model.graph.input:
            array, declared = self._arrays[value.name], declared_shape(value)
            if declared is not None and array.ndim == len(declared) + 1:
                self._stacked.add(value.name)
            elif array.shape[:1] == (0,) or (declared is not None and array.ndim != len(declared)):
                raise ConversionError(
                    f"samples: array {value.name!r} has shape {list(array.shape)}, but the model takes "
                    f"{declared}; give at least one row, with rows on axis 0"
                )
            if datatype := BY_ONNX_CODE.get(value.type.tensor_type.elem_type):
                self._arrays[value.name] = _convert(value.name, array, datatype)

    def first(self, name: str) -> Array:
        """Returns the first sample of an input, or every row where the rows are the input's own first axis."""
        return np.asarray(self._arrays[name][0]) if name in self._stacked else self._arrays[name]

    def fit(self, name: str, shape: Shape, seed: int) -> Array:
        """Returns real values at another shape, cropped or repeated along each axis."""
        source = self._arrays[name]
        if name in self._stacked:
            is_one_row = source.shape[1:2] == (1,)
            source = source[:, 0] if is_one_row else np.asarray(source[seed % len(source)], source.dtype)
        if not shape:
            return source.copy()
        if not source.size:  # Such as the past of a first step.
            return np.zeros(shape, source.dtype)
        places = [np.arange(size) for size in shape]
        places[0] += seed * shape[0]
        return source[np.ix_(*(place % size for place, size in zip(places, source.shape, strict=True)))]

    def is_stacked(self, name: str) -> bool:
        return name in self._stacked

    def count(self, signature: Signature) -> int:
        """Returns how many requests the file makes."""
        counts = {spec.name: self._layout(spec, signature)[0] for spec in signature.inputs}
        rows = {name: len(self._arrays[name]) for name in counts if counts[name] > 1 or signature.batching}
        if len(set(counts.values()) - {1}) > 1 or (signature.batching and len(set(rows.values())) > 1):
            raise ConversionError(
                f"samples: the arrays differ in their number of rows, {rows}; make them equal"
            )
        return max(counts.values(), default=0)

    def batches(self, signature: Signature, most: int) -> list[Tensors]:
        """Returns at most `most` requests of the usual size, spread over the whole file."""
        count = self.count(signature)
        chosen = np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
        batches = [
            {spec.name: self._piece(spec, signature, index) for spec in signature.inputs} for index in chosen
        ]
        try:
            for batch in batches:
                signature.check(batch)
        except InputError as error:
            raise SamplesError(f"samples: {error}") from None
        return batches

    def split(self, signature: Signature) -> tuple[Self, Self] | None:
        """Returns samples to calibrate on, and an even spread of the rest to judge on. None if there are too few.

        A sample is the fewest rows that make a request, or a whole request where rows depend on each other.
        """
        layouts = {spec.name: (spec, self._layout(spec, signature)[1]) for spec in signature.inputs}
        rows = {
            name: max(spec.dims[0].min, 1) if signature.batching and not self.is_stacked(name) else step
            for name, (spec, step) in layouts.items()
            if step
        }
        counts = {name: len(self._arrays[name]) // size for name, size in rows.items()}
        count = max(counts.values(), default=0)
        if count < MIN_SAMPLES_TO_SPLIT or not set(counts.values()) <= {1, count}:
            return None
        divided = {name: size for name, size in rows.items() if counts[name] == count}
        in_a_batch = min(layouts[name][1] // size for name, size in divided.items())
        held = min(count // _HELD_OUT_SHARE, _MAX_HELD_OUT_BATCHES * max(in_a_batch, 1))
        is_held = np.zeros(count, bool)
        is_held[(2 * np.arange(held) + 1) * count // (2 * held)] = True
        return self._subset(~is_held, divided), self._subset(is_held, divided)

    @property
    def rows(self) -> int:
        return max((len(array) for array in self._arrays.values() if array.ndim), default=1)

    def _subset(self, is_chosen: Array, rows_in_a_sample: Mapping[str, int]) -> Self:
        subset = copy.copy(self)
        subset._arrays = self._arrays | {
            name: self._arrays[name][np.flatnonzero(np.repeat(is_chosen, rows))]
            for name, rows in rows_in_a_sample.items()
        }
        return subset

    def _layout(self, spec: InputSpec, signature: Signature) -> tuple[int, int]:
        """Returns how many pieces an array makes, and the rows in each. 0 rows means that the array is used whole."""
        array = self._arrays[spec.name]
        if spec.name in self._stacked:
            return len(array), 1
        if not spec.dims or (spec.dims[0].min != spec.dims[0].max != signature.max_batch_size):
            return 1, 0
        fewest = max(spec.dims[0].min, 1)
        step = (
            fewest if self._stacked else max(spec.dims[0].opt, 1)
        )  # Each row goes with its own stacked value.
        return max(len(array) - fewest, 0) // step + 1, step

    def _piece(self, spec: InputSpec, signature: Signature, index: int) -> Array:
        array, (count, step) = self._arrays[spec.name], self._layout(spec, signature)
        if spec.name in self._stacked:
            return np.asarray(array[index % count], array.dtype)
        return array[index % count * step :][:step] if step else array


def read_samples(path: Path) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > SAMPLES_LIMIT_BYTES:
                raise ConversionError(
                    f"the samples unpack to {format_size(size)}, over the limit of "
                    f"{format_size(SAMPLES_LIMIT_BYTES)}; a few hundred rows are enough"
                )
            arrays = {}
            for entry in archive.namelist():
                name = entry.removesuffix(".npy")
                try:
                    arrays[name] = np.lib.format.read_array(archive.open(entry), allow_pickle=False)
                except Exception as error:  # Its header is parsed as Python, which can fail in many ways.
                    if isinstance(error, OSError) and (fault := quoted_host_error(str(error))):
                        raise fault from None
                    raise ConversionError(
                        f"samples: array {name!r} cannot be read ({error}). Pickled objects are never read, so "
                        f"pad rows to one length, and {_HOW}"
                    ) from None
            return arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ConversionError(f"the samples are not a whole .npz file ({error}); {_HOW}") from None


def _convert(name: str, array: Array, datatype: DataType) -> Array:
    if array.dtype.kind not in ("SU" if datatype.kind == "bytes" else "biuf") or array.shape[:1] == (0,):
        raise ConversionError(
            f"samples: array {name!r} is {array.dtype}{list(array.shape)}; give {datatype.name} rows"
        )
    if datatype.kind == "bytes":
        return (np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array).astype(
            object
        )
    with np.errstate(all="ignore"):
        converted = array.astype(datatype.dtype, copy=False)
    kept = np.isfinite(converted) == np.isfinite(array) if datatype.kind == "float" else converted == array
    if array.size and not np.isfinite(array).any():
        raise ConversionError(f"samples: array {name!r} holds no finite value; give real inputs")
    if not kept.all():
        raise ConversionError(
            f"samples: array {name!r} holds {array[~kept].flat[0]}, which {datatype.name} cannot"
        )
    return converted
