"""Turns an upload's form fields into a stored version."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from converters.errors import OptionError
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
    draft = new_record(name, 1, files, VersionOptions.parse(given), "upload")
    if release.like_serving and (stored := repository.read(name)).chosen is not None:
        serving = stored.ready_version(stored.chosen.version)
        draft = _like(serving, draft, given, repository.files.samples(serving), folder)
    return repository.add_version(draft, folder, serve=release.serve)


def _like(
    serving: VersionRecord, draft: VersionRecord, given: Mapping[str, Any], samples: Path | None, folder: Path
) -> VersionRecord:
    """Returns the draft with the serving version's options, apart from those given. Copies its samples too."""
    options = serving.effective_options().model_dump(mode="json")
    taken = [key for key, value in options.items() if key not in given and value != draft.options.get(key)]
    if samples and not (folder / SAMPLES_FILE).exists():
        shutil.copyfile(samples, folder / SAMPLES_FILE)
        taken.append("samples")
    inherited = Inheritance(serving.version, taken)
    try:
        like = new_record(draft.name, 1, draft.files, VersionOptions.parse(options | dict(given)), "upload")
    except OptionError as error:
        raise OptionError(inherited.added_to(str(error))) from None
    return structs.replace(like, inherited=inherited)
