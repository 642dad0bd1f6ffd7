"""What a model takes and gives: the one source for validation, metadata and buffer sizes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from engines.datatypes import BY_NAME, Array, DataType, Shape, Tensors
from engines.errors import InputError

Corner: TypeAlias = Literal["min", "opt", "max"]
CORNERS: tuple[Corner, ...] = ("min", "opt", "max")
NO_LIMIT = 2**31 - 1
"""The maximum of a range that is open. It is TensorRT's own limit on a dimension."""
_FEW_VALUES = 100


class Range(Struct, frozen=True, omit_defaults=True):
    """The sizes that a dimension may take. Dimensions that share a name must be equal in a request."""

    min: int
    opt: int
    max: int
    name: str | None = None

    @classmethod
    def fixed(cls, size: int) -> "Range":
        return cls(size, size, size)

    def at(self, corner: Corner) -> int:
        return int(getattr(self, corner))

    def __str__(self) -> str:
        if self.min == self.max:
            return str(self.min)
        return f"{self.min}..{'' if self.max == NO_LIMIT else self.max}"


class InputSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    datatype: str
    dims: tuple[Range, ...]
    values: tuple[Range, ...] | None = None
    """Set on a shape input, whose values decide the size of other tensors: a range per element."""
    table_size: int | None = None
    """Set where the values index a table. TensorRT answers an index outside the table with zeros, not an error."""

    values_are_examples: bool = False
    """Set where `values` only shows what works: any value is accepted, and ONNX Runtime does the shaping."""
    guessed_dims: tuple[int, ...] = ()
    """The axes whose range is the converter's guess. Never a shared batch, a fixed size, or a given range."""
    row_limits: tuple[tuple[int, int], ...] = ()
    """The guessed axes that stand for the batch, each with the most rows that a request may have there."""
    guessed_values: bool = False
    """Whether the range of `values` is the converter's guess."""
    is_optional: bool = False
    """Set only in what callers see of a model, where a request may leave the input out."""
    is_declared: bool = False
    """Set where a config alone gives the sizes and nothing is built, as for a Python model or an ensemble."""

    @property
    def type(self) -> DataType:
        return BY_NAME[self.datatype]

    @property
    def has_value_range(self) -> bool:
        return self.values is not None and not self.values_are_examples

    @property
    def shape(self) -> Shape:
        return tuple(dim.min if dim.min == dim.max else -1 for dim in self.dims)

    def is_rows(self, axis: int) -> bool:
        """Returns whether max_batch_size is what limits an open axis."""
        return axis in dict(self.row_limits) or (axis == 0 and axis not in self.guessed_dims)

    def shape_at(self, corner: Corner) -> Shape:
        return tuple(dim.at(corner) for dim in self.dims)

    def describe(self) -> str:
        return f"[{', '.join(map(str, self.dims))}]"


class OutputSpec(Struct, frozen=True):
    name: str
    datatype: str
    shape: Shape
    """-1 where the size varies."""

    @property
    def type(self) -> DataType:
        return BY_NAME[self.datatype]


class Floor(Struct, frozen=True):
    """A size that must be at least the sum of others. Each is an input's name and an axis."""

    size: tuple[str, int]
    parts: tuple[tuple[str, int], ...]
    offset: int = 0

    def check(self, shapes: Mapping[str, Shape]) -> None:
        name, axis = self.size
        if any(each not in shapes for each, _ in (self.size, *self.parts)):  # An optional input is left out.
            return
        least = sum(shapes[other][index] for other, index in self.parts) + self.offset
        if shapes[name][axis] < least:
            terms = [f"dimension {index} of {other!r}" for other, index in self.parts]
            raise InputError(
                f"dimension {axis} of input {name!r} is {shapes[name][axis]}, but the model reads {least} there "
                f"({' plus '.join(terms + [str(self.offset)] * bool(self.offset))}); send at least {least}"
            )


