"""A built model on disk: its files and the manifest that describes them. Holds no device memory."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct

from engines.datatypes import BY_DTYPE, BY_NAME, Array, Shape
from engines.errors import PlanError
from engines.files import file_digest, shared_lock
from engines.profiles import Profile
from engines.signature import Signature
from engines.task_spec import TaskSpec

RunsOn: TypeAlias = Literal["tensorrt", "tensorrt-rtx", "onnxruntime"]

MANIFEST = "plan.json"
_MANIFEST_DIGEST = "plan.sha256"


class LeftOut(Struct, frozen=True):
    """A node that was left out of TensorRT, or out of a lower precision."""

    node: str
    operator: str
    reason: str


class Segment(Struct, frozen=True):
    """A part of the model that one runtime executes."""

    backend: Literal["tensorrt", "onnxruntime"]
    nodes: int
    signature: Signature
    graph_file: str | None = None
    """The part as ONNX. Kept beside a portable engine, so that a host with no GPU can run the part."""
    engine_file: str | None = None
    left_out: tuple[LeftOut, ...] = ()
    activation_bytes: int | None = None
    """The engine's activation memory at the largest shapes, as its builder gives it."""
    work: float | None = None
    """An estimate of the part's multiply-adds. None unless the runtimes share the model."""
    as_written: bool = False
    """Whether ONNX Runtime must not fuse nodes, since the model magnifies the other rounding that this brings."""
    added_profiles: tuple[Profile, ...] = ()
    """The engine's optimization profiles after the first. A runner reads them from the engine itself."""
    profiles_note: str | None = None
    """Why the engine has fewer profiles than its ranges call for."""
    emulation_file: str | None = None
    """For a lowered part: an FP32 graph that rounds where the engine does. `graph_file` rounds only the weights."""


class Original(Struct, frozen=True):
    """The graph that the plan was verified against. It answers requests outside the guessed ranges."""

    graph_file: str
    takes_one_row: bool = False
    """Set where the plan's batch was opened, and this graph's was not."""
    stands_in: bool = False
    """Whether it also answers where an inner tensor lies outside the range of its segment's engine."""


class StoredTensor(Struct, frozen=True):
    datatype: str
    shape: Shape
    data: bytes | list[str]

    @classmethod
    def of(cls, array: Array) -> "StoredTensor":
        datatype = BY_DTYPE[array.dtype]
        data = array.reshape(-1).tolist() if datatype.kind == "bytes" else datatype.pack(array).tobytes()
        return cls(datatype.name, array.shape, data)

    def array(self) -> Array:
        if isinstance(self.data, list):
            return np.array(self.data, object).reshape(self.shape)
        return BY_NAME[self.datatype].unpack(self.data, self.shape)


class Manifest(Struct, frozen=True, kw_only=True):
    key: str
    key_parts: dict[str, str]
    """The values that the key was made from, kept to explain a cache miss."""
    model: str
    builder: str
    target: str
    signature: Signature
    segments: tuple[Segment, ...]
    workspace_bytes: int
    precision: str = "fp32"
    size_bytes: int
    build_seconds: float
    notes: tuple[str, ...] = ()
    """What the converter narrowed, or could not do."""
    repairs: tuple[str, ...] = ()
    distance_from_original: float | None = None
    """For a model that was turned into floats: how far its answers moved, by relative L2."""
    lowered_nodes: int = 0
    kept_in_fp32: tuple[LeftOut, ...] = ()
    revision: int = 1
    """The revision of the converter's rules. A plan of an earlier one may be wrong, and is rebuilt."""
    original: Original | None = None

    labels: dict[str, list[str]] = {}
    """The names of the classes, for each output that the model named them for."""
    defaults: dict[str, StoredTensor] = {}
    """The value of each optional input, for a request that leaves the input out."""
    task: TaskSpec | None = None
    """Set where the plan takes text or images too."""
    digests: dict[str, str] = {}

    @property
    def activation_bytes(self) -> int | None:
        return total_activation_bytes(self.segments)


def total_activation_bytes(segments: Iterable[Segment]) -> int | None:
    """Sums the engines' activation memory, or returns None where no builder gave a figure."""
    known = [segment.activation_bytes for segment in segments if segment.activation_bytes is not None]
    return sum(known) if known else None


def seal(directory: Path, manifest: Manifest) -> None:
    """Writes the manifest, with checksums of the manifest and of every file in the directory."""
    digests = {path.name: file_digest(path) for path in sorted(directory.iterdir()) if path.is_file()}
    text = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(manifest, digests=digests)))
    (directory / MANIFEST).write_bytes(text)
    (directory / _MANIFEST_DIGEST).write_text(hashlib.sha256(text).hexdigest())


@contextmanager
def missing_is_damage(description: str) -> Iterator[None]:
    """Raises PlanError for a file that is not there. Other OS errors say nothing about the plan, and pass."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise PlanError(f"{description} cannot be read: {error}") from error


def read_manifest(directory: Path) -> Manifest:
    with missing_is_damage("its manifest"):
        text, digest = (directory / MANIFEST).read_bytes(), (directory / _MANIFEST_DIGEST).read_bytes()
    if hashlib.sha256(text).hexdigest().encode() != digest:
        raise PlanError(f"{MANIFEST} does not match its checksum")
    try:
        return msgspec.json.decode(text, type=Manifest)
    except msgspec.DecodeError as error:
        raise PlanError(f"its manifest cannot be read: {error}") from error


@contextmanager
def hold(directory: Path) -> Iterator[Manifest]:
    """Checks every file of a plan, and keeps every process from evicting the plan until the block ends.

    Raises PlanError if the plan is damaged, and OSError if the system cannot read it now.
    """
    with ExitStack() as stack:
        with missing_is_damage("a file"):
            stack.enter_context(shared_lock(directory / MANIFEST))
            manifest = read_manifest(directory)
            for name, digest in manifest.digests.items():
                if file_digest(directory / name) != digest:
                    raise PlanError(f"{name} does not match its checksum")
        _mark_used(directory)
        stack.callback(_mark_used, directory)
        yield manifest


def _mark_used(directory: Path) -> None:
    with suppress(OSError):  # The time only orders evictions. The plan may be read-only, or deleted by now.
        os.utime(directory / MANIFEST)


@dataclass(frozen=True)
class Plan:
    directory: Path
    manifest: Manifest
    runs_on: RunsOn
    """The runtime that executes the plan on this host."""

    @property
    def key(self) -> str:
        return self.manifest.key

    @property
    def signature(self) -> Signature:
        return self.manifest.signature

    @property
    def has_original(self) -> bool:
        """Whether `engines.loading.open_original` can open this plan."""
        return self.manifest.original is not None

    @property
    def runs_engine(self) -> bool:
        return self.runs_on != "onnxruntime" and any(
            segment.engine_file for segment in self.manifest.segments
        )

    def emulation(self) -> "Plan | None":
        """Returns a plan that rounds on the CPU as the engine would, or None if this plan needs no such stand-in."""
        if self.runs_engine or not any(segment.emulation_file for segment in self.manifest.segments):
            return None
        segments = tuple(
            msgspec.structs.replace(s, graph_file=s.emulation_file or s.graph_file, emulation_file=None)
            for s in self.manifest.segments
        )
        return Plan(self.directory, msgspec.structs.replace(self.manifest, segments=segments), self.runs_on)

    @property
    def engine_path(self) -> Path | None:
        """The bare serialized engine, where the whole model is one."""
        segments = self.manifest.segments
        if len(segments) == 1 and segments[0].engine_file:
            return self.directory / segments[0].engine_file
        return None
