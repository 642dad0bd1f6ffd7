"""Reads what sentence-transformers does around a transformer: its length, prompts, pooling and later layers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

from converters.errors import TaskError
from converters.tasks.companions import TENSORS_ALONE, Companions

MODULES_FILE = "modules.json"

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The older spelling of `pooling_mode`, in the order in which several modes are joined."""
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
_EMBEDDING = "sentence_embedding"
_PLAIN_FORWARD = [
    {"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")
]


class _Entry(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name, or its whole path if it is not one of the library's."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _LayerConfig(Struct):
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: str = _EMBEDDING
    module_output_name: str = _EMBEDDING
    use_residual: bool = False


class TransformerConfig(Struct, frozen=True):
    """sentence_bert_config.json."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] | None = None


class LibraryConfig(Struct, frozen=True):
    """config_sentence_transformers.json."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, Meta(ge=1)] | None = None


@dataclass(frozen=True)
class Dense:
    weights: Path
    """A safetensors file."""
    has_bias: bool
    activation: str
    folder: str


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True)
class Truncate:
    dimensions: int


Layer: TypeAlias = Dense | Normalize | Truncate


def library_config(files: Companions) -> LibraryConfig:
    """Raises if files of the library's come without modules.json, since they would then count for nothing."""
    if MODULES_FILE not in files:
        if idle := [name for name in files.paths if "/" in name or "sentence_" in name]:
            raise TaskError(f"{idle[0]!r} belongs to a {MODULES_FILE}, which is missing; give that file too")
        return LibraryConfig()
    config = files.read_or_defaults("config_sentence_transformers.json", LibraryConfig)
    if config.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise TaskError(f"the model is a {config.model_type}, which is not implemented; {TENSORS_ALONE}")
    return config


def transformer_config(files: Companions) -> TransformerConfig:
    """Returns the first module's settings. Raises for one that would change the answers, and is not implemented."""
    names = sorted(name for name in files.paths if name.startswith("sentence_"))
    if not names:
        return TransformerConfig()
    name = "sentence_bert_config.json" if "sentence_bert_config.json" in names else names[0]
    config, harmless = files.read(name, TransformerConfig), {"module_output_name", "unpad_inputs"}
    unknown = [
        key
        for key, value in files.read(name, dict[str, Any]).items()
        if value and key not in {*TransformerConfig.__struct_fields__, *harmless}
    ]
    if config.transformer_task not in ("feature-extraction", "sequence-classification"):
        unknown.append("transformer_task")
    if config.modality_config not in (None, *_PLAIN_FORWARD):
        unknown.append("modality_config")
    if unknown:
        raise TaskError(f"{name} sets {unknown[0]!r} in a way that is not implemented; {TENSORS_ALONE}")
    return config


def has_pooling(files: Companions) -> bool:
    return any(entry.kind == "Pooling" for entry in _later_modules(files))


def check_is_alone(files: Companions) -> None:
    """Raises unless the transformer's logits are the model's answer."""
    if later := _later_modules(files):
        raise TaskError(
            f"{MODULES_FILE} has a {later[0].kind} module after the transformer, which only task=embed carries "
            f"out; use that, or {TENSORS_ALONE}"
        )


def pooling_modes(files: Companions) -> tuple[str, ...]:
    """Returns the library's names of the modes whose results are joined, or () if the files give none."""
    entry = next((entry for entry in _later_modules(files) if entry.kind == "Pooling"), None)
    if entry is None:
        return ()
    config = files.read(name := f"{entry.path}/config.json", dict[str, Any])
    if not config.get("include_prompt", True):
        raise TaskError(
            f"{name} leaves prompts out of the pooling, which is not implemented; set `pooling`, such as "
            "pooling=mean, to pool over a prompt too"
        )
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    given = config.get("pooling_mode", flagged or "mean")
    modes = tuple(given) if isinstance(given, list) else (given,)
    if not modes or any(mode not in _POOLING_FLAGS.values() for mode in modes):
        raise TaskError(f"{name} has the pooling mode {given!r}, which is not known; set `pooling`")
    return modes


def layers_after_pooling(files: Companions) -> list[Layer]:
    entries = _later_modules(files)
    return [_layer(files, entry) for entry in entries[bool(entries) and entries[0].kind == "Pooling" :]]


def _later_modules(files: Companions) -> list[_Entry]:
    if MODULES_FILE not in files:
        return []
    entries = files.read(MODULES_FILE, list[_Entry])
    if not entries or entries[0].kind != "Transformer" or entries[0].path not in ("", "."):
        raise TaskError(
            f"{MODULES_FILE} does not start with the library's Transformer, in the model's own folder. Nothing "
            f"else is implemented, and no code of a model's is run; {TENSORS_ALONE}"
        )
    return entries[1:]


def _layer(files: Companions, entry: _Entry) -> Layer:
    name = f"{entry.path}/config.json"
    if entry.kind not in ("Dense", "Normalize"):
        raise TaskError(
            f"{MODULES_FILE} has a {entry.kind} module where only Dense and Normalize are implemented; "
            f"{TENSORS_ALONE}"
        )
    config = (files.read if entry.kind == "Dense" else files.read_or_defaults)(name, _LayerConfig)
    if config.use_residual or {config.module_input_name, config.module_output_name} != {_EMBEDDING}:
        raise TaskError(
            f"{name} has a residual, or works on something other than the pooled embedding, which is not "
            f"implemented; {TENSORS_ALONE}"
        )
    if entry.kind == "Normalize":
        return Normalize()
    activation = config.activation_function.rpartition(".")[2]
    if not config.activation_function.startswith("torch.") or activation not in _ACTIVATIONS:
        raise TaskError(
            f"{name} has the activation {config.activation_function!r}, and only {', '.join(_ACTIVATIONS)} are "
            f"implemented; {TENSORS_ALONE}"
        )
    if (weights := f"{entry.path}/model.safetensors") not in files:
        raise TaskError(
            f"the dense layer's {weights!r} is missing, and a pickle is never loaded in its place; give that "
            "file, which sentence-transformers writes when it saves the model"
        )
    return Dense(files.path(weights), config.bias, activation, entry.path)
