"""An ONNX model in Triton's Python back end, running each dynamic batch as one."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(Path(__file__).with_name("weights.onnx"), options)

    def execute(self, requests: list[Any]) -> list[Any]:
        parts = [backend.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        (y,) = self._session.run(None, {"x": parts[0] if len(parts) == 1 else np.concatenate(parts)})
        responses, start = [], 0
        for part in parts:
            responses.append(backend.InferenceResponse([backend.Tensor("y", y[start : start + len(part)])]))
            start += len(part)
        return responses
