"""What a version's build left behind: its signature, its log and its engine."""

import asyncio
import threading
from contextlib import suppress
from typing import BinaryIO

from converters.converter import Converter
from converters.process import Monitor
from engines.errors import PlanError
from engines.plan import read_manifest
from engines.signature import Signature
from engines.tasks.task import as_original
from service.errors import NotFoundError
from service.lifecycle.manager import ModelManager
from service.store.records import ModelConfig, VersionRecord
from service.store.version_files import VersionFiles
from service.threads import on_own_thread
from service.triton.declared import declared_wire
from service.triton.signature import wire_of


class Artifacts:
    def __init__(self, manager: ModelManager, files: VersionFiles, converter: Converter) -> None:
        self._manager, self._files, self._converter = manager, files, converter
        self._stopping = threading.Event()

    def stop(self) -> None:
        """Cancels the builds that downloads have caused."""
        self._stopping.set()

    async def signature(self, name: str, number: int) -> Signature:
        """Returns the version's tensors and its engine's ranges, without loading or building the version."""
        status = await self._manager.refresh(name)
        record = status.stored.ready_version(number)
        if loaded := status.loaded(record):
            return loaded.signature
        if record.kind != "engine":
            return declared_wire(_complete_config(record)).signature
        return wire_of(record.config, await asyncio.to_thread(self._cached_signature, record)).signature

    async def log(self, name: str, number: int, tail_bytes: int | None) -> bytes:
        record = (await self._manager.refresh(name)).stored.version(number)
        return await asyncio.to_thread(self._read_log, record, tail_bytes)

    async def open_engine(self, name: str, number: int) -> BinaryIO:
        """Opens the version's serialized engine, which is built again if it is damaged or has been evicted."""
        record = (await self._manager.refresh(name)).stored.ready_version(number)
        if record.kind != "engine":
            raise NotFoundError(f"version {number} is no engine: its kind is {record.kind}")
        return await on_own_thread(lambda: self._open_engine(record))

    def _cached_signature(self, record: VersionRecord) -> Signature:
        assert record.engine is not None
        try:
            manifest = read_manifest(self._converter.cache.path(record.engine.key))
            return as_original(manifest.signature, manifest)
        except PlanError:
            raise NotFoundError(
                f"the engine of version {record.version} is not in the cache; serve that version, or send it a "
                "request, to build it again"
            ) from None

    def _read_log(self, record: VersionRecord, tail_bytes: int | None) -> bytes:
        with suppress(FileNotFoundError), self._files.log_path(record).open("rb") as file:
            file.seek(0 if tail_bytes is None else max(file.seek(0, 2) - tail_bytes, 0))
            return file.read()
        return b""

    def _open_engine(self, record: VersionRecord) -> BinaryIO:
        source, recipe = self._files.source(record), record.effective_options().recipe
        if record.is_for_cpu:
            raise NotFoundError(f"version {record.version} has no engine, since its config says KIND_CPU")
        with self._converter.convert(
            source, recipe, Monitor(cancelled=self._stopping), growth=record.grown
        ) as plan:
            if plan.engine_path is None:
                raise NotFoundError(
                    f"version {record.version} is not one TensorRT engine; its status lists its segments"
                )
            return plan.engine_path.open("rb")


def _complete_config(record: VersionRecord) -> ModelConfig:
    if not (record.config and record.config.inputs and record.config.outputs):
        raise NotFoundError(f"version {record.version} names its tensors when it loads; send it a request")
    return record.config
