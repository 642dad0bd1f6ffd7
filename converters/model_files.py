"""Says, by their names alone, which files of a Hugging Face repository or folder make up its model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from converters.errors import ConversionError

SAFETENSORS, SAFETENSORS_INDEX = "model.safetensors", "model.safetensors.index.json"

_IN_ROOT = re.compile(
    r"(config|config_sentence_transformers|modules|sentence_[\w-]+_config|preprocessor_config|tokenizer"
    r"|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt",
    re.IGNORECASE,
)
_IN_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)", re.IGNORECASE)
_SENTENCEPIECE = re.compile(r"(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model", re.IGNORECASE)
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_PICKLE = re.compile(r".*\.(bin|pt|pth|ckpt|pkl)")
_USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")
_INEXACT = re.compile(
    r"quant|optimi[sz]ed|int[48]|[48].?bit|bnb4|fp8|(fp|bf|float)16"
    r"|(?<![a-z0-9])(q[248]|[iu]8|f16|half|qdq|o[1-4]|awq|gptq)(?![0-9])"
)
"""What exporters put in the name of a graph that is quantized, or otherwise gives other answers."""


def root_of(names: Collection[str]) -> str:
    """Returns the folder in which the model's files lie, as "" or like "minilm/". A client may send its name."""
    paths = [path for path in map(PurePosixPath, names) if _IN_ROOT.fullmatch(path.name)]
    folders = [path.parent for path in paths if not _IN_MODULE.fullmatch(f"{path.parent.name}/{path.name}")]
    top = min(folders, key=lambda folder: len(folder.parts), default=PurePosixPath())
    return "".join(f"{part}/" for part in top.parts)


def companions_among(names: Collection[str]) -> dict[str, str]:
    """Returns the files that say how a model is used, by their usual names: its configs, tokenizer and modules."""
    kinds = [_IN_ROOT, _IN_MODULE] + [_SENTENCEPIECE] * ("tokenizer.json" not in map(str.lower, names))
    found: dict[str, str] = {}
    for name in sorted(name for name in names if any(kind.fullmatch(name) for kind in kinds)):
        folder, slash, file = name.rpartition("/")
        if (other := found.setdefault(folder + slash + file.lower(), name)) != name:
            raise ConversionError(f"{other!r} and {name!r} differ only in letter case; keep one")
    return found


def has_companions(names: Collection[str]) -> bool:
    """Whether an upload holds such files. Its names may have a folder in front, and backslashes."""
    return any(_IN_ROOT.fullmatch(PurePosixPath(name.replace("\\", "/")).name) for name in names)


def shards_among(names: Collection[str]) -> list[str]:
    return sorted(filter(_SHARD.fullmatch, names))


def choose_graph(names: Collection[str], place: str) -> str:
    """Returns the ONNX file to serve, or else the safetensors file to export. Errors name the files as in `place`."""
    graphs = sorted(name for name in names if name.lower().endswith(".onnx"))
    if usual := [name for wanted in _USUAL_GRAPHS for name in graphs if name.lower() == wanted]:
        return usual[0]
    if weights := [name for name in (SAFETENSORS, SAFETENSORS_INDEX) if name in names]:
        return weights[0]
    if len(exact := [name for name in graphs if not _INEXACT.search(name.lower())]) == 1:
        return exact[0]
    if graphs:
        which = "several ONNX files" if exact else "no ONNX file with the model's own precision"
        raise ConversionError(
            f"{place} has {which}: {graphs[:10]}. Name one, and give `task` to serve text or images with it"
        )
    if pickles := sorted(filter(_PICKLE.fullmatch, names)):
        raise ConversionError(
            f"{place} has its weights only as a pickle, {pickles[0]!r}, which could run code and is never loaded; "
            "save the model again with save_pretrained, which writes safetensors, or export it to ONNX"
        )
    raise ConversionError(f"{place} has no .onnx file and no {SAFETENSORS}; check the name, or add one")
