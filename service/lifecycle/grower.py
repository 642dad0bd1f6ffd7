"""Builds a wider engine for a version whose requests lie outside its guessed ranges, and puts it on record."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import structs

from converters.converter import Conversion
from converters.errors import CancelledError
from converters.job import Growth
from engines.errors import NoRoomError, TrtserveError
from engines.files import describe_error
from service.errors import NotFoundError
from service.inference.out_of_range import NoGrowth
from service.lifecycle import growth
from service.lifecycle.activity import append_log
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.manager import ModelManager
from service.lifecycle.registry import Trial
from service.lifecycle.schedule import retry_pause_s
from service.lifecycle.waiting import until_loaded
from service.store.records import GrowthRefusal, VersionKey, VersionRecord
from service.store.repository import Repository

logger = logging.getLogger("trtserve")

_PAUSES_SKIPPED = 3
"""A build costs more than a load, so the pauses after failures start further along their schedule."""


@dataclass
class _Demand:
    """What one version's requests need, and how this process has fared in meeting that."""

    needed: Growth = field(default_factory=Growth)
    """Covers every request that was out of range since the last build began."""
    task: asyncio.Task[None] | None = None
    failures: int = 0
    error: str | None = None
    """Why the last try failed. The cause may pass, or hold for this host alone, so it is not stored."""
    not_before: float = 0.0


class Grower:
    """Runs one such build at a time, so that uploads keep their places. Used on the event loop.

    The wider plan is tried out beside the one that serves. Recording it changes the version's key, so every
    process then swaps to it, as to any new version.
    """

    def __init__(self, manager: ModelManager, repository: Repository) -> None:
        self._manager, self._repository = manager, repository
        self._demands: dict[tuple[str, VersionKey], _Demand] = {}
        self._turn = asyncio.Lock()

    def ask(self, record: VersionRecord, needed: Growth) -> NoGrowth | None:
        """Asks for a loaded version to take these sizes. Returns why no build will follow, if none will."""
        key = (record.name, record.key.without_growth())
        if (current := self._current(*key)) is None:
            return None  # The version is being replaced.
        stored, loaded = current
        if (wanted := growth.next_growth(_plan(loaded).signature, needed, stored.growth)) is None:
            return None
        if reason := growth.why_not_build(wanted, stored.growth):
            return NoGrowth(reason, may_pass=False)
        demand = self._demands.setdefault(key, _Demand())
        if demand.error is not None and time.monotonic() < demand.not_before:
            return NoGrowth(demand.error, may_pass=True)
        demand.needed = growth.union(demand.needed, needed)
        if demand.task is None:
            demand.task = asyncio.create_task(self._meet(demand, *key))
        return None

    def describe(self, record: VersionRecord) -> dict[str, Any]:
        """Returns the `growth` part of a version's status."""
        demand = self._demands.get((record.name, record.key.without_growth())) or _Demand()
        return {
            "building": demand.task is not None,
            "builds": record.growth.builds,
            "refused": [refusal.reason for refusal in record.growth.refusals],
            "error": demand.error,
        }

    def _current(self, name: str, key: VersionKey) -> tuple[VersionRecord, LoadedVersion] | None:
        """Returns the version's record and its loaded plan, unless one is gone or they differ."""
        status = self._manager.status(name)
        record = status.stored.versions.get(key.version)
        if record is None or record.key.without_growth() != key or (loaded := status.loaded(record)) is None:
            return None
        return record, loaded

    async def _meet(self, demand: _Demand, name: str, key: VersionKey) -> None:
        try:
            while demand.needed != Growth():
                async with self._turn:
                    needed, demand.needed = demand.needed, Growth()
                    if current := self._current(name, key):
                        await self._grow(*current, needed)
                        demand.error = None
        except (NotFoundError, CancelledError):  # The version has gone, or another process has grown it.
            pass
        except (TrtserveError, OSError) as error:
            demand.failures += 1
            demand.error = f"the last try failed: {describe_error(error)}"
            is_last = demand.failures >= growth.MAX_GROWTH_BUILDS
            pause_s = math.inf if is_last else retry_pause_s(demand.failures + _PAUSES_SKIPPED)
            demand.needed, demand.not_before = Growth(), time.monotonic() + pause_s
            logger.error("%s version %d could not grow: %s", name, key.version, describe_error(error))
        finally:
            demand.task = None
            if not demand.failures:
                del self._demands[name, key]

    async def _grow(self, record: VersionRecord, loaded: LoadedVersion, needed: Growth) -> None:
        """Builds the wider plan, and stores either that plan or the reason against it."""
        wanted = growth.next_growth(_plan(loaded).signature, needed, record.growth)
        if wanted is None or growth.why_not_build(wanted, record.growth):
            return
        history = structs.replace(record.growth, builds=record.growth.builds + 1)
        candidate = structs.replace(record, growth=structs.replace(history, bounds=wanted))
        trial = Trial(candidate, {name: list(each) for name, each in loaded.served.labels.items()})
        logger.info("%s version %d is building a wider engine", record.name, record.version)
        with self._manager.hold(candidate, trial):
            try:
                wider = await until_loaded(self._manager, candidate, grown_from=record)
            finally:
                await asyncio.to_thread(self._save_log, record, trial)
            built, is_padded = _plan(wider), bool(loaded.engine and loaded.engine.padding)
            changes: dict[str, Any]
            if reason := growth.why_not_swap(_plan(loaded), built, needed, is_padded=is_padded):
                refusals = [*history.refusals, GrowthRefusal(wanted, reason)]
                changes = {"growth": structs.replace(history, refusals=refusals)}
            else:
                _check_room_for_a_swap(loaded, wider)
                changes = {
                    "growth": candidate.growth,
                    "engine": wider.engine,
                    "verification": built.verification,
                    "interface": wider.interface,
                }
            await self._manager.change(
                record.name, partial(self._repository.amend_version, record, **changes)
            )
        if reason is None:
            logger.info("%s version %d has a wider engine", record.name, record.version)
        else:
            logger.warning("%s version %d keeps its engine: %s", record.name, record.version, reason)

    def _save_log(self, record: VersionRecord, trial: Trial) -> None:
        append_log(self._repository.files.log_path(record), ["A wider engine was tried:\n", *trial.log])


def _plan(loaded: LoadedVersion) -> Conversion:
    assert loaded.conversion is not None, "only an engine grows"
    return loaded.conversion


def _check_room_for_a_swap(old: LoadedVersion, wider: LoadedVersion) -> None:
    """Raises unless, once the old plan is unloaded, another as large as the wider one would fit each GPU."""
    for index, account in wider.accounts.items():
        freed_bytes = old.accounts[index].held.total if index in old.accounts else 0
        if account.budget.size_bytes - account.budget.used_bytes + freed_bytes < account.held.total:
            raise NoRoomError(f"a wider engine would leave GPU {index} no room for the model's next version")
