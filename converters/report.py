"""What a conversion tells its user: the `engine` and `verification` parts of a status."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from engines.plan import LeftOut, Manifest, Segment
from engines.signature import CORNERS, InputSpec, Signature
from engines.task_spec import Scoring, TaskKind, TaskSpec


class OutputError(Struct, frozen=True):
    relative_l2: float = 0.0
    max_abs: float = 0.0
    cosine: float = 1.0
    new_nans: int = 0
    fault: str | None = None
    """A difference that no tolerance excuses."""
    agreement: float | None = None
    """For labels, indexes, masks and detections: the share of them that equal the original's."""
    score_error: float = 0.0
    """The relative error in the original's scores that explains the rest as near ties."""

    @property
    def size(self) -> float:
        """The figure that is held to the tolerance."""
        return max(self.relative_l2, self.score_error)

    def within(self, tolerance: float) -> bool:
        return self.fault is None and self.size <= tolerance

    def describe_miss(self, tolerance: float) -> str:
        if self.fault:
            return self.fault
        if self.score_error > self.relative_l2:
            return (
                "it makes other choices where the scores are not near a tie, as if their relative error "
                f"were {self.score_error:.3g}, above {tolerance:g}"
            )
        return f"its relative error is {self.relative_l2:.3g}, above {tolerance:g}"

    def worse(self, other: "OutputError") -> "OutputError":
        return OutputError(
            max(self.relative_l2, other.relative_l2),
            max(self.max_abs, other.max_abs),
            min(self.cosine, other.cosine),
            max(self.new_nans, other.new_nans),
            self.fault or other.fault,
            min((share for share in (self.agreement, other.agreement) if share is not None), default=None),
            max(self.score_error, other.score_error),
        )


def worst_error(errors: Iterable[OutputError]) -> float:
    """Returns the largest figure that is held to the tolerance. A fault counts as infinite."""
    return max(math.inf if error.fault else error.size for error in errors)


class Verification(Struct, frozen=True, kw_only=True):
    passed: bool | None = None
    reason: str | None = None
    """Why verification failed, or why nothing could be compared."""
    engine_executed: bool = False
    emulated: bool = False
    """Whether a CPU stood in for a lower precision, with an FP32 graph that rounds at the same points."""
    samples: Literal["generated", "real"] = "generated"
    max_error: float | None = None
    tolerance: float | None = None
    outputs: dict[str, OutputError] = {}
    shapes: list[dict[str, list[int]]] = []
    """The inputs' shapes in each comparison."""
    quantized: bool = False
    """Whether the original itself quantizes its activations, which widens the default tolerance."""
    dequantized: bool = False
    """Whether the reference is the model in floats, and not the quantized original."""
    no_original: str | None = None
    """Why nothing can run the original. The errors are then from its rewrite: they can fail, but never pass."""
    ran_every_profile: bool = False
    padded: dict[str, OutputError] = {}
    """Each output's error between requests in a padded batch and the same requests alone."""

    def misses_a_profile(self, manifest: Manifest) -> bool:
        """Whether an earlier release, which ran only an engine's first optimization profile, made this check."""
        has_several = any(segment.added_profiles for segment in manifest.segments)
        return has_several and self.engine_executed and bool(self.outputs) and not self.ran_every_profile

    @property
    def padding_fault(self) -> str | None:
        """Why the plan must serve unpadded although its graph was proved safe to pad, or None."""
        if not self.padded or self.tolerance is None:
            return "its padding could not be verified"
        for name, error in self.padded.items():
            if not error.within(self.tolerance):
                miss = error.describe_miss(self.tolerance)
                return f"output {name!r} of the built model changed when a request was padded: {miss}"
        return None

    def worse(self, other: "Verification") -> "Verification":
        """Combines the findings for two forms of one plan, on the same inputs."""

        def merged(
            mine: Mapping[str, OutputError], theirs: Mapping[str, OutputError]
        ) -> dict[str, OutputError]:
            return {name: error.worse(theirs.get(name, error)) for name, error in mine.items()}

        return structs.replace(
            self, outputs=merged(self.outputs, other.outputs), padded=merged(self.padded, other.padded)
        )

    def judged(self, tolerance: float) -> "Verification":
        """Returns a copy with the verdict for this tolerance. A plan stores only its errors."""
        if not self.outputs:
            return structs.replace(self, tolerance=tolerance)
        reason, reference = None, "rewritten" if self.no_original or self.dequantized else "original"
        for name, error in self.outputs.items():
            if not error.within(tolerance):
                reason = (
                    f"output {name!r} differs from the {reference} model's: {error.describe_miss(tolerance)}"
                )
        max_error = max(error.size for error in self.outputs.values())
        passed: bool | None = not reason
        if passed and self.no_original:
            passed, reason = None, f"{self.no_original}. It matches the rewritten graph to {max_error:.2g}"
        return structs.replace(self, passed=passed, reason=reason, max_error=max_error, tolerance=tolerance)


def describe_verdict(verification: Mapping[str, Any]) -> str:
    if not verification["passed"]:
        return f"{'FAILED' if verification['passed'] is False else 'not verified'}: {verification['reason']}"
    what = f"the {'emulated ' if verification['emulated'] else ''}graph (no engine was run)"
    shares = [
        share for error in verification["outputs"].values() if (share := error.get("agreement")) is not None
    ]
    near_ties = ", apart from near ties" if min(shares, default=1) < 1 else ""
    reference = "dequantized model" if verification.get("dequantized") else "original"
    return (
        f"verified: {'the engine' if verification['engine_executed'] else what} matches the {reference} to "
        f"{verification['max_error']:.2g}, on {verification['samples']} inputs{near_ties}"
    )


