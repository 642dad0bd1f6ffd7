"""Reads all of one model's records into a value that does not change."""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import structs

from engines.files import describe_error
from service.errors import ConflictError, NotFoundError
from service.store.layout import (
    CANARY_RECORD,
    MODEL_RECORD,
    STAGED_RECORD,
    VERSION_RECORD,
    Layout,
    unknown_model,
)
from service.store.records import Canary, CanaryRecord, ModelRecord, VersionKey, VersionRecord

_DAMAGE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, PermissionError, IsADirectoryError)
"""Errors that reading the same file again would not cure."""
_MAX_READS = 5


@dataclass(frozen=True)
class StoredModel:
    """What the data directory held for one model name, at one time."""

    name: str
    record: ModelRecord = field(default_factory=ModelRecord)
    versions: Mapping[int, VersionRecord] = field(default_factory=dict)
    """Oldest first. A version whose record is damaged is here as a failed one."""
    damaged_versions: frozenset[int] = frozenset()
    damage: str | None = None
    """Why the model's own record cannot be read. Its pin and its other settings are then unknown."""
    is_mounted: bool = False
    fingerprint: Hashable | None = None
    """None if the model has no folder."""
    staged: frozenset[int] = frozenset()
    """The versions that were added with `serve` off, and have not been promoted."""
    canary_record: CanaryRecord | None = None
    """What canary.json holds, which may be a canary that has ended."""
    canary_damage: str | None = None

    @cached_property
    def released(self) -> Mapping[int, VersionRecord]:
        """The versions that are not staged, oldest first. Only these become the default by themselves."""
        return {number: record for number, record in self.versions.items() if number not in self.staged}

    def newest_ready(self, below: int | None = None) -> VersionRecord | None:
        """Returns the newest ready version that is not staged, or the newest such one before a number."""
        ready = (record for record in reversed(list(self.released.values())) if record.state == "ready")
        return next((record for record in ready if below is None or record.version < below), None)

    @cached_property
    def chosen(self) -> VersionRecord | None:
        """The pinned version, or else the newest ready one: an uploaded model's default while it is loaded."""
        return self.newest_ready() if self.pinned is None else self.versions[self.pinned]

    @property
    def canary(self) -> CanaryRecord | None:
        """The canary, unless its version has gone or the default has changed, as any release may cause."""
        canary = self.canary_record
        if canary is None or self.chosen is None or self.chosen.version != canary.beside:
            return None
        record = self.versions.get(canary.version)
        is_other = record is not None and record is not self.chosen and record.state == "ready"
        return canary if is_other else None

    @property
    def has_ended_canary(self) -> bool:
        return self.canary_record is not None and self.damage is None and self.canary is None

    @property
    def is_unloaded(self) -> bool:
        """An unload ends as soon as a version that was added after it is ready, and is not staged."""
        first = self.record.first_since_unload
        if not self.record.unloaded or first is None:
            return self.record.unloaded
        return not any(number >= first and each.state == "ready" for number, each in self.released.items())

    @property
    def pinned(self) -> int | None:
        """The pinned version. A pin on a version that has been deleted has no effect."""
        return self.record.pinned if self.record.pinned in self.versions else None

    @property
    def next_number(self) -> int:
        return max([self.record.last_version, *self.versions]) + 1

    @property
    def damages(self) -> set[str]:
        """A message for each damaged record."""
        found = (
            self.damage,
            self.canary_damage,
            *(self.versions[number].error for number in self.damaged_versions),
        )
        return set(filter(None, found))

    def check_exists(self) -> None:
        """Raises NotFoundError if the model has no version."""
        if self.versions:
            return
        if reason := self.damage or self.record.fault:
            raise NotFoundError(f"model {self.name!r} has no available versions: {reason}")
        raise unknown_model(self.name)

    def check_intact(self) -> None:
        if self.damage is not None:
            raise ConflictError(self.damage)

    def check_changeable(self) -> None:
        """Raises if the model's versions may not be added to, pinned or deleted."""
        if self.is_mounted:
            raise ConflictError(
                f"model {self.name!r} comes from --model-repository, which is never written to; change its "
                f"folder there and POST /v2/repository/models/{self.name}/load, or use another name"
            )

    def version(self, number: int) -> VersionRecord:
        if number not in self.versions:
            self.check_exists()
            raise NotFoundError(
                f"version {number} of model {self.name!r} is not found; it has {list(self.versions)}"
            )
        return self.versions[number]

    def ready_version(self, number: int) -> VersionRecord:
        record = self.version(number)
        if record.state != "ready":
            fault = "failed to build" if record.state == "failed" else "is not built yet"
            raise ConflictError(f"version {number} of model {self.name!r} {fault}; choose a ready version")
        return record

    def default_for(self, number: int | None, canary: Canary | None) -> VersionRecord | None:
        """Returns the default that a choice of this number would give. Raises if the choice cannot be made."""
        default = self.newest_ready() if number is None else self.ready_version(number)
        if canary is not None:
            self.ready_version(canary.version)
            if default is None:
                raise ConflictError(
                    f"model {self.name!r} has no default version to try a canary against; promote one first"
                )
            if default.version == canary.version:
                raise ConflictError(
                    f"version {canary.version} of model {self.name!r} cannot be both the default and the canary; "
                    "make another version the default, or stage a new one"
                )
        return default

    def has(self, key: VersionKey) -> bool:
        """Whether this version is on record with the same files, config and ranges, and has not failed."""
        stored = self.versions.get(key.version)
        return stored is not None and stored.key == key and stored.state != "failed"

    def has_files_of(self, record: VersionRecord) -> bool:
        """Like `has`, however far the stored version's ranges have grown."""
        stored = self.versions.get(record.version)
        is_same = stored is not None and stored.key.without_growth() == record.key.without_growth()
        return is_same and self.versions[record.version].state != "failed"


