"""The body of a load, and the versions that it adds to the stored models."""

import io
import logging
import mmap
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec import structs

from converters.job import short_digest
from converters.source import is_confined, relative_path
from engines.files import file_digest
from service.errors import ConflictError, RequestError, TooLargeError
from service.store.intake import new_record, stage_copies
from service.store.labels import Labels, read_labels
from service.store.layout import LABELS_FILE, file_path, is_version
from service.store.records import ModelConfig, VersionPolicy, VersionRecord
from service.store.repository import Repository, write_record
from service.store.snapshot import StoredModel
from service.triton.config import Config
from service.version_options import VersionOptions

logger = logging.getLogger("trtserve")

_ENGINE_HEADS = (b"ftrt", b"ptrt", b"vtrt")
_MAX_FILES = 10_000
_CONFIG_LIMIT_BYTES = 1 << 20
_FIRST_SETTINGS = ("max_batch_size", "inputs", "outputs", "version_policy")
"""Any other setting is part of a stamp only where it is set, so that stored versions keep theirs."""
_SET_BY_A_CONFIG = ("max_batch_size", "queue_delay_ms")


class LoadBody(msgspec.Struct):
    parameters: dict[str, msgspec.Raw] = {}


@dataclass(frozen=True)
class LoadRequest:
    config_json: str | None
    files: dict[PurePosixPath, bytes]
    """By their paths in the model's folder."""


@dataclass(frozen=True)
class _Draft:
    record: VersionRecord
    staged: Path
    earlier_stamp: str
    """The stamp that revision 1 of the reader of configs gave."""
    needs_another_build: bool
    """Whether the settings which that revision ignored change its plan."""

    def is_stored_as(self, record: VersionRecord, *, may_renumber: bool) -> bool:
        """An earlier release's version gives way to one that is built as asked, if that can take a new number."""
        if record.config_revision > 1 or record.stamp != self.earlier_stamp:
            return record.stamp == self.record.stamp
        return not (self.needs_another_build and may_renumber)


def parse_load(body: bytes | mmap.mmap) -> LoadRequest:
    return read_load(_from_json("the body", body or b"{}", LoadBody).parameters, _from_json)


def _from_json(what: str, text: Any, kind: type) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(
            f'{what[:140]} cannot be read ({error}); send {{"parameters": {{"config": "JSON", '
            '"file:1/model.onnx": "BASE64"}}, or {} for a plain load'
        ) from None


def read_load(parameters: Mapping[str, Any], decode: Callable[[str, Any, type], Any]) -> LoadRequest:
    """`decode` is given a parameter's key, its value as the protocol carries it, and `str` or `bytes`."""
    if len(parameters) > _MAX_FILES:
        raise TooLargeError(f"a load has at most {_MAX_FILES} files; save the weights in one file")
    config, files = None, {}
    for key, value in parameters.items():
        if key == "config":
            if len(config := decode(key, value, str)) > _CONFIG_LIMIT_BYTES:
                raise TooLargeError("`config` is over 1 MiB; send the model config alone in it")
        elif (path := _path(key)) in files:
            raise RequestError(f"the file {str(path)!r} is sent twice; send it once")
        else:
            files[path] = decode(key, value, bytes)
    if files and config is None:
        raise RequestError('a load with files needs the parameter `config`; "{}" will do')
    return LoadRequest(config, files)


def store_files(
    repository: Repository, name: str, config: Config, files: dict[PurePosixPath, bytes]
) -> dict[int, VersionRecord]:
    """Stores each version that the config's policy selects. Returns them by the numbers that they came under."""
    labels = _labels(config, files, {})
    files = {path: data for path, data in files.items() if path not in config.label_files.values()}
    if stray := [path for path in files if len(path.parts) < 2 or not is_version(path.parts[0])]:
        raise RequestError(
            f"the file {str(stray[0])!r} is neither a label_filename nor in a version; name it like "
            "file:1/model.onnx"
        )
    for path, data in files.items():
        if data.startswith(_ENGINE_HEADS):
            raise RequestError(
                f"{str(path)!r} is a TensorRT engine, which is executable code; send the ONNX model that it "
                "was built from, or put it in --model-repository"
            )
    numbers = config.choose_versions({int(path.parts[0]) for path in files})
    graphs = {number: config.find_model(number, files.__contains__) for number in numbers}
    options = VersionOptions.parse(config.options | config.accelerated)
    with ExitStack() as stack:
        drafts = []
        for number, graph in graphs.items():
            own = {
                _beside(graph, path): files[path] for path in sorted(files) if path.parts[0] == str(number)
            }
            staged = stack.enter_context(repository.staging())
            for index, data in enumerate(own.values()):
                file_path(staged, index).write_bytes(data)
            drafts.append(_draft(name, number, staged, list(own), options, config, labels))
        return dict(zip(numbers, _add(repository, drafts), strict=True))


def store_ensemble(
    repository: Repository, name: str, config: Config, files: dict[PurePosixPath, bytes]
) -> VersionRecord:
    """Adds a version that is all config. Triton wants a file in a version's folder, so any that is sent is dropped."""
    options, labels = VersionOptions.parse(config.options), _labels(config, files, {})
    with repository.staging() as staged:
        return _add(repository, [_draft(name, 1, staged, [], options, config, labels)])[0]


