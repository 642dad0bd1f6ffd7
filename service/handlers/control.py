"""Triton's model control: the index, load and unload."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from converters.errors import ConversionError
from engines.errors import HostError, TrtserveError
from service.errors import ConflictError, NotFoundError, RequestError, StorageError, UnavailableError
from service.handlers.index import Entry, repository_index
from service.handlers.releases import Releases
from service.lifecycle import policy
from service.lifecycle.manager import ModelManager
from service.lifecycle.reloading import FolderReloader
from service.lifecycle.waiting import (
    still_queued,
    until_built,
    until_built_or_given_up,
    until_loaded,
    until_settled,
)
from service.settings import Settings
from service.store.layout import check_name
from service.store.records import ModelConfig, VersionRecord
from service.store.repository import Repository
from service.store.snapshot import StoredModel
from service.triton.config import Config, read_config
from service.triton.ensemble import members_of
from service.triton.load_request import LoadRequest, store_config, store_ensemble, store_files

logger = logging.getLogger("trtserve")


@dataclass(frozen=True)
class StoredLoad:
    """What is left of a load request once its files are on disk."""

    records: list[VersionRecord] = field(default_factory=list)
    stored_as: dict[int, int] = field(default_factory=dict)
    """The version that holds each `file:N/`."""
    is_for_folder: bool = False
    config_override: str | None = None


class Control:
    def __init__(
        self,
        manager: ModelManager,
        repository: Repository,
        reloader: FolderReloader | None,
        releases: Releases,
        settings: Settings,
    ) -> None:
        self._manager, self._repository, self._reloader = manager, repository, reloader
        self._releases, self._settings = releases, settings

    async def index(self) -> list[Entry]:
        return await repository_index(self._manager, self._reloader.sync if self._reloader else None)

    async def store(self, name: str, request: LoadRequest) -> StoredLoad:
        """The first half of a load. It stores the request's files, so they need not be held during the build."""
        check_name(name)
        config_json = request.config_json
        if not request.files and await asyncio.to_thread(self._is_folder, name):
            return StoredLoad(is_for_folder=True, config_override=config_json)
        if config_json is None:
            return StoredLoad()
        await self._releases.check_may_add(name)
        config = await asyncio.to_thread(read_config, name, config_json, is_json=True)
        await self._load_members({name}, config.model)
        return await self._manager.change(name, lambda: self._store(name, config, request))

    async def load(self, name: str, stored: StoredLoad) -> int:
        """The second half of a load. Returns the version that serves, once it does."""
        version = await self._load(name, stored, {name})
        if (config := _ensemble_config(self._manager.status(name).stored)) is not None:
            await self._manager.members.wait_and_check(name, config)  # It may have outlasted a member.
        await self._retry_ensembles_of(name, {name})
        return version

    async def _load(self, name: str, stored: StoredLoad, seen: set[str]) -> int:
        """`seen` has the models that this load has reached, since an ensemble's load reaches its members."""
        if stored.is_for_folder and self._reloader:
            await self._reloader.reload(name, stored.config_override, partial(self._load_members, seen))
        elif not stored.records and (config := _ensemble_config((await self._manager.refresh(name)).stored)):
            await self._load_members(seen, config)
        await self._until_all_built(stored.records)
        if stored.stored_as:
            await self._check_renumbered(stored)
            await self._manager.change(name, lambda: self._repository.renumber(name, stored.stored_as))
        for given, number in stored.stored_as.items():
            if given != number:
                logger.warning(
                    "%s: file:%d/ is stored as version %d, since numbers are never reused, and that answers "
                    "requests for version %d",
                    *(name, given, number, given),
                )
        return await self._serve(name)

    async def unload(self, name: str, *, with_members: bool = False) -> None:
        """Waits a limited time for the model's requests to end and its memory to be freed.

        `with_members` also unloads an ensemble's members, unless another ensemble calls them.
        """
        if not (stored := (await self._manager.refresh(name)).stored).versions:
            return
        await self._manager.change(name, lambda: self._repository.set_unloaded(name, True))
        await until_settled(self._manager, name, self._settings.unload_timeout_s)
        for member in members_of(_ensemble_config(stored)) if with_members else ():
            is_in_use = bool(self._manager.members.ensembles_of(member.name))
            if not (is_in_use or self._manager.status(member.name).stored.is_unloaded):
                await self.unload(member.name, with_members=True)

    async def _load_members(self, seen: set[str], config: ModelConfig) -> None:
        """As in Triton, reads each member's folder again, and undoes its unload. It keeps a config that a load gave."""
        for name in [member.name for member in members_of(config)]:
            if name in seen:
                continue
            seen.add(name)
            stored = (await self._manager.refresh(name)).stored
            is_folder = await asyncio.to_thread(self._is_folder, name)
            if is_folder or stored.is_unloaded or _ensemble_config(stored):
                load = StoredLoad(is_for_folder=is_folder, config_override=stored.record.config_override)
                try:
                    await self._load(name, load, seen)
                except (ConversionError, NotFoundError, RequestError) as error:
                    raise ConversionError(f"its member {name!r} did not load: {error}") from None

    async def _retry_ensembles_of(self, member: str, seen: set[str]) -> None:
        """Loads the ensembles that do not serve, perhaps for want of this member."""
        for stored in [status.stored for status in self._manager.statuses()]:
            name, called = stored.name, members_of(_ensemble_config(stored))
            if name in seen or stored.is_unloaded or not any(each.name == member for each in called):
                continue
            has_failed = policy.default_version(stored) is None
            if has_failed and not stored.is_mounted:  # Its load was refused, and has to be sent again.
                continue
            with suppress(TrtserveError):  # The log has the reason.
                if has_failed:
                    load = StoredLoad(is_for_folder=True, config_override=stored.record.config_override)
                    await self._load(name, load, {name, *(each.name for each in called)})
                elif self._manager.status(name).serving is None:
                    await self._until_serving(name)
                seen.add(name)
                await self._retry_ensembles_of(name, seen)

    async def _check_renumbered(self, stored: StoredLoad) -> None:
        """Gives up a version that would break an ensemble which names the number that it was sent under."""
        for record, given in zip(stored.records, stored.stored_as, strict=True):
            if given == record.version or given not in self._manager.members.numbers_named(record.name):
                continue
            with self._manager.hold(record):
                loaded = await until_loaded(self._manager, record)
            try:
                self._manager.members.check_fits(loaded, is_default=False, as_number=given)
            except ConversionError as error:
                if record.state == "queued":
                    await self._manager.change(record.name, partial(self._give_up, record, str(error)))
                raise

    async def _until_all_built(self, records: list[VersionRecord]) -> None:
        """Waits for a load's versions. If one fails, the others that the load added are given up too."""
        for record in records:
            try:
                await until_built_or_given_up(self._manager, self._repository, record)
            except (ConversionError, HostError, StorageError):
                reason = f"version {record.version} of the same load failed"
                for added in (each for each in records if each.state == "queued" and each is not record):
                    await self._manager.change(added.name, partial(self._give_up, added, reason))
                raise

    def _give_up(self, record: VersionRecord, reason: str) -> None:
        while (stored := self._repository.read(record.name)).has(record.key):
            with suppress(NotFoundError):  # Its build has just ended.
                self._repository.give_up(stored.versions[record.version], reason)

    async def _serve(self, name: str) -> int:
        """Undoes an unload, and waits for the default version."""
        manager = self._manager
        (await manager.refresh(name)).stored.check_exists()
        await manager.change(name, lambda: self._repository.set_unloaded(name, False))
        return await self._until_serving(name)

    async def _until_serving(self, name: str) -> int:
        manager = self._manager
        stored = manager.status(name).stored
        if policy.default_version(stored) is None and stored.versions:
            awaited = stored.versions[policy.awaited_number(stored)]
            if failure := await until_built(manager, awaited):
                raise still_queued(awaited, failure)
        record = policy.version_for_request(manager.status(name).stored, None)
        with manager.hold(record):
            try:
                loaded = await until_loaded(manager, record)
            except (ConversionError, HostError) as error:
                raise type(error)(f"version {record.version} did not load: {error}") from None
            if manager.status(name).serving is not loaded:
                raise UnavailableError(f"the load of model {name!r} was cut short; try again")
        return record.version

    def _is_folder(self, name: str) -> bool:
        if self._reloader is None:
            return False
        return self._repository.layout.is_mounted(name) or self._reloader.sync.has_folder(name)

    def _store(self, name: str, config: Config, request: LoadRequest) -> StoredLoad:
        repository = self._repository
        stored = repository.read(name)
        if stored.pinned is not None:
            raise ConflictError(
                f"model {name!r} is pinned to version {stored.pinned}, so a new one would not serve; "
                f'first run `trtserve unpin {name}`, or PUT {{"version": null}} to /admin/models/{name}/serving'
            )
        for warning in config.warnings:
            logger.warning("%s: %s", name, warning)
        if config.model.kind == "python":
            raise RequestError(
                "a Python model is code, which a request may not bring; put its folder in --model-repository"
            )
        if config.model.kind == "ensemble":
            return StoredLoad([store_ensemble(repository, name, config, request.files)])
        if request.files:
            added = store_files(repository, name, config, request.files)
            return StoredLoad(list(added.values()), {given: each.version for given, each in added.items()})
        if config.model.version_policy.specific is not None:
            raise RequestError(
                f"version_policy cannot choose among stored versions; pin one at /admin/models/{name}/serving"
            )
        stored.check_exists()
        if not (records := list(stored.released.values())):
            raise ConflictError(
                f"model {name!r} has only staged versions; promote one before giving it a config"
            )
        ready = [record for record in records if record.state == "ready"]
        return StoredLoad([store_config(repository, (ready or records)[-1], config)])


def _ensemble_config(stored: StoredModel) -> ModelConfig | None:
    """Returns the config of the version that is the default once the model is loaded, if that is an ensemble."""
    if not stored.released:
        return None
    record = (None if stored.is_mounted else stored.chosen) or stored.released[max(stored.released)]
    return record.config if record.kind == "ensemble" else None
