"""Turns an upload's form fields into a stored version."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from converters.model_files import has_companions
from service.store.intake import new_record
from service.store.layout import SAMPLES_FILE
from service.store.records import Inheritance, VersionRecord
from service.store.repository import Repository
from service.version_options import ReleaseOptions, VersionOptions


def add_upload(
    repository: Repository, name: str, folder: Path, files: Sequence[str], fields: Mapping[str, Any]
) -> VersionRecord:
    """Publishes a folder from `Repository.staging` as the model's next version. Blocks."""
    given = {key: value for key, value in fields.items() if key not in ReleaseOptions.model_fields}
    release = ReleaseOptions.parse({key: value for key, value in fields.items() if key not in given})
    inherited = None
    if release.like_serving and (stored := repository.read(name)).chosen is not None:
        serving = stored.ready_version(stored.chosen.version)
        defaults = VersionOptions().for_files(has_companions=has_companions(files)).model_dump(mode="json")
        taken = [
            key for key, value in serving.options.items() if key not in given and value != defaults.get(key)
        ]
        if not (folder / SAMPLES_FILE).exists() and (samples := repository.files.samples(serving)):
            shutil.copyfile(samples, folder / SAMPLES_FILE)
            taken.append("samples")
        given, inherited = serving.options | given, Inheritance(serving.version, taken)
    draft = new_record(name, 1, files, VersionOptions.parse(given), "upload")
    return repository.add_version(structs.replace(draft, inherited=inherited), folder, serve=release.serve)
