"""Makes room on a GPU by unloading spare versions."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from engines.cuda.budget import Account
from service.lifecycle.registry import Drain, ModelState
from service.lifecycle.schedule import Spare, choose_victims
from service.store.records import VersionKey

logger = logging.getLogger("trtserve")

Victim: TypeAlias = tuple[ModelState, VersionKey]

_POLL_S = 0.005
_GROWTH_WAIT_S = 5


class Evictor:
    """The threads that load and run models call it. It chooses on the event loop, and the manager unloads."""

    def __init__(
        self,
        states: Callable[[], Iterable[ModelState]],
        unload: Callable[[ModelState, VersionKey], None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._states, self._unload, self._loop = states, unload, loop

    def make_room(self, account: Account, lacking_bytes: int) -> bool:
        """Frees memory, or waits for some that is about to be freed. False if no more can be had."""
        return asyncio.run_coroutine_threadsafe(self._make_room(account, lacking_bytes), self._loop).result()

    def unload_spares(self) -> bool:
        """Unloads every spare on a GPU. False if there was none."""
        return asyncio.run_coroutine_threadsafe(self._unload_spares(), self._loop).result()

    async def _make_room(self, account: Account, lacking_bytes: int) -> bool:
        # A buffer that grows for a request waits only for idle versions: a busy one may be waiting for it.
        is_growth = account.is_warm
        if not is_growth and any(map(_may_free_memory_soon, self._states())):
            await asyncio.sleep(_POLL_S)
            return True
        spares = []
        for state, key in self._spares():
            loaded = state.loaded[key]
            other = loaded.accounts.get(account.budget.device_index)
            if other is not None and other is not account and not (is_growth and loaded.served.open_leases):
                spares.append(Spare((state, key), other.held.total, state.last_used(key)))
        return await self._evict(choose_victims(spares, lacking_bytes), _GROWTH_WAIT_S if is_growth else None)

    async def _unload_spares(self) -> bool:
        return await self._evict(self._spares(), None)

    def _spares(self) -> list[Victim]:
        return [
            (state, key)
            for state in self._states()
            for key in state.spares
            if key in state.loaded
            and state.loaded[key].accounts
            and key not in {state.serving, state.canary, *state.held}
        ]

    async def _evict(self, victims: Collection[Victim], timeout_s: float | None) -> bool:
        drains: list[Drain] = []
        for state, key in victims:
            logger.info(
                "%s version %d is unloaded to make room on the GPU, and loads again on demand",
                state.stored.name,
                key.version,
            )
            self._unload(state, key)
            drains += [drain for drain in state.drains if drain.loaded.record.key == key]
        if not drains:
            return False
        _, unfinished = await asyncio.wait([drain.task for drain in drains], timeout=timeout_s)
        return not unfinished


def _may_free_memory_soon(state: ModelState) -> bool:
    """Whether a version is being unloaded, or has its memory and has yet to replace another or become a spare."""
    return (
        any(drain.loaded.accounts for drain in state.drains)
        or any(job.running and job.running.holds_gpu_memory for job in state.jobs.values())
        or any(key in state.loaded and key not in (state.serving, state.canary) for key in state.held)
    )
