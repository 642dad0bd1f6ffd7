"""The steps of a build, in order. These functions are the entry points of a build process."""

import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs
from onnx import ModelProto

from converters.batching import engine_unbatched_reason, random_reason
from converters.builder import Builder
from converters.errors import ConversionError
from converters.isolation import report_progress
from converters.job import Job
from converters.reference import Reference
from converters.report import Verification
from converters.signatures import derive_signature
from converters.staging import files_used, save_graph, stage
from converters.subject import Subject
from converters.verify import verify
from engines.cuda.adapters import shared_device
from engines.errors import PlanError
from engines.plan import Manifest, Plan, Segment, seal
from engines.runner import RunnerOptions
from engines.signature import Signature
from engines.tensorrt_engine import Engine
from engines.tensorrt_runner import TensorRTRunner

logger = logging.getLogger("trtserve")

_LOG_LEVELS = {
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "info": logging.INFO,
    "verbose": logging.DEBUG,
}
_NO_ORIGINAL = "a prebuilt engine has no original model to compare with"


def build(job: Job, directory: Path) -> Verification:
    """Fills the directory with a sealed plan."""
    logging.getLogger("trtserve.tensorrt").setLevel(_LOG_LEVELS[job.recipe.verbosity])
    if job.source.is_engine:
        return _adopt_engine(job, directory)
    started = time.monotonic()
    report_progress("reading", 0.02)
    with _original(job, directory) as original:
        model, reference = original.model, original.reference
        report_progress("probing shapes", 0.1)
        signature, notes = derive_signature(original, job.recipe)
        _log_signature(signature, notes)
        report_progress("building", 0.25)
        segments = _build_segments(job, model, signature, directory)
        weights = files_used(model)
        manifest = _manifest(job, directory, signature, segments, notes, time.monotonic() - started, weights)
        report_progress("verifying", 0.85)
        verification = _verify(job, directory, manifest, model, reference)
    keep = {name for s in segments for name in (s.engine_file, s.graph_file)}
    if any(segment.graph_file for segment in segments):
        keep |= weights
    for path in directory.iterdir():
        if path.is_file() and path.name not in keep:
            path.unlink()
    seal(directory, manifest)
    return verification


def check(job: Job, plan: Plan, scratch: Path) -> Verification:
    """Verifies a cached plan on this host."""
    report_progress("verifying", 0.85)
    if job.source.is_engine:
        return Verification(reason=_NO_ORIGINAL)
    with _original(job, scratch) as original:
        return _verify(job, plan.directory, plan.manifest, original.model, original.reference)


def _original(job: Job, directory: Path) -> Subject:
    original = Subject(stage(job.source, directory), directory)
    if not original.reference.can_run:
        if job.target.flavour is None:
            raise ConversionError(original.reference.rejection)
        logger.warning("%s", original.reference.rejection)
    return original


def _verify(
    job: Job, directory: Path, manifest: Manifest, model: ModelProto, reference: Reference
) -> Verification:
    gpu = job.target.gpu
    plan = Plan(directory, manifest, job.target.runs_on if gpu else "onnxruntime")
    return verify(plan, gpu.index if gpu else 0, reference, random_reason(model))


def _build_segments(job: Job, model: ModelProto, signature: Signature, directory: Path) -> list[Segment]:
    # TensorRT renames an input that is also an output. The runner hands such a tensor back by itself.
    computed = tuple(spec for spec in signature.outputs if spec.name not in signature.input_by_name)
    if not computed:
        return []
    prepared = ModelProto()
    prepared.CopyFrom(model)
    prepared.graph.ClearField("output")
    declared = {value.name: value for value in model.graph.output}
    prepared.graph.output.extend(declared[spec.name] for spec in computed)
    edge, nodes = Signature(signature.inputs, computed), len(model.graph.node)
    graph = save_graph(prepared, directory / "0.onnx")
    if job.target.flavour is None:
        return [Segment("onnxruntime", nodes, edge, graph.name)]
    builder = Builder(job.target, job.recipe, job.timing_cache)
    engine = builder.build(prepared, graph, edge, lambda done: report_progress("building", 0.25 + 0.6 * done))
    (directory / "0.engine").write_bytes(engine)
    return [Segment("tensorrt", nodes, edge, graph.name if job.target.is_portable else None, "0.engine")]


def _adopt_engine(job: Job, directory: Path) -> Verification:
    flavour, gpu = job.target.flavour, job.target.gpu
    if flavour is None or gpu is None:
        raise ConversionError(
            f"{job.source.name!r} is a TensorRT engine, which needs a GPU; here, give the ONNX model"
        )
    path = shutil.copyfile(job.source.graph, directory / "0.engine")
    try:
        with shared_device(gpu.index):
            engine = Engine(flavour, path)
            try:
                edge = engine.signature()
            finally:
                engine.close()
    except PlanError as error:
        raise ConversionError(
            f"{error}. An engine runs only on the GPU and TensorRT release that built it; give the ONNX model"
        ) from None
    with TensorRTRunner(flavour, path, edge, RunnerOptions(gpu.index)) as runner:
        reference = Reference(runner)
        reference.settle_style(edge.inputs)
        reason = engine_unbatched_reason(reference, edge.inputs)
    rows = next((spec.dims[0].max for spec in edge.inputs if spec.dims), 1)
    signature = structs.replace(edge, max_batch_size=rows, unbatched_reason=reason)
    segments = [Segment("tensorrt", 0, edge, None, path.name)]
    seal(directory, _manifest(job, directory, signature, segments, [], 0.0, set()))
    return Verification(reason=_NO_ORIGINAL, engine_executed=True)


def _manifest(
    job: Job,
    directory: Path,
    signature: Signature,
    segments: Sequence[Segment],
    notes: Sequence[str],
    build_seconds: float,
    weights: set[str],
) -> Manifest:
    files = {segment.engine_file or segment.graph_file or "" for segment in segments}
    if not all(segment.engine_file for segment in segments):
        files |= weights
    return Manifest(
        key=job.key,
        key_parts=job.key_parts,
        model=job.source.name,
        builder=job.target.builder,
        target=job.target.hardware,
        signature=signature,
        segments=tuple(segments),
        workspace_bytes=job.recipe.workspace,
        size_bytes=sum((directory / name).stat().st_size for name in files),
        build_seconds=round(build_seconds, 2),
        notes=tuple(notes),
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
