"""An ONNX model in mosec, with dynamic batching. MODEL names the file; ENCODING is json or binary."""

import os
from typing import Any

import numpy as np
import onnxruntime
from mosec import Server, Worker
from mosec.mixin import MsgpackMixin


class Json(Worker):
    def __init__(self) -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(os.environ["MODEL"], options)

    def _read(self, request: dict[str, Any]) -> np.ndarray:
        return np.array(request["data"], np.float32).reshape(request["shape"])

    def forward(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        parts = list(map(self._read, requests))
        (y,) = self._session.run(None, {"x": parts[0] if len(parts) == 1 else np.concatenate(parts)})
        return [{"data": row.ravel().tolist()} for row in y]


class Binary(MsgpackMixin, Json):
    def _read(self, request: dict[str, Any]) -> np.ndarray:
        return np.frombuffer(request["data"], np.float32).reshape(request["shape"])


if __name__ == "__main__":
    server = Server()
    worker = Json if os.environ["ENCODING"] == "json" else Binary
    server.append_worker(worker, max_batch_size=64, max_wait_time=1)
    server.run()
