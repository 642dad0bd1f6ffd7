"""Requests as bytes, and a way to check the answer to one."""

import http.client
import json
from dataclasses import dataclass, field

import numpy as np

from engines.datatypes import BY_DTYPE, BY_NAME, Array, Tensors

_HEADER_LENGTH = "Inference-Header-Content-Length"


class RefusedCallError(RuntimeError):
    def __init__(self, path: str, status: int, content: bytes) -> None:
        super().__init__(f"{path} answered {status}: {content[:300]!r}")
        self.status, self.content = status, content


@dataclass(frozen=True)
class Call:
    path: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def message(self) -> bytes:
        """The request as it crosses the socket."""
        headers = {"Host": "127.0.0.1", "Content-Length": str(len(self.body)), **self.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {self.path} HTTP/1.1\r\n{head}\r\n".encode() + self.body

    def send(self, port: int) -> tuple[http.client.HTTPMessage, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        try:
            connection.request("POST", self.path, self.body, self.headers)
            response = connection.getresponse()
            content = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise RefusedCallError(self.path, response.status, content)
        return response.headers, content


def protocol_call(model: str, inputs: Tensors, *, binary: bool) -> Call:
    entries = [
        {"name": name, "datatype": BY_DTYPE[array.dtype].name, "shape": array.shape}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in inputs.items()
    ]
    path = f"/v2/models/{model}/infer"
    if not binary:
        return Call(path, json.dumps({"inputs": entries}, separators=(",", ":")).encode())
    text = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
    return Call(
        path, b"".join([text, *(a.tobytes() for a in inputs.values())]), {_HEADER_LENGTH: str(len(text))}
    )


def protocol_answer(call: Call, port: int) -> Array:
    """The first output, flat."""
    headers, content = call.send(port)
    if headers[_HEADER_LENGTH] is None:
        return np.array(json.loads(content)["outputs"][0]["data"])
    return next(iter(binary_outputs(headers, content).values())).ravel()


def binary_outputs(headers: http.client.HTTPMessage, content: bytes) -> Tensors:
    """Reads every output of the answer to a binary call."""
    at, outputs = int(headers[_HEADER_LENGTH]), {}
    for output in json.loads(content[:at])["outputs"]:
        data = content[at : at + output["parameters"]["binary_data_size"]]
        outputs[output["name"]] = np.frombuffer(data, BY_NAME[output["datatype"]].dtype).reshape(
            output["shape"]
        )
        at += len(data)
    return outputs


def check(who: str, actual: Array, expected: Array, tolerance: float = 1e-4) -> None:
    error = np.linalg.norm(actual.ravel() - expected.ravel()) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise RuntimeError(f"{who} gave a wrong answer, with a relative error of {error:.3g}")
