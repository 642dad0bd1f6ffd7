"""Loads and unloads models so that this process serves the versions recorded on disk."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from converters.converter import Converter
from converters.errors import CancelledError
from engines.errors import HostError
from service.errors import NotFoundError, UnavailableError
from service.inference.leases import Lease, ServedVersion
from service.lifecycle import policy
from service.lifecycle.engine_loader import EngineLoader, Grow
from service.lifecycle.eviction import Evictor
from service.lifecycle.gpus import Gpus
from service.lifecycle.jobs import JobRunner
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.loader import Loader
from service.lifecycle.members import Members
from service.lifecycle.python_loader import PythonLoader
from service.lifecycle.registry import Drain, Failure, Job, ModelState, Trial
from service.lifecycle.schedule import retry_pause_s
from service.lifecycle.status import ModelStatus
from service.settings import Settings
from service.store.records import VersionKey, VersionRecord
from service.store.repository import Repository
from service.store.scan import Scan, scan
from service.store.snapshot import StoredModel
from service.telemetry.ledger import Ledger
from service.threads import on_own_thread

logger = logging.getLogger("trtserve")

T = TypeVar("T")

_KINDS = {"python": "as a Python model", "ensemble": "as an ensemble"}
_LOAD_WAIT_S = 10
_MAX_REFUSAL_S = 30
"""For how long after a failed load requests are refused, at most, before one causes another try."""


class ModelManager:
    """The only writer of what is loaded. It implements `Leases`, and is used on the event loop.

    Every event ends in `_settle`, which asks the policy what one model should have, and carries that out.
    """

    def __init__(
        self, repository: Repository, converter: Converter, settings: Settings, ledger: Ledger, grow: Grow
    ) -> None:
        self._repository, self._drain_timeout_s = repository, settings.drain_timeout
        self._models: dict[str, ModelState] = {}
        self._read_numbers = itertools.count(1)
        self._is_loading = self._is_serving = True
        self.failed = asyncio.Event()
        """Set once a GPU's context is dead or a run is stuck. Only a new process can serve after that."""
        self.failure_reason = ""
        loop = asyncio.get_running_loop()
        self.gpus = Gpus(
            settings.devices if converter.target.gpu else [],
            settings.gpu_memory_per_worker,
            lambda reason: loop.call_soon_threadsafe(self._fail, reason),
        )
        evictor = Evictor(self._models.values, self._drop_spare, loop)
        engines = EngineLoader(repository.files, converter, settings, ledger, self.gpus, evictor, grow, loop)
        self.members = Members(self)
        python = PythonLoader(self, settings, ledger, settings.devices if converter.target.gpu else [], loop)
        loader = Loader(engines, python, self.members, self, settings, ledger, loop)
        self._jobs = JobRunner(repository, loader, ledger, self._end_try)

    # Requests

    def find(self, name: str, version: int | None) -> ServedVersion | None:
        state = self._models.get(name)
        return state.routes.get(version) if state else None

    def choose(self, name: str, version: int | None) -> ServedVersion | None:
        if (state := self._models.get(name)) is None:
            return None
        if state.split is not None and version is None and state.split.draw():
            return state.served_canary
        return state.routes.get(version)

    def confirm(self, chosen: ServedVersion, version: int | None) -> ServedVersion | None:
        if (state := self._models.get(chosen.id.name)) is None:
            return None
        return (
            state.served_canary if version is None and state.is_canary(chosen) else state.routes.get(version)
        )

    def put_back(self, chosen: ServedVersion, version: int | None) -> None:
        if version is None and (state := self._models.get(chosen.id.name)) and state.split is not None:
            state.split.put_back(state.is_canary(chosen))

    async def lease(self, name: str, version: int | None) -> Lease:
        try:
            async with asyncio.timeout(_LOAD_WAIT_S):
                if self.find(name, version) is None:
                    await self.refresh(name)
                while (served := self.find(name, version)) is None:
                    if lease := await self._load_for_request(name, version):
                        return lease
        except TimeoutError:
            raise UnavailableError(f"model {name!r} is still loading; try again shortly") from None
        return served.lease()

    async def _load_for_request(self, name: str, version: int | None) -> Lease | None:
        """Returns None if another version has become the one to answer."""
        record = policy.version_for_request(self.status(name).stored, version)
        state = self._models[name]
        earlier = state.failures.get(record.key)
        if earlier and time.monotonic() < earlier.at + min(retry_pause_s(earlier.count), _MAX_REFUSAL_S):
            raise _did_not_load(record, earlier)
        if version is not None:
            state.spares[record.key] = time.perf_counter()
        with self.hold(record):
            while policy.version_for_request(state.stored, version).key == record.key:
                if served := state.routes.get(version):
                    return served.lease()
                if (failure := state.failures.get(record.key)) and failure is not earlier:
                    raise _did_not_load(record, failure)
                await self.next_change(name)
        return None

    # What the process has

    def status(self, name: str) -> ModelStatus:
        """Returns a model's state as of the last refresh. An unknown model has no versions."""
        return ModelStatus(self._models.get(name) or ModelState(StoredModel(name)))

    def statuses(self) -> list[ModelStatus]:
        return [ModelStatus(self._models[name]) for name in sorted(self._models)]

    def swapping(self) -> list[str]:
        """Returns the models whose default version or canary is still on its way."""
        return [name for name, state in self._models.items() if state.jobs and ModelStatus(state).is_swapping]

    @property
    def queued_builds(self) -> int:
        return self._jobs.queued_builds

    @property
    def is_stopping(self) -> bool:
        return not self._is_loading

    async def next_change(self, name: str) -> None:
        """Waits until a model's status may have changed. Raises once nothing more will load."""
        if not self._is_loading:
            raise CancelledError(self.failure_reason or "the server is shutting down; try again later")
        if state := self._models.get(name):
            await state.changed.wait()

    # Following the disk

    async def refresh(self, name: str) -> ModelStatus:
        """Reads a model's records again if they have changed, and acts on them."""
        known = self._models[name].stored if name in self._models else None
        number = next(self._read_numbers)
        self._accept(await asyncio.to_thread(self._repository.read, name, known), number)
        return self.status(name)

    async def refresh_all(self) -> Scan:
        known = {name: state.stored for name, state in self._models.items()}
        number = next(self._read_numbers)
        found = await asyncio.to_thread(scan, self._repository, known)
        for stored in found.changed:
            self._accept(stored, number)
        return found

    async def forget_ended_canaries(self) -> None:
        for name in [name for name, state in self._models.items() if state.stored.has_ended_canary]:
            with suppress(OSError, HostError):  # The disk may be read-only, and the record has no effect.
                await self.change(name, partial(self._repository.forget_ended_canary, name))

    def report_cache_hits(self) -> None:
        """Makes each built version's next load update its record, so that its status shows the cache hit."""
        for state in self._models.values():
            for record in state.stored.versions.values():
                if record.state == "ready" and record.key not in state.loaded:
                    self._jobs.report_next_load(record)

    async def change(self, name: str, write: Callable[[], T]) -> T:
        """Runs a function that changes a model's records, and then acts on the change."""
        result = await on_own_thread(write)
        await self._refresh_or_leave_to_watcher(name)
        return result

    async def _refresh_or_leave_to_watcher(self, name: str) -> None:
        try:
            await self.refresh(name)
        except OSError as error:
            logger.warning("%s: its records are read again shortly, after %s", name, error)

    def _accept(self, stored: StoredModel, read_number: int) -> None:
        state = self._models.setdefault(stored.name, ModelState(StoredModel(stored.name)))
        if read_number < state.read_number:
            return
        before, state.stored, state.read_number = state.stored, stored, read_number
        if stored is not before:
            for damage in stored.damages - before.damages:
                logger.error("%s: %s", stored.name, damage)
            self._settle(state)

    # Holding

    @contextmanager
    def hold(self, record: VersionRecord, trial: Trial | None = None) -> Iterator[None]:
        """Loads a version, trying again at once if it has failed, and keeps it loaded until the block ends."""
        state = self._models.setdefault(record.name, ModelState(StoredModel(record.name)))
        key = record.key
        state.holds[key] += 1
        if trial is not None:
            state.trials[key] = trial
        self.retry_now(record)
        if trial is not None or state.holds[key] == 1:
            self._settle(state)
        try:
            yield
        finally:
            state.holds -= Counter([key])
            if trial is not None:
                del state.trials[key]
            if trial is not None or key not in state.holds:
                self._settle(state)

    def retry_now(self, record: VersionRecord) -> None:
        """Ends the pause after a version's last failure, if it has one."""
        if (state := self._models.get(record.name)) and (job := state.jobs.get(record.key)):
            self._jobs.hurry(job)

    # Carrying out the policy

    def _settle(self, state: ModelState) -> None:
        present = state.in_process(self.members.numbers_named(state.stored.name))
        decision = policy.decide(state.stored, present) if self._is_serving else policy.Decision(None, set())
        if decision.serving is not None and decision.serving != state.serving:
            now = state.loaded[decision.serving]
            how = f"on {now.conversion.runs_on}" if now.conversion else _KINDS[now.record.kind]
            logger.info("%s version %d is serving, %s", *now.served.id, how)
            for ensemble in self.members.ensembles_of(state.stored.name):
                self.retry_now(ensemble)  # It may have failed for want of this member.
        if decision.canary is not None and decision.canary != state.canary:
            logger.info("%s version %d is the canary", state.stored.name, decision.canary.version)
        state.serve(decision)
        state.spares = {key: at for key, at in state.spares.items() if key in decision.wanted}
        for key in state.loaded.keys() - decision.wanted:
            state.drains.add(Drain(state.loaded.pop(key), partial(self._end_drain, state)))
        state.limit_drains(self._drain_timeout_s, is_closing=not self._is_serving)
        self._update_jobs(state, decision.wanted - state.loaded.keys() if self._is_loading else set())
        state.update_routes()
        state.forget_old_failures()
        state.announce_change()
        if state.is_empty and self._models.get(state.stored.name) is state:
            del self._models[state.stored.name]
        for name in self.members.note(state.stored.name, state.ensembles):
            if member := self._models.get(name):
                self._settle(member)

    def _update_jobs(self, state: ModelState, missing: set[VersionKey]) -> None:
        for key, job in list(state.jobs.items()):
            if key not in missing and self._jobs.cancel(job):
                del state.jobs[key]
        default, held = policy.default_version(state.stored), state.held
        serving = state.serving.version if state.serving else None
        to_serve = {record.key for record in (default, policy.canary_version(state.stored)) if record}
        for key in sorted(missing):
            trial = state.trials.get(key)
            if trial is not None and state.stored.has(key):
                trial = None  # The version is on record, so it loads as any other does.
            record = trial.record if trial else state.stored.versions[key.version]
            if key not in state.jobs:
                state.jobs[key] = self._jobs.add(record)
            is_swap = key in to_serve and state.serving is not None
            is_urgent = trial is None and record.state == "ready" and (key in held or is_swap)
            self._jobs.update(state.jobs[key], record, trial, serving, is_urgent=is_urgent)

    def _end_drain(self, state: ModelState, drain: Drain) -> None:
        state.drains.remove(drain)
        if state.serving is None and (default := policy.default_version(state.stored)):
            self.retry_now(default)  # It may have failed for want of the memory that is free now.
        self._settle(state)

    def _drop_spare(self, state: ModelState, key: VersionKey) -> None:
        del state.spares[key]
        self._settle(state)

    async def _end_try(self, job: Job, outcome: LoadedVersion | Failure | None) -> None:
        """Takes the outcome of one try at a job. None means that the job should be tried again."""
        name, key = job.record.name, job.record.key
        if job.trial is None:  # The try may have changed the record.
            await self._refresh_or_leave_to_watcher(name)
        state = self._models[name]
        self._jobs.end_try(job, is_done=isinstance(outcome, LoadedVersion))
        if isinstance(outcome, LoadedVersion):
            state.loaded[key] = outcome
            del state.jobs[key]
            state.failures.pop(key, None)
        elif outcome is not None:
            state.failures[key] = outcome
            state.spares.pop(key, None)
        self._settle(state)

    # Stopping

    def stop_loading(self) -> None:
        """Cancels every build and load. New versions stay queued, for the next start."""
        self._is_loading = False
        for state in list(self._models.values()):
            self._settle(state)

    def abandon_requests(self, reason: str) -> None:
        """Fails every request that is waiting or running, on any model, and every later one."""
        for state in self._models.values():
            for loaded in (*state.loaded.values(), *(drain.loaded for drain in state.drains)):
                loaded.served.model.abandon(reason)

    async def close(self, timeout_s: float) -> bool:
        """Unloads everything. Returns False if some thread had not ended in time."""
        self._is_serving = False
        self.stop_loading()
        try:
            async with asyncio.timeout(timeout_s):
                for state in list(self._models.values()):
                    while state.jobs or state.drains:
                        await state.changed.wait()
        except TimeoutError:
            return False
        return True

    def _fail(self, reason: str) -> None:
        if not self.failed.is_set():
            logger.error("%s", reason)
            self.failure_reason = reason
            self.failed.set()
        self.stop_loading()
        self.abandon_requests(self.failure_reason)


def _did_not_load(record: VersionRecord, failure: Failure) -> NotFoundError | UnavailableError:
    """An ensemble that lacks a member gets the same status whether or not it was loaded before that went."""
    error = NotFoundError if record.kind == "ensemble" and not failure.is_host_fault else UnavailableError
    return error(f"version {record.version} of model {record.name!r} did not load: {failure.message}")
