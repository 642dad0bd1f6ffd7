"""A read-only view of one model in this process, for the admin routes, the index, readiness and statistics."""

from dataclasses import dataclass
from functools import cached_property

from service.inference.leases import Lease
from service.lifecycle import policy
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.registry import Failure, ModelState
from service.store.interface import Interface
from service.store.records import VersionRecord
from service.store.snapshot import StoredModel


@dataclass(frozen=True)
class Progress:
    stage: str
    fraction: float
    is_new: bool
    """Whether this is the version's first build, and not the load of one that was built before."""


class ModelStatus:
    """Says how one model stands in this process. Use it on the event loop, before the next `await`."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self.stored: StoredModel = state.stored

    @property
    def serving(self) -> LoadedVersion | None:
        """The version that answers requests which name no number."""
        return self._state.loaded[self._state.serving] if self._state.serving else None

    @property
    def canary(self) -> LoadedVersion | None:
        """The version that answers a share of those requests."""
        return self._state.loaded[self._state.canary] if self._state.canary else None

    @property
    def canary_fault(self) -> str | None:
        """Why the default answers the canary's share of the requests in this process, if it does."""
        record = policy.canary_version(self.stored)
        if record is None or self._state.canary is not None:
            return self.stored.canary_damage
        if failure := self.last_failure(record):
            return (
                f"version {record.version} did not load, so the default answers its share: {failure.message}"
            )
        return f"version {record.version} is not loaded yet, so the default answers its share"

    def interface(self, record: VersionRecord) -> Interface | None:
        """Returns None for a version that is not built, or that only an earlier release has loaded."""
        if loaded := self.loaded(record):
            return loaded.interface
        return record.interface if record.state == "ready" else None

    def baseline(self, record: VersionRecord) -> tuple[int, Interface] | None:
        """Returns the version to compare one with: the one that serves or, for that, the one that it replaced."""
        if (serving := self.serving) is None:
            return None
        if serving.record.version != record.version:
            return serving.record.version, serving.interface
        if self._state.replaced is not None or self.stored.pinned is not None:
            return self._state.replaced
        earlier = self.stored.newest_ready(below=record.version)
        interface = earlier and self.interface(earlier)
        return (earlier.version, interface) if earlier and interface else None

    @cached_property
    def callable_numbers(self) -> dict[int, VersionRecord]:
        """Each number that a request can name, with the version that answers it."""
        return policy.callable_numbers(self.stored)

    def loaded(self, record: VersionRecord) -> LoadedVersion | None:
        return self._state.loaded.get(record.key)

    def leased(self, lease: Lease) -> LoadedVersion:
        """Returns the version that a lease is on, which may have been replaced since the lease was taken."""
        held = (*self._state.loaded.values(), *(drain.loaded for drain in self._state.drains))
        return next(loaded for loaded in held if loaded.served is lease.version)

    def failure(self, record: VersionRecord) -> Failure | None:
        """Returns why the version's last try failed, unless another try is running."""
        job = self._state.jobs.get(record.key)
        return None if job is not None and job.running is not None else self.last_failure(record)

    def last_failure(self, record: VersionRecord) -> Failure | None:
        return self._state.failures.get(record.key)

    def progress(self, record: VersionRecord) -> Progress | None:
        """Returns how far the version's build or load has come, or None if there is none."""
        if (job := self._state.jobs.get(record.key)) is None:
            return None
        return Progress(*job.progress, job.is_new)

    def can_serve(self, number: int | None) -> bool:
        """Whether a request for this number would be answered, if need be after loading a built version."""
        if number is None:
            return self._state.serving is not None
        if number in self._state.routes:
            return True
        record = self.callable_numbers.get(number)
        return record is not None and not (
            record.key in self._state.jobs or record.key in self._state.failures
        )

    @property
    def is_swapping(self) -> bool:
        """Whether the version that should be the default, or the canary, is still on its way."""
        return any(
            record is not None and record.key in self._state.jobs and record.key not in self._state.failures
            for record in (policy.default_version(self.stored), policy.canary_version(self.stored))
        )

    @property
    def is_freeing(self) -> bool:
        """Whether a version is being unloaded, or the build of a deleted one has yet to stop."""
        return bool(self._state.drains) or not all(
            self.stored.has(key) or key in self._state.trials for key in self._state.jobs
        )

    @property
    def all_loaded(self) -> list[LoadedVersion]:
        return list(self._state.loaded.values())

    @property
    def is_stale(self) -> bool:
        """Whether the version that should serve did not load, or is unknown because of damage."""
        default = policy.default_version(self.stored)
        return policy.is_damaged(self.stored) or (default is not None and default.key in self._state.failures)

    @property
    def blocks_strict_readiness(self) -> bool:
        return self.is_stale or (policy.is_expected_to_serve(self.stored) and self._state.serving is None)
