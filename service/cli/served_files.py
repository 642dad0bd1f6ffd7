"""Reads the [NAME=]MODEL arguments of `trtserve serve`. A Caffe or Caffe2 model is two arguments in a row."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from converters.errors import OptionError
from converters.hub import hub_id_of, local_path
from converters.process import Monitor, run_isolated
from converters.source import is_engine
from service.errors import RequestError
from service.store.layout import check_name

_READ_TIMEOUT_S = 600


def served_files(arguments: Sequence[str], task: str | None) -> dict[str, tuple[Path, ...]]:
    """Returns each model's files by name. A pair takes the name given to either file, or else its net's stem."""
    split = list(map(_split, arguments))
    paths = [local_path(model, task) for _, model in split]
    parts, found, at = _parts(paths), dict[str, tuple[Path, ...]](), 0
    while at < len(paths):
        names = [name for name, _ in split[at : at + 2] if name]
        is_pair = at + 1 < len(paths) and "net" in parts[at : at + 2] and "model" not in parts[at : at + 2]
        if is_pair and len(set(names)) > 1:
            raise OptionError(f"one model's two files are named {names[0]!r} and {names[1]!r}; name only one")
        files = tuple(paths[at : at + 1 + is_pair])
        named_after = at + 1 if is_pair and parts[at] != "net" else at
        name = (names[0] if is_pair and names else split[at][0]) or _default_name(paths[named_after])
        if found.setdefault(name, files) != files:
            raise OptionError(f"two models would be called {name!r}; name each, as in NAME={split[at][1]}")
        at += len(files)
    return found


def _parts(paths: Sequence[Path]) -> list[str]:
    """Returns `net`, `weights` or `model` for each file. Only unclear files are read, since that takes a process."""
    doubtful = [p for p in paths if p.suffix.lower() != ".onnx" and not (p.is_dir() or is_engine(p))]
    parts = {}
    if len(doubtful) > 1:
        roles = run_isolated("roles_of", (doubtful,), Monitor(), _READ_TIMEOUT_S)
        parts = {path: role[1] if role else "weights" for path, role in zip(doubtful, roles, strict=True)}
    return [parts.get(path, "model") for path in paths]


def _split(argument: str) -> tuple[str | None, str]:
    name, equals, model = argument.partition("=")
    if not equals or "/" in name or Path(argument).exists():
        return None, argument
    try:
        check_name(name.strip())
    except RequestError as error:
        raise OptionError(str(error)) from None
    return name.strip(), model.strip()


def _default_name(path: Path) -> str:
    """Returns a file's stem, a repository's name without its owner, or a folder's name."""
    name = Path(hub_id_of(path) or os.path.abspath(path)).name if path.is_dir() else path.stem
    return re.sub(r"[^A-Za-z0-9._-]+", "_", name).lstrip("._-")[:128] or "model"
