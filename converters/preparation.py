"""From the user's model to the graph that is built: its signature, and the repairs that are shown to hold."""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field

from onnx import ModelProto

from converters.batching import random_reason
from converters.comparison import compare
from converters.errors import ConversionError, SamplesError
from converters.graphs import opset
from converters.isolation import report_progress
from converters.job import Job
from converters.precision.int8 import is_quantized
from converters.precision.lowering import Lowering
from converters.reference import Reference
from converters.repairs.batch import RowByRow, open_batch
from converters.repairs.byte_casts import move_byte_casts
from converters.repairs.folding import fold_biases, fold_constants
from converters.repairs.opset import TARGET_OPSET, upgrade_opset
from converters.signatures import derive_signature
from converters.split.segments import build_parts, parse_parts, write_segments
from converters.split.splitter import Splitter
from converters.subject import Subject
from converters.verify import find_trials
from engines.datatypes import BY_NAME, Tensors
from engines.plan import Segment
from engines.signature import Signature

logger = logging.getLogger("trtserve")

BATCH_REPAIR = "made a batch-1 export batchable"

_ONE_ROW = "it is served one row at a time, since its batch could not be opened"
_COSTS_NODES = "TensorRT would then refuse more of it"
_OPSET_REPAIR = f"upgraded the opset to {TARGET_OPSET}"
_CALIBRATION_BATCHES = 4096
_TOLERANCE = 1e-4
_REPAIRS: dict[str, Callable[[Subject, Collection[str], Tensors], ModelProto | None]] = {
    "folded INT32 biases to float": fold_biases,
    "moved UINT8 casts to the edge": move_byte_casts,
    "folded constants": fold_constants,
    _OPSET_REPAIR: lambda subject, refused, inputs: upgrade_opset(subject.model),
}


@dataclass
class Prepared:
    splitter: Splitter
    signature: Signature
    reference: Reference
    """The original, as the measure of what is built."""
    notes: list[str]
    repairs: list[str] = field(default_factory=list)
    one_row: "Prepared | None" = None
    """The model as it was before its batch was opened."""
    lowering: Lowering | None = None


def reference_for(original: Subject, repairs: Collection[str]) -> Reference:
    """The measure of a plan, on the user's samples if there are any."""
    reference = original.reference
    if BATCH_REPAIR in repairs and original.runner is not None:
        reference = Reference(RowByRow(original.runner)).follow(reference)
    reference.samples = original.samples
    return reference


def prepare(job: Job, original: Subject, opened: ExitStack) -> Prepared:
    original.reference.samples = original.samples if job.samples_shape_it else None
    signature, notes = derive_signature(original, job.recipe)
    require_generated_inputs(job, original, signature)
    prepared = Prepared(parse_parts(job, original, signature), signature, original.reference, notes)
    _repair_refusals(job, prepared, opened)
    if job.recipe.precision in ("bf16", "int8"):
        _reach_opset_13(job, prepared, opened)
    if _is_for_one_row(job, signature) and original.reference.can_run:
        try:
            prepared = _batchable(job, original, prepared, opened)
        except ConversionError as error:
            prepared.notes.append(f"{_ONE_ROW}: {error}")
    prepared.reference.samples = original.reference.samples = original.samples
    if original.samples is not None:
        original.samples.batches(prepared.signature, 1)  # Bad ones are refused before the build, not after.
    if job.recipe.precision != "fp32":
        _plan_lowering(job, prepared)
    return prepared


def require_generated_inputs(job: Job, original: Subject, signature: Signature) -> None:
    """Where the model takes none, its samples must decide the signature, and so belong in the key."""
    if original.samples is not None and not job.samples_shape_it and original.reference.can_run:
        accepts = original.reference.settle_style(signature.inputs)
        if not accepts:
            raise SamplesError("the model rejects generated inputs")


def tune(job: Job, prepared: Prepared) -> None:
    if prepared.lowering is not None:
        trials = find_trials(prepared.signature, prepared.reference, on_gpu=False)
        prepared.lowering.tune(
            trials, job.recipe.allowed_error, lambda done: report_progress("lowering", 0.15 + 0.1 * done)
        )


def _plan_lowering(job: Job, prepared: Prepared) -> None:
    precision, subject, samples = job.recipe.precision, prepared.splitter.subject, prepared.reference.samples
    if is_quantized(subject.model) if precision == "int8" else _is_already(subject, precision):
        prepared.notes.append(f"the model is already in {precision}, so it is built as it is")
        return
    if precision == "int8" and samples is None:
        raise ConversionError("precision=int8 is calibrated on real inputs; give `samples`, an .npz of them")
    trials = find_trials(prepared.signature, prepared.reference, on_gpu=False)
    if reason := random_reason(subject.model) or (None if trials else prepared.reference.rejection):
        raise ConversionError(
            f"{precision} cannot be checked against the original: {reason}. Use fp32, or give `samples`"
        )
    inputs = samples.batches(prepared.signature, _CALIBRATION_BATCHES) if samples else []
    if samples and (count := samples.count(prepared.signature)) > len(inputs):
        prepared.notes.append(f"ranges were measured on {len(inputs)} of the samples' {count} batches")
    if precision != "int8":
        inputs += [trial.inputs for trial in trials]
    if precision == "fp16" and samples is None:
        prepared.notes.append(
            "FP16's range was checked on generated inputs of about size 1; if yours are larger, give `samples`"
        )
    barred = [str(refusal.node) for refusal in prepared.splitter.refusals()] if job.target.flavour else []
    prepared.lowering = Lowering(subject, precision, inputs, barred)
    prepared.one_row = None


