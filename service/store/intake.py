"""Prepares a new version, from an upload, a load request, a command line or a mounted folder."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from converters.model_files import has_companions
from converters.source import Source
from service.store.layout import SAMPLES_FILE, file_path
from service.store.records import CONFIG_REVISION, Contents, ModelConfig, Origin, VersionRecord
from service.version_options import VersionOptions


def new_record(
    name: str,
    number: int,
    files: Sequence[str],
    options: VersionOptions,
    origin: Origin,
    config: ModelConfig | None = None,
    stamp: str = "",
) -> VersionRecord:
    """Returns the record of a queued version. `Repository.add_version` may give it a higher number."""
    options = options.for_files(has_companions=config is None and has_companions(files))
    return VersionRecord(
        name=name,
        version=number,
        origin=origin,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        options=options.model_dump(mode="json"),
        files=list(files),
        config=config,
        config_revision=CONFIG_REVISION,
        stamp=stamp,
    )


def contents_of(source: Source, files: Mapping[str, Path]) -> Contents:
    """Says which file is what, for a source that was read from these files."""
    names = {path: name for name, path in files.items()}
    return Contents(
        names[source.graph],
        {location: names[path] for location, path in source.weights.items()},
        source.digest,
        source.is_engine,
        source.framework,
        companions={name: names[path] for name, path in source.companions.items()},
    )


def stage_copies(staged: Path, files: Iterable[Path], samples: Path | None) -> None:
    """Copies a model's files, in the order of its record, into a folder from `Repository.staging`."""
    for index, path in enumerate(files):
        shutil.copyfile(path, file_path(staged, index))
    if samples is not None:
        shutil.copyfile(samples, staged / SAMPLES_FILE)
