"""Where the data directory keeps each model's records and files, and how to tell that they have changed.

models/NAME/model.json          an uploaded model
models/NAME/canary.json         its canary, while it has one
models/NAME/VERSION/            version.json (staged.json until it is promoted), build.log, and its files
triton/HASH/NAME/...            the same for a model of --model-repository, whose files stay where they are
"""

import errno
import os
import re
from collections.abc import Hashable
from pathlib import Path

from converters.job import short_digest
from service.errors import NotFoundError, RequestError

MODEL_RECORD = "model.json"
CANARY_RECORD = "canary.json"
VERSION_RECORD = "version.json"
STAGED_RECORD = "staged.json"
"""A staged version's record. A release that knows no staging passes over a folder with no version.json."""
SAMPLES_FILE = "samples.npz"
LABELS_FILE = "labels.json"
LOG_FILE = "build.log"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def is_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


def check_name(name: str) -> None:
    if not is_name(name):
        raise RequestError(
            f"{name[:140]!r} cannot name a model; use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )


def parse_version(name: str, text: str) -> int:
    if not is_version(text):
        raise NotFoundError(f"model {name[:140]!r} has no version {text[:40]!r}; versions count up from 1")
    return int(text)


def unknown_model(name: str) -> NotFoundError:
    return NotFoundError(
        f"Request for unknown model: {name[:140]!r} is not found; check the name, or upload it"
    )


def file_path(version_directory: Path, index: int) -> Path:
    """Returns where a version's file is stored. No name that a user chose is ever part of a path."""
    return version_directory / f"file-{index}"


class Layout:
    """A model of `--model-repository` hides an uploaded model of the same name."""

    def __init__(self, data_dir: Path, mount: Path | None) -> None:
        self.mount = mount
        self.uploaded_root = data_dir / "models"
        self.mounted_root = data_dir / "triton" / short_digest(str(mount))
        """Looked at only if there is a mount."""

    def names(self) -> set[str]:
        """Returns every model that has a folder of records, deleted models included."""
        return {*self._names_in(self.uploaded_root), *self.mounted_names()}

    def mounted_names(self) -> list[str]:
        return self._names_in(self.mounted_root) if self.mount else []

    def is_mounted(self, name: str) -> bool:
        return self.mount is not None and is_name(name) and (self.mounted_root / name).is_dir()

    def model_directory(self, name: str) -> Path:
        if not is_name(name):
            raise unknown_model(name)
        return (self.mounted_root if self.is_mounted(name) else self.uploaded_root) / name

    def version_directory(self, name: str, number: int) -> Path:
        return self.model_directory(name) / str(number)

    def version_numbers(self, name: str) -> list[int]:
        return sorted(int(folder) for folder in _folders(self.model_directory(name)) if is_version(folder))

    def fingerprint(self, name: str) -> Hashable | None:
        """Returns a value that changes with any of a model's records, or None if the model has no folder.

        No record is read. Each is replaced by a rename, which changes its inode even within one clock tick.
        """
        if not is_name(name) or not (home := self.model_directory(name)).is_dir():
            return None
        states = {path: _file_state(f"{home}/{path}") for path in (MODEL_RECORD, CANARY_RECORD)}
        for folder in filter(is_version, _folders(home)):
            state = states[folder] = _file_state(f"{home}/{folder}/{VERSION_RECORD}")
            if state == errno.ENOENT:
                states[f"{folder}/{STAGED_RECORD}"] = _file_state(f"{home}/{folder}/{STAGED_RECORD}")
        return home, frozenset(states.items())

    @staticmethod
    def _names_in(root: Path) -> list[str]:
        return list(filter(is_name, _folders(root)))


def _folders(directory: Path) -> list[str]:
    try:
        with os.scandir(directory) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _file_state(path: str) -> Hashable:
    try:
        status = os.stat(path)
    except (FileNotFoundError, PermissionError) as error:
        return error.errno
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
