"""The steps of a build, in order. These functions are the entry points of a build process."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec import structs
from onnx import ModelProto

from converters.build.distance import with_distance
from converters.build.fitting import build_to_fit
from converters.build.hint import fp16_hint
from converters.build.lower import tighten, tune
from converters.build.prebuilt import adopt_engine
from converters.build.preparation import (
    build_prepared,
    reference_for,
    require_generated_inputs,
)
from converters.build.prepared import Prepared
from converters.build.quantize import judged_samples, quantization_notes
from converters.build.repair import BATCH_REPAIR
from converters.build.rewrite import rewrite
from converters.build.staging import stage_model
from converters.child import gpu_turn, report_progress
from converters.errors import ConversionError, TooLargeError
from converters.files.read import weight_locations
from converters.files.stage import external_bytes, read_saved_graph, save_graph
from converters.graph.quantizers import quantizes_activations
from converters.graph.walk import copy_of, opset
from converters.job import PLAN_REVISION, Job
from converters.left_out import describe_causes
from converters.probe.reference import Reference
from converters.probe.rows import random_reason
from converters.probe.runnable import RunnableGraph
from converters.probe.samples import Samples
from converters.repairs.division import guard_division
from converters.repairs.opset import upgrade_opset
from converters.repairs.rewritten import Rewritten
from converters.report import Verification
from converters.split.unrunnable import unrunnable_error
from converters.verify import Judge, verify
from engines.cuda.budget import usable_bytes
from engines.footprint import activations_outgrow
from engines.plan import Manifest, Original, Plan, Segment, seal
from engines.signature import Signature
from engines.task_spec import TOKENIZER_FILE
from engines.tensorrt.library import LOG_LEVELS

logger = logging.getLogger("trtserve")

_OLDEST_RUNNABLE_OPSET = 7
_MAX_REBUILDS = 3
"""How often an engine that misses its tolerance is built again, with more nodes in FP32."""
_NO_ORIGINAL = "a prebuilt engine has no original model to compare with"


def build(job: Job, directory: Path) -> Verification:
    """Fills the directory with a sealed plan."""
    logging.getLogger("trtserve.tensorrt").setLevel(LOG_LEVELS[job.recipe.verbosity.upper()])
    if job.source.is_engine:
        if job.recipe.precision != "fp32" or job.source.samples:
            raise ConversionError("a prebuilt engine takes no `precision` or `samples`; give the ONNX model")
        with gpu_turn():
            signature, segment = adopt_engine(job, directory)
        seal(directory, _manifest(job, directory, signature, [segment]))
        return Verification(reason=_NO_ORIGINAL, engine_executed=True)
    started = time.monotonic()
    report_progress("reading", 0.02)
    with ExitStack() as opened:
        original, rewritten = open_original(job, directory)
        opened.enter_context(original)
        report_progress("probing shapes", 0.1)
        prepared, segments = build_to_fit(
            job, original, opened, _report_building, partial(_choose_layers, job)
        )
        rewritten = with_distance(rewritten, original, prepared)
        for rebuilds_left in reversed(range(_MAX_REBUILDS + 1)):
            manifest = _describe(job, directory, prepared, segments, rewritten, time.monotonic() - started)
            report_progress("verifying", 0.85)
            verification = _verify(job, directory, manifest, original, prepared.reference, rewritten)
            if not (rebuilds_left and tighten(job, prepared, verification)):
                break
            prepared, segments = build_prepared(job, prepared, _report_building)
        notes = (*manifest.notes, *fp16_hint(job, prepared, verification))
        manifest = structs.replace(manifest, notes=notes, original=_store_original(job, original, manifest))
    keep = _files_of(directory, manifest)
    for path in directory.iterdir():
        if path.is_file() and path.name not in keep:
            path.unlink()
    seal(directory, manifest)
    for name in keep:  # The seal lists only what it finds, so it would hide a file that was deleted.
        (directory / name).stat()
    return verification


def check(job: Job, plan: Plan, scratch: Path) -> Verification:
    """Verifies a cached plan on this host."""
    report_progress("verifying", 0.85)
    if job.source.is_engine:
        return Verification(reason=_NO_ORIGINAL)
    original, rewritten = open_original(job, scratch)
    with original:
        if BATCH_REPAIR not in plan.manifest.repairs:
            require_generated_inputs(job, original, plan.signature)
        reference = reference_for(original, plan.manifest.repairs)
        return _verify(job, plan.directory, plan.manifest, original, reference, rewritten)


def open_original(job: Job, directory: Path) -> tuple[RunnableGraph, Rewritten]:
    """Opens the graph that is the build's reference, and says how it was rewritten from the user's."""
    job.target.load_plugins()
    staged = stage_model(job.source, job.recipe, directory)
    rewritten = Rewritten(staged.model, labels=staged.labels, task=staged.task)
    rewritten = rewritten.then(rewrite(staged.model, job, directory))
    original, notes = _open_runnable(job, rewritten.model, directory)
    if staged.samples is not None:
        original.samples = Samples(staged.samples, original.model)
    return original, rewritten.then(Rewritten(original.model, notes=tuple(notes)))


def draft_plan(job: Job, directory: Path, signature: Signature, segments: Sequence[Segment]) -> Plan:
    """Returns an unsealed plan that rounds as its engine does, on a GPU or by emulation."""
    plan = _on_this_host(job, directory, _manifest(job, directory, signature, segments))
    return plan.emulation() or plan


def _choose_layers(job: Job, prepared: Prepared) -> None:
    tune(job, prepared)
    if prepared.lowering:
        prepared.lowering.require_some()
    _report_building(0)


def _report_building(done: float) -> None:
    report_progress("building", 0.25 + 0.6 * done)


def _describe(
    job: Job,
    directory: Path,
    prepared: Prepared,
    segments: Sequence[Segment],
    rewritten: Rewritten,
    seconds: float,
) -> Manifest:
    """Returns the manifest of what was just built, and logs its main facts."""
    notes, repairs = [*rewritten.notes, *prepared.notes], [*rewritten.repairs, *prepared.repairs]
    if job.target.flavour and job.recipe.tf32 and (products := prepared.splitter.exact_products):
        notes.append(
            f"TF32 is off, since node {min(products)!r} computes an index, a size, an integer or a key"
        )
    is_all_fp32 = prepared.lowering is not None and prepared.lowering.all_must_be_exact
    if is_all_fp32:
        notes.append(
            f"it is built in fp32, not {job.recipe.precision}: every layer feeds an index, a size, an integer or a key"
        )
    elif prepared.lowering is not None:
        notes += quantization_notes(job, prepared.lowering)
    _log_signature(prepared.signature, [*notes, *(f"repair: {name}" for name in repairs)])
    manifest = structs.replace(
        _manifest(job, directory, prepared.signature, segments),
        build_seconds=round(seconds, 2),
        notes=tuple(notes),
        repairs=tuple(repairs),
        labels=rewritten.labels,
        defaults=rewritten.defaults,
        task=rewritten.task,
        distance_from_original=rewritten.distance,
        precision="fp32" if is_all_fp32 else job.recipe.precision,
    )
    if lowering := prepared.lowering:
        lowering.require_some()
        manifest = structs.replace(
            manifest, lowered_nodes=len(lowering.lowered), kept_in_fp32=lowering.kept()
        )
        logger.info("%d nodes are in %s", len(lowering.lowered), lowering.precision)
        for cause in describe_causes(manifest.kept_in_fp32):
            logger.info("%s: %s", "is not lowered" if lowering.base else "stays in FP32", cause)
    return manifest


def _on_this_host(job: Job, directory: Path, manifest: Manifest) -> Plan:
    return Plan(directory, manifest, job.target.runs_on if job.target.gpu else "onnxruntime")


def _open_runnable(job: Job, staged: ModelProto, directory: Path) -> tuple[RunnableGraph, list[str]]:
    original = RunnableGraph(staged, directory)
    if original.reference.can_run:
        return original, []
    version = opset(original.model)
    model = upgrade_opset(original.model) if version < _OLDEST_RUNNABLE_OPSET else None
    if model is not None and (upgraded := RunnableGraph(model, directory)).reference.can_run:
        return upgraded, [f"ONNX Runtime cannot run opset {version}, so the model's upgrade is its reference"]
    if job.target.flavour is None:
        raise unrunnable_error(original.model, original.reference.rejection)
    logger.warning("%s", original.reference.rejection)
    return original, []


def _verify(
    job: Job,
    directory: Path,
    manifest: Manifest,
    original: RunnableGraph,
    reference: Reference,
    rewritten: Rewritten,
) -> Verification:
    gpu = job.target.gpu
    plan = _on_this_host(job, directory, manifest)
    if gpu and job.room_bytes is None and activations_outgrow(plan, usable_bytes(gpu)):
        raise TooLargeError(f"the engine's activations do not fit on the {gpu.kind}")
    quantized = quantizes_activations(original.model)
    with ExitStack() as opened:
        if rewritten.equal_to is not None:
            exact = opened.enter_context(RunnableGraph(rewritten.equal_to, original.directory, like=original))
            exact.samples = original.samples
            original, reference = exact, reference_for(exact, manifest.repairs)
        judge = Judge(
            original,
            job.recipe.allowed_error_for(quantized=quantized),
            row_by_row=BATCH_REPAIR in manifest.repairs,
        )
        opened.enter_context(judge)
        if manifest.lowered_nodes:
            reference.samples = judged_samples(original.samples, manifest.precision, manifest.signature)
        found = verify(plan, gpu.index if gpu else 0, reference, random_reason(original.model), judge)
        if emulation := plan.emulation():
            found = found.worse(verify(emulation, 0, reference, random_reason(original.model), judge))
    return structs.replace(
        found,
        quantized=quantized,
        no_original=rewritten.no_original,
        dequantized=rewritten.quantized is not None,
    )


def _store_original(job: Job, original: RunnableGraph, manifest: Manifest) -> Original | None:
    """Saves the reference graph, if a request may outgrow a guess. It shares the segments' file of weights.

    The ranges of the tensors between segments are guesses too.
    """
    varies = any(-1 in spec.shape or spec.values for spec in manifest.signature.inputs)
    stands_in = job.recipe.fallback and varies and any(s.backend == "tensorrt" for s in manifest.segments[1:])
    if not ((manifest.signature.has_guesses or stands_in) and original.reference.can_run):
        return None
    graph = guard_division(copy_of(original.model), original.types)
    path = save_graph(graph, original.directory / "original.onnx")
    return Original(path.name, takes_one_row=BATCH_REPAIR in manifest.repairs, stands_in=stands_in)


def _files_of(directory: Path, manifest: Manifest) -> set[str]:
    graphs = {name for s in manifest.segments for name in (s.graph_file, s.emulation_file) if name}
    if manifest.original:
        graphs.add(manifest.original.graph_file)
    weights = {name for graph in graphs for name in weight_locations(read_saved_graph(directory / graph))}
    engines = {segment.engine_file for segment in manifest.segments if segment.engine_file}
    return graphs | weights | engines | ({TOKENIZER_FILE} if manifest.task and manifest.task.text else set())


def _manifest(job: Job, directory: Path, signature: Signature, segments: Sequence[Segment]) -> Manifest:
    def size_bytes(segment: Segment) -> int:
        path = directory / (segment.engine_file or segment.graph_file or "")
        return path.stat().st_size + (0 if segment.engine_file else external_bytes(read_saved_graph(path)))

    return Manifest(
        key=job.key,
        key_parts=job.key_parts,
        model=job.source.name,
        builder=job.target.builder,
        target=job.target.hardware,
        signature=signature,
        segments=tuple(segments),
        workspace_bytes=job.recipe.workspace,
        precision=job.recipe.precision,
        size_bytes=sum(map(size_bytes, segments)),
        build_seconds=0.0,
        revision=PLAN_REVISION,
    )


def _log_signature(signature: Signature, notes: Sequence[str]) -> None:
    for spec in signature.inputs:
        logger.info("input %r: %s %s", spec.name, spec.datatype, spec.describe())
    for note in notes:
        logger.info("%s", note)
    if signature.batching:
        logger.info("rows are independent, so callers share batches")
    else:
        logger.info("requests run one by one: %s", signature.unbatched_reason)
    if signature.padding:
        logger.info("padding changes no answer, so requests of different lengths share batches")
    elif signature.batching:
        logger.info("requests are not padded: %s", signature.unpadded_reason)
