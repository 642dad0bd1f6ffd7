"""The counts of all of a server's workers: as Triton's statistics, as metrics, and for the console."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from converters.target import Target
from engines.cuda.readings import read_gpus
from service import __version__
from service.errors import RequestError
from service.lifecycle.manager import ModelManager
from service.settings import Settings
from service.store.records import StepConfig
from service.telemetry import counts
from service.telemetry.ledger import Ledger
from service.telemetry.metrics import MetricsPage
from service.telemetry.totals import VersionTotals, own_totals, version_totals

_SAMPLED_S = 0.2
_SERVER_ID = secrets.token_hex(8)
"""Made before the fork, so the workers whose counts are summed share it, and it lasts as those counts do."""


class Statistics:
    def __init__(
        self,
        manager: ModelManager,
        target: Target,
        settings: Settings,
        ledger: Ledger,
        ledgers: Sequence[Ledger],
    ) -> None:
        """`ledger` is this worker's, and `ledgers` has those of all the server's workers."""
        self._manager, self._target, self._settings = manager, target, settings
        self.ledger, self._ledgers = ledger, ledgers
        self.siblings = [other for other in ledgers if other is not ledger]
        self._page = MetricsPage(target, settings.devices)

    async def keep_publishing(self) -> None:
        """Keeps this worker's levels fresh for the other workers, which may be the ones to answer a scrape."""
        while self.siblings:
            began_at = time.perf_counter()
            self._publish_levels()
            await asyncio.sleep(max(_SAMPLED_S, 50 * (time.perf_counter() - began_at)))

    async def of_all_models(self) -> dict[str, Any]:
        return {"model_stats": [self._entry(*key, found) for key, found in (await self._listed()).items()]}

    async def of_model(self, name: str, version: int | None) -> dict[str, Any]:
        totals = await asyncio.to_thread(version_totals, self._ledgers, name)
        status = await self._manager.refresh(name)
        serving = status.serving.record.version if status.serving else None
        numbers = [
            number
            for number in status.stored.versions
            if version in (None, number) and (status.can_serve(number) or number == serving)
        ]
        if not numbers:
            what = f"model {name[:140]!r}" + (f" version {version}" if version is not None else "")
            raise RequestError(
                f"requested {what} is not available; /v2/repository/index lists those that are"
            )
        return {
            "model_stats": [self._entry(name, n, totals.get((name, n)) or VersionTotals()) for n in numbers]
        }

    async def metrics(self) -> str:
        versions = await self._listed()
        return await asyncio.to_thread(self._page.render, own_totals(self._ledgers), versions.items())

    async def server(self) -> dict[str, Any]:
        """Returns what the server is and what it has done in one answer, since two could come from two servers."""
        gpus = await asyncio.to_thread(read_gpus, self._settings.devices) if self._target.gpu else []
        versions = await self._listed()
        own = own_totals(self._ledgers)
        return {
            "id": _SERVER_ID,
            "clock_seconds": time.monotonic(),
            "version": __version__,
            "builder": self._target.builder,
            "runs_on": self._target.runs_on,
            "workers": int(own[counts.READY]),
            "needs_api_key": bool(self._settings.api_key),
            "gpus": list(map(asdict, gpus)),
            "gpu_budget_bytes": int(own[counts.GPU_BUDGET_BYTES]),
            "latency_bounds_seconds": counts.LATENCY_BOUNDS_S,
            "versions": [_console_entry(*key, found) for key, found in versions.items()],
        }

    def _entry(self, name: str, version: int, totals: VersionTotals) -> dict[str, Any]:
        """Returns a version's entry in Triton's form, to which an ensemble adds its steps."""
        entry, record = (
            _triton_entry(name, version, totals),
            self._manager.status(name).stored.versions.get(version),
        )
        if record is not None and record.config is not None and record.kind == "ensemble":
            entry["ensemble_steps"] = list(map(self._step, record.config.steps))
        return entry

    def _step(self, step: StepConfig) -> dict[str, Any]:
        """`version` names the member's own entry. It is None while no version answers."""
        called = self._manager.find(step.model_name, step.model_version)
        return {
            "name": step.model_name,
            "version": called and str(called.id.version),
            "input_map": step.input_map,
            "output_map": step.output_map,
        }

    async def _listed(self) -> dict[tuple[str, int], VersionTotals]:
        """Returns the ready versions that are loaded or lately were. No request adds to these, so they are safe
        as labels."""
        self._publish_levels()
        listed = {}
        for (name, number), totals in (await asyncio.to_thread(version_totals, self._ledgers)).items():
            record = self._manager.status(name).stored.versions.get(number)
            if totals.is_listed and record is not None and record.state == "ready":
                listed[name, number] = totals
        return listed

    def _publish_levels(self) -> None:
        """Counts are written as they happen. Levels are sampled, which costs a request nothing."""
        statuses, cells = self._manager.statuses(), self.ledger.own
        cells[counts.STALE] = sum(status.is_stale for status in statuses)
        budgets = [  # Without a limit, every worker counts the same free memory as its own.
            each.size_bytes
            if each.limit_bytes
            else each.used_bytes + (each.size_bytes - each.used_bytes) // len(self._ledgers)
            for each in self._manager.gpus.budgets.values()
        ]
        cells[counts.GPU_BUDGET_BYTES] = min(budgets, default=0)
        self.ledger.set_levels(
            {
                loaded.served.id: (loaded.served.model.waiting, loaded.gpu_bytes.total)
                for status in statuses
                for loaded in status.all_loaded
            }
        )


def _triton_entry(name: str, version: int, totals: VersionTotals) -> dict[str, Any]:
    cells, successes = totals.cells, totals.successes
    return {
        "name": name,
        "version": str(version),
        "last_inference": int(cells[counts.LAST_AT] * 1000),
        "inference_count": int(cells[counts.ROWS]),
        "execution_count": totals.executions,
        "inference_stats": {
            "success": _duration(successes, totals.success_s),
            "fail": _duration(sum(cells[counts.FAILURES]), cells[counts.FAILED_S]),
            "queue": _duration(successes, cells[counts.QUEUE_S]),
            "compute_input": _duration(successes, cells[counts.INPUT_S]),
            "compute_infer": _duration(successes, cells[counts.INFER_S]),
            "compute_output": _duration(successes, cells[counts.OUTPUT_S]),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "response_stats": {},
        "batch_stats": [
            {
                "batch_size": rows,
                "compute_input": _duration(runs, 0),
                "compute_infer": _duration(runs, totals.seconds_by_size[rows]),
                "compute_output": _duration(runs, 0),
            }
            for rows, runs in sorted(totals.runs_by_size.items())
        ],
        "memory_usage": [],
    }


def _duration(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": round(seconds * 1e9)}


def _console_entry(name: str, version: int, totals: VersionTotals) -> dict[str, Any]:
    cells = totals.cells
    return {
        "name": name,
        "version": version,
        "loaded": bool(cells[counts.LOADED]),
        "gpu_bytes": int(cells[counts.GPU_BYTES]),
        "waiting": int(cells[counts.WAITING]),
        "requests": totals.successes,
        "failures": int(sum(cells[counts.FAILURES])),
        "batches": totals.executions,
        "batch_rows": int(cells[counts.BATCH_ROWS]),
        "latencies": list(map(int, cells[counts.LATENCIES])),
        "latency_counts": totals.latency_counts(),
        "idle_seconds": max(time.time() - cells[counts.LAST_AT], 0) if cells[counts.LAST_AT] else None,
    }
