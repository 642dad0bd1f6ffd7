"""The build options. Flags, form fields and the cache key all derive from this one declaration."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from converters.errors import OptionError
from converters.options import Flag, Options, Size, any_case, parse_ranges, split_assignment
from engines.signature import CORNERS, Range

DEFAULT_MAX_BATCH_SIZE = 64
DEFAULT_WORKSPACE_BYTES = 4 << 30
FP16_TOLERANCE, QUANTIZED_TOLERANCE = 0.01, 0.15
EIGHT_BITS = ("int8", "fp8")
_TOLERANCES = {
    "fp32": 0.005,
    "fp16": FP16_TOLERANCE,
    "auto": FP16_TOLERANCE,
    "bf16": 0.05,
    "int8": QUANTIZED_TOLERANCE,
    "fp8": QUANTIZED_TOLERANCE,
}

_EXAMPLES = {
    "shape": "ids=1x1:8x128:32x512",
    "dim": "sequence_length=1:128:512",
    "values": "size=1x1:8x8:64x64",
}
_NOT_IN_CACHE_KEY = {"tolerance", "verbosity"}
_TASK_OPTIONS = ("task", "pooling", "normalize", "max_tokens")
_ADDED_LATER = {"batch_prebuilt", "dequantize", *_TASK_OPTIONS}
"""At their defaults these are left out of every dump, so older versions and engines keep their identity."""


def _as_list(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{name}={text}" for name, text in value.items()]
    return [value] if isinstance(value, str) else value


Repeatable = Annotated[tuple[str, ...], BeforeValidator(_as_list), Field(max_length=4096)]


class Recipe(Options, frozen=True):
    max_batch_size: int | None = Field(
        None,
        ge=1,
        le=1 << 20,
        description="The maximum number of rows in one request and in one batch. "
        "Default 64, or what `shape` or `dim` gives.",
    )
    workspace: Size = Field(
        DEFAULT_WORKSPACE_BYTES,
        ge=1,
        le=1 << 50,
        description="TensorRT's limit on scratch memory, like 512MiB. Default 4GiB.",
    )
    shape: Repeatable = Field((), description="An input's shape: NAME=1x3x224x224, or NAME=MIN:OPT:MAX.")
    dim: Repeatable = Field((), description="A named dimension's range in every input: NAME=MIN:OPT:MAX.")
    values: Repeatable = Field(
        (), description="The values of an input that holds a shape: NAME=4x4, or NAME=MIN:OPT:MAX."
    )
    precision: Annotated[Literal["fp32", "fp16", "bf16", "int8", "fp8", "auto"], any_case] = Field(
        "fp32",
        description="fp32 (the default), fp16, bf16, int8, fp8, or auto (the default for a text or image task): "
        "fp16 if that passes verification, else fp32. int8 and fp8 need samples. Input and output types do not "
        "change.",
    )
    tolerance: float | None = Field(
        None,
        ge=0,
        description="Largest relative L2 error per output that verification accepts. Default 0.005 for "
        "fp32, 0.01 for fp16, 0.05 for bf16, 0.15 for int8, fp8 and a model that is already quantized.",
    )
    fallback: Flag = Field(
        True,
        description="Let ONNX Runtime run the nodes that TensorRT cannot. If off, such a node fails the build.",
    )
    dequantize: Flag = Field(
        True,
        description="Turn a dynamically quantized model back into floats, so that it is one engine. If off, it "
        "keeps its arithmetic, and its requests never share a batch.",
    )
    optimization_level: int | None = Field(
        None,
        ge=0,
        le=5,
        description="From 0, which builds fastest, to 5, which searches longest for fast kernels. Default 3.",
    )
    tf32: Flag = Field(True, description="Let FP32 matrix products round to TF32. On by default.")
    debug_builder: Flag = Field(False, description="Build with TensorRT's DEBUG flag, which is slow.")
    batch_prebuilt: Flag = Field(
        False,
        description="Let callers share batches of a prebuilt engine file. Use this only if no row of the "
        "engine's input can affect another, which cannot be proved without the ONNX model.",
    )
    task: Annotated[Literal["embed", "rerank", "classify", "none"] | None, any_case] = Field(
        None,
        description="What the model does with text or images: embed, rerank, classify, or none for tensors alone. "
        "Default: from the files of a folder or a repository, and none for a single ONNX file.",
    )
    pooling: Annotated[Literal["mean", "cls", "last", "max"] | None, any_case] = Field(
        None,
        description="How tokens become one embedding: mean, cls, last or max. Default: from the model's files.",
    )
    normalize: Flag | None = Field(
        None,
        description="Scale each embedding to length 1. Default: as modules.json says, and on where there is none.",
    )
    max_tokens: int | None = Field(
        None,
        ge=4,
        le=1 << 20,
        description="The length in tokens at which text is truncated. Default: from the model's files.",
    )
    verbosity: Annotated[Literal["error", "warning", "info", "verbose"], any_case] = Field(
        "warning", description="How much of TensorRT's log is kept: error, warning, info or verbose."
    )

    @field_validator("shape", "dim", "values")
    @classmethod
    def _normalise_ranges(cls, given: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        """Rewrites ranges in one spelling, so that the same ranges always make the same key."""
        return tuple(
            f"{name}={':'.join('x'.join(str(r.at(corner)) for r in ranges) for corner in CORNERS)}"
            for name, ranges in sorted(_read(str(info.field_name), given).items())
        )

    @model_serializer(mode="wrap")
    def _without_later_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields, later = type(self).model_fields, self.added_later()
        return {
            name: value
            for name, value in dump(self).items()
            if name not in later or value != fields[name].default
        }

    def added_later(self) -> set[str]:
        """Returns the options that are left out of every dump at their defaults."""
        return _ADDED_LATER

    def ranges(self, option: Literal["shape", "dim", "values"]) -> dict[str, tuple[Range, ...]]:
        return _read(option, getattr(self, option))

    @property
    def allowed_error(self) -> float:
        return _TOLERANCES[self.precision] if self.tolerance is None else self.tolerance

    def allowed_error_for(self, *, quantized: bool) -> float:
        """Returns the tolerance for a model, which by default is wider if the model is already quantized."""
        return QUANTIZED_TOLERANCE if quantized and self.tolerance is None else self.allowed_error

    def in_precision(self, precision: str) -> Self:
        return self.model_copy(update={"precision": precision})

    def for_files(self, *, has_companions: bool) -> Self:
        """Returns the options with the defaults that depend on whether Hugging Face files come with the model."""
        if has_companions and self.task != "none":
            return self if "precision" in self.model_fields_set else self.in_precision("auto")
        given = [name for name in _TASK_OPTIONS if getattr(self, name) not in (None, "none")]
        if given:
            raise OptionError(
                f"{given[0]}: this is for a text or image task, which needs the model's config.json and its "
                "tokenizer or preprocessor_config.json; give the model's folder or those files, or with one ONNX "
                "file in that folder, set `task` to embed, rerank or classify"
            )
        return self if has_companions else self.model_copy(update={"task": None})

    def key_parts(self) -> dict[str, str]:
        """Returns every choice that changes the engine."""
        parts = self.model_dump(exclude=_NOT_IN_CACHE_KEY)
        if not self.shape and not self.dim:
            parts["max_batch_size"] = self.max_batch_size or DEFAULT_MAX_BATCH_SIZE
        if self.precision != "fp32":  # It then decides which layers are lowered.
            parts["tolerance"] = self.allowed_error
        return {name: repr(value) for name, value in parts.items()}


def _read(option: str, given: Iterable[str]) -> dict[str, tuple[Range, ...]]:
    found: dict[str, tuple[Range, ...]] = {}
    for text in given:
        name, value = split_assignment(text, _EXAMPLES[option])
        ranges = parse_ranges(value, _EXAMPLES[option], signed=option == "values")
        if option == "dim" and len(ranges) != 1:
            raise ValueError(f"{text[:80]!r} is a shape; one dimension is written like {_EXAMPLES[option]}")
        if found.setdefault(name, ranges) != ranges:
            raise ValueError(f"{name[:80]!r} is given twice; keep one")
    return found
