"""Checks that a graph's inputs and outputs are those of its task, and adds the scaling of pixels."""

import numpy as np
from onnx import ModelProto, TensorProto, helper

from converters.errors import TaskError
from converters.graph.walk import all_nodes, declared_shape
from converters.recipe import Recipe
from converters.tasks.companions import TENSORS_ALONE
from converters.tasks.draft import Draft
from engines.task_spec import IS_UNSCALED, PIXELS, ImageSpec
from engines.tasks.text import TEXT_INPUTS

_LENGTH_KEY = "max_length"
"""In the graph's metadata, where the guess of the length's range starts from."""


def prepare_for_text(model: ModelProto, max_tokens: int, recipe: Recipe) -> None:
    inputs = {value.name: declared_shape(value) for value in model.graph.input}
    if not {"input_ids", "attention_mask"} <= inputs.keys() <= set(TEXT_INPUTS):
        raise TaskError(
            f"a model of text takes input_ids, attention_mask and perhaps token_type_ids, and this graph takes "
            f"{list(inputs)[:10]}; export it with those, or {TENSORS_ALONE}"
        )
    for name, shape in inputs.items():
        if shape is None or len(shape) != 2 or isinstance(shape[1], int):
            raise TaskError(
                f"input {name!r} has the shape {shape}, and text needs [batch, length] with any length; export the "
                f"model with that dimension dynamic, or {TENSORS_ALONE}"
            )
        lengths = (*recipe.ranges("dim").get(shape[1] or "", ()), *recipe.ranges("shape").get(name, ())[1:2])
        if narrow := [each for each in lengths if each.min > 1 or each.max < max_tokens]:
            raise TaskError(
                f"the length is given as {narrow[0]}, and a text has from 1 to {max_tokens} tokens; widen `dim` or "
                "`shape` to that, or lower `max_tokens`"
            )
    stated = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, stated | {_LENGTH_KEY: str(max_tokens)})


def add_pixel_scaling(model: ModelProto, spec: ImageSpec) -> None:
    """Fixes the input at the processor's size, and scales the rows for which the new input IS_UNSCALED is true.

    The other rows pass unchanged, so callers who send tensors use the same engine.
    """
    graph, sizes = model.graph, [3, *spec.crop]
    if [value.name for value in graph.input] != [PIXELS]:
        raise TaskError(
            f"a model of images takes {PIXELS} alone, and this graph takes {[v.name for v in graph.input][:10]}; "
            f"export it so, or {TENSORS_ALONE}"
        )
    pixels, shape = graph.input[0].type.tensor_type, declared_shape(graph.input[0]) or []
    fits = len(shape) == 4 and all(
        size == wanted for size, wanted in zip(shape[1:], sizes, strict=True) if isinstance(size, int)
    )
    if not fits or pixels.elem_type != TensorProto.FLOAT:
        raise TaskError(
            f"the image processor gives FP32 {PIXELS} of [batch, {', '.join(map(str, sizes))}], and the graph "
            f"takes another type or {shape}; give files that belong together, or {TENSORS_ALONE}"
        )
    for dim, size in zip(pixels.shape.dim[1:], sizes, strict=True):
        dim.dim_value = size
    if shape[0] is None:
        shape[0] = pixels.shape.dim[0].dim_param = "batch"
    readers, draft = [node for node in all_nodes(model) if PIXELS in node.input], Draft(model, "pixels")
    graph.input.append(helper.make_tensor_value_info(IS_UNSCALED, TensorProto.BOOL, shape[:1]))
    is_unscaled = draft.along("Unsqueeze", IS_UNSCALED, [1, 2, 3])

    def for_each_row(channels: tuple[float, float, float], otherwise: float) -> str:
        values = draft.constant(np.reshape(channels, (1, 3, 1, 1)))
        return draft.add("Where", is_unscaled, values, draft.constant(otherwise))

    scaled = draft.add(
        "Add", draft.add("Mul", PIXELS, for_each_row(spec.scale, 1)), for_each_row(spec.offset, 0)
    )
    for node in readers:
        node.input[:] = [scaled if name == PIXELS else name for name in node.input]


def check_logits(model: ModelProto, label_count: int) -> None:
    outputs = {value.name: declared_shape(value) for value in model.graph.output}
    shape = outputs.get("logits") or [None, None]
    if "logits" not in outputs or len(shape) != 2 or (isinstance(shape[1], int) and shape[1] != label_count):
        raise TaskError(
            f"config.json calls for an output `logits` of [batch, {label_count}], and the graph has {outputs}; "
            f"give files that belong together, or {TENSORS_ALONE}"
        )
