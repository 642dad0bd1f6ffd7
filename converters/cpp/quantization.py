"""Moves a network's matrix products to INT8, calibrated by min and max and judged as for an engine."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from converters.cpp.layers import Convolution, Filters, FullyConnected, Network
from converters.cpp.tracing import Inputs
from converters.cpp.translation import check_operators
from converters.errors import ConversionError, SamplesError, VerificationError
from converters.graph.walk import opset
from converters.precision.lowering import Lowering
from converters.precision.qdq import Qdq, calibrated_tensors
from converters.precision.scales import INT8, activation_scale, quantize
from converters.precision.weights import Weights
from converters.probe.reference import Trial
from converters.probe.runnable import RunnableGraph
from converters.probe.samples import Samples, read_samples
from converters.repairs.opset import upgrade_opset
from converters.report import Verification
from converters.verify import measure
from engines.datatypes import Tensors
from engines.plan import LeftOut
from engines.signature import InputSpec, Range, Signature

_PER_CHANNEL_OPSET = 13
_BATCH_ROWS = 8
_JUDGED_BATCHES = 8
_MAX_SUM_LENGTH = (2**31 - 1) // (128 * 127)
"""The most products whose sum is sure to fit in 32 bits."""


@dataclass(frozen=True)
class Quantized:
    layers: int
    kept: list[LeftOut]
    verification: Verification


def quantizable(model: ModelProto) -> ModelProto:
    """Upgrades the model to an opset with a scale for each channel, which measuring the INT8 error needs."""
    if opset(model) >= _PER_CHANNEL_OPSET:
        return model
    if (upgraded := upgrade_opset(model, _PER_CHANNEL_OPSET)) is None:
        raise ConversionError(
            f"int8 needs opset {_PER_CHANNEL_OPSET}, to which the model cannot be raised; export it again with that"
        )
    check_operators(upgraded)
    return upgraded


def quantize_network(
    network: Network, runnable: RunnableGraph, inputs: Inputs, samples: Path, tolerance: float
) -> Quantized:
    """Moves the network's products to INT8, and verifies the result.

    The error is that of the same rounding in ONNX Runtime, so no compiler is needed.
    """
    batches, trials = _read_samples(runnable, inputs, samples)
    products = {
        layer.name: layer.spec
        for layer in network.layers
        if isinstance(layer.spec, Convolution | FullyConnected)
    }
    model, weights = runnable.model, Weights(runnable.model, runnable.directory)
    peaks = runnable.peaks(calibrated_tensors(model, residuals={}), batches)
    lowering = Lowering(runnable, "int8", Qdq(INT8, model, weights, peaks, residuals={}), weights, barred=())
    lowering.keep(lowering.lowered.keys() - products.keys(), "it is computed during the export")
    for name, spec in products.items():
        if isinstance(spec, Convolution) and spec.groups == spec.channels > 1:
            lowering.keep([name], "a depthwise convolution runs without a matrix product")
        elif spec.filters.weights[0].size > _MAX_SUM_LENGTH:
            lowering.keep([name], "its sums could overflow 32 bits")
        elif not np.isfinite(spec.filters.weights).all():
            lowering.keep([name], "its weights are not all finite")
    lowering.tune(trials, tolerance, lambda _: None)
    kept = [entry for entry in lowering.kept() if entry.node in products]
    nodes = {node.name: node for node in runnable.model.graph.node}
    kept += [
        LeftOut(name, nodes[name].op_type, "its weights are not a matrix")
        for name in sorted(products.keys() - lowering.lowered.keys() - {entry.node for entry in kept})
    ]
    if not lowering.lowered:
        reasons = "; ".join(f"{entry.node!r}: {entry.reason}" for entry in kept[:5])
        raise ConversionError(
            f"nothing in the model can be lowered to int8 ({reasons or 'it has no matrix product'}). "
            "Use --precision fp32, or raise --tolerance if that is what held it back"
        )
    verification = _verify(runnable, lowering, trials, tolerance)
    operands = {name: nodes[name].input[0] for name in lowering.lowered}
    for name, operand in operands.items():
        _lower(products[name], float(activation_scale(peaks[operand])))
    return Quantized(len(operands), kept, verification)


def _read_samples(runnable: RunnableGraph, inputs: Inputs, path: Path) -> tuple[list[Tensors], list[Trial]]:
    """Returns all the samples, to calibrate on, and a spread of them with the original's answers."""
    rows = Range.fixed(inputs.fixed_rows) if inputs.fixed_rows else Range(1, _BATCH_ROWS, _BATCH_ROWS)
    specs = [
        InputSpec(name, "FP32", (rows, *map(Range.fixed, row))) for name, row in inputs.row_shapes.items()
    ]
    signature, samples = (
        Signature(tuple(specs), (), rows.max, None),
        Samples(read_samples(path), runnable.model),
    )
    trials = []
    for batch in samples.batches(signature, _JUDGED_BATCHES * _BATCH_ROWS // min(rows.max, _BATCH_ROWS)):
        if (outputs := runnable.reference.run(batch)) is None:
            raise SamplesError(f"the original model rejects the samples: {runnable.reference.rejection}")
        trials.append(Trial(batch, outputs))
    return samples.batches(signature, samples.count(signature)), trials


def _verify(
    runnable: RunnableGraph, lowering: Lowering, trials: list[Trial], tolerance: float
) -> Verification:
    with RunnableGraph(lowering.apply(runnable.model, emulate=True), runnable.directory) as lowered:
        if lowered.runner is None:
            raise ConversionError(f"the model cannot be checked in int8: {lowered.reference.rejection}")
        errors = measure(lowered.runner, trials).errors
    verification = Verification(emulated=True, samples="real", outputs=errors).judged(tolerance)
    if not verification.passed:
        raise VerificationError(
            f"{verification.reason}. Use --precision fp32, or raise --tolerance", verification
        )
    return verification


def _lower(spec: Convolution | FullyConnected, input_step: float) -> None:
    """Quantizes a layer's weights.

    A scale that was folded in only changes its channel's step, so these are the integers that were judged.
    """
    weights, steps, _ = quantize(spec.filters.weights, 0, float(np.finfo(np.float32).tiny))
    if isinstance(spec, Convolution):
        weights = weights.reshape(*weights.shape[:2], -1)
        weights = np.pad(weights, [(0, 0), (0, -weights.shape[1] % 4), (0, 0)])
        weights = weights.reshape(spec.outputs, -1, 4, weights.shape[2]).swapaxes(2, 3)
    spec.filters = Filters(weights, spec.filters.bias, steps, input_step)
