"""Takes an ONNX model or a plan through the converter to a warmed Model, wherever the version came from."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Protocol, TypeAlias

from msgspec import structs

from converters.converter import Converter
from converters.errors import ConversionError, GpuFullError
from converters.job import Growth, short_digest
from converters.process import Monitor
from converters.source import Source, content_digest, is_engine, relative_path
from engines.cuda.budget import Account
from engines.errors import HostError
from engines.plan import Plan
from engines.tasks.task import as_original, open_task, scales_pixels
from service.inference.engine_model import EngineModel
from service.inference.leases import ServedVersion, VersionId
from service.inference.model import Model
from service.inference.out_of_range import NoGrowth, OutOfRangeModel
from service.inference.pieces import PiecewiseModel
from service.inference.program import Program, original_of, program_of
from service.inference.scaled_pixels import ScaledPixelsModel
from service.lifecycle.activity import Activity
from service.lifecycle.gpus import Gpus
from service.lifecycle.heap import trim_heap_soon
from service.lifecycle.loaded import LoadedVersion, check_labels, why_unpadded
from service.lifecycle.strikes import Strikes
from service.settings import Settings
from service.store.intake import contents_of
from service.store.labels import Labels
from service.store.records import Contents, VersionRecord
from service.store.version_files import VersionFiles
from service.telemetry.counts import Counts
from service.telemetry.ledger import Ledger
from service.triton.fitting import check_defaults, check_signature, fitted_options
from service.triton.instances import Placement, place
from service.triton.onnx_metadata import read_metadata
from service.triton.signature import wire_of
from service.version_options import VersionOptions

logger = logging.getLogger("trtserve")

_LAST_WITHOUT_DEQUANTIZE = 1
"""A revision of the converter's rules."""

Grow: TypeAlias = Callable[[VersionRecord, Growth], NoGrowth | None]
"""Asks for a version to take more sizes. Returns why no wider plan will be built, if none will."""


class RoomMaker(Protocol):
    """Frees GPU memory for a thread that loads or runs a model. Each method says whether to try again."""

    def make_room(self, account: Account, lacking_bytes: int) -> bool: ...

    def unload_spares(self) -> bool: ...


