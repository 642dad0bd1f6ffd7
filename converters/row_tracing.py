"""Follows a batch's rows through a graph, to find where they meet.

Trials alone would miss rows that meet only for rare values, as behind `if x.max() > 255`. So every tensor
computed from the inputs must keep exactly one axis that grows with the batch, and no node may work along it.
"""

from collections.abc import Sequence

from msgspec import structs
from onnx import NodeProto, TensorProto

from converters.graphs import (
    SIZED_BY_DATA,
    all_nodes,
    attribute,
    constants,
    data_tensors,
    nested_nodes,
    opset,
    small_value,
    subgraphs,
)
from converters.subject import Subject
from engines.signature import InputSpec

_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Gather", "GatherElements", "ScatterElements"), 0),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax", "TopK", "LpNormalization"), -1),
}
_PICKS_ROWS = frozenset({"GatherND", "ScatterND", "Slice"})
"""Where the data gives their indexes, these can reach any row."""
_FROM_AXIS_ON = frozenset({"LayerNormalization", "RMSNormalization"})


def mixing_reason(subject: Subject, specs: Sequence[InputSpec]) -> str | None:
    model, rows = subject.model, specs[0].dims[0]
    for node in all_nodes(model):
        if node.op_type in SIZED_BY_DATA:
            return f"node {node.name!r} ({node.op_type}) gives a result whose size depends on the data"
    data, fixed = data_tensors(model.graph), constants(model.graph)
    fewer = min(max(rows.min, 2), rows.max - 1)
    # Nothing can be told from an empty tensor.
    specs = [
        structs.replace(s, dims=tuple(structs.replace(d, min=d.min or min(d.max, 1)) for d in s.dims))
        for s in specs
    ]
    feeds = [subject.reference.generate(specs, "min", count) for count in (fewer, fewer + 1)]
    small, large = subject.shapes(data, feeds)
    if small is None or large is None:
        return f"it could not be run on generated batches of {fewer} and {fewer + 1} rows"
    row_axes = {
        name: [axis for axis, size in enumerate(shape) if (size,) != large[name][axis : axis + 1]]
        for name, shape in small.items()
        if 0 not in shape
    }
    for node in model.graph.node:
        if data.isdisjoint(node.output):
            continue
        mixes = any(len(row_axes[name]) != 1 for name in node.output if name in row_axes)
        if node.input and (axes := row_axes.get(node.input[0])):
            worked_along = _axes_worked_along(node, fixed, len(small[node.input[0]]), opset(model))
            # Gathering with constant indexes only rearranges, which trials always show.
            rearranges = "Gather" in node.op_type and node.input[1] not in data
            mixes = mixes or (not rearranges and axes[0] in worked_along)
            indexes = node.input[1:] if node.op_type == "Slice" else node.input[1:2]
            if node.op_type in _PICKS_ROWS and not data.isdisjoint(indexes):
                mixes = mixes or axes[0] >= attribute(node, "batch_dims", 0)
        # Shapes inside a body cannot be read, so there the rows are taken to be on the first axis.
        for graph in subgraphs(node):
            known = fixed | constants(graph)
            inner = (n for n in nested_nodes(graph.node) if "Gather" not in n.op_type)
            mixes = mixes or any(0 in _axes_worked_along(n, known, 64, opset(model)) for n in inner)
        if mixes:
            return f"node {node.name!r} ({node.op_type}) works across the rows of a batch"
    return None


def _axes_worked_along(node: NodeProto, fixed: dict[str, TensorProto], rank: int, version: int) -> list[int]:
    """Every axis, where that cannot be told."""
    everything = list(range(rank))
    if node.op_type in _FROM_AXIS_ON or (
        version < 13 and node.op_type in ("Softmax", "LogSoftmax", "Hardmax")
    ):
        return everything[attribute(node, "axis", -1 if node.op_type in _FROM_AXIS_ON else 1) :]
    if node.op_type in _DEFAULT_AXIS:
        axes = [attribute(node, "axis", _DEFAULT_AXIS[node.op_type])]
    elif node.op_type == "MeanVarianceNormalization":
        axes = attribute(node, "axes", [0, 2, 3])
    elif node.op_type == "BatchNormalization":
        axes = [0] if attribute(node, "training_mode") else []
    elif node.op_type.startswith(("Reduce", "Cum")):
        operand = small_value(fixed.get(node.input[1])) if len(node.input) > 1 else None
        axes = (attribute(node, "axes") if operand is None else operand.reshape(-1).tolist()) or everything
    else:
        axes = []
    return [axis % max(rank, 1) for axis in axes]
