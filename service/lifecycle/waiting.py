"""Waits for the manager to reach the state that a change asked for."""

import asyncio
from contextlib import suppress
from functools import partial

from converters.errors import CancelledError, ConversionError
from engines.errors import HostError
from engines.files import DISK_FULL
from service.errors import NotFoundError, StorageError, UnavailableError
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.manager import ModelManager
from service.lifecycle.registry import Failure
from service.lifecycle.schedule import MAX_AWAITED_TRIES, retry_pause_s
from service.store.records import VersionRecord
from service.store.repository import Repository


async def until_built(manager: ModelManager, record: VersionRecord) -> Failure | None:
    """Waits until a new version is ready, and serves if it is the default. Raises if the model is at fault.

    If the host fails several times, returns the last failure. The version then stays queued.
    """
    seen, tries = (await manager.refresh(record.name)).last_failure(record), 0
    manager.retry_now(record)
    while True:
        status = manager.status(record.name)
        now, failure = status.stored.version(record.version), status.failure(record)
        if now.state == "failed":
            raise ConversionError(now.error)
        if now.state == "ready" and (failure or status.progress(record) is None):
            return None
        if failure and failure is not seen:
            seen, tries = failure, tries + 1
            if tries == MAX_AWAITED_TRIES:
                return failure
            await asyncio.sleep(retry_pause_s(tries))
            manager.retry_now(record)
            continue
        try:
            await manager.next_change(record.name)
        except CancelledError:
            raise UnavailableError(
                f"the build of version {record.version} was stopped; it resumes at the next start"
            ) from None


async def until_built_or_given_up(
    manager: ModelManager, repository: Repository, record: VersionRecord
) -> None:
    """Like `until_built`, for the caller that added the version.

    If the host keeps failing, the version is given up before that caller is told, so it cannot go live unseen.
    """
    while failure := await until_built(manager, record):
        message = f"version {record.version} was given up after {failure.count} tries: {failure.message}"
        try:
            await manager.change(
                record.name, partial(repository.give_up, record, f"{message}. Send it again")
            )
        except NotFoundError:  # Another process has just built or deleted it.
            continue
        except (OSError, HostError):
            raise still_queued(record, failure) from None
        raise _host_error(message)


def still_queued(record: VersionRecord, failure: Failure) -> StorageError | HostError:
    return _host_error(
        f"version {record.version} stays queued, and is built once it can be: {failure.message}"
    )


def _host_error(message: str) -> StorageError | HostError:
    return StorageError(message) if DISK_FULL in message else HostError(message)


async def until_loaded(
    manager: ModelManager, record: VersionRecord, grown_from: VersionRecord | None = None
) -> LoadedVersion:
    """Returns a version that the caller holds, once it has loaded. Raises if the next try at it fails.

    Raises NotFoundError if the version leaves the record, or if `grown_from` does or is unloaded.
    """
    earlier = manager.status(record.name).last_failure(record)
    while (loaded := (status := manager.status(record.name)).loaded(record)) is None:
        if (failure := status.last_failure(record)) and failure is not earlier:
            raise (HostError if failure.is_host_fault else ConversionError)(failure.message)
        is_orphan = grown_from and (status.stored.is_unloaded or not status.stored.has(grown_from.key))
        if (is_orphan or status.progress(record) is None) and not manager.is_stopping:
            raise NotFoundError(f"version {record.version} of model {record.name!r} has changed; try again")
        await manager.next_change(record.name)
    return loaded


async def until_settled(manager: ModelManager, name: str, timeout_s: float) -> None:
    """Returns once a model's swap is done and what it no longer needs is freed, or at the timeout."""
    with suppress(TimeoutError, CancelledError):
        async with asyncio.timeout(timeout_s):
            while (status := manager.status(name)).is_swapping or status.is_freeing:
                await manager.next_change(name)


async def until_swapped(manager: ModelManager, name: str, timeout_s: float) -> None:
    """Returns once a model's default version and its canary have loaded or failed, or at the timeout."""
    with suppress(TimeoutError, CancelledError):
        async with asyncio.timeout(timeout_s):
            while manager.status(name).is_swapping:
                await manager.next_change(name)