class Padding(Struct, frozen=True):
    """Says that zeros appended along one axis of some inputs leave a request's own answer as it is."""

    inputs: dict[str, int]
    """The axis that is padded, for each input that has it. All have one size and one range."""
    outputs: dict[str, tuple[int, ...]]
    """The axes that grow with the padding, for each output that has any."""
    mask: str | None = None
    """The input whose zeros mark padding. Each sequence must keep a position. None if the proof needs no mask."""
    needs_full_mask: bool = False
    """Whether the mask must have no 0, since that could leave some position with nothing to attend to."""
    max_mask_value: int = 1
    """The mask must hold only integers from 0 to this. It is over 1 where token ids serve as the mask."""
    max_magnitudes: dict[str, float] = {}
    """A limit on the values of each input whose scores could otherwise beat the mask's penalty."""


class Signature(Struct, frozen=True, dict=True):
    inputs: tuple[InputSpec, ...]
    outputs: tuple[OutputSpec, ...]
    max_batch_size: int = 1
    unbatched_reason: str | None = "its rows have not been checked for independence"
    """Why requests run one by one, or None where rows were shown to be independent."""
    work_follows_shapes: bool = False
    """Whether the inputs' shapes alone decide how much a run computes, whatever their values."""
    floors: tuple[Floor, ...] = ()
    """Set where the graph would index outside a shorter input, which TensorRT answers with zeros."""
    padding: Padding | None = None
    """Set where requests of different lengths may share a batch. Only a model that batches has it."""
    unpadded_reason: str | None = None
    """Why `padding` is not set, for a model that batches."""

    def without_padding(self, reason: str) -> "Signature":
        return structs.replace(self, padding=None, unpadded_reason=reason)

    @property
    def batching(self) -> bool:
        return self.unbatched_reason is None

    @property
    def has_guesses(self) -> bool:
        return any(spec.guessed_dims or spec.guessed_values for spec in self.inputs)

    @property
    def tensors(self) -> tuple[InputSpec | OutputSpec, ...]:
        return (*self.inputs, *self.outputs)

    @cached_property
    def input_by_name(self) -> dict[str, InputSpec]:
        return {spec.name: spec for spec in self.inputs}

    @cached_property
    def output_by_name(self) -> dict[str, OutputSpec]:
        return {spec.name: spec for spec in self.outputs}

    @cached_property
    def takes_strings(self) -> bool:
        return any(spec.type.kind == "bytes" for spec in self.inputs)

    @cached_property
    def _required(self) -> set[str]:
        return {spec.name for spec in self.inputs if not spec.is_optional}

    @cached_property
    def _value_checked(self) -> list[InputSpec]:
        return [spec for spec in self.inputs if spec.has_value_range or spec.table_size is not None]

    @cached_property
    def _row_axes(self) -> list[tuple[str, int]]:
        """The inputs' axes that may hold the rows, best first: the open ones, then a matrix's fixed first."""
        open_axes = [
            (spec.name, axis)
            for spec in self.inputs
            for axis, size in enumerate(spec.shape)
            if size == -1 and spec.is_rows(axis)
        ]
        return open_axes + [(spec.name, 0) for spec in self.inputs if len(spec.dims) > 1 and spec.is_rows(0)]

    def count_rows(self, inputs: Tensors) -> int:
        """Returns the rows of a request to a model that does not batch, for statistics alone. 1 if it has none."""
        for name, axis in self._row_axes:
            if name in inputs and axis < inputs[name].ndim:
                return int(inputs[name].shape[axis])
        return 1

    def check(self, inputs: Tensors) -> None:
        """Raises InputError unless the arrays are a request that the model was built for."""
        self.check_shapes({name: array.shape for name, array in inputs.items()})
        for spec in self.inputs:
            if (dtype := inputs[spec.name].dtype) != spec.type.dtype:
                raise InputError(
                    f"input {spec.name!r} is {dtype}, but the model expects {spec.type.dtype}; "
                    "convert it with astype"
                )
        self.check_values(inputs)

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        if not self._required <= shapes.keys() <= self.input_by_name.keys():
            raise InputError(self._name_mismatch(shapes))
        named: dict[str, tuple[int, str]] = {}
        for spec in self.inputs:
            if (shape := shapes.get(spec.name)) is None:
                continue
            if len(shape) != len(spec.dims):
                raise InputError(_outside(spec, shape, f"it needs {len(spec.dims)} dimensions"))
            for axis, (size, dim) in enumerate(zip(shape, spec.dims, strict=True)):
                if not dim.min <= size <= dim.max:
                    raise InputError(_outside(spec, shape, _advice(spec, axis, size, self.batching)))
                if dim.name is not None:
                    other_size, other = named.setdefault(dim.name, (size, spec.name))
                    if other_size != size:
                        raise InputError(
                            f"dimension {dim.name!r} is {other_size} in input {other!r} but {size} in "
                            f"input {spec.name!r}; make them equal"
                        )
        for floor in self.floors:
            floor.check(shapes)

    def check_values(self, inputs: Tensors) -> None:
        for spec in self._value_checked:
            if (array := inputs.get(spec.name)) is None:
                continue
            if spec.values is not None and spec.has_value_range:
                values = array.reshape(-1).tolist()
                if not all(r.min <= v <= r.max for v, r in zip(values, spec.values, strict=True)):
                    raise InputError(
                        f"shape input {spec.name!r} holds {values}, but the model was built for "
                        f"[{', '.join(map(str, spec.values))}]; widen that with the option `values`"
                    )
            if spec.table_size is not None and array.size:
                low, high = _ends(array)
                if low < -spec.table_size or high >= spec.table_size:
                    raise InputError(
                        f"input {spec.name!r} holds {high if high >= spec.table_size else low}, but it "
                        f"indexes a table of {spec.table_size} entries; send 0 to {spec.table_size - 1}"
                    )

    def _name_mismatch(self, given: Mapping[str, Shape]) -> str:
        faults = [f"unexpected input {name!r}" for name in given if name not in self.input_by_name][:5]
        missing = self._required - given.keys()
        faults += [f"missing input {name!r}" for name in self.input_by_name if name in missing]
        return f"{', '.join(faults)}; the model takes {list(self.input_by_name)}"


