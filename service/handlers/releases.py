"""Adds, lists, promotes and deletes versions."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import Any

from converters.errors import ConversionError
from converters.target import Target
from engines.errors import HostError
from service.errors import ConflictError, UnavailableError
from service.handlers.status import describe_model, describe_version
from service.handlers.uploads import add_upload
from service.lifecycle.grower import Grower
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.manager import ModelManager
from service.lifecycle.waiting import until_built_or_given_up, until_loaded, until_settled, until_swapped
from service.lifecycle.watcher import wait_for_siblings
from service.settings import Settings
from service.store.interface import changes
from service.store.layout import check_name
from service.store.records import Canary, VersionRecord
from service.store.repository import Repository
from service.telemetry.ledger import Ledger
from service.threads import entered_on_own_thread

_SWAP_WAIT_S = 60


class Releases:
    def __init__(
        self,
        manager: ModelManager,
        grower: Grower,
        repository: Repository,
        target: Target,
        settings: Settings,
        siblings: Sequence[Ledger],
    ) -> None:
        """`siblings` are the ledgers of the server's other workers."""
        self._manager, self._repository, self._target, self._settings = manager, repository, target, settings
        self._grower, self._siblings = grower, siblings

    async def list_models(self) -> dict[str, Any]:
        await self._manager.refresh_all()
        models = []
        for name in [status.stored.name for status in self._manager.statuses()]:
            if (status := self._manager.status(name)).stored.versions:
                models.append(describe_model(status, self._target, self._grower, self._manager.members))
                await asyncio.sleep(0)  # A long list must not hold up requests.
        return {"models": models}

    async def model(self, name: str) -> dict[str, Any]:
        status = await self._manager.refresh(name)
        status.stored.check_exists()
        return describe_model(status, self._target, self._grower, self._manager.members)

    async def version(self, name: str, number: int) -> dict[str, Any]:
        return describe_version(
            await self._manager.refresh(name), number, self._target, self._grower, self._manager.members
        )

    async def check_may_add(self, name: str) -> None:
        """Raises if a new version of this model would be refused, so that its files need not be read."""
        check_name(name)
        stored = (await self._manager.refresh(name)).stored
        stored.check_changeable()
        stored.check_intact()
        if self._manager.queued_builds >= self._settings.max_queued_builds:
            raise UnavailableError(
                f"{self._manager.queued_builds} versions wait to be built; send this one again later, or raise "
                "--max-queued-builds"
            )

    def staging(self) -> AbstractAsyncContextManager[Path]:
        """Gives a folder for the files of a new version, which `add` then publishes."""
        return entered_on_own_thread(self._repository.staging())

    async def add(
        self, name: str, staged: Path, files: Sequence[str], fields: Mapping[str, Any]
    ) -> VersionRecord:
        """Stores an upload as the model's next version, whose build is then queued."""
        await self.check_may_add(name)
        return await self._manager.change(
            name, lambda: add_upload(self._repository, name, staged, files, fields)
        )

    async def wait_for_build(self, record: VersionRecord) -> None:
        await until_built_or_given_up(self._manager, self._repository, record)

    async def wait_for_swap(self, name: str) -> None:
        await self._manager.refresh(name)
        await until_swapped(self._manager, name, _SWAP_WAIT_S)
        await wait_for_siblings(self._siblings)

    async def choose(self, name: str, number: int | None, canary: Canary | None, *, pin: bool) -> None:
        """Makes a version the default, or with None the newest that is ready and not staged, and sets the canary.

        Both load first, so one that cannot load never takes a request from one that serves.
        """
        status = await self._manager.refresh(name)
        stored, serving = status.stored, status.serving
        stored.check_changeable()
        stored.check_exists()
        stored.check_intact()
        default = stored.default_for(number, canary)
        with ExitStack() as held:
            if default is not None:
                tried = canary and await self._load_to_serve(stored.versions[canary.version], held)
                if serving is None or serving.record.version != default.version:
                    held.close()  # The new default may need the canary's room, until the old one is unloaded.
                loaded = await self._load_to_serve(default, held)
                if tried:
                    _check_canary(loaded, tried)
            await self._manager.change(name, lambda: self._repository.choose(name, number, canary, pin=pin))
        await until_swapped(self._manager, name, _SWAP_WAIT_S)

    async def _load_to_serve(self, record: VersionRecord, held: ExitStack) -> LoadedVersion:
        """Loads a version for as long as `held` lasts. Raises if it cannot answer for the model's name."""
        held.enter_context(self._manager.hold(record))
        try:
            loaded = await until_loaded(self._manager, record)
        except (ConversionError, HostError) as error:
            raise type(error)(f"version {record.version} did not load: {error}") from None
        self._manager.members.check_fits(loaded, is_default=True)
        return loaded

    async def delete(self, name: str, number: int | None) -> None:
        """Deletes one version, or with None all. Waits a limited time for their requests and builds to end."""
        stored = (await self._manager.refresh(name)).stored
        stored.check_changeable()
        stored.check_exists()
        numbers = list(stored.versions) if number is None else [stored.version(number).version]
        await self._manager.change(name, lambda: self._repository.remove_versions(name, numbers))
        await until_settled(self._manager, name, self._settings.unload_timeout_s)


def _check_canary(default: LoadedVersion, canary: LoadedVersion) -> None:
    found = changes(default.interface, canary.interface)
    if breaking := [change.text for change in found if change.breaks_every_request]:
        raise ConflictError(
            f"version {canary.record.version} cannot be a canary, since it would refuse every request that is "
            f"made for version {default.record.version}. {' '.join(breaking)} Call it by its number, and promote "
            "it once its callers have changed"
        )
