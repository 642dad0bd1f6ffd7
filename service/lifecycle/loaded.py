"""A version that is in memory: an engine, a Python model or an ensemble."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import structs

from converters.converter import Conversion
from converters.errors import ConversionError
from converters.job import short_digest
from converters.report import EngineReport, Verification
from engines.cuda.budget import Account, GpuBytes
from engines.plan import Plan
from engines.signature import Signature
from service.inference.leases import ServedVersion
from service.lifecycle.heap import trim_heap_soon
from service.store.interface import Interface
from service.store.labels import Labels
from service.store.records import ModelConfig, VersionRecord
from service.triton.fitting import completed
from service.triton.instances import Placement
from service.triton.signature import Wire


@dataclass(frozen=True, eq=False)
class LoadedVersion:
    served: ServedVersion
    record: VersionRecord
    """What the version was loaded from. The stored record may have been replaced since."""
    config: ModelConfig | None
    """The record's config, as a Python model may have completed it."""
    wire: Wire
    resources: ExitStack
    conversion: Conversion | None = None
    """Only an engine has one."""
    accounts: Mapping[int, Account] = field(default_factory=dict)
    """Its memory on each GPU, by index. Empty for a model on the CPU."""
    placement: Placement = field(default_factory=Placement)
    """Where an engine's instances run."""
    metadata: str = ""
    """Its ONNX file's own metadata, as the config's `metadata` parameter has it."""

    @property
    def signature(self) -> Signature:
        """The tensors as callers see them, with the engine's own ranges."""
        return self.wire.signature

    @property
    def engine(self) -> EngineReport | None:
        """The plan's report, as this version serves the plan."""
        if self.conversion is None:
            return None
        report = self.conversion.engine
        if report.padding and (reason := why_unpadded(self.record, self.conversion)):
            return structs.replace(report, padding=False, padding_reason=reason)
        return report

    @cached_property
    def interface(self) -> Interface:
        """What callers can notice of this version, for comparing it with another."""
        accepted, engine = self.served.model.signature, self.engine
        batch_rows, unbatched = accepted.max_batch_size, accepted.unbatched_reason
        if engine is not None:
            unbatched = None if engine.batching else engine.batching_reason
        is_in_pieces = engine is not None and engine.batching
        piecewise_rows = self.record.options.get("max_request_rows") if is_in_pieces else None
        task, contents = engine.task if engine else None, self.record.contents
        return Interface(
            inputs=accepted.inputs,
            outputs=accepted.outputs,
            engine_dims={spec.name: spec.dims for spec in self.signature.inputs},
            max_batch_size=batch_rows,
            max_request_rows=max(batch_rows, piecewise_rows or 0),
            precision=engine.precision if engine else None,
            unbatched_reason=unbatched,
            unpadded_reason=engine.padding_reason if engine and not engine.padding else None,
            labels={name: short_digest(list(names)) for name, names in self.served.labels.items()},
            task=task,
            hub_id=self.record.options.get("hub_id"),
            embedder=contents.digest if contents and task and task.kind == "embed" else None,
        )

    @property
    def verification(self) -> Verification | None:
        return self.conversion.verification if self.conversion else None

    @property
    def was_built(self) -> bool:
        """Whether this load had to build an engine."""
        return self.conversion is not None and not self.conversion.cache_hit

    @property
    def gpu_bytes(self) -> GpuBytes:
        """What it holds of each GPU, or of the fullest where buffers have grown."""
        held = (account.held for account in self.accounts.values())
        return max(held, key=lambda each: each.total, default=GpuBytes())

    def close(self) -> None:
        """Stops the model, frees its memory, and lets the cache evict its plan. Blocks."""
        self.resources.close()
        trim_heap_soon()


def why_unpadded(record: VersionRecord, plan: Plan) -> str | None:
    """Returns why the version pads nothing, whatever was proved of its plan."""
    if not record.effective_options().padding:
        return "the option `padding` is off"
    if record.config is not None and not completed(record.config, plan.signature).max_batch_size:
        return "its config has no batch"
    return None


def check_labels(labels: Labels, signature: Signature) -> None:
    if unknown := [name for name in labels if name not in signature.output_by_name]:
        raise ConversionError(
            f"labels are given for the output {unknown[0]!r}, which the model lacks; it has "
            f"{list(signature.output_by_name)}"
        )
