"""Decides whether callers may share a batch. The answer is no until it is shown to be yes."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from converters.comparison import compare
from converters.graphs import (
    READS_ONLY_SHAPE,
    SIZED_BY_DATA,
    all_nodes,
    attribute,
    constants,
    declared_shape,
    infer_types,
    opset,
    reads,
    small_value,
)
from converters.reference import Reference, Trial, is_finite
from engines.datatypes import BY_DTYPE, Array, Tensors
from engines.signature import InputSpec

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_DEFAULT_AXIS = {"ArgMax": 0, "ArgMin": 0, "Hardmax": -1, "LogSoftmax": -1, "Softmax": -1, "TopK": -1}
_ROWS_TRIED = 4
_NEIGHBOUR_SCALES = (1000.0, 0.001)


def random_reason(model: ModelProto) -> str | None:
    fixed = constants(model.graph)
    for node in all_nodes(model):
        drops = node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]
        if drops and (training := small_value(fixed.get(node.input[2]))) is not None:
            drops = bool(training.any())
        if node.op_type in _RANDOM or drops:
            return f"the model is random (node {node.name!r}, {node.op_type})"
    return None


def unbatched_reason(
    specs: Sequence[InputSpec], reference: Reference, model: ModelProto | None, tolerance: float = 1e-4
) -> str | None:
    """Why requests must run one by one, or None. `tolerance` allows for kernels that vary with the batch."""
    return (
        _shape_reason(specs)
        or (_graph_reason(model) if model is not None else None)
        or _trial_reason(specs, reference, tolerance)
    )


def _shape_reason(specs: Sequence[InputSpec]) -> str | None:
    if not specs:
        return "the model has no inputs"
    for spec in specs:
        if not spec.dims:
            return f"input {spec.name!r} is a scalar, which has no rows"
        rows, first = spec.dims[0], specs[0].dims[0]
        if rows.min == rows.max:
            return f"the first dimension of input {spec.name!r} is fixed at {rows.min}"
        if (rows.min, rows.max) != (first.min, first.max):
            return f"inputs {specs[0].name!r} and {spec.name!r} differ in their first dimension"
        if 2 * rows.min > rows.max:
            return f"two requests of {rows.min} rows do not fit in a batch of {rows.max}"
        names = {other.dims[0].name for other in specs if other.dims} - {None}
        if any(dim.name in names for dim in spec.dims[1:]):
            return f"the batch size is also another dimension of input {spec.name!r}"
    return None


def _graph_reason(model: ModelProto) -> str | None:
    """Catches rows that meet only for rare values, as behind `if x.max() > 1e6`, which trials can miss."""
    if reason := random_reason(model):
        return reason
    for node in all_nodes(model):
        if node.op_type in SIZED_BY_DATA:
            return f"node {node.name!r} ({node.op_type}) gives a result whose size depends on the data"
    named = ModelProto()
    named.CopyFrom(model)
    named.graph.ClearField("value_info")
    for value in named.graph.input:
        if value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[0].dim_param = "rows"
    types, fixed = infer_types(named), constants(model.graph)
    data = {value.name for value in model.graph.input}
    for node in model.graph.node:
        if node.op_type in READS_ONLY_SHAPE or data.isdisjoint(reads(node)):
            continue
        data.update(node.output)
        shape = declared_shape(types[node.input[0]]) if node.input and node.input[0] in types else None
        if shape and "rows" in shape and node.input[0] in data:
            operand = small_value(fixed.get(node.input[1])) if len(node.input) > 1 else None
            axes = _axes_mixed(node, operand, len(shape), opset(model))
            if any(-len(shape) <= axis < len(shape) and shape[axis] == "rows" for axis in axes):
                return f"node {node.name!r} ({node.op_type}) works across the rows of a batch"
    return None


def _axes_mixed(node: NodeProto, operand: Array | None, rank: int, version: int) -> list[int]:
    if node.op_type in _DEFAULT_AXIS:
        default = 1 if version < 13 and node.op_type.endswith("max") else _DEFAULT_AXIS[node.op_type]
        return [attribute(node, "axis", default)]
    if node.op_type == "DynamicQuantizeLinear":
        return list(range(rank))
    given: list[int] = [] if operand is None else operand.reshape(-1).tolist()
    if node.op_type.startswith("Reduce"):
        if operand is None and len(node.input) > 1 and node.input[1]:
            return []
        everything = [] if attribute(node, "noop_with_empty_axes") else list(range(rank))
        return given or attribute(node, "axes") or everything
    return given if node.op_type == "CumSum" else []


def _trial_reason(specs: Sequence[InputSpec], reference: Reference, tolerance: float) -> str | None:
    rows = specs[0].dims[0]
    unit = max(rows.min, 1)
    count = min(_ROWS_TRIED, rows.max // unit) * unit
    usual = reference.attempt(specs, "opt", count)
    if usual is None:
        return f"it could not be run on generated inputs ({reference.rejection})"
    trials, shown = [usual], False
    # The largest batch too: a row's place in it may matter only far from the front.
    if full := reference.attempt(specs, "min", rows.max):
        trials.append(full)
    for trial in trials:
        total = len(trial.inputs[specs[0].name])
        for name, output in trial.outputs.items():
            if output.shape[:1] != (total,):
                return f"output {name!r} does not have one row for each row of the input"
        for start in sorted({0, unit, total - unit}):
            kept = slice(start, start + unit)
            alone = reference.run(_rows(trial.inputs, kept))
            if name_changed := _changed(_rows(trial.outputs, kept), alone, tolerance):
                return f"output {name_changed!r} differs when a row runs alone"
        shown = shown or _tells_rows_apart(trial)
    # The same batch size runs the same kernels, so here even a faint influence shows.
    for seed, scale in enumerate(_NEIGHBOUR_SCALES, 1):
        kept = slice(0, unit) if seed % 2 else slice(count - unit, count)
        mixed = reference.generate(specs, "opt", count, seed)
        for spec in specs:
            if spec.type.kind == "float" and spec.type.bits >= 16:
                mixed[spec.name] *= spec.type.dtype.type(scale)
            mixed[spec.name][kept] = usual.inputs[spec.name][kept]
        if (outputs := reference.run(mixed)) is None:
            continue
        if name_changed := _changed(_rows(usual.outputs, kept), _rows(outputs, kept), tolerance / 100):
            return f"a row of output {name_changed!r} changes with the other rows in its batch"
        shown = shown or _tells_rows_apart(Trial(mixed, outputs))
    return None if shown else "generated inputs gave the same or non-finite outputs for every row"


def _rows(tensors: Tensors, kept: slice) -> Tensors:
    return {name: np.atleast_1d(array)[kept] for name, array in tensors.items()}


def _changed(expected: Tensors, actual: Tensors | None, tolerance: float) -> str | None:
    for name, array in expected.items():
        datatype = BY_DTYPE[array.dtype]
        allowed = tolerance * (100 if datatype.kind == "float" and datatype.bits <= 16 else 1)
        if actual is None or not compare(array, actual[name]).within(allowed):
            return name
    return None


def _tells_rows_apart(trial: Trial) -> bool:
    return any((array != array[:1]).any() and is_finite(array[:1]) for array in trial.outputs.values())