def read_model(layout: Layout, name: str) -> StoredModel:
    """Reads a model's records. Damage is noted in the result; an OSError means that a later try may work."""
    for _ in range(_MAX_READS):
        stored = _read_once(layout, name)
        # A promotion changes several records. A read of some from before it, and some from after, is repeated.
        if not (stored.staged or stored.canary_record) or stored.fingerprint == layout.fingerprint(name):
            break
    return stored


def _read_once(layout: Layout, name: str) -> StoredModel:
    if (fingerprint := layout.fingerprint(name)) is None:  # Taken first, so no later change can be missed.
        return StoredModel(name)
    home, is_mounted = layout.model_directory(name), layout.is_mounted(name)
    versions, damaged, staged = {}, set(), set()
    for number in layout.version_numbers(name):
        path, found = _read_version(home / str(number))
        if not isinstance(found, VersionRecord):
            # A mounted version's folder is made before its record. Any other has just been deleted, if gone.
            if isinstance(found, FileNotFoundError) and (is_mounted or not path.parent.exists()):
                continue
            found = _damaged_version(name, path, found, is_mounted)
            damaged.add(number)
        if path.name == STAGED_RECORD:
            staged.add(number)
        versions[number] = structs.replace(found, name=name, version=number)
    # Read last, since a new version's number is noted here before its folder appears.
    model, damage = _read_model_record(home / MODEL_RECORD)
    canary, canary_damage = _read_canary(home / CANARY_RECORD)
    return StoredModel(
        name,
        model,
        versions,
        frozenset(damaged),
        damage,
        is_mounted,
        fingerprint,
        frozenset(staged),
        canary,
        canary_damage,
    )


def _read_version(directory: Path) -> tuple[Path, VersionRecord | Exception]:
    """Returns a version's record or its damage, and the file. A promotion renames the first name to the second."""
    if os.path.lexists(staged := directory / STAGED_RECORD):
        with suppress(FileNotFoundError):
            return staged, _decode_version(staged)
    path = directory / VERSION_RECORD
    try:
        return path, _decode_version(path)
    except FileNotFoundError as error:
        return path, error


def _decode_version(path: Path) -> VersionRecord | Exception:
    try:
        return msgspec.json.decode(path.read_bytes(), type=VersionRecord)
    except _DAMAGE as error:
        return error


def _read_canary(path: Path) -> tuple[CanaryRecord | None, str | None]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=CanaryRecord), None
    except FileNotFoundError:
        return None, None
    except _DAMAGE as error:
        return (
            None,
            f"{path} is damaged ({error}), so the default answers every request; set the canary again",
        )


def unreadable_model(name: str, error: OSError) -> StoredModel:
    """Stands in for a model that could not be read. Its fingerprint equals no other, so it is read again."""
    return StoredModel(
        name, damage=f"its records cannot be read: {describe_error(error)}", fingerprint=object()
    )


def _read_model_record(path: Path) -> tuple[ModelRecord, str | None]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=ModelRecord), None
    except FileNotFoundError:
        return ModelRecord(), None
    except _DAMAGE as error:
        return (
            ModelRecord(),
            f"{path} is damaged ({error}); delete it, and pin a version again if one was pinned",
        )


def _damaged_version(name: str, path: Path, error: BaseException, is_mounted: bool) -> VersionRecord:
    fix = (
        f"POST /v2/repository/models/{name}/load" if is_mounted else "delete this version and upload it again"
    )
    return VersionRecord(
        name=name,
        version=0,
        state="failed",
        origin="upload",
        created="",
        options={},
        files=[],
        error=f"{path} is damaged ({error}); {fix}",
    )