class SegmentReport(Struct, frozen=True, omit_defaults=True):
    backend: str
    nodes: int
    left_out: list[LeftOut] = []


class TaskReport(Struct, frozen=True, kw_only=True):
    """What was read from the model's files. A field that does not apply to the task is None."""

    kind: TaskKind
    takes: Literal["text", "image"]
    max_tokens: int | None = None
    prompts: dict[str, str] | None = None
    default_prompt: str | None = None
    image_size: tuple[int, int] | None = None
    dimensions: int | None = None
    pooling: str | None = None
    normalize: bool | None = None
    labels: int | None = None
    scoring: Scoring | None = None


class EngineReport(Struct, frozen=True, kw_only=True):
    key: str
    builder: str
    target: str
    cache_hit: bool
    max_batch_size: int
    workspace_bytes: int
    precision: str
    batching: bool
    batching_reason: str | None
    padding: bool = False
    padding_reason: str | None = "an earlier release built it, and did not look for a length to pad"
    size_bytes: int
    activation_bytes: int | None = None
    """Activation memory at the largest shapes, as the builder gives it. None where no engine was built."""
    build_seconds: float
    segments: list[SegmentReport]
    tensorrt_share: float | None = None
    """The estimated share of the model's work that is built for TensorRT, from 0 to 1."""
    ranges: dict[str, dict[str, list[int]]]
    added_profiles: list[dict[str, dict[str, list[int]]]] = []
    """Each optimization profile after an engine's first, in the form of `ranges`."""
    notes: list[str]
    repairs: list[str] = []
    distance_from_original: float | None = None
    """For a model that was turned into floats: how far its answers moved, by relative L2."""
    lowered_nodes: int = 0
    kept_in_fp32: list[LeftOut] = []
    revision: int = 1
    """The PLAN_REVISION of the converter that made the plan."""
    task: TaskReport | None = None


def segment_report(segment: Segment) -> SegmentReport:
    return SegmentReport(segment.backend, segment.nodes, list(segment.left_out))


def tensorrt_share(segments: Sequence[Segment]) -> float | None:
    """Returns the share of the work that the engines hold, or None where a split model has no estimate."""
    engines = [segment for segment in segments if segment.backend == "tensorrt"]
    if len(engines) in (0, len(segments)):
        return float(bool(engines))
    if not (total := sum(segment.work or 0 for segment in segments)):
        return None
    share = sum(segment.work or 0 for segment in engines) / total
    return min(max(round(share, 4), 0.0001), 0.9999)  # Only a model in one runtime reads 0 or 1.


def _padding_reason(signature: Signature) -> str | None:
    if not signature.batching:
        return f"callers share no batch, since {signature.unbatched_reason}"
    if signature.padding is None:
        return signature.unpadded_reason or "padding has not been proved safe for it"
    return None


def _ranges(specs: Iterable[InputSpec]) -> dict[str, dict[str, list[int]]]:
    ranges: dict[str, dict[str, list[int]]] = {}
    for spec in specs:
        ranges[spec.name] = {corner: list(spec.shape_at(corner)) for corner in CORNERS}
        if spec.values is not None and spec.has_value_range:
            ranges[spec.name] |= {
                f"{corner}_values": [v.at(corner) for v in spec.values] for corner in CORNERS
            }
    return ranges


def _task_report(task: TaskSpec, signature: Signature) -> TaskReport:
    width, text, is_embedder = (
        signature.output_by_name[task.output].shape[-1],
        task.text,
        task.kind == "embed",
    )
    return TaskReport(
        kind=task.kind,
        takes=task.takes,
        max_tokens=text.max_tokens if text else None,
        prompts=text.prompts if text else None,
        default_prompt=text.default_prompt if text else None,
        image_size=task.image.crop if task.image else None,
        dimensions=width if is_embedder and width > 0 else None,
        pooling=task.pooling,
        normalize=task.is_normalized if is_embedder else None,
        labels=width if task.kind == "classify" and width > 0 else None,
        scoring=None if is_embedder else task.scoring,
    )


def engine_report(manifest: Manifest, *, cache_hit: bool) -> EngineReport:
    signature, segments = manifest.signature, manifest.segments
    return EngineReport(
        key=manifest.key,
        builder=manifest.builder,
        target=manifest.target,
        cache_hit=cache_hit,
        max_batch_size=signature.max_batch_size,
        workspace_bytes=manifest.workspace_bytes,
        precision=manifest.precision,
        batching=signature.batching,
        batching_reason=signature.unbatched_reason,
        padding=signature.padding is not None,
        padding_reason=_padding_reason(signature),
        size_bytes=manifest.size_bytes,
        activation_bytes=manifest.activation_bytes,
        build_seconds=manifest.build_seconds,
        segments=list(map(segment_report, manifest.segments)),
        tensorrt_share=tensorrt_share(manifest.segments),
        ranges=_ranges(signature.inputs),
        added_profiles=[_ranges(profile) for segment in segments for profile in segment.added_profiles],
        notes=[*manifest.notes, *dict.fromkeys(s.profiles_note for s in segments if s.profiles_note)],
        repairs=list(manifest.repairs),
        distance_from_original=manifest.distance_from_original,
        lowered_nodes=manifest.lowered_nodes,
        kept_in_fp32=list(manifest.kept_in_fp32),
        revision=manifest.revision,
        task=_task_report(manifest.task, signature) if manifest.task else None,
    )
