"""The engine cache as a server knows it: each entry with the versions that use it."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from engines.cache import EngineCache
from service.handlers.cache import cache_status, delete_entry
from service.lifecycle.manager import ModelManager
from service.telemetry.counts import LAST_AT
from service.telemetry.ledger import Ledger
from service.telemetry.totals import version_totals


class Engines:
    def __init__(self, cache: EngineCache, manager: ModelManager, ledgers: Sequence[Ledger]) -> None:
        self._cache, self._manager, self._ledgers = cache, manager, ledgers

    async def status(self) -> dict[str, Any]:
        """Returns the cache's status. `last_request` is None if this server has answered none from an engine."""
        status = await asyncio.to_thread(cache_status, self._cache)
        totals = await asyncio.to_thread(version_totals, self._ledgers)
        users = self._versions_by_engine()
        for entry in status["engines"]:
            versions = users.get(entry["key"], [])
            last_at = max((totals[each].cells[LAST_AT] for each in versions if each in totals), default=0)
            entry["versions"] = [{"name": name, "version": number} for name, number in versions]
            entry["last_request"] = (
                datetime.fromtimestamp(last_at, UTC).isoformat(timespec="seconds") if last_at else None
            )
        return status

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(delete_entry, self._cache, key)

    def _versions_by_engine(self) -> dict[str, list[tuple[str, int]]]:
        users = defaultdict[str, list[tuple[str, int]]](list)
        for status in self._manager.statuses():
            for record in status.stored.versions.values():
                # The stored report may be from a host with another GPU, and so name another engine.
                if engine := (status.loaded(record) or record).engine:
                    users[engine.key].append((record.name, record.version))
        return users
