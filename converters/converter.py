"""Turns a source into a checked plan, through the cache. The work itself happens in a build process."""

import copy
import logging
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from converters.auto_precision import fp32_reason, notes_on_fp16, record_fp32_reason, shortened
from converters.cache_records import miss_reason, store_check, stored_check
from converters.errors import (
    BuildMemoryError,
    BuildNeededError,
    ConversionError,
    GpuFullError,
    RunTimeoutError,
    SamplesError,
    TaskError,
    TooLargeError,
    VerificationError,
)
from converters.host_faults import reading_from, working_in
from converters.job import PLAN_REVISION, Growth, Job, short_digest, with_input_shapes
from converters.left_out import cpu_warning
from converters.memory_limits import default_build_memory_bytes
from converters.process import EntryPoint, Monitor, run_isolated
from converters.recipe import Recipe
from converters.report import EngineReport, Verification, describe_verdict, engine_report
from converters.source import Source
from converters.target import Target
from converters.time_limits import TimeLimits
from engines.cache import EngineCache
from engines.cuda.budget import usable_bytes
from engines.errors import BackendError, HostError, PlanError
from engines.footprint import activations_outgrow
from engines.plan import Manifest, Plan, RunsOn, hold
from engines.signature import Signature
from engines.tensorrt.library import NO_FP32_PRODUCT

logger = logging.getLogger("trtserve")

_MAX_PROCESSES = 4

T = TypeVar("T")


@dataclass(frozen=True)
class Conversion(Plan):
    """A plan, with its verification and the job that would build the plan again."""

    verification: Verification
    cache_hit: bool
    job: Job = field(repr=False)
    converter: "Converter" = field(repr=False)
    fp32_reason: str | None = None
    """Why `precision=auto` did not give FP16."""

    @cached_property
    def signature(self) -> Signature:
        """The plan's signature, without its padding if that failed verification on this kind of host."""
        signature, fault = self.manifest.signature, self.verification.padding_fault
        return signature.without_padding(fault) if signature.padding and fault else signature

    @property
    def engine(self) -> EngineReport:
        as_served = msgspec.structs.replace(self.manifest, signature=self.signature, notes=self._notes())
        return engine_report(as_served, cache_hit=self.cache_hit)

    def _notes(self) -> tuple[str, ...]:
        """Returns the plan's notes, and those that depend on this host or on how the plan was asked for."""
        notes = notes_on_fp16(self.manifest.notes, self.job.recipe, self.fp32_reason)
        if self.manifest.lowered_nodes and self.emulation():
            notes.append(
                f"with no GPU, ONNX Runtime computes in FP32 from the {self.manifest.precision} weights; "
                "only verification emulates the rest of an engine's rounding"
            )
        return tuple(notes)

    @property
    def fallback_warning(self) -> str | None:
        nodes = [entry for segment in self.manifest.segments for entry in segment.left_out]
        avoidable_first = sorted(nodes, key=lambda entry: NO_FP32_PRODUCT not in entry.reason)
        return cpu_warning(avoidable_first, self.engine.tensorrt_share)


