"""Appends nodes and constants to a graph, in the forms that its opset has."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, helper, numpy_helper

from converters.graph.walk import opset

_AXES_ARE_AN_INPUT_SINCE = {
    "ReduceL2": 18,
    "ReduceMax": 18,
    "ReduceMean": 18,
    "ReduceSum": 13,
    "Unsqueeze": 13,
}


class Draft:
    """Every new name starts with the prefix. The caller sorts the graph's nodes afterwards."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self._graph, self._opset, self._prefix, self._count = model.graph, opset(model), prefix, 0

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._name(operator)
        self._graph.node.append(helper.make_node(operator, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def along(self, operator: str, x: str, axes: list[int], **attributes: Any) -> str:
        """Adds an operator that takes `axes`."""
        if self._opset >= _AXES_ARE_AN_INPUT_SINCE[operator]:
            return self.add(operator, x, self.constant(axes, np.int64), **attributes)
        return self.add(operator, x, axes=axes, **attributes)

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self._name("constant")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._prefix}/{kind}_{self._count}"
