"""Finds a model and its weight files, and says what is wrong where they are not what they should be."""

from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from converters.errors import ConversionError
from converters.graph.walk import all_tensors
from converters.importers.pairs import alone, import_pair, read_pair, role_of
from converters.links import is_inside, real_folder, weight_homes
from converters.source import Source, content_digest, is_confined, lookalike, relative_path

_PROTOBUF_LIMIT_BYTES = 2**31 - 1


def load_model(source: Source) -> ModelProto:
    if source.framework == "transformers":
        raise ConversionError(
            f"{source.name!r} is no graph, and this command exports none; name an ONNX file"
        )
    return import_pair(source) if source.is_legacy else load_graph(source.graph, source.name)


def load_graph(path: Path, name: str) -> ModelProto:
    """Reads and checks an ONNX file, without loading its external weights."""
    check_is_file(path, name)
    if found := lookalike(path):
        raise ConversionError(f"{name!r} is not an ONNX model: it is {found[0]}. To fix this, {found[1]}")
    if path.stat().st_size > _PROTOBUF_LIMIT_BYTES:
        raise ConversionError(
            f"{name!r} is over 2 GiB, which no ONNX graph can be. If it holds weights, give the .onnx file too"
        )
    model = ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    if not model.graph.output or not model.opset_import:
        if role := role_of(path):
            raise alone(name, role)
        raise ConversionError(f"{name!r} is not an ONNX model, or is cut short; export or download it again")
    return model


def check_is_file(path: Path, name: str) -> None:
    if not path.is_file():
        raise ConversionError(f"{name!r} {_not_a_file(path)}")


def _not_a_file(path: Path) -> str:
    if path.is_dir():
        return "is a folder; name the .onnx file in it"
    for link in (path, *path.parents):
        if link.is_symlink() and not link.exists():
            return (
                f"does not exist: {str(link)!r} is a link to {str(link.readlink())!r}, which is missing; "
                "mount or copy what the link leads to"
            )
    return "does not exist; check the path"


def external_fields(tensor: TensorProto) -> dict[str, str] | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return {"location": "", **{entry.key: entry.value for entry in tensor.external_data}}


def weight_locations(model: ModelProto) -> list[str]:
    locations = sorted({fields["location"] for fields in map(external_fields, all_tensors(model)) if fields})
    for location in locations:
        if not is_confined(location):
            raise ConversionError(
                f"the weight path {location!r} leaves the model's folder; save the model again with its "
                "weights beside it"
            )
    return locations


def weight_locations_in(path: Path) -> list[str]:
    return (
        []
        if path.suffix.lower() != ".onnx" and role_of(path)
        else weight_locations(load_graph(path, path.name))
    )


def check_readable(graph: Path) -> None:
    """Raises OSError unless a graph that a build wrote, and its weight files, can be opened."""
    with graph.open("rb") as file:
        for location in weight_locations(ModelProto.FromString(file.read())):
            (graph.parent / location).open("rb").close()


def read_local(path: Path, partner: Path | None = None) -> Source:
    """Reads an ONNX model on this machine, with the weight files in its folder, or a legacy model's two files."""
    if partner is not None:
        other = partner.name if partner.name != path.name else f"other-{partner.name}"
        return read_pair({path.name: path.absolute(), other: partner.absolute()})
    model, graph = load_graph(path, str(path)), path.absolute()
    homes = weight_homes(graph)

    def find(location: str) -> Path | None:
        file = graph.parent / relative_path(location)
        if not file.is_file():
            return None
        if not any(is_inside(real_folder(file), home) for home in homes):
            raise ConversionError(
                f"the weight file {location!r} links outside the model's folder; copy it in"
            )
        return file

    weights = _find_weights(model, find, f"put it in {str(path.parent)!r}, beside the model")
    return Source(path.name, graph, weights, content_digest(path, weights))


def read_upload(files: Mapping[str, Path], *, may_have_unused: bool = False) -> Source:
    """Reads an upload: one graph and its weight files, or a legacy pair, by the names that they were sent under."""
    try:
        name, model = _find_graph(files)
    except ConversionError:
        if len(files) == 2 and any(map(role_of, files.values())):
            return read_pair(files)
        raise
    others = {relative_path(other): path for other, path in files.items() if other != name}
    wanted = [relative_path(location).name for location in weight_locations(model)]

    def find(location: str) -> Path | None:
        path = relative_path(location)
        places = [relative_path(name).parent / path, path]
        if wanted.count(path.name) == 1:  # Most clients send a file's name without its folder.
            places.append(PurePosixPath(path.name))
        return next((others[place] for place in places if place in others), None)

    weights = _find_weights(
        model, find, f"send it as another `model` part. The upload held {list(files)[:20]}"
    )
    unused = [str(other) for other, path in others.items() if path not in weights.values()]
    if unused and not may_have_unused:
        raise ConversionError(f"{name!r} does not use the file {unused[0]!r}; upload the model without it")
    return Source(name, files[name], weights, content_digest(files[name], weights))


def _find_graph(files: Mapping[str, Path]) -> tuple[str, ModelProto]:
    names = [name for name in files if name.lower().endswith(".onnx")] or list(files)
    graphs, faults = {}, []
    for name in names:
        try:
            graphs[name] = load_graph(files[name], name)
        except ConversionError as error:
            faults.append(error)
        if len(graphs) > 1:
            raise ConversionError(f"{list(graphs)} are both models; upload one at a time")
    if not graphs:
        raise faults[0]
    return graphs.popitem()


def _find_weights(model: ModelProto, find: Callable[[str], Path | None], fix: str) -> dict[str, Path]:
    found = {location: find(location) for location in weight_locations(model)}
    if missing := [location for location, path in found.items() if path is None]:
        more = f" (and {len(missing) - 1} more: {missing[1:10]})" if missing[1:] else ""
        raise ConversionError(f"the weight file {missing[0]!r} is missing{more}; {fix}")
    return {location: path for location, path in found.items() if path is not None}