class Converter:
    """Finds or builds plans. Thread-safe: several builds run at once, and take turns only on the GPU."""

    def __init__(
        self,
        cache: EngineCache,
        target: Target,
        limits: TimeLimits,
        gpu_limit_bytes: int | None = None,
        build_memory_bytes: int | None = None,
    ) -> None:
        """`gpu_limit_bytes` is the most that this process's models may hold on a GPU."""
        self._room_bytes = self._gpu_lock = None
        if gpu := target.gpu:
            self._room_bytes = min(usable_bytes(gpu), gpu_limit_bytes or gpu.memory_bytes)
            if not cache.is_read_only:  # Nothing is built then, and a check needs no turn.
                self._gpu_lock = cache.tuning_file(f"turn-{gpu.uuid}")
        self.cache, self.target, self._limits = cache, target, limits
        self._memory_bytes = build_memory_bytes or default_build_memory_bytes()
        self._processes = threading.Semaphore(_MAX_PROCESSES)

    def for_cpu(self) -> "Converter":
        """Returns a converter whose plans have no engine. The two share a cache and their build processes."""
        other = copy.copy(self)
        other.target, other._room_bytes, other._gpu_lock = Target(None, "onnxruntime"), None, None
        return other

    def job(self, source: Source, recipe: Recipe, *, growth: Growth | None = None) -> Job:
        """Returns the job for a recipe. For `precision=auto` that is FP16's, unless that is known to fail."""
        recipe = recipe.for_files(has_companions=bool(source.companions))
        if recipe.precision == "auto":
            fp16 = self.job(source, recipe.in_precision("fp16"), growth=growth)
            is_ruled_out = fp32_reason(self.cache, fp16) is not None
            return replace(fp16, recipe=fp16.recipe.in_precision("fp32")) if is_ruled_out else fp16
        if recipe.precision == "fp8":
            self.target.require_fp8()
        timing_cache = self.cache.tuning_file(f"timing-{short_digest(self.target.key_parts())}")
        return Job(*with_input_shapes(source, recipe), self.target, timing_cache, growth=growth)

    def isolated(self, entry: EntryPoint, arguments: tuple[Any, ...], monitor: Monitor) -> Any:
        """Runs an entry point in a build process, once there is room for one more."""
        if not monitor.may_build:
            raise BuildNeededError
        with monitor.turn(self._processes), self.target.build_environment() as environment:
            return run_isolated(
                entry,
                arguments,
                monitor,
                self._limits.build_s,
                step_timeout_s=self._limits.step_s,
                gpu_lock=self._gpu_lock,
                environment=environment,
                memory_bytes=self._memory_bytes,
            )

    def examine(self, entry: EntryPoint, job: Job, monitor: Monitor, *arguments: Any) -> Any:
        """Runs an entry point that takes a job and caches nothing. Falls back to the samples as a build does."""
        shaped = replace(job, needs_samples=True)
        if shaped.key != job.key:
            with suppress(SamplesError, RunTimeoutError):
                return self.isolated(entry, (job, *arguments), monitor)
            monitor.log("INFO generated inputs will not do for this model, so the samples replace them")
        return self.isolated(entry, (shaped, *arguments), monitor)

    @contextmanager
    def convert(
        self,
        source: Source,
        recipe: Recipe,
        monitor: Monitor,
        unloadable: Manifest | None = None,
        *,
        growth: Growth | None = None,
    ) -> Iterator[Conversion]:
        """Yields the checked plan, from the cache or a new build. Nothing evicts the plan until the block ends.

        A cached plan whose manifest equals `unloadable` is replaced. `growth` widens the guessed ranges.
        """
        recipe = recipe.for_files(has_companions=bool(source.companions))
        is_auto = recipe.precision == "auto"
        job = self.job(source, recipe.in_precision("fp16") if is_auto else recipe, growth=growth)
        with ExitStack() as lease:
            conversion = (self._find_auto if is_auto else self._find_fitting)(job, monitor, lease, unloadable)
            if not conversion.cache_hit:
                self.cache.prune(self.cache.capacity_bytes)
            monitor.log(f"INFO {describe_verdict(msgspec.to_builtins(conversion.verification))}")
            yield conversion

    @contextmanager
    def load(
        self,
        source: Source,
        recipe: Recipe,
        monitor: Monitor,
        opener: Callable[[Plan], AbstractContextManager[T]],
        *,
        growth: Growth | None = None,
    ) -> Iterator[tuple[Conversion, T]]:
        """Converts a model and opens its plan. A cached plan that the runtime refuses is built again, once."""
        unloadable = None
        while True:
            with (
                self.convert(source, recipe, monitor, unloadable, growth=growth) as conversion,
                ExitStack() as stack,
            ):
                with reading_from(conversion.directory, conversion.manifest.digests):
                    try:
                        opened = stack.enter_context(opener(conversion))
                    except PlanError as error:
                        if unloadable or not conversion.cache_hit:
                            raise
                        _warn(
                            monitor,
                            f"the cached plan {conversion.key} does not load, so it is rebuilt: {error}",
                        )
                        unloadable = conversion.manifest
                        continue
                yield conversion, opened
                return

    def _find_auto(
        self, fp16: Job, monitor: Monitor, lease: ExitStack, unloadable: Manifest | None
    ) -> Conversion:
        """Returns the FP16 plan if that passes verification, and otherwise the FP32 plan."""
        known = reason = fp32_reason(self.cache, fp16)
        if reason is None:
            try:
                with ExitStack() as held:
                    conversion = self._find_fitting(fp16, monitor, held, unloadable)
                    if conversion.verification.passed:
                        lease.push(held.pop_all())
                        return conversion
                reason = f"it could not be verified: {conversion.verification.reason}"
            except GpuFullError:  # FP32 needs more memory still, and the GPU may be free later.
                raise
            except TaskError:  # No precision would mend the files.
                raise
            except (ConversionError, BackendError, PlanError) as error:
                reason = shortened(str(error))
        monitor.log(f"INFO precision=auto takes FP32, and not FP16: {reason}")
        fp32 = replace(fp16, recipe=fp16.recipe.in_precision("fp32"))
        conversion = self._find_fitting(fp32, monitor, lease, unloadable)
        if known is None:  # Only now is it clear that FP16 was the trouble, and not the model or a limit.
            record_fp32_reason(self.cache, fp16, reason)
        return replace(conversion, fp32_reason=reason)

    def _find_fitting(
        self, job: Job, monitor: Monitor, lease: ExitStack, unloadable: Manifest | None
    ) -> Conversion:
        """Returns the plan that every host shares or, if this GPU is too small, a plan with narrower guesses."""
        if self._room_bytes is None:
            return self._find_for_samples(job, monitor, lease, unloadable)
        fitted = replace(job, room_bytes=self._room_bytes)
        if not (self._is_cached(fitted) or self._is_cached(replace(fitted, needs_samples=True))):
            with suppress(TooLargeError), ExitStack() as held:
                conversion = self._find_for_samples(job, monitor, held, unloadable)
                with reading_from(conversion.directory, conversion.manifest.digests):
                    fits = not activations_outgrow(conversion, self._room_bytes)
                if fits:
                    lease.push(held.pop_all())
                    return conversion
            monitor.log("INFO the engine does not fit this GPU, so it is built again with narrower guesses")
        return self._find_for_samples(fitted, monitor, lease, unloadable)

    def _find_for_samples(
        self, job: Job, monitor: Monitor, lease: ExitStack, unloadable: Manifest | None
    ) -> Conversion:
        """Returns the plan for generated inputs or, where those will not do, the plan that the samples shape."""
        shaped = replace(job, needs_samples=True)
        if shaped.key != job.key and not self._is_cached(shaped):
            try:
                return self._find_within_memory(job, monitor, lease, unloadable)
            except SamplesError:
                monitor.log(
                    "INFO the samples do not fit the ranges from generated inputs, so the samples decide"
                )
            except (RunTimeoutError, BuildMemoryError):
                monitor.log("INFO a run on generated inputs passed a limit, so the samples replace them")
        return self._find_within_memory(shaped, monitor, lease, unloadable)

    def _find_within_memory(
        self, job: Job, monitor: Monitor, lease: ExitStack, unloadable: Manifest | None
    ) -> Conversion:
        """Returns the plan that every host shares or, if its build needs too much memory, one with narrower guesses."""
        lean = replace(job, memory_bytes=self._memory_bytes)
        if not self.cache.path(lean.key).exists():
            try:
                return self._find(job, monitor, lease, unloadable)
            except BuildMemoryError:
                monitor.log("INFO the build passed --build-memory, so it starts again with narrower guesses")
        return self._find(lean, monitor, lease, unloadable)

    def _is_cached(self, job: Job) -> bool:
        lean = replace(job, memory_bytes=self._memory_bytes)
        return self.cache.path(job.key).exists() or self.cache.path(lean.key).exists()

    def _find(self, job: Job, monitor: Monitor, lease: ExitStack, unloadable: Manifest | None) -> Conversion:
        def while_waiting() -> None:
            monitor.check()
            if not monitor.may_build and not self._is_cached(job):
                raise BuildNeededError

        with self.cache.building(job.key, while_waiting):
            return self._reuse(job, monitor, lease, unloadable) or self._build(job, monitor, lease)

    def _reuse(
        self, job: Job, monitor: Monitor, lease: ExitStack, unloadable: Manifest | None
    ) -> Conversion | None:
        directory = self.cache.path(job.key)
        if not directory.exists():
            monitor.log(f"INFO cache miss: {miss_reason(self.cache, job)}")
            return None
        try:
            with ExitStack() as held:
                manifest = held.enter_context(hold(directory))
                plan = Plan(directory, manifest, self._runs_on(manifest))
                is_usable = manifest.key == job.key and manifest != unloadable
                if is_usable and (verification := self._verdict_on_cached(job, plan, monitor)):
                    lease.push(held.pop_all())
                    return Conversion(directory, manifest, plan.runs_on, verification, True, job, self)
        except PlanError as error:
            _warn(monitor, f"the cached plan {job.key} is damaged, so it is rebuilt: {error}")
        self.cache.discard(job.key)
        return None

    def _verdict_on_cached(self, job: Job, plan: Plan, monitor: Monitor) -> Verification | None:
        """Returns the verdict on a cached plan, or None if a new build may give a better plan."""
        if plan.manifest.revision < PLAN_REVISION:
            monitor.log(f"INFO cache miss: an earlier release made {job.key}, by rules since corrected")
            return None
        monitor.log(f"INFO cache hit: {job.key}")
        found = stored_check(self.cache.path(job.key), job) or self._check(job, plan, monitor)
        if found.misses_a_profile(plan.manifest):
            found = self._check(job, plan, monitor)
        has_missed = found.judged(job.recipe.allowed_error_for(quantized=found.quantized)).passed is False
        if has_missed and found.engine_executed and plan.manifest.lowered_nodes:
            # Another host chose its layers, perhaps with no GPU. A build here keeps more of them in FP32.
            _warn(monitor, f"the cached plan {job.key} misses its tolerance on this GPU, so it is rebuilt")
            return None
        return _judge(job, found)

    def _build(self, job: Job, monitor: Monitor, lease: ExitStack) -> Conversion:
        with self.cache.staging() as staged:
            with working_in(staged):
                found: Verification = self.isolated("build", (job, staged), monitor)
            verification = _judge(job, found)
            store_check(staged, job, found)
            self.cache.publish(staged, job.key)
        directory = self.cache.path(job.key)
        try:
            manifest = lease.enter_context(hold(directory))
        except PlanError as error:
            self.cache.discard(job.key)
            raise HostError(f"the new plan was deleted or damaged on disk, so try again: {error}") from error
        monitor.log(f"INFO built {job.key} with {manifest.builder} in {manifest.build_seconds:g} s")
        return Conversion(directory, manifest, self._runs_on(manifest), verification, False, job, self)

    def _runs_on(self, manifest: Manifest) -> RunsOn:
        return self.target.runs_on if any(s.engine_file for s in manifest.segments) else "onnxruntime"

    def _check(self, job: Job, plan: Plan, monitor: Monitor) -> Verification:
        is_read_only = (
            self.cache.is_read_only
        )  # The verdict cannot be stored then, so each load checks again.
        with tempfile.TemporaryDirectory() if is_read_only else self.cache.staging() as folder:
            scratch = Path(folder)
            with working_in(scratch), reading_from(plan.directory, plan.manifest.digests):
                found: Verification = self.isolated("check", (job, plan, scratch), monitor)
        if not is_read_only:
            store_check(plan.directory, job, found)
        return found


def _judge(job: Job, found: Verification) -> Verification:
    verification = found.judged(job.recipe.allowed_error_for(quantized=found.quantized))
    if verification.passed is False:
        raise VerificationError(
            f"verification failed: {verification.reason}. `trtserve verify --layers` finds the node; try "
            "tf32=false or a higher precision, or raise `tolerance` if that is close enough",
            verification,
        )
    return verification


def _warn(monitor: Monitor, message: str) -> None:
    logger.warning("%s", message)
    monitor.log(f"WARNING {message}")
