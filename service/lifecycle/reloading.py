"""Puts a changed folder of `--model-repository` on record, without harm to what serves."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace

from msgspec import structs

from converters.errors import ConversionError
from engines.errors import HostError
from service.lifecycle import policy
from service.lifecycle.activity import append_log
from service.lifecycle.manager import ModelManager
from service.lifecycle.registry import Trial
from service.lifecycle.waiting import until_loaded, until_settled
from service.store.records import ModelConfig, VersionRecord
from service.store.repository import Repository
from service.store.scan import scan
from service.store.snapshot import StoredModel
from service.threads import on_own_thread
from service.triton.ensemble import members_of
from service.triton.folder import Reading
from service.triton.sync import FolderSync

_ENSEMBLE_WAIT_S = 60
"""After this long, a member is checked against what has loaded of its ensemble."""


class FolderReloader:
    """Nothing is put on record until it has loaded beside what serves. Used on the event loop."""

    def __init__(self, sync: FolderSync, repository: Repository, manager: ModelManager) -> None:
        self.sync, self._repository, self._files, self._manager = sync, repository, repository.files, manager
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def reload(
        self, name: str, config_json: str | None, load_members: Callable[[ModelConfig], Awaitable[None]]
    ) -> None:
        """Reads a model's folder again, with `config_json` in place of its config.pbtxt if given."""
        async with self._locks[name]:
            reading = await on_own_thread(lambda: self.sync.read(name, config_json))
            if (config := reading.records[-1].config) is None or config.kind != "ensemble":
                return await self._apply(name, reading)
        await load_members(config)  # Without the lock, or two ensembles in a cycle would wait for each other.
        async with self._locks[name]:
            await self._apply(name, reading)

    async def apply(self, name: str, reading: Reading) -> None:
        """Takes up a folder that had changed when this server started beside others.

        The unchanged ensembles that call it are loaded first, since it must not break them on those servers.
        """
        for stored in (await asyncio.to_thread(scan, self._repository, {})).changed:
            default = policy.default_version(stored)
            is_caller = default and any(each.name == name for each in members_of(default.config))
            if is_caller and stored.name not in self.sync.changed:
                await self._manager.refresh(stored.name)
                await until_settled(self._manager, stored.name, _ENSEMBLE_WAIT_S)
        async with self._locks[name]:
            await self._apply(name, reading)

    async def _apply(self, name: str, reading: Reading) -> None:
        """Tries out each changed version of a folder that has been read, and then records them all."""
        stored = await asyncio.to_thread(self.sync.stored, name)
        records, trials = [], []
        self._manager.members.check_kept(name, {record.version for record in reading.records})
        with ExitStack() as held:
            for record in reading.records:
                is_default = record is reading.records[-1]
                if is_stored := stored.has_files_of(record):
                    record = structs.replace(stored.versions[record.version], config=record.config)
                if is_default or not is_stored:
                    held.close()  # One trial at a time, since each takes GPU memory. The default is the last.
                    trials.append(trial := Trial(record, reading.labels))
                    held.enter_context(self._manager.hold(record, trial))
                    record = await self._try(trial, stored, is_default=is_default)
                records.append(record)
            tried = replace(reading, records=records)
            await self._manager.change(name, lambda: self._record(name, tried, trials))

    async def _try(self, trial: Trial, stored: StoredModel, *, is_default: bool) -> VersionRecord:
        """Returns the record that the version will have, once it has loaded."""
        record = trial.record
        try:
            loaded = await until_loaded(self._manager, record)
            self._manager.members.check_fits(loaded, is_default=is_default)
        except (ConversionError, HostError) as error:
            message = f"version {record.version} of model {record.name!r}: {error}"
            if old := self._manager.status(record.name).serving:
                message += f". What served as version {old.record.version} keeps serving"
            if stored.versions:
                on_record = stored.versions.get(record.version) or stored.versions[max(stored.versions)]
                lines = [f"A load tried a changed version {record.version}, which failed:\n", *trial.log]
                await asyncio.to_thread(lambda: append_log(self._files.log_path(on_record), lines))
                message += f". The build log is at the end of version {on_record.version}'s"
            raise type(error)(message) from None
        return structs.replace(
            loaded.record,
            config=record.config,
            state="ready",
            error=None,
            engine=loaded.engine,
            verification=loaded.verification,
            interface=loaded.interface,
        )

    def _record(self, name: str, reading: Reading, trials: list[Trial]) -> None:
        self.sync.record(name, reading)
        for trial in trials:
            append_log(self._files.log_path(trial.record), trial.log)