class EngineLoader:
    """Turns the records of engines into loaded versions. Its methods block, and any number of threads may call them."""

    def __init__(
        self,
        files: VersionFiles,
        converter: Converter,
        settings: Settings,
        ledger: Ledger,
        gpus: Gpus,
        room: RoomMaker,
        grow: Grow,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._files, self._converter, self._settings, self._ledger = files, converter, settings, ledger
        self._gpus, self._room, self._grow, self._loop = gpus, room, grow, loop

    def read_contents(self, record: VersionRecord, monitor: Monitor) -> VersionRecord:
        """Returns the record with its contents, and with the shapes that its Triton config implies."""
        paths, first = self._files.paths(record), record.files[0]
        if record.config is None:
            source = self._converter.isolated("read_uploaded", (paths, record.options.get("task")), monitor)
            return structs.replace(record, contents=contents_of(source, paths))
        if record.is_mounted and is_engine(paths[first]):
            contents = Contents(first, {}, content_digest(paths[first], {}), is_engine=True)
            return structs.replace(record, contents=contents)
        source, inputs = self._converter.isolated(
            "read_with_inputs",
            (paths[first] if record.is_mounted else paths, record.config.optional_inputs),
            monitor,
        )
        if record.is_mounted:
            weights = {at: str(relative_path(at)) for at in source.weights}
            contents = Contents(first, weights, source.digest, metadata=read_metadata(source.graph))
        else:
            contents = contents_of(source, paths)
        options = fitted_options(record.config, VersionOptions.parse(record.options), inputs)
        return structs.replace(record, contents=contents, options=options.model_dump(mode="json"))

    def served_quantized(self, record: VersionRecord, monitor: Monitor) -> bool:
        """Whether this is a dynamically quantized model that a release with no `dequantize` has served."""
        if record.engine is None or record.engine.revision > _LAST_WITHOUT_DEQUANTIZE:
            return False
        source = self._files.source(record)
        if source.is_engine or source.framework != "onnx" or not source.graph.exists():
            return False
        return bool(self._converter.isolated("is_quantized_at_run_time", (source,), monitor))

    def load(
        self, record: VersionRecord, growth: Growth | None, labels: Labels, activity: Activity
    ) -> LoadedVersion:
        """Builds the version's plan if the cache lacks it, then opens and warms it. The record needs contents."""
        try:
            try:
                return self._load(record, growth, labels, activity)
            except GpuFullError as error:
                if not self._room.unload_spares():
                    raise
                activity.log(f"INFO trying again, with the versions that do not serve unloaded: {error}")
            return self._load(record, growth, labels, activity)
        except (ConversionError, HostError, OSError):
            self._check_folder_unchanged(record)
            raise
        finally:
            trim_heap_soon()

    def _load(
        self, record: VersionRecord, growth: Growth | None, labels: Labels, activity: Activity
    ) -> LoadedVersion:
        options, source = record.effective_options(), self._files.source(record)
        converter = self._converter.for_cpu() if record.is_for_cpu else self._converter
        with ExitStack() as stack:
            counts = stack.enter_context(self._ledger.counting(record.name, record.version))
            conversion, (engine, accounts) = stack.enter_context(
                converter.load(
                    source,
                    options.recipe,
                    activity.monitor,
                    lambda plan: self._open_engine(record, plan, options, counts, activity),
                    growth=growth,
                )
            )
            if not conversion.cache_hit:
                self._check_folder_unchanged(record, built_key=conversion.key)
            check_labels(labels, engine.signature)
            labels = conversion.manifest.labels | labels
            version_id = VersionId(record.name, record.version)
            model = _in_pieces(record, options, engine)
            if options.grow and (conversion.signature.has_guesses or conversion.has_original):
                original = None
                if options.fallback and conversion.has_original:
                    original = self._engine_model(record, original_of(conversion), 0, counts, [None])
                    stack.enter_context(original.running(activity.monitor.cancelled.is_set))
                grow = partial(self._grow, record)
                model = OutOfRangeModel(_title(record), model, original, counts, grow, options.max_batch_size)
            if scales_pixels(conversion.manifest):
                model = ScaledPixelsModel(model, as_original(model.signature, conversion.manifest))
            model = _apply_config(record, options, conversion, model)
            served = ServedVersion(version_id, model, labels, counts, open_task(conversion))
            if warning := conversion.fallback_warning:
                logger.warning("%s version %d: %s", *version_id, warning)
            wire = wire_of(record.config, as_original(conversion.signature, conversion.manifest))
            engine_facts = (
                conversion,
                accounts,
                self._placement(record, conversion),
                _metadata(record, source),
            )
            return LoadedVersion(served, record, record.config, wire, stack.pop_all(), *engine_facts)

    @contextmanager
    def _open_engine(
        self, record: VersionRecord, plan: Plan, options: VersionOptions, counts: Counts, activity: Activity
    ) -> Iterator[tuple[EngineModel, dict[int, Account]]]:
        activity.advance("warming", 0.95)
        placement, strikes = self._placement(record, plan), self._strikes(record)
        for warning in placement.warnings:
            logger.warning("%s: %s", _title(record), warning)
        accounts = {
            index: Account(self._gpus.budgets[index], self._room.make_room, count)
            for index, count in placement.on_gpus.items()
        }
        instances = [each for each in accounts.values() for _ in range(each.instances)]
        program = program_of(plan, why_unpadded(record, plan))
        engine = self._engine_model(
            record, program, options.queue_delay_ms / 1000, counts, instances or [None] * placement.on_cpu
        )
        with ExitStack() as opened:
            with self._gpus.loading(strikes, activity.monitor) if accounts else nullcontext():
                opened.enter_context(engine.running(activity.monitor.cancelled.is_set))
                for account in accounts.values():
                    account.is_warm = True
                    activity.note_gpu_memory()
            yield engine, accounts

    def _placement(self, record: VersionRecord, plan: Plan) -> Placement:
        devices = list(self._gpus.budgets) if plan.runs_engine else []
        return place(record.config.instances if record.config else [], devices)

    def _engine_model(
        self,
        record: VersionRecord,
        program: Program,
        delay_s: float,
        counts: Counts,
        instances: Sequence[Account | None],
    ) -> EngineModel:
        lost = self._gpus.reporter(self._strikes(record))
        return EngineModel(
            _title(record), program, self._settings, delay_s, counts, self._loop, instances, lost
        )

    def _strikes(self, record: VersionRecord) -> Strikes:
        """Returns the version's strikes on this GPU. Other hosts may share the cache."""
        gpu = self._converter.target.gpu
        identity = short_digest([record.name, record.version, record.created, gpu and gpu.uuid])
        return Strikes(self._converter.cache.tuning_file(f"strikes-{identity}"))

    def _check_folder_unchanged(self, record: VersionRecord, built_key: str | None = None) -> None:
        """Raises if a mounted folder changed under a build, whose plan must not stay under the old digest."""
        if self._files.has_changed(record):
            if built_key is not None:
                with self._converter.cache.building(built_key, lambda: None):
                    self._converter.cache.discard(built_key)
            raise ConversionError(
                f"{record.name}/{record.files[0]} has changed since it was read, and no engine of it as it "
                f"was is cached; POST /v2/repository/models/{record.name}/load"
            )


def _metadata(record: VersionRecord, source: Source) -> str:
    if record.contents is not None and record.contents.metadata:
        return record.contents.metadata
    is_onnx = source.framework == "onnx" and not source.is_engine
    return read_metadata(source.graph) if is_onnx and source.graph.exists() else ""


def _title(record: VersionRecord) -> str:
    return f"{record.name} version {record.version}"


def _in_pieces(record: VersionRecord, options: VersionOptions, model: Model) -> Model:
    rows = options.max_request_rows or 0
    if rows <= model.signature.max_batch_size:
        return model
    if not model.signature.batching:
        reason = model.signature.unbatched_reason
        logger.warning("%s: max_request_rows has no effect, since %s", _title(record), reason)
        return model
    return PiecewiseModel(model, rows)


def _apply_config(record: VersionRecord, options: VersionOptions, plan: Plan, model: Model) -> Model:
    if record.config is None:
        return model
    check_signature(record.config, plan.signature)
    check_defaults(record.config, plan.manifest.defaults)
    for warning in wire_of(record.config, plan.signature).warnings(record.config, may_grow=options.grow):
        logger.warning("%s: %s", _title(record), warning)
    wire = wire_of(record.config, model.signature, options.max_request_rows or 0)
    return wire.wrap(model, plan.manifest.defaults)
