"""A model's files, named by their content."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal, TypeAlias

from converters.errors import OptionError
from engines.files import file_digest
from engines.sizes import format_size

Framework: TypeAlias = Literal["onnx", "caffe", "caffe2", "transformers"]
"""`transformers` is a model in safetensors, whose `graph` is that file or the index of its shards."""

SAMPLES_LIMIT_BYTES = 1 << 30

_ENGINE = "a TensorRT engine"
_EXPORT = "export the model to ONNX"
_LOOKALIKES = (
    (rb"\Z", "empty", "check that the export or the download finished"),
    (
        rb"version https://git-lfs",
        "a Git LFS pointer",
        "run `git lfs pull` to fetch the file that it stands for",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "an HTML page",
        "download the raw file, not the page that shows it",
    ),
    (
        rb"PK\x03\x04|\x80[\x02-\x05]",
        "a PyTorch checkpoint, or another zip or pickle file",
        "export the model with torch.onnx.export, or unpack the archive",
    ),
    (
        rb"[fpv]trt",
        _ENGINE,
        "give the ONNX model that it was built from. An engine is executable code, so only the operator "
        "can load one, with `trtserve serve FILE`",
    ),
    (rb'(?s).{4}\0{4}\{"', "a safetensors file", "name its folder, which has config.json too"),
    (rb"\x89HDF", "a Keras or HDF5 file", _EXPORT),
    (rb"(?s).{4}TFL3", "a TensorFlow Lite model", _EXPORT),
    (rb"(?s).{4}ORTM", "a model in ONNX Runtime's own format", "give the ONNX model that it was made from"),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text", "save it as UTF-8"),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x1f\x8b", "a gzip archive", "unpack it"),
    (rb'(\xef\xbb\xbf)?\s*\{\s*"', "JSON", "give the .onnx file"),
)


@dataclass(frozen=True)
class Source:
    name: str
    """The file name that the user gave."""
    graph: Path
    weights: Mapping[str, Path]
    """The weight files, by the location that the graph gives. A legacy model has one, under its file name."""
    digest: str
    is_engine: bool = False
    """A prebuilt engine that the operator named. Never true of an upload."""
    samples: Path | None = None
    samples_digest: str | None = None
    framework: Framework = "onnx"
    input_shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    """The shapes to import a legacy model for, in place of the declared shapes. None is an open size."""
    optional_inputs: tuple[str, ...] = ()
    """The inputs that have an initializer, and that a Triton config keeps as inputs."""
    companions: Mapping[str, Path] = field(default_factory=dict)
    """The Hugging Face files that say how the model is used, such as config.json, by their paths in its folder."""

    @property
    def files(self) -> dict[str, Path]:
        """Every file but the samples, by the name under which it is stored or uploaded."""
        return {self.name: self.graph, **self.weights, **self.companions}

    @property
    def is_legacy(self) -> bool:
        return self.framework in ("caffe", "caffe2")

    def with_samples(self, path: Path | None) -> "Source":
        if path is None:
            return self
        if not path.is_file() or path.stat().st_size > SAMPLES_LIMIT_BYTES:
            raise OptionError(
                f"samples: {str(path)!r} must be an .npz file of at most {format_size(SAMPLES_LIMIT_BYTES)}"
            )
        return replace(self, samples=path.absolute(), samples_digest=file_digest(path))


def relative_path(location: str) -> PurePosixPath:
    """Parses a weight file's location, in which exporters on Windows write backslashes."""
    return PurePosixPath(location.replace("\\", "/"))


def is_confined(location: str) -> bool:
    path = relative_path(location)
    return bool(path.name) and not path.is_absolute() and ".." not in path.parts and "\0" not in location


def content_digest(graph: Path, weights: Mapping[str, Path], companions: Mapping[str, Path] = {}) -> str:
    parts = [file_digest(graph), *(file_digest(weights[location]) for location in sorted(weights))]
    parts += [f"{name}\0{file_digest(companions[name])}" for name in sorted(companions)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def lookalike(path: Path) -> tuple[str, str] | None:
    """Returns the file's kind and the fix, for a file of a kind that people mistake for a model."""
    with path.open("rb") as file:
        head = file.read(512)
    return next(((what, fix) for pattern, what, fix in _LOOKALIKES if re.match(pattern, head)), None)


def is_engine(path: Path) -> bool:
    return path.is_file() and (lookalike(path) or ("",))[0] == _ENGINE
