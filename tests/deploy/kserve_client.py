"""KServe's own clients, against a server of the model `double`. test_kserve.py runs this in their environment."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request(is_binary):
    x = InferInput("x", [1, 3], "FP32")
    x.set_data_from_numpy(np.array([[1, 2, 3]], np.float32), binary_data=is_binary)
    return InferRequest("double", [x])


async def main(url, grpc_address):
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as rest:
        assert await rest.is_server_live(url) is True
        assert await rest.is_server_ready(url) is True
        assert await rest.is_model_ready(url, "double") is True
        assert await rest.is_model_ready(url, "nothing") is False
        answers = [await rest.infer(url, request(is_binary), "double") for is_binary in (False, True)]
    async with InferenceGRPCClient(grpc_address) as grpc:
        assert await grpc.is_server_live() and await grpc.is_server_ready()
        assert await grpc.is_model_ready("double")
        answers += [await grpc.infer(request(is_binary)) for is_binary in (False, True)]
    assert [answer.outputs[0].as_numpy().tolist() for answer in answers] == [[[2, 4, 6]]] * 4


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
