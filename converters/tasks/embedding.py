"""Adds the output `embedding` to a graph: pooling, dense layers and normalizing."""

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from safetensors import SafetensorError, safe_open

from converters.errors import TaskError
from converters.graph.walk import all_graphs, declared_shape
from converters.tasks.companions import TENSORS_ALONE
from converters.tasks.draft import Draft
from converters.tasks.modules import Dense, Truncate
from converters.tasks.reading import Reading

_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_ONNX_ACTIVATIONS = {"Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}
_SMALLEST_NORM = 1e-12
_HIDDEN = float(np.finfo(np.float32).min)


def add_embedding(model: ModelProto, reading: Reading) -> None:
    graph, draft, name = model.graph, Draft(model, "embedding"), reading.spec.output
    _free_name(model, name)
    tokens = _token_output(model)
    shape = declared_shape(tokens) or [None] * 3
    is_map = len(shape) == 4
    states = tokens.name
    if tokens.type.tensor_type.elem_type != TensorProto.FLOAT:
        states = draft.add("Cast", states, to=TensorProto.FLOAT)
    if reading.spec.text:
        pooled = [_pool_text(draft, states, mode) for mode in reading.pooling]
    else:
        pooled = [_pool_image(draft, states, mode, is_map=is_map) for mode in reading.pooling]
    x = pooled[0] if len(pooled) == 1 else draft.add("Concat", *pooled, axis=1)
    channels = shape[1 if is_map else 2]
    width = channels * len(pooled) if isinstance(channels, int) else None
    for layer in reading.layers:
        if isinstance(layer, Dense):
            x, width = _dense(draft, x, layer, width)
        elif isinstance(layer, Truncate):
            x = draft.add("Slice", x, *(draft.constant([at], np.int64) for at in (0, layer.dimensions, 1)))
            width = width and min(width, layer.dimensions)
        else:
            x = _normalized(draft, x)
    if not any(isinstance(layer, Truncate) for layer in reading.layers):
        _check_against_own_embedding(model, width)
    graph.node.append(helper.make_node("Identity", [x], [name], "embedding/output"))
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [shape[0], width]))


def _check_against_own_embedding(model: ModelProto, width: int | None) -> None:
    """Raises if the graph has an embedding of its own whose width shows layers that the files do not."""
    for value in model.graph.output:
        own_width = (declared_shape(value) or [None])[-1] if value.name == "sentence_embedding" else None
        if isinstance(own_width, int) and width not in (None, own_width):
            raise TaskError(
                f"the graph's own `sentence_embedding` has {own_width} values, and the files and options give "
                f"{width}; give the model's modules.json and its folders, or {TENSORS_ALONE}"
            )


def _free_name(model: ModelProto, name: str) -> None:
    """Renames an inner tensor that has the name, as PyTorch's first lookup does."""
    if any(value.name == name for value in model.graph.output):
        raise TaskError(f"the graph has an output called {name!r} already; rename it, or {TENSORS_ALONE}")
    inner = f"{name}::inner"
    for graph in all_graphs(model):
        for value in (*graph.value_info, *graph.initializer, *graph.output):
            if value.name == name:
                value.name = inner
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [inner if each == name else each for each in names]


def _token_output(model: ModelProto) -> ValueInfoProto:
    """Returns the output with a vector for each token. Any other of that shape could be logits, so it goes by name."""
    outputs: dict[str, ValueInfoProto] = {value.name: value for value in model.graph.output}
    found = next((outputs[name] for name in _TOKEN_OUTPUTS if name in outputs), None)
    if found is None or len(declared_shape(found) or [None] * 3) not in (3, 4):
        raise TaskError(
            f"task=embed pools an output called {' or '.join(_TOKEN_OUTPUTS)}, with a vector for each token, and "
            f"the graph has {list(outputs)[:10]}; export the bare encoder under that name, or {TENSORS_ALONE}"
        )
    return found


def _pool_text(draft: Draft, states: str, mode: str) -> str:
    """Pools the tokens that the mask keeps, in forms for which padding can be proved to change nothing."""
    if mode == "cls":
        return draft.add("Gather", states, draft.constant(0, np.int64), axis=1)
    mask = draft.add("Cast", "attention_mask", to=TensorProto.INT32)
    if mode == "max":
        is_kept = draft.along("Unsqueeze", draft.add("Cast", mask, to=TensorProto.BOOL), [2])
        kept = draft.add("Where", is_kept, states, draft.constant(_HIDDEN))
        return draft.along("ReduceMax", kept, [1], keepdims=0)
    weights = mask
    if mode in ("weightedmean", "last"):
        positions = draft.add("CumSum", mask, draft.constant(1, np.int64))
        if mode == "last":
            is_last = draft.add("Equal", positions, draft.along("ReduceSum", mask, [1], keepdims=1))
            positions = draft.add("Cast", is_last, to=TensorProto.INT32)
        weights = draft.add("Mul", positions, mask)
    weights = draft.along("Unsqueeze", draft.add("Cast", weights, to=TensorProto.FLOAT), [2])
    total = draft.along("ReduceSum", draft.add("Mul", states, weights), [1], keepdims=0)
    count = draft.add("Max", draft.along("ReduceSum", weights, [1], keepdims=0), draft.constant(1))
    return draft.add("Div", total, draft.add("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)


def _pool_image(draft: Draft, states: str, mode: str, *, is_map: bool) -> str:
    """Pools a transformer's tokens, or the height and the width of a convolutional network's feature map."""
    if mode == "cls" and not is_map:
        return draft.add("Gather", states, draft.constant(0, np.int64), axis=1)
    if mode not in ("mean", "max"):
        raise TaskError(f"this model of images has nothing for pooling={mode} to take; use mean or max")
    return draft.along(f"Reduce{mode.title()}", states, [2, 3] if is_map else [1], keepdims=0)


def _normalized(draft: Draft, x: str) -> str:
    norm = draft.along("ReduceL2", x, [1], keepdims=1)
    return draft.add("Div", x, draft.add("Max", norm, draft.constant(_SMALLEST_NORM)))


def _dense(draft: Draft, x: str, layer: Dense, width: int | None) -> tuple[str, int]:
    """Returns the layer's output and its width."""
    try:
        with safe_open(layer.weights, "numpy") as file:
            weight = file.get_tensor("linear.weight")
            bias = file.get_tensor("linear.bias") if layer.has_bias else None
    except SafetensorError as error:
        raise TaskError(
            f"'{layer.folder}/model.safetensors' cannot be read ({error}); download it again"
        ) from None
    if width not in (None, weight.shape[-1]):
        raise TaskError(
            f"the dense layer {layer.folder!r} takes {weight.shape[-1]} values, and is given {width}; use the "
            "model's own `pooling`"
        )
    x = draft.add("MatMul", x, draft.constant(weight.T))
    if bias is not None:
        x = draft.add("Add", x, draft.constant(bias))
    if operator := _ONNX_ACTIVATIONS.get(layer.activation):
        x = draft.add(operator, x)
    elif layer.activation == "GELU":  # The operator of that name needs opset 20.
        gate = draft.add(
            "Add", draft.add("Erf", draft.add("Mul", x, draft.constant(0.5**0.5))), draft.constant(1)
        )
        x = draft.add("Mul", draft.add("Mul", x, draft.constant(0.5)), gate)
    return x, len(weight)
