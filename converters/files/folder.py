"""Finds a model among the files of a folder or an upload, with the configs and the tokenizer that come with it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from converters.errors import ConversionError, OptionError
from converters.files.read import check_is_file, read_local, read_upload
from converters.model_files import (
    SAFETENSORS,
    SAFETENSORS_INDEX,
    choose_graph,
    companions_among,
    has_companions,
    root_of,
    shards_among,
)
from converters.source import Source, content_digest, relative_path


def read_given(paths: Sequence[Path], task: str | None) -> Source:
    """Reads what a user named: a folder, an ONNX file, or a legacy model's two files. `task` is the option."""
    if len(paths) == 1 and paths[0].is_dir():
        folder = Path(os.path.abspath(paths[0]))
        graph = folder / choose_graph(_files_in(folder), repr(str(paths[0])))
        home = (_home_of(graph) if graph.parent == folder else None) or folder
        return _read_folder(_files_in(home), str(graph.relative_to(home)), task)
    if len(paths) > 1 or task in (None, "none") or not paths[0].is_file():
        return read_local(*paths)
    if (found := _home_of(graph := Path(os.path.abspath(paths[0])))) is None:
        raise OptionError(
            f"task={task} needs the model's config.json, and its tokenizer or preprocessor_config.json; put them "
            f"beside {graph.name}"
        )
    return _read_folder(_files_in(found), str(graph.relative_to(found)), task)


def read_uploaded(files: Mapping[str, Path], task: str | None) -> Source:
    """Reads an upload. Where it is a whole repository, the files that the model does not need are passed over."""
    if not has_companions(files):
        if safetensors := [name for name in files if name.endswith(SAFETENSORS)]:
            raise ConversionError(
                f"{safetensors[0]!r} holds only weights; send config.json too, and the model's tokenizer or "
                "preprocessor_config.json, as further `model` parts"
            )
        return read_upload(files)
    root = root_of(plain := {str(relative_path(name)): path for name, path in files.items()})
    named = {name.removeprefix(root): path for name, path in plain.items()}
    graphs = [name for name in named if name.lower().endswith(".onnx")]
    is_alone = len(graphs) == 1 and not {SAFETENSORS, SAFETENSORS_INDEX} & named.keys()
    chosen = graphs[0] if is_alone else choose_graph(named, "the upload")
    if chosen not in graphs:
        return _with_companions(_read_safetensors(named, chosen), named, task)
    others = {name: path for name, path in named.items() if name == chosen or name not in graphs}
    return _with_companions(read_upload(others, may_have_unused=True), named, task)


def _home_of(graph: Path) -> Path | None:
    """Returns the folder whose files go with a graph: its own or, for one in `onnx/`, perhaps the repository's.

    Exporters copy some of a repository's files into `onnx/`, but not those of sentence-transformers.
    """
    folders = graph.parents[: 2 if graph.parent.name.lower() == "onnx" else 1]
    found = {folder: companions_among([path.name for path in folder.iterdir()]) for folder in folders}
    with_modules = [folder for folder in folders if "modules.json" in found[folder]]
    return next(iter(with_modules or [folder for folder in folders if found[folder]]), None)


def _files_in(folder: Path) -> dict[str, Path]:
    """Returns the files in the folder and one level below it, by their relative names."""
    found = (path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in folder.absolute().glob(pattern))
    return {str(path.relative_to(folder.absolute())): path for path in found if not path.is_dir()}


def _read_folder(files: Mapping[str, Path], chosen: str, task: str | None) -> Source:
    if chosen in (SAFETENSORS, SAFETENSORS_INDEX):
        return _with_companions(_read_safetensors(files, chosen), files, task)
    return _with_companions(read_local(files[chosen]), files, task)


def _read_safetensors(files: Mapping[str, Path], name: str) -> Source:
    if "config.json" not in companions_among(files):
        raise ConversionError(f"{name} holds only weights; give the model's config.json with it")
    shards = {shard: files[shard] for shard in shards_among(files)} if name == SAFETENSORS_INDEX else {}
    return Source(name, files[name], shards, "", framework="transformers")


def _with_companions(source: Source, files: Mapping[str, Path], task: str | None) -> Source:
    companions = {usual: files[name] for usual, name in companions_among(files).items()}
    if source.framework == "onnx" and (task == "none" or not companions):
        return source
    for path in (source.graph, *source.weights.values(), *companions.values()):
        check_is_file(path, path.name)
    return replace(
        source, companions=companions, digest=content_digest(source.graph, source.weights, companions)
    )
