"""Downloads a model from Hugging Face: a repository's, or one ONNX file and its weight files."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from converters.errors import ConversionError, OptionError
from converters.model_files import (
    SAFETENSORS,
    SAFETENSORS_INDEX,
    choose_graph,
    companions_among,
    shards_among,
)
from converters.options import user_path
from converters.process import Monitor, run_isolated
from converters.source import is_confined, relative_path

logger = logging.getLogger("trtserve")

SCHEME = "hf://"

_READ_TIMEOUT_S = 600
_ADDRESS = re.compile(
    r"(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>(?>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]*)))?"
    r"(?:/(?P<path>.+)?)?"
)
_SNAPSHOT = re.compile(r".*/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/[0-9a-f]{40}(/.*)?")


def local_path(model: str | os.PathLike[str], task: str | None = None) -> Path:
    """Returns the file or the folder that MODEL names, which is downloaded first if it is on the hub.

    Where the option `task` names one, a single file comes with the repository's tokenizer and configs.
    """
    if not (text := os.fspath(model).strip()).lower().startswith(SCHEME):
        return user_path(os.fspath(model))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    repository, revision, path = parse_address(text[len(SCHEME) :])
    return _download(_Repository(repository, revision), path, task not in (None, "none"))


def hub_id_of(path: Path) -> str | None:
    """Returns OWNER/REPO for a path in the hub's local cache."""
    found = _SNAPSHOT.fullmatch(str(path.absolute()))
    return found and f"{found['owner']}/{found['name']}"


def parse_address(address: str) -> tuple[str, str | None, PurePosixPath | None]:
    """Returns the repository, the revision and the path of OWNER/REPO[@REVISION][/PATH].

    As on the hub, `refs/pr/3` and the like are written as they are, and any other slash in a revision as %2F.
    """
    found = _ADDRESS.fullmatch(address)
    if found is None or (found["path"] and not is_confined(found["path"])):
        raise OptionError(f"cannot read 'hf://{address}'; write hf://OWNER/REPO or hf://OWNER/REPO/PATH.onnx")
    path = PurePosixPath(found["path"]) if found["path"] else None
    return found["repository"], unquote(found["revision"] or "") or None, path


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None

    def file_names(self) -> list[str]:
        """Lists the repository or, where the hub cannot be asked, the local cache's copy."""
        from huggingface_hub import list_repo_files, snapshot_download

        with self._reporting("the list of files"):
            try:
                return list_repo_files(self.name, revision=self.revision)
            except Exception:
                with suppress(Exception):
                    cached = snapshot_download(
                        self.name, revision=self.revision, local_files_only=True, ignore_patterns="*"
                    )
                    names = sorted(str(f.relative_to(cached)) for f in Path(cached).rglob("*") if f.is_file())
                    logger.warning(
                        "the hub cannot list %s, so its cached files are used: %s", self.name, names
                    )
                    return names
                raise

    def fetch(self, path: PurePosixPath) -> Path:
        from huggingface_hub import hf_hub_download

        may_be_cut = self.revision and "/" not in self.revision and path.parent.name
        with self._reporting(str(path), ". In a branch's name, write / as %2F" if may_be_cut else ""):
            return Path(hf_hub_download(self.name, str(path), revision=self.revision))

    @contextmanager
    def _reporting(self, what: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's client raises errors of several libraries.
            reason = " ".join(str(error).split())[:300]
            at = f" at revision {self.revision!r}" if self.revision else ""
            raise ConversionError(
                f"cannot download {what} from {self.name}{at} ({reason}); check the name and the network{hint}"
            ) from None


def _download(repository: _Repository, path: PurePosixPath | None, for_task: bool) -> Path:
    """Returns the file, or with no path the repository's folder."""
    names = repository.file_names() if path is None or for_task else []
    graph = path or PurePosixPath(choose_graph(names, f"{SCHEME}{repository.name}"))
    shards = shards_among(names) if str(graph) == SAFETENSORS_INDEX else []
    # The graph comes last, so that a cache which has it has the rest too.
    first, *rest = (*map(PurePosixPath, (*companions_among(names).values(), *shards)), graph)
    folder = repository.fetch(first).parents[len(first.parts) - 1]
    at_that_commit = replace(repository, revision=folder.name)
    for each in rest:
        at_that_commit.fetch(each)
    if graph.name not in (SAFETENSORS, SAFETENSORS_INDEX):
        for location in run_isolated("weight_locations_in", (folder / graph,), Monitor(), _READ_TIMEOUT_S):
            at_that_commit.fetch(graph.parent / relative_path(location))
    return folder / path if path else folder
