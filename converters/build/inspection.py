"""Describes a model and its split into segments, without caching anything."""

import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from onnx import ModelProto, ValueInfoProto

from converters.build.distance import with_distance
from converters.build.fitting import build_to_fit
from converters.build.staging import stage_model
from converters.build.steps import open_original
from converters.child import report_progress
from converters.files.read import load_model
from converters.graph.walk import all_nodes, declared_shape, opset, weight_names
from converters.job import Job
from converters.recipe import Recipe
from converters.report import segment_report, tensorrt_share
from converters.source import Source
from engines.datatypes import BY_ONNX_CODE


def try_split(job: Job) -> dict[str, Any]:
    """Reports how a model would be split.

    The engines are built and thrown away, since only the builder refuses some nodes.
    """
    with tempfile.TemporaryDirectory() as name, ExitStack() as opened:
        original, rewritten = open_original(job, Path(name))
        report_progress("probing shapes", 0.1)
        prepared, segments = build_to_fit(
            job,
            opened.enter_context(original),
            opened,
            lambda done: report_progress("building", 0.3 + 0.7 * done),
        )
        rewritten = with_distance(rewritten, original, prepared)
    reports = msgspec.to_builtins(list(map(segment_report, segments)))
    return {
        "segments": reports,
        "tensorrt_share": tensorrt_share(segments),
        "repairs": [*rewritten.repairs, *prepared.repairs],
        "notes": [*rewritten.notes, *prepared.notes],
    }


def describe(source: Source, recipe: Recipe) -> dict[str, Any]:
    """Describes a model's inputs, outputs and operators. A task's graph is made first; no other's weights are read."""
    with tempfile.TemporaryDirectory() as name:
        model = stage_model(source, recipe, Path(name)).model if source.companions else load_model(source)
    return {
        "model": source.name,
        "opset": opset(model),
        "size_bytes": sum(file.stat().st_size for file in {source.graph, *source.weights.values()}),
        "weight_files": list(source.weights),
        **describe_edge(model),
        "operators": dict(Counter(node.op_type for node in all_nodes(model)).most_common()),
    }


def describe_edge(model: ModelProto) -> dict[str, Any]:
    weights = weight_names(model.graph)
    return {
        "inputs": [_describe(value) for value in model.graph.input if value.name not in weights],
        "outputs": list(map(_describe, model.graph.output)),
    }


def _describe(value: ValueInfoProto) -> dict[str, Any]:
    datatype = BY_ONNX_CODE.get(value.type.tensor_type.elem_type)
    name = datatype.name if datatype else str(value.type.WhichOneof("value"))
    return {"name": value.name, "datatype": name, "shape": declared_shape(value)}
