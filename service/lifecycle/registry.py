"""What this process knows and holds of one model. Private to this package, and used on the event loop."""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from engines.errors import TrtserveError
from service.inference.leases import ServedVersion
from service.lifecycle import policy
from service.lifecycle.activity import Activity
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.split import Split
from service.store.interface import Interface, changes
from service.store.labels import Labels
from service.store.records import VersionKey, VersionRecord
from service.store.snapshot import StoredModel
from service.threads import on_own_thread

logger = logging.getLogger("trtserve")

_DRAIN_POLL_S = 0.005


@dataclass(frozen=True)
class Trial:
    """A changed mounted folder or a wider plan, which must load here before it is put on record."""

    record: VersionRecord
    labels: Labels
    log: list[str] = field(default_factory=list)
    """Receives the lines of its build log."""


@dataclass(eq=False)
class Job:
    """A version that is wanted and not loaded. The job lasts through any number of tries."""

    record: VersionRecord
    is_new: bool
    """Whether the version was queued when the job began. Its status then shows progress until the job ends."""
    trial: Trial | None = None
    serving: int | None = None
    """The model's version that serves meanwhile."""
    is_urgent: bool = False
    missed_cache: bool = False
    failures: int = 0
    not_before: float = 0.0
    """A time of `time.monotonic`."""
    running: Activity | None = None
    """The try that is running."""
    elsewhere: Activity | None = None
    """The progress of another process's build, as the last try found it."""
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """Holds the id of the request that caused the job, for the log."""

    @property
    def needs_build(self) -> bool:
        return self.missed_cache or self.record.state == "queued"

    @property
    def progress(self) -> tuple[str, float]:
        """The stage, and the fraction that is done."""
        for activity in (self.running, self.elsewhere):
            if activity is not None and activity.stage != "queued":
                return activity.stage, activity.progress
        return "queued", 0.0


@dataclass(frozen=True)
class Failure:
    """Why the last try at a version failed. It may say something of this host alone, so it is not stored."""

    message: str
    is_host_fault: bool
    count: int
    """How many tries in a row have failed."""
    at: float


class Drain:
    """Frees a version that is out of requests' reach, once its last lease has ended."""

    def __init__(self, loaded: LoadedVersion, on_end: Callable[["Drain"], None]) -> None:
        self.loaded = loaded
        self._deadline_timer: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run(on_end))

    def limit(self, timeout_s: float) -> None:
        """Fails the requests that still use the version after this long. Only the first limit counts."""
        if self._deadline_timer is None:
            model = self.loaded.served.model
            reason = "the model was unloaded, and the request had not finished within --drain-timeout"
            self._deadline_timer = asyncio.get_running_loop().call_later(timeout_s, model.abandon, reason)

    async def _run(self, on_end: Callable[["Drain"], None]) -> None:
        try:
            while self.loaded.served.open_leases:
                await asyncio.sleep(_DRAIN_POLL_S)
            await on_own_thread(self.loaded.close)
        except (TrtserveError, OSError) as error:
            logger.error("%s version %d could not be unloaded: %s", *self.loaded.served.id, error)
        finally:
            if self._deadline_timer is not None:
                self._deadline_timer.cancel()
            on_end(self)


@dataclass(eq=False)
class ModelState:
    """One model's snapshot, loaded versions and jobs. Only the manager changes these."""

    stored: StoredModel
    read_number: int = 0
    """Orders the reads of `stored`, which may end out of order."""
    serving: VersionKey | None = None
    replaced: tuple[int, Interface] | None = None
    """The number and the interface of the version that served here before `serving`."""
    canary: VersionKey | None = None
    split: Split | None = None
    """Set while the canary is loaded, and so takes its share."""
    loaded: dict[VersionKey, LoadedVersion] = field(default_factory=dict)
    routes: dict[int | None, ServedVersion] = field(default_factory=dict)
    """The loaded version that answers each number. None stands for a request with no number."""
    jobs: dict[VersionKey, Job] = field(default_factory=dict)
    failures: dict[VersionKey, Failure] = field(default_factory=dict)
    holds: Counter[VersionKey] = field(default_factory=Counter)
    """How many callers need each version loaded."""
    trials: dict[VersionKey, Trial] = field(default_factory=dict)
    spares: dict[VersionKey, float] = field(default_factory=dict)
    """Versions that requests have named by number, each with the `time.perf_counter` at which one did."""
    drains: set[Drain] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set, and replaced, whenever any of the above has changed."""

    @property
    def is_empty(self) -> bool:
        return self.stored.fingerprint is None and not (self.loaded or self.jobs or self.holds or self.drains)

    @property
    def ensembles(self) -> list[VersionRecord]:
        """The versions that are ensembles, and are loaded or on their way."""
        records = (
            *(each.record for each in self.loaded.values()),
            *(job.record for job in self.jobs.values()),
        )
        return [record for record in records if record.kind == "ensemble"]

    @property
    def held(self) -> set[VersionKey]:
        """The trials, and those of the other held versions that are still on record."""
        return {*self.trials, *filter(self.stored.has, self.holds)}

    def last_used(self, key: VersionKey) -> float:
        """Returns when a request last asked for a spare."""
        loaded = self.loaded.get(key)
        return max(self.spares[key], loaded.served.leased_at) if loaded else self.spares[key]

    def in_process(self, named: Collection[int]) -> policy.InProcess:
        """Returns what the policy needs to know. `named` has the numbers by which ensembles call the model."""
        spares = {key: self.last_used(key) for key in self.spares}
        return policy.InProcess(
            self.serving, self.loaded, self.failures, self.held, spares, named, self.canary
        )

    def serve(self, decision: policy.Decision) -> None:
        """Takes the default and the canary from a decision, before the versions that they replace are unloaded."""
        if decision.serving is None:
            self.replaced = None
        elif self.serving is not None and self.serving.without_growth() != decision.serving.without_growth():
            self.replaced = self.serving.version, self.loaded[self.serving].interface
            versions = self.stored.name, decision.serving.version, self.serving.version
            for change in changes(self.replaced[1], self.loaded[decision.serving].interface):
                logger.warning("%s version %d against version %d: %s", *versions, change.text)
        self.serving, self.canary = decision.serving, decision.canary
        if self.canary is None or self.stored.canary is None:
            self.split = None
        elif self.split is None or self.split.percent != self.stored.canary.percent:
            self.split = Split(self.stored.canary.percent)

    @property
    def served_canary(self) -> ServedVersion | None:
        return self.loaded[self.canary].served if self.canary else None

    def is_canary(self, served: ServedVersion) -> bool:
        return self.canary is not None and self.canary.version == served.id.version

    def update_routes(self) -> None:
        self.routes = {
            number: self.loaded[key].served
            for number, key in policy.routes(self.stored, self.serving, self.loaded).items()
        }

    def limit_drains(self, timeout_s: float, *, is_closing: bool) -> None:
        """A swap waits for every request in flight. An unload or a delete waits only so long."""
        for drain in self.drains:
            is_deleted = (
                drain.loaded.record.version not in self.stored.versions and not self.stored.is_mounted
            )
            if is_deleted or self.stored.is_unloaded or is_closing:
                drain.limit(timeout_s)

    def forget_old_failures(self) -> None:
        """Drops the failures of versions that are no longer on record, or are on record as failed."""
        self.failures = {
            key: failure
            for key, failure in self.failures.items()
            if key in self.trials or self.stored.has(key)
        }

    def announce_change(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
