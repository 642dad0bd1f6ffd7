"""trtserve verify, and verification as a server's gate."""

import json

import numpy as np
import pytest

from tests import models
from tests.server import TOKEN, Server, cli, ones

STACK = """(float[N,8] x) => (float[N,8] y) {
    [one] a = MatMul(x, w1) b = Tanh(a) [two] c = MatMul(b, w2) d = Tanh(c) [three] y = MatMul(d, w1)
}"""
W1, W2 = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32) / 3


@pytest.fixture
def stack(tmp_path):
    return models.save(tmp_path / "stack.onnx", STACK, w1=W1, w2=W2)


@pytest.mark.parametrize("precision", ["fp32", "fp16", pytest.param("fp16", marks=pytest.mark.gpu, id="gpu")])
def test_a_sound_conversion_passes_and_no_layer_diverges(stack, data_dir, precision):
    result = cli("verify", stack, "--layers", "--precision", precision, "--data-dir", data_dir, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["first_divergence"], len(report["layers"])) == (0, None, 5)
    assert precision == "fp32" or all(layer["relative_l2"] > 1e-5 for layer in report["layers"])


def test_a_fault_planted_in_one_layer_is_located(stack, data_dir, tmp_path):
    faulty = models.save(tmp_path / "faulty.onnx", STACK, w1=W1, w2=W2 * 1.1)
    result = cli("verify", stack, "--against", faulty, "--layers", "--data-dir", data_dir)
    assert (result.returncode, "first to diverge: two (MatMul)" in result.stdout) == (1, True)


@pytest.mark.simulated
def test_a_fault_planted_in_the_engine_is_located(stack, data_dir):
    flags = ("--layers", "--json", "--data-dir", data_dir)
    assert cli("convert", stack, "--data-dir", data_dir, "--max-batch-size", 2).returncode == 0
    result = cli("verify", stack, *flags, env={"GPU_SIM_SPOIL_NODE": "two"})
    report = json.loads(result.stdout)
    assert (result.returncode, report["verification"]["engine_executed"]) == (1, True)
    assert report["first_divergence"]["node"] == "two"


def test_layers_show_why_a_precision_cannot_hold(stack, data_dir):
    result = cli(
        "verify", stack, "--precision", "bf16", "--tolerance", "1e-5", "--layers", "--data-dir", data_dir
    )
    assert (result.returncode, "first to diverge: one" in result.stdout, "FAILED" in result.stdout) == (
        1,
        True,
        True,
    )


def test_samples_travel_with_an_upload_and_a_miss_leaves_the_old_version_serving(data_dir, stack, tmp_path):
    np.savez(samples := tmp_path / "s.npz", x=np.random.default_rng(0).standard_normal((32, 8)))
    with Server(data_dir) as server:
        flags = ("--url", server.url, "--admin-token", TOKEN, "--precision", "INT8", "--samples", samples)
        status = json.loads(cli("push", "m", stack, *flags, "--json").stdout)
        assert (status["engine"]["precision"], status["verification"]["samples"]) == ("int8", "real")
        assert cli("push", "m", stack, *flags, "--tolerance", "1e-9").returncode == 1
        assert server.infer("m", x=ones(1, 8)).json()["model_version"] == "1"
    (data_dir / "engines").rename(tmp_path / "gone")
    with Server(data_dir) as server:
        assert server.status("m", 1)["engine"]["key"] == status["engine"]["key"]
        assert server.infer("m", x=ones(1, 8)).status_code == 200


@pytest.mark.simulated
def test_the_first_gpu_to_load_a_plan_built_without_one_checks_its_engine(stack, data_dir):
    def verification(**env):
        result = cli("convert", stack, "--backend", "tensorrt-rtx", "--data-dir", data_dir, "--json", env=env)
        return json.loads(result.stdout)

    assert not verification(GPU_SIM_DEVICES="0")["verification"]["engine_executed"]
    report = verification()
    assert (report["engine"]["cache_hit"], report["verification"]["engine_executed"]) == (True, True)
    assert "verification failed" in verification(GPU_SIM_CAPABILITY="8.6", GPU_SIM_SPOIL_NODE="two")["error"]
