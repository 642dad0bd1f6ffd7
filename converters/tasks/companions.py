"""Reads the JSON files that come with a model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from converters.errors import TaskError
from engines.sizes import format_size

T = TypeVar("T")

TENSORS_ALONE = "set task=none to serve its tensors alone"

_LIMIT_BYTES = 256 << 20


class Companions:
    """A model's configs and tokenizer files, by their paths in its folder."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.paths = paths

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def path(self, name: str) -> Path:
        if name not in self.paths:
            how = f" (with curl, as `-F 'model=@{name};filename={name}'`)" if "/" in name else ""
            raise TaskError(f"the model's file {name!r} is missing; give it too{how}")
        return self.paths[name]

    def text(self, name: str) -> str:
        if (path := self.path(name)).stat().st_size > _LIMIT_BYTES:
            raise TaskError(f"{name!r} is over {format_size(_LIMIT_BYTES)}; give the model's own file")
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise TaskError(f"{name!r} is not UTF-8 text; save it as UTF-8") from None
        if text.startswith("version https://git-lfs"):
            raise TaskError(f"{name!r} is a Git LFS pointer; run `git lfs pull` to fetch the file")
        return text

    def read(self, name: str, kind: type[T]) -> T:
        """Returns a JSON file as the given type. A key whose value is null counts as left out."""
        try:
            document = json.loads(self.text(name))
            if isinstance(document, dict):
                document = {key: value for key, value in document.items() if value is not None}
            return msgspec.convert(document, kind, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise TaskError(f"{name!r} cannot be read ({error}); mend it, or download it again") from None

    def read_or_defaults(self, name: str, kind: type[T]) -> T:
        return self.read(name, kind) if name in self else kind()


class ModelConfig(msgspec.Struct, frozen=True):
    """What transformers' config.json says of a task."""

    model_type: str = ""
    architectures: list[str] = []
    id2label: dict[int, str] = {}
    num_labels: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    problem_type: str = ""
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    pad_token_id: int = 1
    vocab_size: int | None = None
    tokenizer_class: str = ""
    auto_map: dict[str, Any] = {}
    quantization_config: dict[str, Any] | None = None

    @property
    def architecture(self) -> str:
        return self.architectures[0] if self.architectures else ""

    @property
    def labels(self) -> list[str]:
        """The names of the classes, in order."""
        if not self.id2label:
            return [f"LABEL_{index}" for index in range(self.num_labels or 2)]
        if self.id2label.keys() != set(range(len(self.id2label))):
            raise TaskError("`id2label` in config.json must number its labels from 0, with no gap; mend it")
        return [label for _, label in sorted(self.id2label.items())]