def _is_already(subject: Subject, precision: str) -> bool:
    codes = {tensor.data_type for tensor in subject.model.graph.initializer if len(tensor.dims) > 1}
    return BY_NAME[precision.upper()].onnx_code in codes and BY_NAME["FP32"].onnx_code not in codes


def _reach_opset_13(job: Job, prepared: Prepared, opened: ExitStack) -> None:
    """The first with BF16, and with a scale for each channel."""
    subject, trial = prepared.splitter.subject, prepared.reference.attempt(prepared.signature.inputs, "opt")
    if opset(subject.model) >= 13 or trial is None or is_quantized(subject.model):
        return
    if model := upgrade_opset(subject.model):
        candidate = opened.enter_context(Subject(model, subject.directory, like=subject))
        if _agree(trial.outputs, candidate.reference.run(trial.inputs)):
            prepared.splitter = parse_parts(job, candidate, prepared.signature)
            prepared.repairs.append(_OPSET_REPAIR)
            return
    raise ConversionError(
        f"{job.recipe.precision} needs opset 13, and the model cannot be upgraded; export it with that"
    )


def build_prepared(
    job: Job, prepared: Prepared, progress: Callable[[float], None]
) -> tuple[Prepared, list[Segment]]:
    """An open batch is given up if it costs TensorRT a node, which only the builder may reveal."""
    parsed = len(prepared.splitter.refused)
    built = build_parts(job, prepared.splitter, prepared.lowering, progress)
    if (one_row := prepared.one_row) is not None and len(prepared.splitter.refused) > parsed:
        narrow = build_parts(job, one_row.splitter, None, progress)
        if len(one_row.splitter.refused) < len(prepared.splitter.refused):
            one_row.notes.append(f"{_ONE_ROW}: {_COSTS_NODES}")
            prepared, built = one_row, narrow
    return prepared, write_segments(job, prepared.splitter, prepared.lowering, built)


def _repair_refusals(job: Job, prepared: Prepared, opened: ExitStack) -> None:
    """Keeps each repair that leaves the answers alone and lets TensorRT take more."""
    specs = prepared.signature.inputs
    if job.target.flavour is None or not prepared.splitter.refused:
        return
    if (trial := prepared.reference.attempt(specs, "opt")) is None:
        return
    for name, repair in _REPAIRS.items():
        subject, refused = prepared.splitter.subject, {str(r.node) for r in prepared.splitter.refusals()}
        if not refused or (model := repair(subject, refused, trial.inputs)) is None:
            continue
        with ExitStack() as attempt:
            candidate = attempt.enter_context(Subject(model, subject.directory, like=subject))
            if not _agree(trial.outputs, candidate.reference.run(trial.inputs)):
                logger.info("tried, and dropped since the answers changed: %s", name)
                continue
            splitter = parse_parts(job, candidate, prepared.signature)
            if len(splitter.refused) < len(refused):
                prepared.splitter = splitter
                prepared.repairs.append(name)
                opened.push(attempt.pop_all())


def _is_for_one_row(job: Job, signature: Signature) -> bool:
    given = job.recipe.ranges("shape").keys() | job.recipe.ranges("dim").keys()
    return (
        job.recipe.max_batch_size != 1
        and bool(signature.inputs)
        and signature.max_batch_size == 1
        and all(spec.dims and spec.dims[0].max == 1 and spec.values is None for spec in signature.inputs)
        and not any(spec.name in given or spec.dims[0].name in given for spec in signature.inputs)
    )


def _batchable(job: Job, original: Subject, as_it_is: Prepared, opened: ExitStack) -> Prepared:
    """Raises ConversionError with the reason if the opened model is not as good as the one-row model."""
    subject = as_it_is.splitter.subject
    trial = original.reference.attempt(as_it_is.signature.inputs, "opt")
    if trial is None or (model := open_batch(subject, trial.inputs)) is None:
        raise ConversionError("it rejects generated inputs")
    with ExitStack() as attempt:
        candidate = attempt.enter_context(Subject(model, subject.directory, like=subject))
        signature, notes = derive_signature(candidate, job.recipe)
        if signature.max_batch_size == 1:
            raise ConversionError(candidate.reference.rejection[:240])
        if not signature.batching:
            raise ConversionError(signature.unbatched_reason)
        if [spec.dims[1:] for spec in signature.inputs] != [
            spec.dims[1:] for spec in as_it_is.signature.inputs
        ]:
            raise ConversionError("its other dimensions would lose their range")
        assert original.runner is not None
        reference = Reference(RowByRow(original.runner)).follow(candidate.reference)
        for corner in ("min", "opt"):
            expected = reference.attempt(signature.inputs, corner, min(3, signature.max_batch_size))
            if expected is None or not _agree(expected.outputs, candidate.reference.run(expected.inputs)):
                raise ConversionError("a batch does not give what its rows give alone")
        splitter = parse_parts(job, candidate, signature)
        if job.target.flavour is not None and len(splitter.refused) > len(as_it_is.splitter.refused):
            raise ConversionError(_COSTS_NODES)
        opened.push(attempt.pop_all())
    return Prepared(splitter, signature, reference, notes, [*as_it_is.repairs, BATCH_REPAIR], as_it_is)


def _agree(expected: Tensors, actual: Tensors | None) -> bool:
    return actual is not None and all(
        compare(expected[name], actual[name]).within(_TOLERANCE) for name in expected
    )
