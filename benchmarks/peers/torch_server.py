"""A network in eager PyTorch behind a plain FastAPI route, with raw bytes both ways and no batching.

python -m benchmarks.peers.torch_server NETWORK PORT small|full
"""

import sys
from typing import Any

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from torch.nn import functional

from benchmarks.networks import NETWORKS, Weights, example

DEVICE = "cuda" if sys.argv[-1] == "full" and torch.cuda.is_available() else "cpu"


class TorchOps(Weights):
    relu, gelu, add, mean = map(staticmethod, (functional.relu, functional.gelu, torch.add, torch.mean))

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[torch.Tensor] = []
        self.used = 0

    def weight(self, *shape: int, scale: float) -> torch.Tensor:
        if self.used == len(self._kept):
            self._kept.append(torch.from_numpy(self.draw(*shape, scale=scale)).to(DEVICE))
        self.used += 1
        return self._kept[self.used - 1]

    def conv(self, x: Any, w: Any, b: Any, stride: int, pad: int) -> Any:
        return functional.conv2d(x, w, b, stride, pad)

    def max_pool(self, x: Any) -> Any:
        return functional.max_pool2d(x, 3, 2, 1)

    def linear(self, x: Any, w: Any, b: Any) -> Any:
        return functional.linear(x, w.T, b)

    def lookup(self, table: Any, ids: Any) -> Any:
        return functional.embedding(ids, table)

    def norm(self, x: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:])

    def attend(self, *qkv: Any) -> Any:
        heads = (x.unflatten(2, (12, -1)).transpose(1, 2) for x in qkv)
        return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def main() -> None:
    network, port, size = sys.argv[1:]
    torch.set_float32_matmul_precision("high")  # TF32, as TensorRT has it.
    app, ops, like = FastAPI(), TorchOps(), example(network, 1, small=size == "small")["x"]

    @app.post("/infer")
    async def infer(request: Request) -> Response:
        x = np.frombuffer(bytearray(await request.body()), like.dtype).reshape(-1, *like.shape[1:])
        ops.used = 0
        with torch.inference_mode():
            y = NETWORKS[network](ops, torch.from_numpy(x).to(DEVICE), small=size == "small")
        return Response(y.cpu().numpy().tobytes())

    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)


if __name__ == "__main__":
    main()
