"""Describes a model, and asks TensorRT's parser what it would refuse, without building anything."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from onnx import TensorProto, ValueInfoProto

from converters.graphs import all_nodes, declared_shape, opset
from converters.parsing import Network
from converters.reading import read_local
from converters.staging import save_graph, stage
from converters.target import Target
from engines.datatypes import BY_ONNX_CODE


def inspect_model(path: Path, target: Target) -> dict[str, Any]:
    source = read_local(path)
    with tempfile.TemporaryDirectory() as name:
        model = stage(source, Path(name))
        tensorrt = None
        if target.flavour is not None:
            refusals = Network(target.flavour, save_graph(model, Path(name) / "model.onnx")).refusals
            refused = [{"node": r.node, "operator": r.operator, "reason": r.reason} for r in refusals]
            refused += [
                {
                    "node": None,
                    "operator": None,
                    "reason": f"it would narrow {value.name!r} from FP64 to FP32",
                }
                for value in (*model.graph.input, *model.graph.output)
                if value.type.tensor_type.elem_type == TensorProto.DOUBLE
            ]
            tensorrt = {"parser": target.builder, "refused": refused}
    return {
        "model": source.name,
        "opset": opset(model),
        "size_bytes": sum(file.stat().st_size for file in {source.graph, *source.weights.values()}),
        "weight_files": list(source.weights),
        "inputs": list(map(_describe, model.graph.input)),
        "outputs": list(map(_describe, model.graph.output)),
        "operators": dict(Counter(node.op_type for node in all_nodes(model)).most_common()),
        "tensorrt": tensorrt,
    }


def _describe(value: ValueInfoProto) -> dict[str, Any]:
    datatype = BY_ONNX_CODE.get(value.type.tensor_type.elem_type)
    name = datatype.name if datatype else str(value.type.WhichOneof("value"))
    return {"name": value.name, "datatype": name, "shape": declared_shape(value)}
