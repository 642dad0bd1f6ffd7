"""Reads and changes the records of the stored models. Every method blocks, so none runs on the event loop."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from engines.errors import HostError
from engines.files import Scratch, locked, publish_directory, sync, write_atomically
from service.errors import ConflictError, NotFoundError
from service.store.labels import Labels
from service.store.layout import (
    CANARY_RECORD,
    LABELS_FILE,
    MODEL_RECORD,
    STAGED_RECORD,
    VERSION_RECORD,
    Layout,
    check_name,
    is_version,
)
from service.store.records import Canary, CanaryRecord, ModelRecord, VersionRecord
from service.store.snapshot import StoredModel, read_model
from service.store.version_files import VersionFiles

_LOCK_WAIT_S = 30


class Repository:
    """Every change is a rename under the model's lock, so a reader needs no lock."""

    def __init__(self, data_dir: Path, mount: Path | None = None) -> None:
        """`mount` is the folder of `--model-repository`."""
        self.layout = Layout(data_dir, mount)
        self.files = VersionFiles(self.layout)
        self._scratch = Scratch(self.layout.uploaded_root / ".scratch")
        self._mounted_scratch = Scratch(self.layout.mounted_root / ".scratch")

    def read(self, name: str, known: StoredModel | None = None) -> StoredModel:
        """Returns a model's records. If they have not changed since `known` was read, returns `known`."""
        if known is not None and known.fingerprint == self.layout.fingerprint(name):
            return known
        return read_model(self.layout, name)

    def staging(self) -> AbstractContextManager[Path]:
        """Gives a folder in which to write a new version's files, as `file_path` names them."""
        return self._scratch.directory()

    def intake_lock(self, name: str) -> AbstractContextManager[None]:
        """Held while files are compared with the stored ones and then added, so that they are added once."""
        return locked(self.layout.model_directory(name) / ".intake")

    def add_version(self, record: VersionRecord, folder: Path, *, serve: bool = True) -> VersionRecord:
        """Publishes a folder from `staging` under the record's number or, if that has been passed, the next.

        With `serve` off the version is staged: only `choose` can make it the default.
        """
        check_name(name := record.name)
        with self._locked(name) as stored:
            stored.check_changeable()
            number = max(record.version, stored.next_number)
            if not is_version(str(number)):
                raise ConflictError(f"model {name!r} has used up its version numbers; use another name")
            record = structs.replace(record, version=number)
            write_record(folder / (VERSION_RECORD if serve else STAGED_RECORD), record)
            first = (stored.record.first_since_unload or number) if stored.is_unloaded else None
            self._change_model(stored, last_version=number, first_since_unload=first)
            directory = self.layout.version_directory(name, number)
            try:
                publish_directory(folder, directory)
            except OSError:  # The caller will hear of a failure, so the version must not serve.
                self._scratch.discard(directory)
                raise
        return record

    def amend_version(self, record: VersionRecord, **changes: Any) -> VersionRecord:
        """Changes a version's record. Raises NotFoundError if, since `record` was read, the version has been
        deleted, replaced, grown, or given another state."""
        with self._locked(record.name) as stored:
            before = stored.version(record.version)
            if (before.key, before.state) != (record.key, record.state):
                raise NotFoundError(
                    f"version {record.version} of model {record.name!r} has changed; try again"
                )
            if (after := structs.replace(before, **changes)) != before:
                file = STAGED_RECORD if record.version in stored.staged else VERSION_RECORD
                write_record(self.layout.version_directory(record.name, record.version) / file, after)
                if stored.record.unloaded:
                    # Save the cleared `unloaded` flag, or deleting this version would unload the model again.
                    with suppress(OSError):
                        self._change_model(self.read(record.name))
        return after

    def give_up(self, record: VersionRecord, reason: str) -> None:
        """Ends a version for good. If there is no room to note that it failed, deletes the version."""
        try:
            self.amend_version(record, state="failed", error=reason)
        except OSError:
            self.remove_versions(record.name, [record.version])

    def remove_versions(self, name: str, numbers: Collection[int]) -> None:
        with self._locked(name) as stored:
            if stored.record.unloaded:  # The version that ended the unload may be among these.
                with suppress(OSError):
                    self._change_model(stored)
            for number in numbers:
                self._scratch.discard(self.layout.version_directory(name, number))
            if stored.damage is not None and stored.versions.keys() <= set(numbers):
                fresh = ModelRecord(last_version=stored.next_number - 1)
                write_record(self.layout.model_directory(name) / MODEL_RECORD, fresh)
            elif stored.record.pinned in numbers:
                with suppress(OSError):  # A pin on a deleted version has no effect, and the disk may be full.
                    self._change_model(stored, pinned=None)

    def choose(
        self, name: str, number: int | None, canary: Canary | None = None, *, pin: bool = True
    ) -> None:
        """Makes a version the default, or with None the newest that is ready and not staged, and sets the canary.

        With `pin` off, the version is pinned only if a newer one would otherwise serve. The steps are in an
        order in which every state between them has either the old default or the new one. The canary comes
        last, so that a choice which fails gives it no requests.
        """
        with self._locked(name) as stored:
            stored.check_intact()
            default = stored.default_for(number, canary)
            with self._promoting(stored, number) as promoted:
                newest = promoted.newest_ready()
                is_newest = newest is not None and newest.version == number
                self._change_model(promoted, pinned=None if is_newest and not pin else number)
            if canary is not None and default is not None:
                record = CanaryRecord(canary.version, canary.percent, beside=default.version)
                write_record(self.layout.model_directory(name) / CANARY_RECORD, record)
            else:
                self._remove_canary(stored)

    @contextmanager
    def _promoting(self, stored: StoredModel, number: int | None) -> Iterator[StoredModel]:
        """Gives the records with this version no longer staged. If the disk then fails, it is staged again."""
        if number is None or number not in stored.staged:
            yield stored
            return
        directory = self.layout.version_directory(stored.name, number)
        (directory / STAGED_RECORD).rename(directory / VERSION_RECORD)
        try:
            sync(directory)
            yield self.read(stored.name)
        except OSError:
            (directory / VERSION_RECORD).rename(directory / STAGED_RECORD)
            raise

    def forget_ended_canary(self, name: str) -> None:
        """Removes the record of a canary that has ended, or it would resume if its default came back."""
        with self._locked(name) as stored:
            if stored.has_ended_canary:
                self._remove_canary(stored)

    def set_unloaded(self, name: str, unloaded: bool) -> None:
        stored = self.read(name)
        stored.check_intact()
        if unloaded or stored.record.unloaded:  # A load that changes nothing works on a read-only disk.
            with self._locked(name) as stored:
                self._change_model(stored, unloaded=unloaded, first_since_unload=None)

    def renumber(self, name: str, stored_as: Mapping[int, int]) -> None:
        """Notes which version holds each `file:N/` of a load that has succeeded."""
        with self._locked(name) as stored:
            numbers = dict(stored.record.renumbered)
            for given, number in stored_as.items():
                earlier = numbers.pop(given, given)
                if number != given:
                    numbers[given] = max(number, earlier)  # Two loads may end in either order.
            self._change_model(stored, renumbered=numbers)

    def note_command_line(self, name: str, identity: str) -> None:
        """Notes which files and options a command line last added as a version."""
        with self._locked(name) as stored:
            self._change_model(stored, command_line=identity)

    def set_mounted_versions(
        self, name: str, records: Sequence[VersionRecord], labels: Labels, **changes: Any
    ) -> None:
        """Makes these the only versions of a mounted model. Those on record already keep all but their config,
        of which this release may read more than the one that recorded them.

        `changes` are to the model's own record, which is written anew if it is damaged.
        """
        (self.layout.mounted_root / name).mkdir(parents=True, exist_ok=True)
        with self._locked(name) as stored:
            for record in records:
                if not stored.has_files_of(record):
                    (directory := self.layout.version_directory(name, record.version)).mkdir(exist_ok=True)
                    write_record(directory / LABELS_FILE, labels)
                    write_record(directory / VERSION_RECORD, record)
                elif (kept := stored.versions[record.version]).config != record.config:
                    path = self.layout.version_directory(name, record.version) / VERSION_RECORD
                    write_record(path, structs.replace(kept, config=record.config))
            for number in set(self.layout.version_numbers(name)) - {record.version for record in records}:
                self._mounted_scratch.discard(self.layout.version_directory(name, number))
            if stored.damage is None:
                self._change_model(stored, **changes)
            else:
                write_record(self.layout.model_directory(name) / MODEL_RECORD, ModelRecord(**changes))

    def forget_mounted(self, name: str) -> None:
        self._mounted_scratch.discard(self.layout.mounted_root / name)

    def sweep(self) -> None:
        """Removes the unfinished files of processes that were killed."""
        self._scratch.sweep()
        root = self.layout.uploaded_root
        for partial in (*root.glob("[!.]*/.*.json.*"), *root.glob("[!.]*/*/.*.json.*")):
            with self._locked(partial.relative_to(root).parts[0]):
                partial.unlink(missing_ok=True)

    def _remove_canary(self, stored: StoredModel) -> None:
        if stored.canary_record or stored.canary_damage:
            (home := self.layout.model_directory(stored.name)).joinpath(CANARY_RECORD).unlink(missing_ok=True)
            sync(home)

    def _change_model(self, stored: StoredModel, **changes: Any) -> None:
        stored.check_intact()
        if stored.record.unloaded and not stored.is_unloaded:
            changes = {"unloaded": False, "first_since_unload": None, **changes}
        if (after := structs.replace(stored.record, **changes)) != stored.record:
            write_record(self.layout.model_directory(stored.name) / MODEL_RECORD, after)

    @contextmanager
    def _locked(self, name: str) -> Iterator[StoredModel]:
        """Takes the model's lock, and gives its records as they then are."""
        path, deadline = self.layout.model_directory(name) / ".lock", time.monotonic() + _LOCK_WAIT_S

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise HostError(
                    f"another process has held {path} for {_LOCK_WAIT_S} s; try again, or end that process"
                )

        with locked(path, check_deadline):
            yield self.read(name)


def write_record(path: Path, record: msgspec.Struct | Labels) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(record)))
