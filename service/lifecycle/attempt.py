"""One try at loading a version, with what it writes to the version's record. Runs on a thread of its own."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from converters.errors import (
    BuildNeededError,
    CancelledError,
    ConversionError,
    GpuFullError,
    VerificationError,
)
from engines.errors import DeviceLostError, HostError, NoRoomError, TrtserveError
from engines.files import describe_error
from service.errors import NotFoundError
from service.lifecycle.activity import Activity
from service.lifecycle.claim import remove_claim, try_claim
from service.lifecycle.loaded import LoadedVersion
from service.lifecycle.loader import Loader
from service.lifecycle.strikes import HeldBackError
from service.store.labels import Labels
from service.store.records import VersionRecord
from service.store.repository import Repository
from service.telemetry.counts import BUILDING, BUILDS_FAILED

logger = logging.getLogger("trtserve")


class Deferred(Enum):
    """A try that neither loaded the version nor failed."""

    NEEDS_BUILD = auto()
    """The cache has no plan, and this try was not allowed to build one."""
    LOOK_AGAIN = auto()
    """Another process is building the version, or its record has changed."""
    CANCELLED = auto()


@dataclass(frozen=True)
class Failed:
    """A failure that is not on record, and so may be tried again."""

    message: str
    is_host_fault: bool


Outcome: TypeAlias = LoadedVersion | Deferred | Failed


@dataclass(frozen=True)
class Attempt:
    """Loads a version, building it if need be. Only the holder of a queued version's claim stores the result."""

    repository: Repository
    loader: Loader
    record: VersionRecord
    activity: Activity
    count: Callable[[int, int], object]
    """Adds to one of the process's own counts."""
    trial_labels: Labels | None
    """Set for a trial: a load of a version that is not on record, and for which nothing is stored."""
    stores_report: bool
    """Whether to store how the engine was found, even if it came from the cache."""
    serving: int | None
    """The model's version that goes on serving meanwhile."""

    def run(self) -> Outcome:
        """Never raises."""
        try:
            if self.trial_labels is not None:
                return self._try_out(self.trial_labels)
            self.activity.log_to(self.repository.files.log_path(self.record))
            return self._build() if self.record.state == "queued" else self._load_ready()
        except Exception as error:
            return self._judge(error)

    def _try_out(self, labels: Labels) -> LoadedVersion:
        record = self.record
        if record.kind == "engine" and record.contents is None:
            record = self.loader.engines.read_contents(record, self.activity.monitor)
        return self.loader.load(record, record.grown, labels, self.activity)

    def _load_ready(self) -> LoadedVersion:
        loaded = self._load(self.record)
        if self.stores_report or loaded.was_built:
            with suppress(OSError, TrtserveError):  # A full disk must not keep a stored model from serving.
                self._store_ready(loaded)
        return loaded

    def _build(self) -> Outcome:
        directory = self.repository.files.directory(self.record)
        with try_claim(directory, self.activity) as is_ours:
            if not is_ours:
                return Deferred.LOOK_AGAIN
            record = self.repository.read(self.record.name).versions.get(self.record.version)
            outcome: Outcome = Deferred.LOOK_AGAIN
            if record is not None and record.state == "queued":
                if record.key != self.record.key:
                    return outcome
                outcome = self._build_claimed(record)
            if isinstance(outcome, LoadedVersion) or outcome is Deferred.LOOK_AGAIN:
                remove_claim(directory)
            return outcome

    def _build_claimed(self, record: VersionRecord) -> Outcome:
        doing = "building" if record.kind == "engine" else "loading"
        logger.info("%s version %d is %s", record.name, record.version, doing)
        self.count(BUILDING, 1)
        try:
            loaded = self._load(record)
            self.loader.check_against_ensembles(loaded, self.activity)
        except Exception as error:
            outcome = self._judge(error)
            if not isinstance(outcome, Failed) or outcome.is_host_fault:
                return outcome
            report = error.verification if isinstance(error, VerificationError) else None
            message = record.inherited.added_to(outcome.message) if record.inherited else outcome.message
            self.repository.amend_version(record, state="failed", error=message, verification=report)
            self.count(BUILDS_FAILED, 1)
            return Deferred.LOOK_AGAIN
        finally:
            self.count(BUILDING, -1)
        try:
            self._store_ready(loaded)
        except BaseException:
            loaded.close()
            raise
        return loaded

    def _load(self, record: VersionRecord) -> LoadedVersion:
        if record.kind == "engine" and record.contents is None:
            read = self.loader.engines.read_contents(record, self.activity.monitor)
            record = self.repository.amend_version(record, contents=read.contents, options=read.options)
        record, labels = self._with_its_arithmetic(record), self.repository.files.labels(record)
        if record.grown is not None:
            try:
                return self.loader.load(record, record.grown, labels, self.activity)
            except (ConversionError, NoRoomError) as error:  # Growth must never keep a version from serving.
                logger.warning(
                    "%s version %d: its wider engine did not load here, so its first ranges are used: %s",
                    *(record.name, record.version, error),
                )
        return self.loader.load(record, None, labels, self.activity)

    def _with_its_arithmetic(self, record: VersionRecord) -> VersionRecord:
        """Keeps a version that an earlier release served from being dequantized, which would change its answers."""
        if record.keeps_quantization or not self.loader.engines.served_quantized(
            record, self.activity.monitor
        ):
            return record
        logger.warning(
            "%s version %d keeps its quantized arithmetic; upload it again to make it one engine in floats",
            *(record.name, record.version),
        )
        return self.repository.amend_version(record, keeps_quantization=True)

    def _store_ready(self, loaded: LoadedVersion) -> None:
        self.repository.amend_version(
            loaded.record,
            state="ready",
            engine=loaded.engine,
            verification=loaded.verification,
            interface=loaded.interface,
        )

    def _judge(self, error: Exception) -> Deferred | Failed:
        """Decides whose fault an error is, and logs it."""
        if isinstance(error, BuildNeededError):
            return Deferred.NEEDS_BUILD
        if isinstance(error, DeviceLostError):
            self.activity.log(f"WARNING the load is left to the next process: {error}")
            return Deferred.CANCELLED
        is_held_back = isinstance(error, HeldBackError)
        if self.activity.monitor.cancelled.is_set() or (
            isinstance(error, CancelledError) and not is_held_back
        ):
            return Deferred.CANCELLED
        if isinstance(error, NotFoundError) or self._is_off_record():  # A deleted version loses its files.
            return Deferred.CANCELLED
        is_expected = isinstance(error, TrtserveError | OSError)
        message = describe_error(error) if is_expected else f"loading failed unexpectedly: {error!r}"
        if isinstance(error, NoRoomError | GpuFullError) and self.serving is not None:
            message += f". Version {self.serving} keeps serving: a swap needs room for both versions"
        trace = None if is_expected else error
        what = "%s version %d" if self.trial_labels is None else "a trial of %s version %d"
        logger.error(f"{what} failed: %s", self.record.name, self.record.version, message, exc_info=trace)
        self.activity.log(f"ERROR {message}")
        return Failed(message, is_host_fault=is_held_back or isinstance(error, HostError | OSError))

    def _is_off_record(self) -> bool:
        with suppress(OSError):
            return self.trial_labels is None and not self.repository.read(self.record.name).has(
                self.record.key
            )
        return False
