"""Real models in FP16 answer 32 callers at once, through the TensorRT runner's two slots and CUDA graphs."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.calls import protocol_answer, protocol_call
from engines.tensorrt.runner import TensorRTRunner
from tests import models, real_models
from tests.gpu_sim import control
from tests.server import Server

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

SIMULATED = bool(os.environ.get("GPU_SIM"))
"""The simulation computes on one CPU core, so it gets smaller ranges and fewer requests."""
CALLERS = 32


def replays(gpu):
    return gpu.calls("cuGraphLaunch") + gpu.calls("rtx_graph_launch")


def serve_to_callers(data_dir, path, requests, repeats, backend="auto", **options):
    """Checks every answer against the original's in ONNX Runtime, and returns the answers to `requests`."""
    original = models.original(path)
    expected = [next(iter(original(inputs).values())).ravel() for inputs in requests]
    calls = [protocol_call("m", inputs, binary=True) for inputs in requests]
    with Server(data_dir, "--backend", backend) as server, ThreadPoolExecutor(CALLERS) as pool:
        status = server.deploy("m", path, precision="fp16", **options)
        engine, verification = status["engine"], status["verification"]
        assert [segment["backend"] for segment in engine["segments"]] == ["tensorrt"]
        assert (engine["precision"], engine["batching"]) == ("fp16", True)
        assert (verification["passed"], verification["engine_executed"]) == (True, True)
        gpu = control.Process(os.environ["GPU_SIM_DIR"], server.worker_pid) if SIMULATED else None
        warm_up_replays = gpu and replays(gpu)
        port = int(server.address.rpartition(":")[2])
        answers = list(pool.map(lambda call: protocol_answer(call, port), calls * repeats))
        expected *= repeats
        # A slot replays only a shape that it has run several times, and so few batches may all differ. A lone
        # caller keeps to one slot and one shape.
        answers += [protocol_answer(calls[0], port) for _ in range(TensorRTRunner.warm_up_runs)]
        expected += expected[:1] * TensorRTRunner.warm_up_runs
        (counts,) = server.http.get("/v2/models/m/stats").json()["model_stats"]
    errors = [np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(answers, expected, strict=True)]
    print(
        f"{status['runs_on']}: {len(answers)} answers in {counts['execution_count']} batches, worst relative error "
        f"{max(errors):.2g} (verification: {verification['max_error']:.2g}); {engine['lowered_nodes']} nodes in "
        f"FP16, {engine['activation_bytes']:,} bytes of activations, built in {engine['build_seconds']} s"
    )
    assert np.max(errors) <= verification["tolerance"]
    assert counts["execution_count"] < len(answers)
    if gpu:
        assert gpu.calls("cuStreamCreate") == 3  # Two slots, and the stream that probes the context.
        assert replays(gpu) > warm_up_replays > 0
        assert (gpu.violations(), any(gpu.live().values())) == ([], False)
    return answers[: len(requests)]


@pytest.mark.parametrize(
    "backend", ["tensorrt", "tensorrt-rtx"] if os.environ.get("GPU_SIM_TENSORRT") else ["auto"]
)
def test_minilm_embeds_sentences(minilm, data_dir, backend):
    if SIMULATED:
        serve_to_callers(
            data_dir, minilm, real_models.sentences(128, 16), 2, backend, dim="sequence_length=1:12:16"
        )
    else:
        serve_to_callers(data_dir, minilm, real_models.sentences(400, 128), 8)


def test_resnet_classifies_pictures(tmp_path, data_dir):
    path, pictures = real_models.write_resnet(tmp_path / "resnet.onnx"), real_models.pictures(CALLERS)
    options, repeats = ({"max_batch_size": 2}, 1) if SIMULATED else ({}, 32)
    logits = serve_to_callers(data_dir, path, pictures, repeats, **options)
    assert logits[0].argmax() == real_models.MILITARY_UNIFORM