def _ends(array: Array) -> tuple[int, int]:
    """Returns the lowest and the highest value. For a short sentence, Python is quicker than NumPy."""
    if array.size > _FEW_VALUES:
        return int(array.min()), int(array.max())
    values = array.ravel().tolist()
    return int(min(values)), int(max(values))


def _outside(spec: InputSpec, shape: Shape, advice: str) -> str:
    # An open size is limited by the build, and the model itself may take more.
    breaks_model = len(shape) != len(spec.dims) or any(
        size != dim.min == dim.max and axis not in spec.guessed_dims
        for axis, (size, dim) in enumerate(zip(shape, spec.dims, strict=True))
    )
    limit = "takes" if breaks_model or spec.is_declared else "was built for"
    return (
        f"input {spec.name!r} has shape {list(shape[:16])}, but the model {limit} {spec.describe()}: {advice}"
    )


def _advice(spec: InputSpec, axis: int, size: int, may_split: bool) -> str:
    dim, is_guess = spec.dims[axis], axis in spec.guessed_dims
    if dim.min == dim.max and not is_guess and not (spec.is_declared and dim.name):
        return f"dimension {axis} must be {dim.min}"
    allowed = f"must be {dim.min}" if dim.min == dim.max else f"must be from {dim.min} to {dim.max}"
    if spec.is_declared:
        if dim.name is None:
            return f"dimension {axis} {allowed}"
        fix = ". Split the request, or raise max_batch_size in the model's config" if size > dim.max else ""
        return f"the batch size {allowed}{fix}"
    if size > dim.max and spec.is_rows(axis):
        fix = "Split the request, set max_request_rows, or build" if may_split else "Build"
        return f"the batch size {allowed}. {fix} with a larger max_batch_size"
    return f"dimension {axis} {allowed}. Build with the option `dim` or `shape` for another range"
