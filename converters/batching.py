"""Decides whether callers may share a batch. The answer is no until it is shown to be yes."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto

from converters.comparison import compare
from converters.graphs import constants, is_random, small_value
from converters.reference import Reference, Trial, is_finite
from converters.row_tracing import mixing_reason
from converters.subject import Subject
from engines.datatypes import BY_DTYPE, Tensors
from engines.signature import InputSpec

_ROWS_TRIED = 4
_NEIGHBOUR_SCALES = (1000.0, 0.001, np.nan)
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-4, 2e-3
"""What kernels that vary with the batch size may change."""
_HALF_TOLERANCE = 1e-2


def random_reason(model: ModelProto) -> str | None:
    fixed = constants(model.graph)
    for node in filter(is_random, model.graph.node):
        training = small_value(fixed.get(node.input[2])) if node.op_type == "Dropout" else None
        if training is None or training.any():
            return f"the model is random (node {node.name!r}, {node.op_type})"
    return None


def unbatched_reason(subject: Subject, specs: Sequence[InputSpec]) -> str | None:
    """Why requests must run one by one, or None."""
    if not subject.reference.can_run:
        return _shape_reason(specs) or "ONNX Runtime cannot run it, to show that its rows are independent"
    return (
        _shape_reason(specs)
        or random_reason(subject.model)
        or mixing_reason(subject, specs)
        or _trial_reason(specs, subject.reference, _CPU_TOLERANCE)
    )


def engine_unbatched_reason(reference: Reference, specs: Sequence[InputSpec]) -> str | None:
    """The same for a prebuilt engine, which has no graph to read."""
    return _shape_reason(specs) or _trial_reason(specs, reference, _GPU_TOLERANCE)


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
        shown = shown or (not np.isnan(scale) and _tells_rows_apart(Trial(mixed, outputs)))
    return None if shown else "generated inputs gave the same or non-finite outputs for every row"


def _rows(tensors: Tensors, kept: slice) -> Tensors:
    return {name: np.atleast_1d(array)[kept] for name, array in tensors.items()}


def _changed(expected: Tensors, actual: Tensors | None, tolerance: float) -> str | None:
    for name, array in expected.items():
        datatype = BY_DTYPE[array.dtype]
        allowed = (
            min(100 * tolerance, _HALF_TOLERANCE)
            if datatype.kind == "float" and datatype.bits <= 16
            else tolerance
        )
        if actual is None or not compare(array, actual[name]).within(allowed):
            return name
    return None


def _tells_rows_apart(trial: Trial) -> bool:
    return any((array != array[:1]).any() and is_finite(array[:1]) for array in trial.outputs.values())
