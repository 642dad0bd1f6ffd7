"""Puts together the parts of one serving process, and starts and stops them."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from converters.converter import Converter
from converters.links import would_be_inside
from engines.cuda.discovery import find_gpus
from engines.errors import BackendError, TrtserveError
from engines.host_memory import limit_run_memory
from service.handlers.all import Handlers
from service.handlers.artifacts import Artifacts
from service.handlers.control import Control
from service.handlers.engines import Engines
from service.handlers.health import Health
from service.handlers.infer import Inference
from service.handlers.metadata import Metadata
from service.handlers.releases import Releases
from service.handlers.statistics import Statistics
from service.handlers.task_models import TaskModels
from service.handlers.tasks import Tasks
from service.http.app import App
from service.lifecycle.grower import Grower
from service.lifecycle.manager import ModelManager
from service.lifecycle.reloading import FolderReloader
from service.lifecycle.startup import apply_changed_folders, review_stored_models, until_started
from service.lifecycle.watcher import watch
from service.process.supervisor import WorkerContext
from service.settings import Settings
from service.store.records import VersionRecord
from service.store.repository import Repository
from service.telemetry.counts import HAD_GPU, READY
from service.triton.sync import FolderSync

logger = logging.getLogger("trtserve")

_CLOSE_WAIT_S = 3


@dataclass(frozen=True)
class Host:
    """The GPU and the data directory, opened."""

    converter: Converter
    repository: Repository
    sync: FolderSync | None


def open_host(settings: Settings, context: WorkerContext) -> Host:
    """Tests the GPU, reads `--model-repository`, and clears away what a killed process left. Blocks."""
    limit_run_memory(settings.run_memory_per_worker)
    converter = _open_converter(settings, context)
    mount, sync = settings.model_repository, None
    if mount is not None and would_be_inside(settings.data_dir, mount):
        raise TrtserveError(
            "the data directory is inside --model-repository, which is never written to; choose another with "
            "--data-dir"
        )
    repository = Repository(settings.data_dir, mount)
    if mount is not None:
        sync = FolderSync(repository, mount)
        if context.is_first:
            sync.scan()
        else:  # The other workers serve what is on record.
            sync.join()
    for sweep in (repository.sweep, converter.cache.sweep):
        with suppress(OSError, TrtserveError):  # The disk may be read-only, and the leftovers do no harm.
            sweep()
    return Host(converter, repository, sync)


class Service:
    """The manager, the handlers and the HTTP application of one process. Made and used on the event loop."""

    def __init__(self, host: Host, settings: Settings, context: WorkerContext) -> None:
        converter, repository, target = host.converter, host.repository, host.converter.target
        self._repository, self._context = repository, context
        self.manager = manager = ModelManager(
            repository, converter, settings, context.ledger, lambda record, needed: grower.ask(record, needed)
        )
        grower: Grower = Grower(manager, repository)
        self._reloader = FolderReloader(host.sync, repository, manager) if host.sync else None
        statistics = Statistics(manager, target, settings, context.ledger, context.ledgers)
        releases = Releases(manager, grower, repository, target, settings, statistics.siblings)
        inference = Inference(manager, settings)
        self.handlers = Handlers(
            inference,
            Health(manager, is_strict=settings.strict_readiness),
            Metadata(manager),
            statistics,
            Control(manager, repository, self._reloader, releases, settings),
            releases,
            Artifacts(manager, repository.files, converter),
            Engines(converter.cache, manager, context.ledgers),
            Tasks(inference, TaskModels(manager)),
        )
        self.app = App(self.handlers, settings)
        self._tasks = [asyncio.create_task(self.handlers.statistics.keep_publishing())]

    async def load(self, required: Sequence[VersionRecord] = ()) -> None:
        """Loads what is stored, and from then on follows the data directory. Raises if a required version fails."""
        if self._reloader is not None:
            await apply_changed_folders(self._reloader)
        await self.manager.refresh_all()
        if self._context.is_first:
            self.manager.report_cache_hits()
            review_stored_models(self.manager)
        self._tasks.append(asyncio.create_task(watch(self.manager, self._context.ledger)))
        await until_started(self.manager, self._repository, required)

    def declare_ready(self) -> None:
        self.handlers.health.note_started(self._reloader.sync.unrecorded if self._reloader else ())
        self._context.ledger.own[READY] = 1

    def stop_building(self) -> None:
        self.handlers.health.note_stopping()
        self.handlers.artifacts.stop()
        self.manager.stop_loading()

    async def close(self) -> bool:
        """Fails the requests that are left, and unloads everything. Returns False if some thread would not end."""
        self.stop_building()
        for task in self._tasks:
            task.cancel()
        self.abandon_requests()
        return await self.manager.close(_CLOSE_WAIT_S)

    def abandon_requests(self) -> None:
        self.manager.abandon_requests(
            "the server is shutting down, and the request had not finished within --drain-timeout"
        )


def _open_converter(settings: Settings, context: WorkerContext) -> Converter:
    converter = settings.converter(
        serving=True, device_index=settings.devices[0], gpu_limit_bytes=settings.gpu_memory_per_worker
    )
    if converter.target.gpu:
        _check_devices(settings.devices)
        context.ledger.own[HAD_GPU] = 1
    elif any(ledger.own[HAD_GPU] for ledger in context.ledgers):
        raise BackendError("the GPU that this server ran on is gone; repair it until nvidia-smi works")
    if context.is_first:
        logger.log(
            logging.INFO if converter.target.gpu else logging.WARNING, "%s", converter.target.describe()
        )
    return converter


def _check_devices(devices: list[int]) -> None:
    gpus = find_gpus()
    if max(devices) >= len(gpus):
        raise BackendError(f"there is no GPU {max(devices)}; choose from 0 to {len(gpus) - 1} with --devices")
    if len(kinds := {gpus[index].kind for index in devices}) > 1:
        raise BackendError(
            f"--devices mixes {sorted(kinds)}, which cannot share an engine; run a server for each"
        )
