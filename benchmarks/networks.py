"""ResNet-50 and a BERT-base-sized encoder with seeded random weights, written once for ONNX and for PyTorch."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engines.datatypes import BY_DTYPE, Array, Tensors

_WIDTH, _HEADS, _VOCABULARY = 768, 12, 30522


class Weights:
    """The same arrays, in the same order, whichever back end asks."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def draw(self, *shape: int, scale: float) -> Array:
        return self._random.standard_normal(shape, np.float32) * np.float32(scale)


def resnet50(ops: Any, x: Any, *, small: bool) -> Any:
    """With its batch norms folded into the convolutions, as for inference."""

    def conv(x: Any, inputs: int, outputs: int, size: int, stride: int = 1, gain: float = 2) -> Any:
        w = ops.weight(outputs, inputs, size, size, scale=math.sqrt(gain / (inputs * size * size)))
        return ops.conv(x, w, ops.weight(outputs, scale=0.01), stride, size // 2)

    x, channels = ops.max_pool(ops.relu(conv(x, 3, 64, 7, 2))), 64
    for stage, blocks in enumerate((1,) if small else (3, 4, 6, 3)):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            y = ops.relu(conv(ops.relu(conv(x, channels, width, 1)), width, width, 3, stride))
            skip = x if block else conv(x, channels, 4 * width, 1, stride, gain=1)
            x, channels = ops.relu(ops.add(conv(y, width, 4 * width, 1, gain=0.2), skip)), 4 * width
    return _linear(ops, ops.mean(x, [2, 3]), channels, 1000)


def encoder(ops: Any, ids: Any, *, small: bool) -> Any:
    """Gives each row's mean embedding."""
    tokens = example("encoder", 1, small=small)["x"].shape[1]
    words = ops.lookup(ops.weight(_VOCABULARY, _WIDTH, scale=1), ids)
    x = ops.norm(ops.add(words, ops.weight(tokens, _WIDTH, scale=1)))
    for _ in range(1 if small else 12):
        mixed = ops.attend(*(_linear(ops, x, _WIDTH, _WIDTH) for _ in range(3)))
        x = ops.norm(ops.add(x, _linear(ops, mixed, _WIDTH, _WIDTH)))
        x = ops.norm(
            ops.add(x, _linear(ops, ops.gelu(_linear(ops, x, _WIDTH, 4 * _WIDTH)), 4 * _WIDTH, _WIDTH))
        )
    return ops.mean(x, [1])


NETWORKS = {"resnet50": resnet50, "encoder": encoder}


def example(network: str, rows: int, *, small: bool) -> Tensors:
    random = np.random.default_rng(rows)
    if network == "encoder":
        return {"x": random.integers(0, _VOCABULARY, (rows, 8 if small else 128))}
    return {"x": random.standard_normal((rows, 3, *[32 if small else 224] * 2), np.float32)}


def write_onnx(network: str, path: Path, *, small: bool) -> Path:
    ops, x = _OnnxOps(), example(network, 1, small=small)["x"]
    ops.node("Identity", NETWORKS[network](ops, "x", small=small), output="y")
    ops.graph.input.append(
        helper.make_tensor_value_info("x", BY_DTYPE[x.dtype].onnx_code, ["N", *x.shape[1:]])
    )
    ops.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", None]))
    onnx.save(helper.make_model(ops.graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), path)
    return path


def _linear(ops: Any, x: Any, inputs: int, outputs: int) -> Any:
    return ops.linear(
        x, ops.weight(inputs, outputs, scale=math.sqrt(0.5 / inputs)), ops.weight(outputs, scale=0.01)
    )


class _OnnxOps(Weights):
    def __init__(self) -> None:
        super().__init__()
        self.graph = helper.make_graph([], "network", [], [])

    def constant(self, array: Array) -> str:
        self.graph.initializer.append(
            numpy_helper.from_array(array, name := f"w{len(self.graph.initializer)}")
        )
        return name

    def node(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"t{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def weight(self, *shape: int, scale: float) -> str:
        return self.constant(self.draw(*shape, scale=scale))

    def conv(self, x: str, w: str, b: str, stride: int, pad: int) -> str:
        return self.node("Conv", x, w, b, strides=[stride] * 2, pads=[pad] * 4)

    def max_pool(self, x: str) -> str:
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def gelu(self, x: str) -> str:
        return self.node("Gelu", x)

    def add(self, x: str, y: str) -> str:
        return self.node("Add", x, y)

    def mean(self, x: str, axes: list[int]) -> str:
        return self.node("ReduceMean", x, self.constant(np.array(axes)), keepdims=0)

    def linear(self, x: str, w: str, b: str) -> str:
        return self.add(self.node("MatMul", x, w), b)

    def lookup(self, table: str, ids: str) -> str:
        return self.node("Gather", table, ids)

    def norm(self, x: str) -> str:
        return self.node("LayerNormalization", x, self.constant(np.ones(_WIDTH, np.float32)))

    def attend(self, q: str, k: str, v: str) -> str:
        def heads(x: str, order: list[int]) -> str:
            split = self.node("Reshape", x, self.constant(np.array([0, 0, _HEADS, _WIDTH // _HEADS])))
            return self.node("Transpose", split, perm=order)

        scores = self.node("MatMul", heads(q, [0, 2, 1, 3]), heads(k, [0, 2, 3, 1]))
        scaled = self.node("Mul", scores, self.constant(np.array((_WIDTH // _HEADS) ** -0.5, np.float32)))
        mixed = self.node("MatMul", self.node("Softmax", scaled), heads(v, [0, 2, 1, 3]))
        return self.node(
            "Reshape",
            self.node("Transpose", mixed, perm=[0, 2, 1, 3]),
            self.constant(np.array([0, 0, _WIDTH])),
        )
