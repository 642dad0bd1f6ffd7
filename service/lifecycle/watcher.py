"""Notices what other processes change in the data directory. It polls, since inotify misses other hosts."""

import asyncio
import logging
import time
from collections.abc import Sequence

from engines.files import describe_error
from service.lifecycle.manager import ModelManager
from service.telemetry.counts import FOLLOWED_TO, READY
from service.telemetry.ledger import Ledger

logger = logging.getLogger("trtserve")

_POLL_S = 0.2
_PAUSE_PER_SCAN = 20
"""The pause is at least this many times the CPU time of a scan, so that many models do not slow requests."""
_SIBLING_POLL_S = 0.01
_SIBLING_WAIT_S = 60


async def watch(manager: ModelManager, ledger: Ledger) -> None:
    """Refreshes the manager until cancelled, and tells the other workers how far this one has followed."""
    looked_at, logged_error, pause_s = time.monotonic(), None, _POLL_S
    error: Exception | None
    swapping_since: dict[str, float] = {}
    while True:
        await asyncio.sleep(pause_s)
        began_at = time.monotonic()
        try:
            scan = await manager.refresh_all()
            await manager.forget_ended_canaries()
            error, pause_s = scan.error, max(_POLL_S, _PAUSE_PER_SCAN * scan.cpu_s)
        except (OSError, RuntimeError) as raised:  # The second is for a thread that could not be started.
            error = raised
        if error is not None:
            if logged_error != describe_error(error):
                logged_error = describe_error(error)
                logger.error("the data directory cannot be read, so some changes wait: %s", logged_error)
        else:
            logged_error = None
        swapping_since = {name: swapping_since.get(name, looked_at) for name in manager.swapping()}
        looked_at = began_at
        ledger.own[FOLLOWED_TO] = min(swapping_since.values(), default=looked_at)


async def wait_for_siblings(siblings: Sequence[Ledger]) -> None:
    """Waits for this server's other workers, so that a caller's next request sees its change on any of them."""
    now = time.monotonic()
    while any(other.own[READY] and other.own[FOLLOWED_TO] < now for other in siblings):
        if time.monotonic() > now + _SIBLING_WAIT_S:
            logger.warning(
                "another worker is still loading this change, and serves the old version meanwhile"
            )
            return
        await asyncio.sleep(_SIBLING_POLL_S)
