"""Upload, serve to many callers, restart: on the CPU, and through the TensorRT runner."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import models
from tests.server import Server

TIGHT_FOR_MINILM = {"workspace": "2 MiB", "shape": "input_ids=1x1:8x128:64x512"}


def call(server, name, inputs):
    if not importlib.util.find_spec("tritonclient"):  # A GPU host with no network may lack it.
        return server.answer(name, **inputs)
    import tritonclient.http as triton

    tensors = [triton.InferInput(key, a.shape, "INT64").set_data_from_numpy(a) for key, a in inputs.items()]
    with triton.InferenceServerClient(server.address, network_timeout=600) as client:
        result = client.infer(name, tensors)
    return result.as_numpy(result.get_response()["outputs"][0]["name"])


def each_caller_gets_its_own_answer(server, path):
    names = [tensor["name"] for tensor in server.http.get("/v2/models/m").json()["inputs"]]
    original = models.original(path)

    def check(seed):
        random = np.random.default_rng(seed)
        shape = (1 + seed % 3, (7, 16)[seed % 2])
        inputs = {name: random.integers(0, 100 if name == "input_ids" else 2, shape) for name in names}
        inputs["attention_mask"][:, 0] = 1
        (expected,) = original(inputs).values()
        return np.linalg.norm(call(server, "m", inputs) - expected) / np.linalg.norm(expected)

    with ThreadPoolExecutor(32) as pool:
        errors = list(pool.map(check, range(96)))
    assert max(errors) < (1e-5 if server.status("m", 1)["runs_on"] == "onnxruntime" else 5e-3)
    refusal = server.infer("m", **dict.fromkeys(names, np.ones((65, 4), np.int64)))
    assert (refusal.status_code, "batch size must be from 1 to 64" in refusal.text) == (400, True)


def main_job(path, data_dir, too_tight, *flags, **options):
    with Server(data_dir, *flags) as first:
        status = first.deploy("m", path, **options)
        engine = status["engine"]
        assert (engine["cache_hit"], engine["batching"], status["verification"]["passed"]) == (
            False,
            True,
            True,
        )
        assert [segment["backend"] for segment in engine["segments"]] == ["tensorrt"]
        cached = data_dir / "engines" / engine["key"] / "0.engine"
        built_at = cached.stat().st_mtime_ns
        assert first.admin.get("/models/m/versions/1/engine").content == cached.read_bytes()
        each_caller_gets_its_own_answer(first, path)
        assert first.deploy("m", path, **options)["engine"] == engine | {"cache_hit": True}
        if too_tight:  # Its ranges are given, since a guess would shrink to fit.
            failure = first.upload("m", path, **too_tight)
            assert failure.status_code == 422
            assert f"workspace of {too_tight['workspace']} is too small" in failure.json()["error"]
    with Server(data_dir, *flags) as second:
        assert second.admin.get("/models/m").json()["serving"] == 2
        each_caller_gets_its_own_answer(second, path)
    assert cached.stat().st_mtime_ns == built_at
    if os.environ.get("GPU_SIM"):
        from tests.gpu_sim import control

        for server in (first, second):
            ledger = control.Process(os.environ["GPU_SIM_DIR"], server.first_worker_pid)
            assert ledger.calls("execute_async_v3") > 0
            assert (ledger.violations(), any(ledger.live().values())) == ([], False)
    return status


@pytest.mark.hub
def test_minilm_with_no_gpu(minilm, data_dir):
    status = main_job(minilm, data_dir, TIGHT_FOR_MINILM)
    assert (status["runs_on"], status["verification"]["engine_executed"]) == ("onnxruntime", False)
    assert status["engine"]["size_bytes"] > 80e6


@pytest.mark.gpu
def test_a_generated_encoder_on_the_gpu(tmp_path, data_dir, adapter):
    # A real builder may find kernels that need no workspace at all.
    too_tight = (
        {"workspace": "1 KiB", "shape": "input_ids=1x1:8x16:64x48"} if os.environ.get("GPU_SIM") else None
    )
    status = main_job(models.save_encoder(tmp_path / "encoder.onnx"), data_dir, too_tight)
    assert status["runs_on"].startswith("tensorrt")
    assert status["verification"]["engine_executed"]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.simulated
def test_minilm_on_the_simulated_gpu(minilm, data_dir):
    # The simulation computes on the CPU, where verifying a batch of 64 x 512 tokens takes minutes.
    status = main_job(
        minilm, data_dir, TIGHT_FOR_MINILM, "--backend", "tensorrt-rtx", dim="sequence_length=1:8:16"
    )
    assert status["runs_on"] == "tensorrt-rtx"
