"""Through a real server, each request gets the outputs that it names, and a GPU downloads no others."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import models
from tests.gpu_sim import control
from tests.server import Server, body
from tests.service.test_model_repository import put
from tests.service.test_scheduling import batch_rows

MODEL = """(float[N,S,4] x) => (float[N,S,4] hidden, float[N,4] embedding, int64[N] label) <int64 first = {0}> {
    hidden = Tanh(x)
    embedding = Gather<axis = 1>(hidden, first)
    label = ArgMax<axis = 1, keepdims = 0>(embedding)
}"""
NAMES = ["hidden", "embedding", "label"]
INPUT = 'max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: [-1, 4] }'
HIDDEN = 'output { name: "hidden" data_type: TYPE_FP32 dims: [-1, 4] }'
EMBEDDING = 'output { name: "embedding" data_type: TYPE_FP32 dims: [4] }'
RESHAPED = 'output { name: "embedding" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] } }'
STEPS = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "reshaped" model_version: -1 input_map { key: "x" value: "x" }
    output_map { key: "hidden" value: "hidden" } output_map { key: "embedding" value: "embedding" }
} }"""
CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        calls = [
            pb_utils.InferenceRequest(model_name="m", inputs=each.inputs(), requested_output_names=["embedding"])
            for each in requests
        ]
        return [pb_utils.InferenceResponse(call.exec().output_tensors()) for call in calls]
"""


def ask(server, model, x, names, **parameters):
    outputs = [{"name": name, "parameters": parameters} for name in names]
    reply = server.http.post(f"/v2/models/{model}/infer", json=body(x=x) | {"outputs": outputs})
    assert reply.status_code == 200, reply.text
    return reply, {each["name"]: np.reshape(each["data"], each["shape"]) for each in reply.json()["outputs"]}


@pytest.mark.parametrize(
    "flags",
    [("--backend", "onnxruntime"), pytest.param(("--backend", "tensorrt"), marks=pytest.mark.gpu)],
    ids=["cpu", "gpu"],
)
def test_requests_for_different_outputs_share_batches_and_get_onnx_runtimes_answers(
    tmp_path, data_dir, flags
):
    path, random = models.save(tmp_path / "model.onnx", MODEL), np.random.default_rng(0)
    original, requests = models.original(path), []
    for _ in range(150):
        rows, length = random.integers(1, 4), random.integers(1, 20)
        names = random.permutation(NAMES)[: random.integers(4)].tolist()
        requests.append((random.standard_normal((rows, length, 4), np.float32), names))
    with Server(data_dir, *flags) as server:
        assert server.deploy("m", path, queue_delay_ms=20)["engine"]["padding"]
        server.deploy("undelayed", path, max_request_rows=200)
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda request: ask(server, "m", *request), requests))
        assert any(batch_rows(reply) > 3 and len(found.get("label", ())) == 1 for reply, found in answers)
        outside = random.standard_normal((1, 9000, 4), np.float32)
        for request in [
            *requests[:20],
            (random.random((150, 2, 4), np.float32), ["label"]),
            (outside, ["label"]),
        ]:
            requests.append(request)
            answers.append(ask(server, "undelayed", *request))
        assert "out of range" in server.log
        assert "padded batch failed" not in server.log
    for (x, names), (_, found) in zip(requests, answers, strict=True):
        assert sorted(found) == sorted(names or NAMES)
        for name, array in found.items():
            assert_allclose(array, original({"x": x})[name], atol=1e-5)


@pytest.mark.simulated
def test_no_kind_of_request_for_a_small_output_downloads_the_large_one(tmp_path, data_dir):
    repository = tmp_path / "repository"
    put(repository / "reshaped", f"{INPUT} {HIDDEN} {RESHAPED}", v1=MODEL)
    for name, config in (
        ("ensemble", f"{INPUT} {HIDDEN} {EMBEDDING.replace('[4]', '[2, 2]')} {STEPS}"),
        ("caller", f'backend: "python" {INPUT} {EMBEDDING}'),
    ):
        (repository / name / "1").mkdir(parents=True)
        put(repository / name, config)
    (repository / "caller/1/model.py").write_text(CALLER)
    with Server(
        data_dir, "--backend", "tensorrt", "--cuda-graphs", 0, "--model-repository", repository
    ) as server:
        server.deploy("m", repository / "reshaped/1/model.onnx", max_request_rows=200)
        gpu = control.Process(os.environ["GPU_SIM_DIR"], server.worker_pid)
        for model, rows in ("m", 3), ("m", 150), ("reshaped", 3), ("ensemble", 3), ("caller", 3):
            x = np.random.default_rng(rows).random((rows, 9, 4), np.float32)
            gpu.reset()
            _, found = ask(server, model, x, ["embedding"])
            assert_allclose(found["embedding"].reshape(rows, 4), np.tanh(x[:, 0]), atol=1e-5)
            assert gpu.downloaded_bytes() == rows * 16, model
        gpu.reset()
        _, found = ask(server, "m", x, ["embedding"], classification=1)
        assert [int(text.split(":")[1]) for text in found["embedding"].flat] == x[:, 0].argmax(1).tolist()
        assert gpu.downloaded_bytes() == 3 * 16
        ask(server, "m", x, [])
        assert gpu.downloaded_bytes() == 3 * 16 + 3 * (9 * 16 + 16 + 8)