def store_config(repository: Repository, earlier: VersionRecord, config: Config) -> VersionRecord:
    """Adds a version with an earlier one's files. An upload's other build options carry over."""
    if earlier.kind == "ensemble":
        raise RequestError("this model is an ensemble; give `ensemble_scheduling`, or send a model's files")
    if earlier.contents is not None and earlier.contents.is_engine:
        raise RequestError("this model is a prebuilt engine; to give it a config, use --model-repository")
    if earlier.contents is not None and earlier.contents.companions:
        raise RequestError(
            "this model came with Hugging Face files, and takes no config; upload it again with other options"
        )
    inherited = (
        {} if earlier.config else {k: v for k, v in earlier.options.items() if k not in _SET_BY_A_CONFIG}
    )
    options = VersionOptions.parse(inherited | config.options | config.accelerated)
    labels = repository.files.labels(earlier)
    # An upload's labels have no file name by which a config could ask to keep them.
    labels = ({} if earlier.config else labels) | _labels(config, {}, labels)
    with repository.staging() as staged:
        stage_copies(staged, repository.files.paths(earlier).values(), repository.files.samples(earlier))
        draft = _draft(earlier.name, earlier.version, staged, earlier.files, options, config, labels)
        return _add(repository, [draft])[0]


def _draft(
    name: str,
    number: int,
    staged: Path,
    files: list[str],
    options: VersionOptions,
    config: Config,
    labels: Labels,
) -> _Draft:
    digests = [file_digest(file_path(staged, index)) for index in range(len(files))]
    earlier_model = structs.replace(config.model, parameters={}, instances=[])
    earlier_stamp = short_digest([digests, files, config.options, _stamped(earlier_model), labels])
    stamp = short_digest(
        [digests, files, config.options | config.accelerated, _stamped(config.model), labels]
    )
    write_record(staged / LABELS_FILE, labels)
    record = new_record(name, number, files, options, "upload", config.model, stamp)
    return _Draft(record, staged, earlier_stamp, bool(config.build_changes))


def _stamped(model: ModelConfig) -> dict[str, Any]:
    """Returns what a config adds to a stamp. Its policy only chooses among the versions, and is no part of any."""
    model = structs.replace(model, version_policy=VersionPolicy())
    settings: dict[str, Any] = msgspec.to_builtins(model)
    for tensor in (*settings["inputs"], *settings["outputs"]):
        if not tensor["optional"]:  # Versions that were stored before this field existed keep their stamps.
            del tensor["optional"]
    for key, default in msgspec.to_builtins(ModelConfig()).items():
        if key not in _FIRST_SETTINGS and settings[key] == default:
            del settings[key]
    return settings


def _add(repository: Repository, drafts: list[_Draft]) -> list[VersionRecord]:
    """Adds the drafts that are not stored already, since some clients send the same load at every start."""
    name = drafts[0].record.name
    with repository.intake_lock(name):
        stored = repository.read(name)
        found = [_equal(stored, draft, drafts) for draft in drafts]
        free = stored.next_number
        for draft, equal in zip(drafts, found, strict=True):
            if len(drafts) > 1 and equal is None and draft.record.version < free:
                raise ConflictError(
                    f"file:{draft.record.version}/ cannot keep its number in model {name!r}, since numbers are "
                    f"never reused and the highest serves; number what is new from {free}, or load it alone"
                )
        records = []
        for draft, equal in zip(drafts, found, strict=True):
            if equal is not None and equal.state == "failed":
                equal = repository.amend_version(equal, state="queued", error=None)
            if equal is not None and equal.stamp != draft.record.stamp:
                equal = _brought_up_to_date(repository, equal, draft)
            records.append(equal or repository.add_version(draft.record, draft.staged))
    return records


def _brought_up_to_date(repository: Repository, record: VersionRecord, draft: _Draft) -> VersionRecord:
    """Gives a version that an earlier release stored the settings which that one ignored, if its plan stays."""
    if not draft.needs_another_build:
        new = draft.record
        return repository.amend_version(
            record, config=new.config, config_revision=new.config_revision, stamp=new.stamp
        )
    logger.warning(
        "%s version %d was stored when KIND_CPU and the TensorRT accelerator were not honoured, and stays as "
        "it is; load it alone, or under a new number",
        *(record.name, record.version),
    )
    return record


def _equal(stored: StoredModel, draft: _Draft, load: list[_Draft]) -> VersionRecord | None:
    """Returns a stored version that equals the draft, and that callers would reach in the draft's place."""
    number, records = draft.record.version, stored.released.values()
    candidates = [number, stored.record.renumbered.get(number)]
    highest = max((record.version for record in records if record.state != "failed"), default=0)
    if len(load) == 1 and highest > number:  # The same load, cut short, may have added it.
        candidates.append(highest)
    for record in reversed(list(records)):
        is_outranked = draft is load[-1] and record.version < highest
        is_same = draft.is_stored_as(record, may_renumber=len(load) == 1)
        if record.version in candidates and is_same and not is_outranked:
            return record
    return None


def _labels(config: Config, files: dict[PurePosixPath, bytes], earlier: Labels) -> Labels:
    labels = {}
    for output, path in config.label_files.items():
        if path not in files and output not in earlier:
            raise RequestError(
                f"label_filename {str(path)!r} is not there; send it with the model, as file:{path}"
            )
        labels[output] = read_labels(io.BytesIO(files[path]), str(path)) if path in files else earlier[output]
    return labels


def _path(key: str) -> PurePosixPath:
    if not key.startswith("file:"):
        raise RequestError(
            f"{key[:140]!r} is not a parameter of a load; use `config` and `file:1/model.onnx`"
        )
    if not is_confined(location := key.removeprefix("file:")) or len(location) > 1024:
        raise RequestError(f"{key[:140]!r} leaves the model's folder; send a relative path with no `..`")
    return relative_path(location)


def _beside(graph: PurePosixPath, path: PurePosixPath) -> str:
    if not path.is_relative_to(graph.parent):
        raise RequestError(
            f"{str(path)!r} is not beside the model, {str(graph)!r}; load the model without it"
        )
    return str(path.relative_to(graph.parent))
