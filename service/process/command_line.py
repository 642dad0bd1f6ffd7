"""Adds the files named on the command line as a version, unless they are stored already."""

import filecmp
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from pathlib import Path

from msgspec import structs

from converters.job import short_digest
from converters.process import Monitor, run_isolated
from converters.source import Source, content_digest, is_engine, relative_path
from service.lifecycle.policy import default_version
from service.store.intake import contents_of, new_record, stage_copies
from service.store.records import VersionRecord
from service.store.repository import Repository
from service.store.snapshot import StoredModel
from service.version_options import VersionOptions

logger = logging.getLogger("trtserve")


def add_local_model(
    repository: Repository,
    name: str,
    paths: Sequence[Path],
    options: VersionOptions,
    samples: Path | None,
    timeout_s: float,
) -> VersionRecord | None:
    """Returns the version that holds the files.

    Returns None if that version was deleted while another served, which a mere restart must not undo.
    """
    stored = repository.read(name)
    record = _find_or_add(repository, stored, _LocalModel(paths, options, samples, timeout_s))
    if record is not None and stored.pinned not in (None, record.version):
        logger.warning(
            "%s: %s is version %d, and does not serve, since the model is pinned to version %d; "
            "`trtserve promote %s %d` makes it the default",
            *(name, paths[0], record.version, stored.pinned, name, record.version),
        )
    return record


def _find_or_add(repository: Repository, stored: StoredModel, model: "_LocalModel") -> VersionRecord | None:
    name = stored.name
    stored.check_changeable()
    record = _find_stored(repository, stored, model)
    if record is not None and record.state != "failed":  # No lock is needed, so a read-only disk will do.
        return record
    with repository.intake_lock(name):
        if (now := repository.read(name, stored)) is not stored:
            stored, record = now, _find_stored(repository, now, model)
        if record is None:
            return _add(repository, stored, model)
        if record.state == "failed":
            return repository.amend_version(record, state="queued", error=None)
        return record


@dataclass(frozen=True)
class _LocalModel:
    paths: Sequence[Path]
    given_options: VersionOptions
    samples: Path | None
    timeout_s: float

    @cached_property
    def source(self) -> Source:
        if len(self.paths) == 1 and is_engine(path := self.paths[0]):
            source = Source(path.name, path, {}, content_digest(path, {}), is_engine=True)
        else:
            source = run_isolated(
                "read_given", (self.paths, self.given_options.task), Monitor(), self.timeout_s
            )
        return source.with_samples(self.samples)

    @property
    def options(self) -> VersionOptions:
        return self.given_options.for_source(self.source)

    def is_in(self, record: VersionRecord) -> bool:
        """Whether a version holds these files and options. A lone graph is not parsed: its weights are on record."""
        paths, contents, options = self.paths, record.contents, VersionOptions.parse(record.options)
        if contents is None:
            return False
        if paths[0].is_dir() or self.given_options.task:
            return (contents.digest, options) == (self.source.digest, self.options)
        if options == self.given_options:
            with suppress(OSError):
                if len(paths) == 2:
                    return any(content_digest(a, {"": b}) == contents.digest for a, b in permutations(paths))
                weights = {
                    location: paths[0].parent / relative_path(location) for location in contents.weights
                }
                return content_digest(paths[0], weights) == contents.digest
        return False


def _find_stored(repository: Repository, stored: StoredModel, model: _LocalModel) -> VersionRecord | None:
    """Returns the last version that came from a command line, if its files and options are these."""
    earlier = [record for record in stored.versions.values() if record.origin == "command line"]
    if not earlier or not model.is_in(earlier[-1]):
        return None
    return earlier[-1] if _same(repository.files.samples(earlier[-1]), model.samples) else None


def _add(repository: Repository, stored: StoredModel, model: _LocalModel) -> VersionRecord | None:
    name, source, options = stored.name, model.source, model.options
    identity = short_digest([source.digest, source.samples_digest, options.model_dump(mode="json")])
    if identity == stored.record.command_line and (serving := default_version(stored)):
        logger.warning(
            "%s: the version made from %s was deleted, so version %d serves; upload it to bring it back",
            name,
            source.name,
            serving.version,
        )
        return None
    files = source.files
    with repository.staging() as staged:
        stage_copies(staged, files.values(), source.samples)
        record = new_record(name, 1, list(files), options, "command line")
        record = repository.add_version(structs.replace(record, contents=contents_of(source, files)), staged)
    repository.note_command_line(name, identity)
    return record


def _same(stored: Path | None, given: Path | None) -> bool:
    return filecmp.cmp(stored, given, shallow=False) if stored and given else stored is given
