"""Any ONNX model in Triton's Python back end, one request at a time, for comparing answers."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._session = onnxruntime.InferenceSession(
            Path(__file__).with_name("model.onnx"), providers=["CPUExecutionProvider"]
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._answer, requests))

    def _answer(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        for name, array in inputs.items():
            if array.dtype == object:
                inputs[name] = np.vectorize(bytes.decode, otypes=[object])(array)
        names = list(request.requested_output_names())
        outputs = zip(names, self._session.run(names, inputs), strict=True)
        return backend.InferenceResponse([backend.Tensor(name, array) for name, array in outputs])
